"""What every engine is asked, and what it gives back."""

import re
import zlib
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Literal

REASONING_TOKENS = 8192
TEMPLATE_TOKENS = 100  # about the most that a chat template adds to a prompt
REASONING_START = re.compile(r"\s*(?:<(?:think|thinking|reasoning)>|\[THINK\])")
# The last is what is left of gpt-oss's channel marks once special tokens are dropped.
REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>|\[/THINK\]|assistantfinal")

# failed may pass. too_long and unfit are about the row itself. After fatal, no request can succeed.
Fault = Literal["failed", "too_long", "unfit", "fatal"]


@dataclass(frozen=True)
class Request:
    row: int
    messages: list[dict[str, Any]]
    expected_tokens: int  # about how long a good answer is
    tools: list[dict[str, Any]] | None = None
    prefix: str = ""  # the answer starts with this, and the model continues it
    least_tokens: int = 0  # of the default limit

    def token_limit(self, *, reasons: bool, prompt_tokens: int | None = None) -> int:
        """The default limit, which a good answer keeps well within and a loop soon meets.

        The prompt's true count, once known, shows a tokenizer that needs far more for this kind of text.
        """
        density = max(1, (prompt_tokens or 0) / (rough_prompt_tokens(self) + TEMPLATE_TOKENS))
        answer = max(int(2 * density * self.expected_tokens) + 128, self.least_tokens)
        return answer + REASONING_TOKENS * reasons

    def seed(self, base: int) -> int:
        """A seed of the row's own, so that a sample does not depend on the order of work."""
        return zlib.crc32(f"{base}:{self.row}".encode()) >> 1


@dataclass(frozen=True)
class Completion:
    row: int
    text: str = ""
    cut_off: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    fault: Fault | None = None  # where there is one there is no text, and `detail` says why
    detail: str = ""


Arrivals = Generator[list[Completion], None, None]


def rough_tokens(text: str) -> int:
    """A count that needs no tokenizer: four ASCII characters, or any one other, make about a token."""
    plain = len(text.encode("ascii", "ignore"))
    return -(-plain // 4) + len(text) - plain


def rough_prompt_tokens(request: Request) -> int:
    contents = (str(message.get("content") or "") for message in request.messages)
    return sum(rough_tokens(content) + 4 for content in contents) + rough_tokens(request.prefix)


def without_reasoning(text: str, keep: int = 0) -> str:
    """What follows a model's reasoning. The last `keep` reasoning blocks belong to the answer itself."""
    ends = list(REASONING_END.finditer(text))
    if len(ends) > keep:
        return text[ends[-keep - 1].end() :]
    return "" if REASONING_START.match(text) and not ends else text
