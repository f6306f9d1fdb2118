"""A small, representative sample of each public preference file, as text for us and token ids for TRL."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from bmc_platform.data.prepare import prepare_pairs
from bmc_platform.data.reading import read_pairs
from bmc_platform.data.records import Tally
from bmc_platform.data.settings import TokenSettings
from bmc_platform.training.dataset import read_table

ID_COLUMNS = ["prompt_ids", "chosen_ids", "rejected_ids"]


def gsm8k_pairs(path: Path) -> Iterator[dict]:
    """The human solution against the first wrong one of a model."""
    for row in map(json.loads, path.read_text().splitlines()):
        wrong = [v["solution"] for v in row.values() if isinstance(v, dict) and not v["is_correct"]]
        if wrong:
            yield {"prompt": row["question"], "chosen": row["ground_truth"], "rejected": wrong[0]}


def qa_feedback_pairs(path: Path) -> Iterator[dict]:
    """A corrected answer against the original, after the passages and the question."""
    for row in json.loads(path.read_text()):
        passages = "\n\n".join(" ".join(passage) for passage in row["passages"])
        chosen = row["feedback"]["corrected-prediction"]
        yield {
            "prompt": f"{passages}\n\n{row['question']}",
            "chosen": chosen,
            "rejected": row["prediction 1"],
        }


FILES = {
    "ultrafeedback_flat": ("ultrafeedback_flat.jsonl", None),
    "hh_harmless": ("hh_harmless.jsonl.gz", None),
    "gsm8k_model_solutions": ("gsm8k_model_solutions.jsonl", gsm8k_pairs),
    "edits_qa_feedback": ("edits_qa_feedback.json", qa_feedback_pairs),
}


def write_lines(path: Path, rows: Iterable[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def size(row: dict) -> int:
    return sum(len(row[column]) for column in ID_COLUMNS)


def timed_share(folder: Path, warm_up: int) -> float:
    """The part of a sample's tokens that comes after the warm-up."""
    sizes = [size(json.loads(line)) for line in (folder / "ids.jsonl").read_text().splitlines()]
    return sum(sizes[warm_up:]) / sum(sizes)


def write_sample(data: Path, name: str, model: str, warm_up: int, count: int, folder: Path) -> None:
    """`pairs.jsonl` and `ids.jsonl`: pairs to warm up on, and then `count` pairs at evenly spaced quantiles
    of length, shuffled. The warm-up has the shortest pairs, and a long one to touch the memory that the
    others will need."""
    file, convert = FILES[name]
    source = write_lines(folder / "all.jsonl", convert(data / file)) if convert else data / file
    settings = TokenSettings(data=str(source), model=model)
    prepare_pairs(settings, folder / "all.arrow", source="original", distance_split=None)
    rows = read_table(folder / "all.arrow").to_pylist()
    rows.sort(key=size)
    timed = [int((rank + 0.5) * len(rows) / count) for rank in np.random.default_rng(0).permutation(count)]
    sample = [rows[index] for index in (min(max(timed) + 1, len(rows) - 1), *range(warm_up - 1), *timed)]
    write_lines(folder / "ids.jsonl", ({column: row[column] for column in ID_COLUMNS} for row in sample))
    by_row = {pair.row: pair for pair in read_pairs(settings, Tally())}
    # Each pair stands as its own bridged form, so that DPO and DPO-BMC are timed on the same tokens.
    pairs = (by_row[row["row"]] for row in sample)
    stored = (replace(p, original_chosen=p.chosen, original_rejected=p.rejected).stored() for p in pairs)
    write_lines(folder / "pairs.jsonl", stored)
