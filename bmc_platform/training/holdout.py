"""Set rows aside for validation: the same rows for every method and seed, and never half of a prompt."""

import hashlib
import math

import numpy as np
import pyarrow as pa

# Multiples of the golden ratio, modulo 1, cover the unit interval more evenly than random draws do,
# so even a few rows give the share that was asked for.
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

FEWEST_FOR_DEFAULT = 1000
DEFAULT_SHARE = 0.02
MOST_BY_DEFAULT = 500


def default_share(rows: int, rows_seen: int) -> float:
    """Nothing for a small file or a short run, where it would cost more than it tells."""
    if rows_seen < FEWEST_FOR_DEFAULT:
        return 0.0
    return min(DEFAULT_SHARE * rows_seen, MOST_BY_DEFAULT) / rows


def held_out(table: pa.Table, share: float) -> np.ndarray:
    """One flag for each example. All the examples of a prompt follow the first of them."""
    first_rows: dict[bytes, int] = {}
    deciding = [
        first_rows.setdefault(hashlib.sha256(prompt.tobytes()).digest(), row)
        for row, prompt in zip(table["row"].to_pylist(), _prompts(table), strict=True)
    ]
    return (np.array(deciding) + 1) * GOLDEN_RATIO % 1 < share


def _prompts(table: pa.Table) -> list[np.ndarray]:
    if "prompt_ids" in table.column_names:
        return list(table["prompt_ids"].to_numpy())
    conversations = zip(table["input_ids"].to_numpy(), table["trained"].to_numpy(), strict=True)
    return [ids[: trained.argmax()] for ids, trained in conversations]
