"""tokens.jsonl: some pairs token by token, under the final model and the reference."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bmc_platform.training.dataset import HELD_OUT, Dataset

MOST, FEWEST = 64, 4
SEEN_FOR_EACH = 32  # so that scoring them costs about a hundredth of the training


def default_count(data: Dataset, seen: int) -> int:
    return MOST if len(data.validation) else max(FEWEST, min(MOST, seen // SEEN_FOR_EACH))


def rows(
    data: Dataset, scored: Mapping[int, tuple[np.ndarray, np.ndarray | None]], tokenizer: Any
) -> Iterator[dict[str, Any]]:
    for position, (log_probs, reference) in scored.items():
        (pair,) = data.table.slice(position, 1).to_pylist()
        row = {"row": pair["row"], "prompt": tokenizer.decode(pair["prompt_ids"]), "held_out": pair[HELD_OUT]}
        border = len(pair["chosen_ids"])
        for side, part in (("chosen", slice(border)), ("rejected", slice(border, None))):
            row[side] = {
                "tokens": token_texts(tokenizer, pair[f"{side}_ids"]),
                "diff": pair[f"{side}_diff"],
                "logp": log_probs[part].tolist(),
                "ref_logp": None if reference is None else reference[part].tolist(),
            }
        yield row


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """What each token adds to the text. A character that spans several tokens goes to the last of them."""
    texts, context, start = [], 0, 0
    for end in range(1, len(ids) + 1):
        # Decoded alone, a token can lose its leading space.
        before, after = (tokenizer.decode(ids[context:stop]) for stop in (start, end))
        if after.endswith("\N{REPLACEMENT CHARACTER}") and end < len(ids) and end - start < 8:
            texts.append("")
        else:
            texts.append(after[len(before) :])
            context, start = start, end
    return texts
