"""Generation by an OpenAI-compatible endpoint."""

import asyncio
import os
import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from bmc_platform.errors import UserError
from bmc_platform.generation.requests import (
    REASONING_END,
    REASONING_START,
    Completion,
    Request,
    rough_prompt_tokens,
    rough_tokens,
)
from bmc_platform.generation.settings import GenerationSettings
from evals.client import Client, Endpoint, Reply
from evals.errors import EndpointError, PromptTooLong, RequestFailed, RequestRefused

WORTH_ASKING_AGAIN = 1.25  # times the limit that cut an answer off


def _client(model: str, settings: GenerationSettings) -> Client:
    return Client(
        Endpoint(
            url=str(settings.endpoint),
            model=model,
            api_key=os.environ.get(settings.api_key_env),
            concurrency=settings.concurrency,
            requests_per_minute=settings.requests_per_minute,
            timeout=settings.timeout,
            attempts=settings.attempts,
        )
    )


def probe(model: str, settings: GenerationSettings) -> float | None:
    """Find a wrong key, model or URL before any work. Returns the temperature to send, if any."""

    async def ask() -> float | None:
        async with _client(model, settings) as client:
            try:
                await client.probe(temperature=settings.temperature or 0)
            except EndpointError as error:
                if settings.temperature is not None or "temperature" not in str(error):
                    raise
                await client.probe()  # some reasoning models allow only their own temperature
                return None
        return settings.temperature or 0

    try:
        return asyncio.run(ask())
    except EndpointError as error:
        raise UserError(str(error)) from None


class EndpointWriter:
    """The one client of a stage, so that its limits on concurrency and rate are exact."""

    def __init__(self, model: str, settings: GenerationSettings, temperature: float | None) -> None:
        self._client = _client(model, settings)
        self._settings = settings
        self._temperature = temperature
        self._reasons = False
        self._fatal = ""
        # The client queues too, but a row must read the two fields above only when its turn has come.
        self._turns = asyncio.Semaphore(settings.concurrency)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def submit(self, request: Request) -> Future[Completion]:
        return asyncio.run_coroutine_threadsafe(self._complete(request), self._loop)

    async def _complete(self, request: Request) -> Completion:
        async with self._turns:
            try:
                if not self._fatal:
                    return await self._answer(request)
            except EndpointError as error:
                self._fatal = str(error)
            except RequestFailed as error:
                too_long = isinstance(error, PromptTooLong)
                return Completion(request.row, fault="too_long" if too_long else "failed", detail=str(error))
        return Completion(request.row, fault="fatal", detail=self._fatal)

    async def _answer(self, request: Request) -> Completion:
        if self._settings.max_tokens:
            replies = [await self._ask(request, self._settings.max_tokens)]
        else:
            replies = await self._ask_with_room(request)
        return Completion(
            request.row,
            replies[-1].text,
            replies[-1].cut_off,
            sum(reply.prompt_tokens or rough_prompt_tokens(request) for reply in replies),
            sum(reply.completion_tokens or rough_tokens(reply.text) for reply in replies),
        )

    async def _ask_with_room(self, request: Request) -> list[Reply]:
        """Ask, and ask once more if the answer shows that the default limit was too low for this model."""
        limit = request.token_limit(reasons=self._reasons)
        try:
            first = await self._ask(request, limit)
        except RequestRefused as error:
            if not self._reasons or isinstance(error, PromptTooLong):
                raise
            return [await self._ask(request, request.token_limit(reasons=False))]
        reasons = self._reasons or _cut_off_by_reasoning(first)
        needed = request.token_limit(reasons=reasons, prompt_tokens=first.prompt_tokens)
        if not first.cut_off or needed < WORTH_ASKING_AGAIN * limit:
            return [first]
        try:
            second = await self._ask(request, needed)
        except RequestRefused:
            return [first]  # the server allows no more, so the answer stays cut off
        self._reasons |= reasons
        return [first, second]

    async def _ask(self, request: Request, limit: int) -> Reply:
        body: dict[str, Any] = {}
        if self._temperature is not None:
            body["temperature"] = self._temperature
        if self._temperature:
            body["seed"] = request.seed(self._settings.seed)
        if request.tools:
            body["tools"] = request.tools
        try:
            reply = await self._client.chat(request.messages, max_tokens=limit, **body)
        except PromptTooLong:
            # Servers count the whole limit against the context. With none they allow what is left of it.
            return await self._client.chat(request.messages, **body)
        # Some servers report every answer as finished.
        return replace(reply, cut_off=True) if reply.completion_tokens == limit else reply


def _cut_off_by_reasoning(reply: Reply) -> bool:
    text = reply.text
    hidden = not text.strip() or (reply.completion_tokens or 0) > 3 * rough_tokens(text) + 32
    return reply.cut_off and bool(hidden or REASONING_START.match(text) or REASONING_END.search(text))
