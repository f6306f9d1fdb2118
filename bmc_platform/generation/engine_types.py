"""What the transformers engine is asked, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from bmc_platform.errors import UserError

FinishReason = Literal["stop", "length", "too_long", "error"]
# A longer default would make vLLM reserve room that no request needs, or fail to start for lack of it.
DEFAULT_CONTEXT = 32_768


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


OnText = Callable[[str, list[Score]], None]  # is given each new part of an answer, with its scores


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


def context_length(config: Any, asked: int | None) -> int:
    """The most tokens of a prompt and its answer together."""
    own = getattr(config.get_text_config(), "max_position_embeddings", None)
    if asked and own and asked > own:
        raise UserError(f"context_length is {asked}, but the model holds {own} tokens. Lower it.")
    return asked or min(own or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def refusal(request: Request, max_length: int, vocabulary_size: int) -> Result | None:
    """The answer to a request that cannot run, or None."""
    length = len(request.prompt_ids)
    if length + min(request.max_tokens, 1) > max_length:
        why = f"The prompt has {length} tokens, which leaves no room in a context of {max_length}."
        return Result("", "too_long", length, error=why)
    if not length:
        why = "The prompt is empty."
    elif not all(0 <= token < vocabulary_size for token in (*request.prompt_ids, *request.logit_bias)):
        why = f"Token ids must be from 0 to {vocabulary_size - 1}."
    elif not (request.max_tokens >= 0 and request.temperature >= 0 and 0 <= request.top_p <= 1):
        why = "max_tokens and temperature cannot be negative, and top_p must be from 0 to 1."
    else:
        return None
    return Result("", "error", length, error=why)
