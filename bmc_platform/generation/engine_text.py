"""From tokens to text as they come, ending at a stop string."""

from collections.abc import Sequence
from typing import Any

# A token's spelling depends on those before it: SentencePiece drops a space at the start of a text.
CONTEXT_TOKENS = 4
# A character can span tokens, but bytes that stay invalid for this long never become one.
MOST_PENDING_TOKENS = 32


class TextStream:
    def __init__(self, tokenizer: Any, before: Sequence[int] = (), stops: Sequence[str] = ()) -> None:
        self.text = ""
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, [stop for stop in stops if stop]
        self._longest_stop = max(map(len, self._stops), default=0)
        self._context = list(before[-CONTEXT_TOKENS:])
        # After the tail of a character, SentencePiece would spoil every byte that follows.
        while self._context and self._spell(self._context).startswith("\ufffd"):
            del self._context[0]
        self._pending: list[int] = []
        self._taken = 0

    def add(self, token: int) -> None:
        self._pending.append(token)
        self._decode(final=len(self._pending) >= MOST_PENDING_TOKENS)

    def finish(self) -> None:
        self._decode(final=True)

    def take(self, final: bool = False) -> str:
        """The text since the last call, less an ending that may yet turn out to be a stop string."""
        end = len(self.text)
        if not final:
            starts = range(max(self._taken, end - self._longest_stop + 1), end)
            end = next((at for at in starts if any(s.startswith(self.text[at:]) for s in self._stops)), end)
        new, self._taken = self.text[self._taken : end], end
        return new

    def _spell(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _decode(self, final: bool) -> None:
        if self.stopped or not self._pending:
            return
        known, whole = self._spell(self._context), self._spell(self._context + self._pending)
        if whole.endswith("\ufffd") and not final:
            return
        new = whole[len(known) :] if whole.startswith(known) else whole[len(known.rstrip("\ufffd")) :]
        self._context, self._pending = self._pending if new else self._context, []
        unchecked = max(0, len(self.text) - self._longest_stop + 1)
        self.text += new
        if found := [at for stop in self._stops if (at := self.text.find(stop, unchecked)) >= 0]:
            self.text, self.stopped = self.text[: min(found)], True
