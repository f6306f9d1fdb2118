"""One request while it is being answered: its tokens, its drafts and how the next token is chosen."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from bmc_platform.generation.engine_attention import Piece
from bmc_platform.generation.engine_text import TextStream
from bmc_platform.generation.engine_types import FinishReason, OnText, Request, Result, Score

LONGEST_DRAFT = 12


class Answer:
    def __init__(
        self,
        request: Request,
        tokenizer: Any,
        stop_ids: Collection[int],
        context: int,
        on_text: OnText | None,
    ) -> None:
        self.request, self.stop_ids, self.on_text = request, stop_ids, on_text
        self.future: Future[Result] = Future()
        self.ids = list(request.prompt_ids)
        self.prompt_length = len(self.ids)
        self.limit = min(self.prompt_length + request.max_tokens, context)
        self.failed = False
        self.own_cache: dict[str, Any] = {}  # where sequences cannot share a pass
        self.prompt_scores: list[Score] = []
        self._scores: list[Score] = []
        self._scores_sent = 0
        self._text = TextStream(tokenizer, self.ids, request.stop)
        self._random = np.random.default_rng(None if request.seed is None else request.seed % 2**64)
        self._counts: Counter[int] = Counter()
        self._lookup = PromptLookupCandidateGenerator(
            num_output_tokens=2 * LONGEST_DRAFT, max_matching_ngram_size=3, max_length=self.limit
        )
        self._guess: list[int] = []
        self._right_guesses = 0

    @property
    def scoring_prompt(self) -> bool:
        return self.request.prompt_logprobs is not None and len(self.ids) == self.prompt_length

    def borrow_scores(self, others: Iterable["Answer"], tokens: int) -> None:
        """Take the scores of the prompt's first `tokens` from an answer that begins with the same."""
        for other in others:
            alike = other.request.prompt_logprobs == self.request.prompt_logprobs
            if (
                alike
                and 0 < tokens <= len(other.prompt_scores) + 1
                and other.ids[:tokens] == self.ids[:tokens]
            ):
                self.prompt_scores = other.prompt_scores[: tokens - 1]
                return

    def piece(self, start: int, end: int, blocks: list[int], draft: Sequence[int] = ()) -> Piece:
        logits = end - start if self.scoring_prompt else (end == len(self.ids)) + len(draft)
        return Piece([*self.ids[start:end], *draft], start, blocks, logits)

    def draft(self, free_guesses: int) -> list[int]:
        if len(self.ids) == self.prompt_length:
            return []
        if not self._guess:
            candidates, _ = self._lookup.get_candidates(torch.from_numpy(np.array([self.ids])))
            self._guess = candidates[0, len(self.ids) :].tolist()
        # A wrong guess costs nearly what a right one saves, so a draft grows with the run of right ones.
        length = min(self._right_guesses // 4 + free_guesses, LONGEST_DRAFT, self.limit - len(self.ids) - 1)
        return self._guess[:length]

    def advance(self, piece: Piece, logits: Tensor) -> None:
        """Take the model's output for `piece`. A draft token stands only if it is the one we then choose."""
        draft, end = piece.ids[len(self.ids) - piece.start :], piece.start + len(piece.ids)
        # An answer that was cancelled may have skipped tokens, and others borrow its scores by position.
        if self.scoring_prompt and piece.start <= len(self.prompt_scores):
            following = self.ids[piece.start + 1 : end + 1]
            self.prompt_scores[piece.start :] = _scores(logits, following, self.request.prompt_logprobs or 0)
        if end < len(self.ids):
            return
        if len(self.ids) == self.limit:
            self._finish("length")
            return
        for row, drafted in zip(logits[-1 - len(draft) :], [*draft, None], strict=True):
            token = self._choose(row.numpy())
            self._append(token, row)
            if token in self.stop_ids or self._text.stopped or len(self.ids) == self.limit:
                self._text.finish()
                self._finish("stop" if token in self.stop_ids or self._text.stopped else "length")
                return
            if token != drafted:
                break
        self._send(final=False)

    def _append(self, token: int, logits: Tensor) -> None:
        self.ids.append(token)
        self._counts[token] += 1
        if self._guess[:1] == [token]:
            self._guess, self._right_guesses = self._guess[1:], self._right_guesses + 1
        else:
            self._guess, self._right_guesses = [], 0
        if self.request.logprobs is not None:
            self._scores += _scores(logits[None], [token], self.request.logprobs)
        if token not in self.stop_ids:
            self._text.add(token)

    def _choose(self, logits: np.ndarray) -> int:
        request = self.request
        if request.logit_bias or request.presence_penalty or request.frequency_penalty:
            logits = logits.copy()
            logits[list(request.logit_bias)] += list(request.logit_bias.values())
            counts = np.array(list(self._counts.values()))
            logits[list(self._counts)] -= request.presence_penalty + request.frequency_penalty * counts
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ValueError("the model's logits are not finite: its weights may have diverged")
        if request.temperature < 1e-5:
            return best
        return sample(np.exp((logits - logits[best]) / request.temperature), request.top_p, self._random)

    def _send(self, final: bool) -> None:
        if self.on_text and ((text := self._text.take(final)) or final):
            self.on_text(text, self._scores[self._scores_sent :])
            self._scores_sent = len(self._scores)

    def _finish(self, reason: FinishReason) -> None:
        self._send(final=True)
        tokens = self.ids[self.prompt_length :]
        self._resolve(
            Result(self._text.text, reason, self.prompt_length, tokens, self._scores, self.prompt_scores)
        )

    def fit_in(self, room: int) -> None:
        if len(self.ids) > room:
            self.fail("too_long", f"Memory holds only {room} tokens of context. Shorten the request.")

    def fail(self, reason: FinishReason, why: str) -> None:
        self.failed = True
        self._resolve(Result("", reason, self.prompt_length, error=why))

    def _resolve(self, result: Result) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled
            self.future.set_result(result)


def sample(weights: np.ndarray, top_p: float, random: np.random.Generator) -> int:
    """Draw from the nucleus by a race of exponential clocks.

    Unlike a search of the cumulative sums, the winner does not move with rounding in the weights.
    Striking out winners from outside the nucleus saves sorting the vocabulary.
    """
    speed = weights / random.standard_exponential(len(weights))
    while True:
        token = int(speed.argmax())
        if top_p >= 1:
            return token
        likelier = weights > weights[token]
        if not likelier.any() or (weights * likelier).sum() < top_p * weights.sum():
            return token
        speed *= likelier


def _scores(logits: Tensor, tokens: list[int], alternatives: int) -> list[Score]:
    logprobs = logits[: len(tokens)].log_softmax(-1)
    own = logprobs[range(len(tokens)), tokens].tolist()
    top_logprobs, top_ids = (part.tolist() for part in logprobs.topk(alternatives))
    return [
        Score(token, logprob, list(zip(ids, values, strict=True)))
        for token, logprob, ids, values in zip(tokens, own, top_ids, top_logprobs, strict=True)
    ]
