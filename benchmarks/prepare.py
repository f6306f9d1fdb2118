"""Time and peak memory of preparing pairs, against TRL's DPOTrainer on the same file.

    python benchmarks/prepare.py ultrafeedback.jsonl

The source is any file of pairs. Its last turns are repeated up to each size, and every text gets its own
number so that neither side can reuse a result.

TRL is tried with one process and with one for each core, until the single process has lost. On
strings it applies no template, which we always do. Each measurement has a fresh process and an empty cache.
It covers loading the tokenizer, reading the file and writing the tokens, but not imports. Peak memory
leaves out TRL's worker processes.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from bmc_platform import models
from bmc_platform.data.reading import read_pairs
from bmc_platform.data.records import Tally
from bmc_platform.data.settings import SourceSettings, TokenSettings
from bmc_platform.environment import stay_quiet

MAX_LENGTH = 2048
ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
ONE_PROCESS = "TRL, one process"
SHAPES = ("messages", "strings")
Work = Callable[[], int]  # gives the number of pairs
Side = Callable[[Path, str, Path], Work]


class Result(NamedTuple):
    pairs: int
    seconds: float
    cpu_seconds: float
    peak_mib: float


def write_pairs(source: str, count: int, shape: str, path: Path) -> None:
    pairs = cycle(read_pairs(SourceSettings(data=source), Tally()))
    with path.open("w") as file:
        for number, pair in zip(range(count), pairs, strict=False):
            texts = {part: f"{number}. {getattr(pair, part)[-1]['content']}" for part in ROLES}
            messages = {part: [{"role": ROLES[part], "content": text}] for part, text in texts.items()}
            print(json.dumps(texts if shape == "strings" else messages), file=file)


def ours(data: Path, model: str, scratch: Path) -> Work:
    from bmc_platform.data.prepare import prepare_pairs

    settings = TokenSettings(data=str(data), model=model, max_length=MAX_LENGTH)
    return lambda: prepare_pairs(settings, scratch / "pairs.arrow")["pairs"]


def trl(processes: int | None, data: Path, model: str, scratch: Path) -> Work:
    import datasets
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    datasets.disable_progress_bars()
    config = DPOConfig(
        str(scratch), max_length=MAX_LENGTH, dataset_num_proc=processes, use_cpu=True, bf16=False
    )

    def work() -> int:
        tokenizer = AutoTokenizer.from_pretrained(model)
        rows = datasets.Dataset.from_json(str(data), cache_dir=str(scratch))
        # The trainer's own step, which needs nothing of it but the tokenizer.
        trainer = SimpleNamespace(_tokenizer=tokenizer)
        return len(DPOTrainer._prepare_dataset(trainer, rows, tokenizer, config, "train"))

    return work


def measure(side: Side, data: Path, model: str) -> Result:
    from transformers import AutoTokenizer, logging

    logging.set_verbosity_error()
    AutoTokenizer.from_pretrained(model)  # the last of the lazy imports
    with tempfile.TemporaryDirectory() as scratch:
        work = side(data, model, Path(scratch))
        started, cpu_started = time.perf_counter(), sum(os.times()[:4])
        pairs = work()
        seconds, cpu_seconds = time.perf_counter() - started, sum(os.times()[:4]) - cpu_started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Result(pairs, seconds, cpu_seconds, peak / (2**20 if sys.platform == "darwin" else 2**10))


def measure_apart(side: Side, data: Path, model: str) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, side, data, model).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a file of pairs, such as UltraFeedback")
    parser.add_argument("--sizes", type=int, nargs="+", default=[6_100, 61_000])
    parser.add_argument("--shapes", choices=SHAPES, nargs="+", default=SHAPES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    stay_quiet()
    model, cores = str(models.fetch(arguments.model, weights=False)), os.cpu_count()
    print(f"{arguments.model}, {cores} cores\n")
    print(
        "| Shape | Rows | Side | Pairs out | Seconds | CPU seconds | Peak MiB | Speed against the best TRL |"
    )
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for shape in arguments.shapes:
        peers: dict[str, Side] = {
            ONE_PROCESS: partial(trl, None),
            f"TRL, {cores} processes": partial(trl, cores),
        }
        for size in sorted(arguments.sizes):
            with tempfile.TemporaryDirectory() as folder:
                write_pairs(arguments.source, size, shape, data := Path(folder) / "pairs.jsonl")
                sides = peers | {"bmc, with diffs": ours}
                results = {name: measure_apart(side, data, model) for name, side in sides.items()}
            best_seconds, best = min((results[name].seconds, name) for name in peers)
            for name, (pairs, seconds, cpu_seconds, peak) in results.items():
                figures = f"{seconds:.1f} | {cpu_seconds:.1f} | {peak:.0f} | {best_seconds / seconds:.2f}"
                print(f"| {shape} | {size:,} | {name} | {pairs:,} | {figures} |", flush=True)
            if best != ONE_PROCESS:  # more rows only favour more processes
                peers.pop(ONE_PROCESS, None)


if __name__ == "__main__":
    main()
