"""Generation by an OpenAI-compatible endpoint."""

import asyncio
import os
import threading
from concurrent.futures import Future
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
        """Ask, and ask again with more room if the default limit cut the model off as it reasoned."""
        roomy = self._reasons
        try:
            replies = [await self._ask(request, reasons=roomy)]
        except RequestRefused:
            if not roomy:
                raise
            replies = [await self._ask(request, reasons=False)]  # the room does not fit this row
        if not (roomy or self._settings.max_tokens) and _cut_off_by_reasoning(replies[0]):
            try:
                replies.append(await self._ask(request, reasons=True))
                self._reasons = True
            except RequestRefused:
                pass  # the server allows no more, so the answer stays cut off
        return Completion(
            request.row,
            replies[-1].text,
            replies[-1].cut_off,
            sum(reply.prompt_tokens or rough_prompt_tokens(request) for reply in replies),
            sum(reply.completion_tokens or rough_tokens(reply.text) for reply in replies),
        )

    async def _ask(self, request: Request, *, reasons: bool) -> Reply:
        body: dict[str, Any] = {"max_tokens": request.token_limit(self._settings.max_tokens, reasons=reasons)}
        if self._temperature is not None:
            body["temperature"] = self._temperature
        if self._temperature:
            body["seed"] = request.seed(self._settings.seed)
        if request.tools:
            body["tools"] = request.tools
        return await self._client.chat(request.messages, **body)


def _cut_off_by_reasoning(reply: Reply) -> bool:
    text = reply.text
    hidden = not text.strip() or (reply.completion_tokens or 0) > 3 * rough_tokens(text) + 32
    return reply.cut_off and bool(hidden or REASONING_START.match(text) or REASONING_END.search(text))
