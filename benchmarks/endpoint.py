"""How busy `bmc bridge` keeps an endpoint with uneven latency, and whether its memory grows with the rows.

    python -m benchmarks.endpoint [--scale 0.1]

The endpoint is on loopback and edits by rule. Memory is the peak proportional set size of the command and
every process that it starts, Ray's included.
"""

import argparse
import asyncio
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.bridging.server import MODEL, Call, by_rule, serving

CONCURRENCY = 64
WORDS_PER_RESPONSE = 150
SPREAD = 0.8  # of the logarithm of the latency
STALL_SHARE, STALL_SECONDS = 0.01, 10.0
# (rows, mean seconds for an answer). The first run is for the busy share, and the others are for memory.
RUNS = [(2_000, 0.8), (6_000, 0.0), (60_000, 0.0)]


def write_pairs(path: Path, rows: int) -> None:
    chance = random.Random(0)
    vocabulary = [f"w{number:04}" for number in range(5000)]
    with path.open("w") as file:
        for row in range(rows):
            chosen, rejected = (" ".join(chance.choices(vocabulary, k=WORDS_PER_RESPONSE)) for _ in range(2))
            pair = {
                "prompt": f"Question {row}?",
                "chosen": f"{chosen} right",
                "rejected": f"{rejected} wrong",
            }
            file.write(json.dumps(pair) + "\n")


def memory_mib(process: psutil.Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = member.memory_full_info()
                total += getattr(memory, "pss", memory.uss)
    return total / 2**20


def busy_share(spans: list[tuple[float, float]], until: float) -> float:
    """Of the allowed requests, the mean share that the server was working on, from the first request on."""
    first = min(start for start, _ in spans)
    return sum(min(end, until) - start for start, end in spans) / (CONCURRENCY * (until - first))


def measure(rows: int, latency: float) -> list[str]:
    chance = random.Random(0)
    spans: list[tuple[float, float]] = []

    async def answer(call: Call) -> str:
        if latency:
            usual = chance.lognormvariate(math.log(latency) - SPREAD**2 / 2, SPREAD)
            await asyncio.sleep(STALL_SECONDS if chance.random() < STALL_SHARE else usual)
        spans.append((call.started, time.monotonic()))
        return await by_rule(call)

    with tempfile.TemporaryDirectory() as folder, serving(answer, keep_calls=False) as server:
        data, out = Path(folder) / "pairs.jsonl", Path(folder) / "bridged.jsonl"
        write_pairs(data, rows)
        command = [sys.executable, "-m", "bmc_platform", "bridge", "--data", str(data), "--out", str(out)]
        command += ["--editor", MODEL, "--endpoint", server.url, "--concurrency", str(CONCURRENCY), "--json"]
        started, peak = time.monotonic(), 0.0
        with tempfile.TemporaryFile() as result, psutil.Popen(command, stdout=result) as process:
            while process.poll() is None:
                peak = max(peak, memory_mib(process))
                time.sleep(1)
            seconds = time.monotonic() - started
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            result.seek(0)
            assert json.load(result)["statuses"] == {"accepted": rows} and len(spans) == rows

    first, last = min(start for start, _ in spans), max(start for start, _ in spans)
    # Once the last row has been asked for, no client could keep the slots full.
    busy = f"{busy_share(spans, last):.1%}" if latency else "-"
    rate = f"{rows / (last - first):,.0f}"
    return [f"{rows:,}", f"{latency:g} s", busy, rate, f"{seconds:.0f}", f"{peak:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every run's rows")
    scale = parser.parse_args().scale
    print("| Rows | Mean latency | Slots busy | Requests a second | Seconds in all | Peak MiB |")
    print("| --- " * 6 + "|")
    for rows, latency in RUNS:
        print(f"| {' | '.join(measure(int(rows * scale), latency))} |", flush=True)


if __name__ == "__main__":
    main()
