"""The tokenizer's own ids, with each distinct word encoded once. Most words of a data set are repeats."""

import re
from array import array
from itertools import chain, product
from typing import Any

from bmc_platform.data.rendering import each_encoded, encode

# Text is cut only before a space that follows a visible character.
WORD = re.compile(r"\s*+[^ ]*+(?:(?<=\s) ++[^ ]*+)*+")
CHARACTERS_REMEMBERED = 2_000_000
PROBE = "".join(f"{a}{b} {c}" for a, b, c in product("sA1.'中\u0301\n\t ", repeat=3))


class WordEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.by_word = splits_at_spaces(tokenizer)
        self.known: dict[str, bytes] = {}  # packed, so the garbage collector has nothing to walk
        self.characters = 0

    def encode(self, texts: list[str]) -> list[list[int]]:
        if not self.by_word:
            return encode(self.tokenizer, texts)
        if self.characters > CHARACTERS_REMEMBERED:
            self.known, self.characters = {}, 0
        cut = list(map(WORD.findall, texts))
        new = list(set(chain.from_iterable(cut)).difference(self.known))
        packed = [array("i", ids).tobytes() for ids in each_encoded(self.tokenizer, new)]
        self.known.update(zip(new, packed, strict=True))
        self.characters += sum(map(len, new))
        return [array("i", b"".join(map(self.known.__getitem__, words))).tolist() for words in cut]


def splits_at_spaces(tokenizer: Any) -> bool:
    """Whether the text is cut wherever WORD cuts it before the model sees it, as in byte-level BPE."""
    if not tokenizer.is_fast or not (cutter := tokenizer.backend_tokenizer.pre_tokenizer):
        return False
    normalizer = tokenizer.backend_tokenizer.normalizer
    if normalizer is not None and type(normalizer).__name__ != "NFC":
        return False
    added = tokenizer.added_tokens_decoder.values()
    if any(token.lstrip or token.rstrip or token.single_word or " " in token.content for token in added):
        return False
    by_word = [piece for word in WORD.findall(PROBE) for piece, _ in cutter.pre_tokenize_str(word)]
    return by_word == [piece for piece, _ in cutter.pre_tokenize_str(PROBE)]
