"""The functions that the task files name. They lead lm-eval to the code that `bmc eval` runs."""

import os
from pathlib import Path
from typing import Any

from evals import benchmarks
from evals.sources import Sources


def load(benchmark: str, data_dir: str | None = None, **_: Any) -> Any:
    """`data_dir` comes from lm-eval's --metadata."""
    from datasets import Dataset, DatasetDict

    cache = Path(os.environ.get("BMC_HOME") or "~/.bmc").expanduser() / "benchmarks"
    loaded = benchmarks.load(benchmark, Sources(cache, data_dir))
    rows = [{"prompt": item.prompt, "gold": item.gold, "scorer": loaded.scorer} for item in loaded.items]
    return DatasetDict(test=Dataset.from_list(rows))


def score(doc: dict[str, str], results: list[str]) -> dict[str, float]:
    verdict = benchmarks.CHECKERS[doc["scorer"]](results[0], doc["gold"], doc["prompt"])
    return {"exact_match": float(verdict.correct)}
