"""Which tokens of two responses a minimal Levenshtein alignment leaves unmatched."""

import re
from collections.abc import Hashable, Sequence

import Levenshtein

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"\s*(?:[^\W{UNSPACED}]+|\S)|\s+")


def align(chosen_ids: Sequence[int], rejected_ids: Sequence[int]) -> tuple[bytearray, bytearray, float]:
    """Each response's 0/1 diff mask and the normalised edit distance, from one alignment."""
    chosen, rejected = bytearray(len(chosen_ids)), bytearray(len(rejected_ids))
    operations = Levenshtein.editops(rejected_ids, chosen_ids)
    for operation, in_rejected, in_chosen in operations:
        if operation != "delete":
            chosen[in_chosen] = 1
        if operation != "insert":
            rejected[in_rejected] = 1
    return chosen, rejected, len(operations) / max(len(chosen), len(rejected), 1)


def token_diff(chosen_ids: Sequence[int], rejected_ids: Sequence[int]) -> tuple[list[int], list[int]]:
    """1 for a token inserted or substituted in the winner, and deleted or substituted in the loser."""
    chosen, rejected, _ = align(chosen_ids, rejected_ids)
    return list(chosen), list(rejected)


def edit_distance(a: Sequence[Hashable], b: Sequence[Hashable]) -> float:
    """The Levenshtein distance over the longer length."""
    return Levenshtein.distance(a, b) / max(len(a), len(b), 1)


def marked_words(before: str, after: str) -> list[list[str]]:
    """An edit as [operation, text] runs, where the operation is "same", "removed" or "added"."""
    old, new = WORD.findall(before), WORD.findall(after)
    runs: list[list[str]] = []
    removed = added = ""
    for operation, start, end, new_start, new_end in [*Levenshtein.opcodes(old, new), ("equal", 0, 0, 0, 0)]:
        if operation == "equal":
            runs += [["removed", removed], ["added", added], ["same", "".join(old[start:end])]]
            removed = added = ""
        else:
            removed += "".join(old[start:end])
            added += "".join(new[new_start:new_end])
    return [run for run in runs if run[1]]
