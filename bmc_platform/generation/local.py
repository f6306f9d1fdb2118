"""Generation by the transformers engine, for machines without a GPU or without vLLM."""

import threading
from concurrent.futures import Future

from bmc_platform import models
from bmc_platform.generation.engine_types import Result
from bmc_platform.generation.prompts import Prompts
from bmc_platform.generation.requests import Completion, Request


class LocalWriter:
    def __init__(self, model: str, prompts: Prompts, threads: int) -> None:
        from bmc_platform.generation.engine import Engine  # torch, which the driver does not need

        self._prompts = prompts
        self._encoding = threading.Lock()
        self._engine = Engine(
            models.fetch(model),
            self._prompts.tokenizer,
            stop_ids=self._prompts.stop_ids,
            threads=threads,
            max_length=self._prompts.context,
        )

    def submit(self, request: Request) -> Future[Completion]:
        completion: Future[Completion] = Future()
        with self._encoding:
            asked = self._prompts.encode(request)
        if isinstance(asked, Completion):
            completion.set_result(asked)
            return completion

        def finish(generated: Future[Result]) -> None:
            try:
                completion.set_result(self._completion(request, generated.result()))
            except Exception as error:  # a callback's error would be lost, and the task would wait for ever
                completion.set_exception(error)

        self._engine.submit(asked).add_done_callback(finish)
        return completion

    def _completion(self, request: Request, result: Result) -> Completion:
        if result.error:
            return Completion(request.row, fault="failed", detail=result.error)
        return self._prompts.decode(request.row, request.prefix, result.prompt_tokens, result.token_ids)
