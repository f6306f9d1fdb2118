"""Generation on a transformers model, for bridging, serving and evaluation alike.

One thread runs the model. Before each pass, finished requests leave and waiting ones join.
transformers' own continuous batching has one seed for all requests, no prompt scores and no drafts,
and without flash attention it copies the whole cache in every pass.
"""

import logging
import math
import threading
from collections import deque
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from bmc_platform.generation import engine_model
from bmc_platform.generation.engine_answer import LONGEST_DRAFT, Answer
from bmc_platform.generation.engine_attention import BLOCK, Cache, Piece
from bmc_platform.generation.engine_types import OnText, Request, Result, context_length, refusal

MOST_RUNNING = 64
MOST_RUNNING_ALONE = 4  # each has a cache of its own, whose size we do not know
PROMPT_TOKENS_PER_PASS = 512
# A pass over this few tokens takes as long as reading the weights does, so drafts up to it are free.
FREE_TOKENS = 16

logger = logging.getLogger(__name__)
Plan = list[tuple[Answer, Piece]]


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
        self._threads = threads or torch.get_num_threads()
        self._tokenizer, self._stop_ids = tokenizer, frozenset(stop_ids)
        self._arrivals: deque[Answer] = deque()
        self._wake = threading.Event()
        self._closed = False
        self._running: list[Answer] = []
        self._waiting: deque[Answer] = deque()
        self._retired: list[Answer] = []  # the last to finish, whose prompt the next may share
        # Each thread that computes gets its own OpenMP team, and rival teams slow each other down.
        loaded: Future[None] = Future()
        arguments = (folder, device, precision, max_length, cache_tokens)
        self._thread = threading.Thread(target=self._work, args=(loaded, arguments), daemon=True)
        self._thread.start()
        loaded.result()

    def submit(self, request: Request, on_text: OnText | None = None) -> Future[Result]:
        """Start on a request, from any thread. Cancelling the future stops the work.

        `on_text(text, scores)` is called on the engine's thread with each new part of the answer.
        """
        if refused := refusal(request, self.max_length, self.vocabulary_size):
            future: Future[Result] = Future()
            future.set_result(refused)
            return future
        answer = Answer(request, self._tokenizer, self._stop_ids, self.max_length, on_text)
        self._arrivals.append(answer)
        self._wake.set()
        if self._closed:
            answer.fail("error", "the engine has stopped")
        return answer.future

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        return [future.result() for future in [self.submit(request) for request in requests]]

    @property
    def alive(self) -> bool:
        return not self._closed

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(
        self, folder: Path, device: str | None, precision: str | None, length: int | None, tokens: int | None
    ) -> None:
        torch.set_num_threads(self._threads)
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._model = engine_model.load(folder, place, precision)
        self.max_length = context_length(self._model.config, length)
        self.vocabulary_size: int = self._model.config.get_text_config().vocab_size
        cache = engine_model.enable_batching(self._model, tokens or MOST_RUNNING * (self.max_length + BLOCK))
        self._cache = cache if isinstance(cache, Cache) else None
        self._users = np.zeros(self._cache.blocks if self._cache else 0, dtype=int)  # of each block
        self.batches = self._cache is not None
        if not self.batches:
            logger.warning("The model at %s runs one sequence at a time: %s.", folder, cache)

    def _work(self, loaded: Future[None], arguments: tuple) -> None:
        try:
            self._load(*arguments)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            with torch.inference_mode():
                while not self._closed:
                    if plan := self._plan():
                        self._run(plan)
                    elif not self._waiting:
                        self._wake.wait()
                        self._wake.clear()
        finally:
            self._closed = True
            for answer in [*self._running, *self._waiting, *self._arrivals.copy()]:
                answer.fail("error", "the engine has stopped")

    def _plan(self) -> Plan:
        """The next piece of each running answer, then of waiting ones while there is room."""
        while self._arrivals:
            self._waiting.append(self._arrivals.popleft())
        for answer in [answer for answer in self._running if answer.future.done()]:
            self._running.remove(answer)
            self._forget_retired()
            self._retired = [answer]
        budget = PROMPT_TOKENS_PER_PASS
        free_guesses = min(4, FREE_TOKENS // max(1, len(self._running) + len(self._waiting)) // 2)
        plan: Plan = []
        queue = deque(self._running)
        while queue or (budget > BLOCK and self._admit(queue)):
            answer = queue.popleft()
            if not self._cache:
                piece = answer.next_piece(self.max_length, None)
            else:
                piece = answer.next_piece(max(budget, 1), free_guesses)
                if not self._reserve(answer, piece.end):
                    self._set_back(answer)
                    budget = 0
                    continue
            if piece.start < len(answer.ids) - 1:
                budget -= len(piece.ids)
            answer.cached = min(piece.end, len(answer.ids))
            plan.append((answer, piece))
        return plan

    def _admit(self, queue: deque[Answer]) -> bool:
        """Start the next waiting answer, on the blocks of whichever prompt begins most like its own."""
        while self._waiting and len(self._running) < (MOST_RUNNING if self._cache else MOST_RUNNING_ALONE):
            answer = self._waiting.popleft()
            if answer.future.done():
                continue
            donors = [*self._running, *self._retired] if self._cache else []
            donor = max(donors, key=answer.blocks_in_common, default=answer)
            answer.start_from(donor, answer.blocks_in_common(donor))
            self._users[answer.blocks] += 1
            # Those already running must keep room to grow, or they would only push this one out again.
            first_turn = min(len(answer.ids) + LONGEST_DRAFT, answer.limit)
            if not self._cache or self._reserve(answer, first_turn, spare=len(self._running)):
                self._running.append(answer)
                queue.append(answer)
                return True
            self._release(answer)
            if self._running:
                self._waiting.appendleft(answer)
                return False
            room = len(self._users) * BLOCK
            answer.fail("too_long", f"Memory holds only {room} tokens of context. Shorten the request.")
        return False

    def _reserve(self, answer: Answer, tokens: int, spare: int = 0) -> bool:
        needed = math.ceil(tokens / BLOCK) - len(answer.blocks)
        if needed <= 0:
            return True
        if np.count_nonzero(self._users == 0) < needed + spare:
            self._forget_retired()
        free = np.flatnonzero(self._users == 0)
        if len(free) < needed + spare:
            return False
        self._users[free[:needed]] = 1
        answer.blocks += free[:needed].tolist()
        return True

    def _release(self, answer: Answer) -> None:
        self._users[answer.blocks] -= 1
        answer.blocks, answer.cached, answer.state = [], 0, {}

    def _forget_retired(self) -> None:
        while self._retired:
            self._release(self._retired.pop())

    def _set_back(self, answer: Answer) -> None:
        """Give up an answer's cache. It keeps its tokens, and computes them again on its next turn."""
        self._running.remove(answer)
        self._release(answer)
        self._waiting.appendleft(answer)

    def _run(self, plan: Plan) -> None:
        unfilled: set[int] = set()
        for (answer, piece), logits in zip(plan, self._forward(plan), strict=True):
            if unfilled and unfilled.intersection(answer.blocks):
                unfilled.update(answer.blocks[piece.start // BLOCK :])
                self._set_back(answer)
                continue
            try:
                if isinstance(logits, Exception):
                    raise logits
                answer.advance(piece, logits)
            except Exception as error:
                answer.fail("error", f"{type(error).__name__}: {error}")
                # Nothing may build on what this pass should have computed for it.
                unfilled.update(answer.blocks[piece.start // BLOCK :])
                answer.cached = 0

    def _forward(self, plan: Plan) -> list[Any]:
        """Each piece's logits, or the error that it raises when it runs by itself."""
        try:
            if self._cache:
                return engine_model.forward_together(self._model, [piece for _, piece in plan], self._cache)
            if len(plan) == 1:
                return [engine_model.forward_alone(self._model, plan[0][1], plan[0][0].state)]
        except Exception as error:
            if len(plan) == 1:
                return [error]
        return [output for entry in plan for output in self._forward([entry])]
