"""Time and peak memory of preparing pairs, against TRL's DPOTrainer on the same file.

    python benchmarks/prepare.py ultrafeedback.jsonl

The source is any file of pairs. Its rows are repeated up to each size, and every text gets its own
number so that neither side can reuse a result. Each measurement has a fresh process and a fresh
`datasets` cache, and covers loading the tokenizer, reading the file and writing the tokens, but not imports.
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
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

from bmc_platform import models
from bmc_platform.data.reading import read_pairs
from bmc_platform.data.records import Message, Tally
from bmc_platform.data.settings import SourceSettings, TokenSettings
from bmc_platform.environment import stay_quiet

MAX_LENGTH = 2048
Work = Callable[[], int]  # gives the number of pairs


def write_pairs(source: str, count: int, path: Path, as_strings: bool) -> None:
    def numbered(messages: list[Message], number: int) -> list[Message] | str:
        turns = [message | {"content": f"{number}. {message['content']}"} for message in messages]
        return turns[-1]["content"] if as_strings else turns

    pairs = read_pairs(SourceSettings(data=source), Tally())
    with path.open("w") as file:
        for number, pair in zip(range(count), cycle(pairs), strict=False):
            row = {part: numbered(getattr(pair, part), number) for part in ("prompt", "chosen", "rejected")}
            print(json.dumps(row), file=file)


def ours(data: Path, model: str, scratch: Path) -> Work:
    from bmc_platform.data.prepare import prepare_pairs

    settings = TokenSettings(data=str(data), model=model, max_length=MAX_LENGTH)
    return lambda: prepare_pairs(settings, scratch / "pairs.arrow")["pairs"]


def trl(data: Path, model: str, scratch: Path) -> Work:
    import datasets
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    datasets.disable_progress_bars()
    config = DPOConfig(str(scratch), max_length=MAX_LENGTH, use_cpu=True, bf16=False)

    def work() -> int:
        tokenizer = AutoTokenizer.from_pretrained(model)
        rows = datasets.Dataset.from_json(str(data), cache_dir=str(scratch))
        # The trainer's own step, which needs nothing of it but the tokenizer.
        trainer = SimpleNamespace(_tokenizer=tokenizer)
        return len(DPOTrainer._prepare_dataset(trainer, rows, tokenizer, config, "train"))

    return work


def measure(
    side: Callable[[Path, str, Path], Work], data: Path, model: str
) -> tuple[int, float, float, float]:
    """Pairs, seconds, CPU seconds and peak MiB."""
    from transformers import AutoTokenizer, logging

    logging.set_verbosity_error()
    AutoTokenizer.from_pretrained(model)  # the last of the lazy imports
    with tempfile.TemporaryDirectory() as scratch:
        work = side(data, model, Path(scratch))
        started, cpu_started = time.perf_counter(), time.process_time()
        pairs = work()
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return pairs, seconds, cpu_seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a file of pairs, such as UltraFeedback")
    parser.add_argument("--sizes", type=int, nargs="+", default=[6_100, 61_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--strings", action="store_true", help="plain strings, on which TRL skips the template"
    )
    arguments = parser.parse_args()
    stay_quiet()
    model = str(models.fetch(arguments.model, weights=False))
    print(f"{arguments.model}, {os.cpu_count()} cores\n")
    print("| Rows | Side | Pairs out | Seconds | CPU seconds | Peak MiB | Speed-up |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder) / "pairs.jsonl"
            write_pairs(arguments.source, size, data, arguments.strings)
            baseline = 0.0
            for name, side in (("TRL", trl), ("bmc, with diffs", ours)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    pairs, seconds, cpu_seconds, peak = process.submit(measure, side, data, model).result()
                baseline = baseline or seconds
                figures = f"{seconds:.1f} | {cpu_seconds:.1f} | {peak:.0f} | {baseline / seconds:.2f}"
                print(f"| {size:,} | {name} | {pairs:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
