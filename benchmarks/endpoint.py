"""How busy `bmc bridge` keeps an endpoint with uneven latency, and whether its memory grows with the rows.

    python -m benchmarks.endpoint [--only busy|memory] [--scale 0.1]

The endpoint is on loopback and edits by rule. Memory is the peak proportional set size of the command and
every process that it starts, Ray's included. The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.bridging.server import MODEL, Call, by_rule, serving

CONCURRENCY = 64
WORDS_PER_RESPONSE = 150
MEAN_LATENCY, SPREAD = 0.8, 0.8  # in seconds, and of the latency's logarithm
STALL_SHARE, STALL_SECONDS = 0.01, 10.0
BUSY_ROWS, MEMORY_ROWS = 2_000, (6_000, 60_000)
LEAST_BUSY, MOST_GROWTH = 0.95, 0.10


@dataclass(frozen=True)
class Run:
    spans: list[tuple[float, float]]  # when the server worked on each request
    seconds: float
    peak_mib: float

    @property
    def busy(self) -> float:
        """The mean share of the allowed requests that the server held, from the first request to the last.

        After the last one no client could keep the slots full.
        """
        first, last = min(self.spans)[0], max(self.spans)[0]
        return sum(min(end, last) - start for start, end in self.spans) / (CONCURRENCY * (last - first))

    def __str__(self) -> str:
        rate = len(self.spans) / (max(self.spans)[0] - min(self.spans)[0])
        return (
            f"{len(self.spans):,} rows in {self.seconds:.0f} s, "
            f"{rate:,.0f} requests a second, peak memory {self.peak_mib:,.0f} MiB"
        )


def write_pairs(path: Path, rows: int) -> None:
    chance = random.Random(0)
    vocabulary = [f"w{number:04}" for number in range(5000)]
    with path.open("w") as file:
        for row in range(rows):
            chosen, rejected = (" ".join(chance.choices(vocabulary, k=WORDS_PER_RESPONSE)) for _ in range(2))
            pair = {"prompt": f"Row {row}?", "chosen": f"{chosen} right", "rejected": f"{rejected} wrong"}
            file.write(json.dumps(pair) + "\n")


def memory_mib(process: psutil.Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = member.memory_full_info()
                total += getattr(memory, "pss", memory.uss)
    return total / 2**20


def measure(rows: int, *, uneven: bool) -> Run:
    """Without `uneven` latency the server answers at once, which is the hardest case for memory."""
    chance = random.Random(0)
    spans: list[tuple[float, float]] = []

    async def answer(call: Call) -> str:
        if uneven:
            usual = chance.lognormvariate(math.log(MEAN_LATENCY) - SPREAD**2 / 2, SPREAD)
            await asyncio.sleep(STALL_SECONDS if chance.random() < STALL_SHARE else usual)
        spans.append((call.started, time.monotonic()))
        return await by_rule(call)

    with tempfile.TemporaryDirectory() as name, serving(answer, keep_calls=False) as server:
        folder = Path(name)
        write_pairs(folder / "pairs.jsonl", rows)
        command = [sys.executable, "-m", "bmc_platform", "bridge", "--json", "--address", "local"]
        command += ["--data", str(folder / "pairs.jsonl"), "--out", str(folder / "bridged.jsonl")]
        command += ["--editor", MODEL, "--endpoint", server.url, "--concurrency", str(CONCURRENCY)]
        private = os.environ | {"BMC_HOME": str(folder / "home"), "MLFLOW_TRACKING_URI": ""}
        started, peak = time.monotonic(), 0.0
        with tempfile.TemporaryFile() as result, psutil.Popen(command, stdout=result, env=private) as process:
            while process.poll() is None:
                peak = max(peak, memory_mib(process))
                time.sleep(1)
            seconds = time.monotonic() - started
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            result.seek(0)
            assert json.load(result)["statuses"] == {"accepted": rows} and len(spans) == rows
    return Run(spans, seconds, peak)


def stays_busy(scale: float) -> bool:
    run = measure(int(BUSY_ROWS * scale), uneven=True)
    print(f"Uneven latency: {run}")
    print(f"Busy: {run.busy:.1%} of {CONCURRENCY} slots (target: {LEAST_BUSY:.0%} or more)", flush=True)
    return run.busy >= LEAST_BUSY


def stays_flat(scale: float) -> bool:
    runs = []
    for rows in MEMORY_ROWS:
        runs.append(measure(int(rows * scale), uneven=False))
        print(f"No latency: {runs[-1]}", flush=True)
    growth = runs[-1].peak_mib / runs[0].peak_mib - 1
    print(f"Memory: {growth:+.1%} for ten times the rows (target: under {MOST_GROWTH:+.0%})")
    return growth < MOST_GROWTH


def main() -> None:
    checks = {"busy": stays_busy, "memory": stays_flat}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=checks)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every run's rows")
    options = parser.parse_args()
    met = [check(options.scale) for name, check in checks.items() if options.only in (None, name)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
