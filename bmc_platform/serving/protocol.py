"""The requests that the server accepts, its limits, and its errors in OpenAI's format."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

MOST_BODY_BYTES = 4 * 2**20
MOST_MESSAGES = 1024
MOST_CHOICES = 256  # prompts times n
MOST_STOPS, LONGEST_STOP = 32, 256
MOST_TOP_LOGPROBS = 20
MOST_SCORES = 2**20  # log-probabilities in one reply, which is built in memory
MOST_WAITING = 1024  # requests for one model that no worker has taken yet

# Clients send these to say that they do not want the feature.
NEUTRAL = {
    "best_of": 1,
    "store": False,
    "response_format": {"type": "text"},
    "tools": [],
    "tool_choice": "none",
}
MESSAGE_KEYS = ("role", "content", "name", "reasoning_content", "reasoning", "tool_calls", "tool_call_id")

Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Ids = Annotated[list[int], Field(fail_fast=True)]
Bias = Annotated[float, Field(ge=-100, le=100)]


@dataclass
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def __reduce__(self) -> tuple:
        return ApiError, (self.status, self.message, self.code, self.param)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def _refuse_unknown(keys: Iterable[str], known: Collection[str], within: str = "") -> None:
    for key in keys:
        if key not in known:
            message = f"'{within}{key[:80]}' is not supported. These are: {', '.join(known)}."
            raise ApiError(400, message, "unsupported_parameter", within + key[:80])


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(_Strict):
    """What chat completions and completions share."""

    is_chat: ClassVar[bool]

    model: str
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63 - MOST_CHOICES)
    stop: list[Stop] = Field([], max_length=MOST_STOPS, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], Bias] = Field({}, max_length=1024)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    user: str | None = None  # a label for the caller's own records, which asks for nothing

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _stream_options_need_a_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream to be true")
        return self

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> Self:
        try:
            given = from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        given = {key: value for key, value in given.items() if value not in (None, NEUTRAL.get(key))}
        _refuse_unknown(given, cls.model_fields)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            path = problem["loc"][: 2 if problem["loc"][:1] == ("stream_options",) else 1]
            param = ".".join(map(str, path))[:80] or None
            reason = problem["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param}: {reason}." if param else f"{reason}.", param=param) from None


class ChatBody(Body):
    is_chat = True

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)
    # vLLM's names for opening the answer with given words.
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for message in self.messages:
            # A reply that is sent back as it came has empty fields, which ask for nothing.
            _refuse_unknown((key for key, value in message.items() if value), MESSAGE_KEYS, "messages.")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("give max_tokens or max_completion_tokens, not both")
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError("add_generation_prompt must be the opposite of continue_final_message")
        opened = len(self.messages) > 1 and self.messages[-1].get("role") == "assistant"
        if self.continue_final_message and not opened:
            raise ValueError(
                "continue_final_message needs a prompt, and the last message to be the assistant's"
            )
        return self


class CompletionBody(Body):
    is_chat = False

    prompt: list[str | Ids] = Field(min_length=1, max_length=MOST_CHOICES, fail_fast=True)
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_or_several(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if several else [prompt]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.prompt) * self.n > MOST_CHOICES:
            raise ValueError(f"one request may ask for {MOST_CHOICES} completions at most")
        if self.stream and self.echo and self.logprobs is not None:
            raise ValueError("the prompt's log-probabilities cannot be streamed: leave out stream")
        return self
