"""The tokenizer's own ids for a large data set, through tiktoken wherever that is certain to give the same.

Encoding is most of the cost of preparing data, and tiktoken does it several times faster.
"""

import json
import unicodedata
from functools import cached_property
from itertools import compress, permutations
from typing import Any

from bmc_platform.data.rendering import encode

CHARACTERS_BEFORE_SWITCH = 1_000_000  # less than this does not repay checking the vocabulary
LONGEST_TEXT = 30_000  # tiktoken's regular expressions can run out of stack on a very long run
SEPARATOR = "\0"
CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
GPT2_PATTERN = CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Llama 3's and Qwen's. Both libraries read these alike, and they leave no character unmatched.
KNOWN_PATTERNS = [
    rf"(?i:{CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]
# A byte-level vocabulary spells each unprintable byte as a character from U+0100 on.
UNPRINTABLE_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))


class BulkEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.characters = 0

    @cached_property
    def twin(self) -> Any:
        return tiktoken_twin(self.tokenizer.backend_tokenizer) if self.tokenizer.is_fast else None

    @cached_property
    def unknown_bytes(self) -> bytes:
        known = {value for value in self.twin.token_byte_values() if len(value) == 1}
        return SEPARATOR.encode() + bytes(byte for byte in range(256) if bytes([byte]) not in known)

    def encode(self, texts: list[str]) -> list[list[int]]:
        self.characters += sum(map(len, texts))
        if self.characters < CHARACTERS_BEFORE_SWITCH or not self.twin:
            return encode(self.tokenizer, texts)
        are_plain = list(map(self._is_plain, texts))
        others = [text for text, is_plain in zip(texts, are_plain, strict=True) if not is_plain]
        other_ids = iter(encode(self.tokenizer, others) if others else [])
        # One call, because after each the thread must wait for the interpreter's lock.
        joined = SEPARATOR.join([*compress(texts, are_plain), ""])
        ids = self.twin.encode_to_numpy(joined, allowed_special="all")
        ends = (ids == self.twin.max_token_value).nonzero()[0].tolist()
        plain_ids = (ids[before + 1 : end].tolist() for before, end in zip([-1, *ends], ends, strict=False))
        return [next(plain_ids if is_plain else other_ids) for is_plain in are_plain]

    def _is_plain(self, text: str) -> bool:
        """The libraries may disagree on a byte that has no token, or a character newer than their tables."""
        written = text.encode()
        if len(text) > LONGEST_TEXT or len(written.translate(None, self.unknown_bytes)) < len(written):
            return False
        return text.isascii() or (
            unicodedata.is_normalized("NFC", text) and "Cn" not in map(unicodedata.category, set(text))
        )


def tiktoken_twin(backend: Any) -> Any:
    """A tiktoken encoding that splits and merges as this byte-level BPE does, or None."""
    import tiktoken

    description = json.loads(backend.to_str())
    model, added = description["model"], description["added_tokens"]
    pattern = _pattern(description["pre_tokenizer"])
    if (
        not pattern
        or description["normalizer"] not in (None, {"type": "NFC"})
        or backend.encode_special_tokens
    ):
        return None
    if model["type"] != "BPE":
        return None
    special = {token["content"]: token["id"] for token in added}
    vocabulary = {token: number for token, number in model["vocab"].items() if token not in special}
    if not (_are_found_literally(added) and _merges_by_id(model, vocabulary)):
        return None
    ranks = {token.translate(UNPRINTABLE_BYTES).encode("latin-1"): rank for token, rank in vocabulary.items()}
    special[SEPARATOR] = max([*special.values(), *ranks.values()]) + 1
    return tiktoken.Encoding("twin", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)


def _pattern(pre_tokenizer: dict[str, Any] | None) -> str | None:
    match (pre_tokenizer or {}).get("pretokenizers", [pre_tokenizer]):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return GPT2_PATTERN
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if pattern in KNOWN_PATTERNS:
            return pattern
    return None


def _are_found_literally(added: list[dict[str, Any]]) -> bool:
    """No added token takes the space around it, or competes with another."""
    return not (
        any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in added)
        or len({token["normalized"] for token in added}) > 1
        or any(a in b for a, b in permutations([SEPARATOR, *(token["content"] for token in added)], 2))
    )


def _merges_by_id(model: dict[str, Any], vocabulary: dict[str, int]) -> bool:
    """tiktoken has no list of merges. It joins any two neighbours that spell a token, the lowest id first."""
    from tokenizers.models import BPE

    options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    if any(map(model.get, options)):
        return False
    made = [vocabulary.get(left + right, -1) for left, right in model["merges"]]
    alphabet = {*map(chr, range(33, 256)), *map(chr, UNPRINTABLE_BYTES)}
    if -1 in made or made != sorted(made) or not alphabet.issuperset("".join(vocabulary)):
        return False
    # Neighbours that the list would not join arise only if the token's own text ends up as those two.
    # tiktoken also takes a word that is a token whole, which a tokenizer does if it has `ignore_merges`.
    merging = BPE(model["vocab"], list(map(tuple, model["merges"])))
    lengths = {len(merging.tokenize(token)) for token in vocabulary}
    return 2 not in lengths if model["ignore_merges"] else lengths == {1}
