"""What the transformers engine is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "too_long", "error"]


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    max_tokens: int  # an answer also ends, with "length", where the context does
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None  # score each token of the answer, with this many alternatives
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


@dataclass(frozen=True)
class Score:
    """A token's log-probability under the model itself, before temperature, bias and penalties."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this position, best first


@dataclass(frozen=True)
class Result:
    text: str  # without the end-of-turn token or the stop string
    finish_reason: FinishReason
    prompt_tokens: int
    token_ids: list[int] = field(default_factory=list)  # all that were generated, with the one that stopped
    logprobs: list[Score] = field(default_factory=list)
    prompt_logprobs: list[Score] = field(default_factory=list)  # from the prompt's second token on
    error: str | None = None  # why, for "too_long" and "error"

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)
