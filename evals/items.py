"""What a benchmark is made of."""

from dataclasses import dataclass, replace
from typing import Any, Self

Message = dict[str, Any]


@dataclass(frozen=True)
class Item:
    index: int  # the position in the benchmark's file
    prompt: str
    gold: str = ""
    solution: str = ""  # the data set's own working
    baseline: str | None = None  # the response to beat, where a judge decides
    earlier: tuple[Message, ...] = ()  # the turns before the prompt
    passages: tuple[str, ...] = ()  # what identifies the item in training data, if not the prompt

    @property
    def messages(self) -> list[Message]:
        return [*self.earlier, {"role": "user", "content": self.prompt}]


@dataclass(frozen=True)
class Benchmark:
    name: str
    items: list[Item]
    total: int  # the items that the whole benchmark has
    scorer: str
    max_tokens: int
    temperature: float = 0.0
    stop: tuple[str, ...] = ()
    opening: str | None = None  # the words that every answer starts with
    official: bool | None = None  # whether the files are the pinned ones; None for a user's own
    set_aside: tuple[int, ...] = ()  # the positions of a user's rows that are no items

    def adjusted(self, limit: int | None, max_tokens: int | None) -> Self:
        return replace(self, items=self.items[:limit], max_tokens=max_tokens or self.max_tokens)
