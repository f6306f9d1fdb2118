"""DPO training on CPUs: `bmc train` against TRL, on the same model, token ids, precision and batches.

    python benchmarks/train.py DATA_FOLDER

DATA_FOLDER holds the public files named in train_data.py. Training time is the reference pass and the
steps after one warm-up step. Command time adds start-up, loading and saving, none of which grows with the
data. A ratio is the median of its repeats, with their range.

On two cores it takes over an hour.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from statistics import fmean, geometric_mean, median, stdev

from train_data import FILES, write_sample
from train_runs import TRAINERS, TRL_KERNELS, Result, run_ours, run_trl

from bmc_platform.training.cpu import ALLOCATOR_ENVIRONMENT

DELTAS = (1.5, 2, 2.5, 3, 3.5)
TOLERANCE = 1e-2
GAINS = ("seconds", "command_seconds", "memory_gib")
COLUMNS = "Data", "Trainer", "Pairs/s", "Peak GiB", "Our gain in training", "As a command", "Differs by"
Runs = dict[str, list[Result]]


def run_in_turn(args: argparse.Namespace, sample: Path) -> Runs:
    runs: Runs = {trainer: [] for trainer in ("ours", *args.peers)}
    common = args.model, args.batch_size, sample
    for repeat in range(args.repeats):
        runs["ours"].append(run_ours(*common, sample / f"ours-{repeat}", "--method", "dpo"))
        for peer in args.peers:
            if peer == "shipped" and repeat >= args.shipped_repeats:
                continue
            kinds = ["sdpa"] if peer == "shipped" else args.kernels
            tries = [run_trl(*common, sample / f"{peer}-{kind}-{repeat}", peer, kind) for kind in kinds]
            runs[peer].append(min(tries, key=lambda run: run.seconds))
    return runs


def disagreement(ours: Result, peer: Result) -> float:
    pairs = zip(ours.losses + ours.grad_norms, peer.losses + peer.grad_norms, strict=True)
    return max(abs(mine - theirs) / abs(theirs) for mine, theirs in pairs)


def spread(values: list[float], digits: int = 2) -> str:
    middle, low, high = (f"{pick(values):.{digits}f}" for pick in (median, min, max))
    return f"{middle}× ({low} to {high})" if len(values) > 1 else f"{middle}×"


def ratios(runs: Runs, peer: str, field: str) -> list[float]:
    return [getattr(b, field) / getattr(a, field) for a, b in zip(runs["ours"], cycle(runs[peer]))]


def print_row(*cells: str) -> None:
    print("|", " | ".join([*cells, *[""] * (len(COLUMNS) - len(cells))]), "|")


def compare(args: argparse.Namespace, samples: list[Path]) -> None:
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    results = []
    for sample in samples:
        results.append(runs := run_in_turn(args, sample))
        print(sample.name, runs, file=sys.stderr)  # every step's time, loss and gradient norm
        for trainer, own in runs.items():
            speed = median(args.steps * args.batch_size / run.seconds for run in own)
            memory = max(run.memory_gib for run in own)
            gap = max(map(disagreement, runs["ours"], own))
            against = [*(spread(ratios(runs, trainer, field)) for field in GAINS[:2]), f"{gap:.0e}"]
            cells = sample.name, TRAINERS[trainer], f"{speed:.3f}", f"{memory:.1f}"
            print_row(*cells, *(against if trainer != "ours" else []))
            if gap > TOLERANCE:
                sys.exit(f"The losses or gradient norms disagree: {runs['ours'][0]} and {own[0]}")
    print()
    for peer in args.peers:
        by_repeat = (zip(*(ratios(runs, peer, field) for runs in results), strict=True) for field in GAINS)
        training, command, memory = (spread(list(map(geometric_mean, gains))) for gains in by_repeat)
        print(
            f"Geometric mean over {TRAINERS[peer]}: {training} in training, {command} as a command. "
            f"Its peak memory is {memory} ours."
        )


def sweep(args: argparse.Namespace, sample: Path) -> None:
    """TRL has no δ, so its sweep is five DPO runs. Both trainers reuse their cached reference."""
    ours, peer, common = [], [], (args.model, args.batch_size, sample)
    for delta in DELTAS:
        ours.append(run_ours(*common, sample / "sweep", "--method", "dpo-bmc", "--delta", delta))
        peer.append(run_trl(*common, sample / "trl-sweep", "best", args.kernels[0]))
    training, command = (
        sum(getattr(run, field) for run in peer) / sum(getattr(run, field) for run in ours)
        for field in GAINS[:2]
    )
    # What a user gets who does not keep the data set on disk, or who leaves the reference live.
    uncached = len(peer) * peer[0].reference_seconds + sum(sum(run.step_seconds[1:]) for run in peer)
    print(
        f"Five values of δ on {sample.name}, over five runs of {TRAINERS['best']}: {training:.2f}× in "
        f"training, {command:.2f}× as commands. Without TRL's cache of the reference, "
        f"{uncached / sum(run.seconds for run in ours):.2f}× in training."
    )


def compare_methods(args: argparse.Namespace, sample: Path) -> None:
    script = Path(__file__).with_name("train_methods.py")
    command = [sys.executable, script, args.model, sample / "all.arrow", str(args.turns)]
    output = subprocess.check_output(command, env=os.environ | ALLOCATOR_ENVIRONMENT)
    logs = [math.log(ratio) for ratio in json.loads(output)]
    mean, low, high = (math.exp(fmean(logs) + z * stdev(logs) / len(logs) ** 0.5) for z in (0, -1.96, 1.96))
    print(
        f"On {sample.name}, a DPO-BMC step takes {mean:.3f}× as long as a DPO step "
        f"(95% interval {low:.3f} to {high:.3f})."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--files", nargs="*", choices=FILES, default=list(FILES))
    add("--peers", nargs="*", choices=list(TRAINERS)[1:], default=["shipped", "best"])
    add("--batch-size", type=int, choices=[1, 2, 4, 8, 16, 32, 64, 128], default=8)
    add("--steps", type=int, default=2, help="timed steps")
    add("--repeats", type=int, default=2)
    add("--shipped-repeats", type=int, default=1, help="of TRL as shipped, which takes most of the time")
    add("--kernels", nargs="+", choices=TRL_KERNELS, default=TRL_KERNELS[:1], help="TRL's fastest one counts")
    add("--sweep", nargs="*", choices=FILES, default=["hh_harmless"], help="files to sweep δ on")
    add("--turns", type=int, default=40, help="of DPO-BMC against DPO, on the files of the sweep")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        samples = {name: Path(scratch, name) for name in [*args.files, *args.sweep]}
        for name, folder in samples.items():
            folder.mkdir()
            write_sample(args.data, name, args.model, args.batch_size, args.steps * args.batch_size, folder)
        print(f"{args.model}, float32, {os.cpu_count()} cores, {args.steps} × {args.batch_size} pairs\n")
        if args.files:
            compare(args, [samples[name] for name in args.files])
        for name in args.sweep:
            compare_methods(args, samples[name])
            sweep(args, samples[name])


if __name__ == "__main__":
    main()
