"""One worker of a served model. Every engine sits behind the same rendering, limits and replies."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from bmc_platform import models
from bmc_platform.errors import UserError
from bmc_platform.generation.engine_types import OnText, Request, Result, Score
from bmc_platform.serving.prompting import Prompter, error_of
from bmc_platform.serving.protocol import ApiError, ChatBody, CompletionBody
from bmc_platform.serving.replies import Json, Reply, Speller


@dataclass(frozen=True)
class ModelSpec:
    """All that a worker needs. It may be on a node that shares no disk with the driver."""

    reference: str
    template_text: str | None
    context_length: int | None
    precision: str | None


class Replica(ABC):
    """A refusal is returned and not raised: Serve would log it, with the prompt, as a fault of ours."""

    def __init__(self, spec: ModelSpec) -> None:
        self.prompter = Prompter(spec.reference, spec.template_text, spec.context_length)
        self._speller = Speller(self.prompter.tokenizer)

    @abstractmethod
    async def generate(self, request: Request, on_text: OnText | None = None) -> Result:
        """Run one request. `on_text` is called on this event loop."""

    async def context_length(self) -> int:
        return self.prompter.context_length

    async def answer(self, body: ChatBody | CompletionBody) -> Json | ApiError:
        try:
            requests = await asyncio.to_thread(self.prompter.requests, body)
        except ApiError as error:
            return error
        results = await asyncio.gather(*map(self.generate, requests))
        if failed := next((result for result in results if result.error), None):
            return error_of(failed, 500)
        return await asyncio.to_thread(Reply(body, requests, self._speller).whole, results)

    async def answer_in_chunks(self, body: ChatBody | CompletionBody) -> AsyncIterator[list[Json] | ApiError]:
        """Each item holds the chunks that have become ready since the last."""
        try:
            requests = await asyncio.to_thread(self.prompter.requests, body)
        except ApiError as error:
            yield error
            return
        reply = Reply(body, requests, self._speller)
        chunks = [reply.opening_chunk(index) for index in range(len(requests))]
        news = asyncio.Event()

        def add(index: int, text: str, scores: list[Score], finish_reason: str | None = None) -> None:
            chunks.append(reply.chunk(index, text, scores, finish_reason))
            news.set()

        async def run(index: int) -> Result:
            result = await self.generate(requests[index], partial(add, index))
            if not result.error:
                add(index, "", [], result.finish_reason)
            return result

        work = asyncio.gather(*map(run, range(len(requests))))
        work.add_done_callback(lambda _: news.set())
        try:
            while chunks or not work.done():
                ready, chunks = chunks, []
                yield ready
                if not work.done():
                    await news.wait()
                    news.clear()
        finally:
            work.cancel()
        if failed := next((result for result in work.result() if result.error), None):
            yield error_of(failed, 500)
        elif body.stream_options and body.stream_options.include_usage:
            yield [reply.usage_chunk(work.result())]


class TransformersReplica(Replica):
    def __init__(self, spec: ModelSpec, threads: int, device: str) -> None:
        from bmc_platform.generation.engine import Engine  # torch, which the driver does not need

        super().__init__(spec)
        try:
            self._engine = Engine(
                models.fetch(spec.reference),
                self.prompter.tokenizer,
                stop_ids=self.prompter.stop_ids,
                threads=threads,
                max_length=self.prompter.context_length,
                precision=spec.precision,
                device=device,
            )
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Its weights do not load ({type(error).__name__}: {error})") from None

    async def generate(self, request: Request, on_text: OnText | None = None) -> Result:
        call_soon: Callable[..., Any] = asyncio.get_running_loop().call_soon_threadsafe
        relay = partial(call_soon, on_text) if on_text else None
        return await asyncio.wrap_future(self._engine.submit(request, relay))

    async def check_health(self) -> None:
        if not self._engine.alive:
            raise RuntimeError("the engine has stopped")
