"""Generation on a transformers model, for bridging, serving and evaluation alike."""

import threading
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import torch

from bmc_platform.generation import engine_model
from bmc_platform.generation.engine_answer import Answer
from bmc_platform.generation.engine_batching import Batcher
from bmc_platform.generation.engine_types import OnText, Request, Result, context_length, refusal


class Engine:
    def __init__(
        self,
        folder: Path,
        tokenizer: Any,
        *,
        stop_ids: Collection[int],
        threads: int | None = None,
        max_length: int | None = None,
        precision: str | None = None,
        device: str | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        self._tokenizer, self._stop_ids = tokenizer, frozenset(stop_ids)
        threads = threads or torch.get_num_threads()
        started: Future[Batcher] = Future()

        def start() -> None:
            try:
                torch.set_num_threads(threads)
                model = engine_model.load(folder, device, precision)
                self.max_length = context_length(model.config, max_length)
                self.vocabulary_size: int = model.config.get_text_config().vocab_size
                shape = engine_model.enable_batching(model)
                self.batches = shape is not None
                started.set_result(Batcher(model, shape, self.max_length, cache_tokens))
            except BaseException as error:
                started.set_exception(error)

        # A thread that has computed keeps an OpenMP team until it ends, and rival teams slow each other
        # down. transformers' thread inherits `daemon` from this one.
        threading.Thread(target=start, daemon=True).start()
        self._batcher = started.result()

    def submit(self, request: Request, on_text: OnText | None = None) -> Future[Result]:
        """Start on a request, from any thread. Cancelling the future stops the work.

        `on_text(text, scores)` is called on the engine's thread with each new part of the answer.
        """
        if refused := refusal(request, self.max_length, self.vocabulary_size):
            future: Future[Result] = Future()
            future.set_result(refused)
            return future
        answer = Answer(request, self._tokenizer, self._stop_ids, self.max_length, on_text)
        self._batcher.add(answer)
        return answer.future

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        return [future.result() for future in [self.submit(request) for request in requests]]

    @property
    def alive(self) -> bool:
        return self._batcher.alive

    def close(self) -> None:
        if self.alive:
            self._batcher.stop(hard_stop=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
