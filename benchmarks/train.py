"""DPO training on CPUs: `bmc train` against TRL, on the same model, token ids, precision and batches.

    python benchmarks/train.py DATA_FOLDER

DATA_FOLDER holds the public files named in train_data.py. Training time is the reference pass and the
steps. Command time adds start-up, loading and saving, which do not grow with the data.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import psutil
from train_data import FILES, write_sample

from bmc_platform import models
from bmc_platform.training.cpu import ALLOCATOR_ENVIRONMENT

BETA, LR = 0.05, 1e-6
DELTAS = (1.5, 2, 2.5, 3, 3.5)
# One pair at a time has the least padding, and the reference pass costs the same whenever it runs.
TRL_BEST = {
    "per_device_train_batch_size": 1,
    "pad_to_multiple_of": None,
    "gradient_checkpointing": False,
    "precompute_ref_log_probs": True,
}
PEERS = {
    "shipped": "TRL as shipped",
    "best": "TRL at its best",
    "borrowing": "TRL at its best, lent our matmul and allocator settings",
}


@dataclass
class Result:
    seconds: float
    losses: list[float]
    grad_norms: list[float]
    command_seconds: float
    memory_gib: float  # of all the command's processes together
    reference_seconds: float = 0.0


def measure(command: list, log: Path, environment: dict[str, str]) -> tuple[str, float, float]:
    """The command's output, its time, and the peak memory of its process tree."""
    start, peak = time.perf_counter(), 0
    with log.open("w") as errors, log.with_suffix(".out").open("w") as out:
        process = psutil.Popen(
            list(map(str, command)), stdout=out, stderr=errors, env=os.environ | environment
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                usage = [member.memory_info() for member in (process, *process.children(recursive=True))]
                peak = max(peak, sum(u.rss - u.shared for u in usage) + max(u.shared for u in usage))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.25)
    if process.returncode:
        sys.exit(f"{command} failed:\n{log.read_text()[-3000:]}")
    return log.with_suffix(".out").read_text(), time.perf_counter() - start, peak / 2**30


def run_ours(args: argparse.Namespace, sample: Path, cache: Path, *flags: object) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        command = [sys.executable, "-m", "bmc_platform", "train", "--json", "--no-shuffle", *flags]
        command += ["--data", sample / "pairs.jsonl", "--model", args.model, "--out", out, "--cache", cache]
        command += ["--batch-size", args.batch_size, "--beta", BETA, "--lr", LR, "--precision", "fp32"]
        command += ["--schedule", "constant", "--warmup", 0, "--validation-share", 0, "--token-samples", 0]
        environment = {"MLFLOW_TRACKING_URI": f"sqlite:///{sample.parent}/mlflow.db"}
        text, *usage = measure(command, Path(scratch, "log"), environment)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    reference = json.loads(text)["reference_seconds"]
    losses, norms, seconds = ([step[name] for step in steps] for name in ("loss", "grad_norm", "seconds"))
    return Result(reference + sum(seconds), losses, norms, *usage, reference)


def run_trl(args: argparse.Namespace, sample: Path, cache: Path, peer: str) -> Result:
    # As shipped, TRL takes 8 pairs at a time and cuts them at 1,024 tokens, which would be other work.
    config = {"per_device_train_batch_size": min(8, args.batch_size)} if peer == "shipped" else dict(TRL_BEST)
    config["gradient_accumulation_steps"] = args.batch_size // config["per_device_train_batch_size"]
    config |= {"beta": BETA, "learning_rate": LR, "max_length": None}
    with tempfile.TemporaryDirectory() as out:
        job = {"model": str(models.fetch(args.model)), "pairs": str(sample / "ids.jsonl"), "config": config}
        job |= {"out": out, "cache": str(cache), "borrow_tuning": peer == "borrowing"}
        Path(out, "job.json").write_text(json.dumps(job))
        command = [sys.executable, Path(__file__).with_name("train_trl.py"), Path(out, "job.json")]
        _, seconds, memory = measure(
            command, Path(out, "log"), ALLOCATOR_ENVIRONMENT if job["borrow_tuning"] else {}
        )
        result = json.loads(Path(out, "result.json").read_text())
    return Result(**result, command_seconds=seconds, memory_gib=memory)


def disagreement(ours: Result, peer: Result) -> float:
    pairs = zip(ours.losses + ours.grad_norms, peer.losses + peer.grad_norms, strict=True)
    return max(abs(mine - theirs) / abs(theirs) for mine, theirs in pairs)


def spread(values: list[float], unit: str = "×") -> str:
    middle = f"{median(values):.2f}{unit}"
    return f"{middle} ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else middle


def ratios(runs: dict[str, list[Result]], peer: str, field: str) -> list[float]:
    return [getattr(b, field) / getattr(a, field) for a, b in zip(runs["ours"], runs[peer], strict=True)]


def compare(args: argparse.Namespace, samples: dict[str, Path]) -> None:
    print(
        "| Data | Trainer | Pairs/s | Peak GiB | Our gain in training | As a command | Largest difference |"
    )
    print("| --- " * 7 + "|")
    results = {}
    for name, sample in samples.items():
        runs = results[name] = defaultdict(list)
        for repeat in range(args.repeats):
            runs["ours"].append(run_ours(args, sample, sample / f"ours-{repeat}", "--method", "dpo"))
            for peer in args.peers:
                runs[peer].append(run_trl(args, sample, sample / f"{peer}-{repeat}", peer))
        for trainer, own in runs.items():
            speed = median(args.steps * args.batch_size / run.seconds for run in own)
            cells = [
                name,
                PEERS.get(trainer, "bmc train"),
                f"{speed:.3f}",
                f"{max(r.memory_gib for r in own):.1f}",
            ]
            gap = max(map(disagreement, runs["ours"], own))
            against = [spread(ratios(runs, trainer, field)) for field in ("seconds", "command_seconds")]
            print("|", " | ".join(cells + ([""] * 3 if trainer == "ours" else [*against, f"{gap:.0e}"])), "|")
            if gap > 1e-2:
                sys.exit(f"The losses or gradient norms disagree: {runs['ours'][0]} and {own[0]}")
    for peer in args.peers:
        means = [
            spread(
                [
                    geometric_mean(x)
                    for x in zip(*(ratios(r, peer, field) for r in results.values()), strict=True)
                ]
            )
            for field in ("seconds", "command_seconds", "memory_gib")
        ]
        print(
            "\nGeometric mean over {}: {} in training, {} as a command, {} less memory.".format(
                PEERS[peer], *means
            )
        )


def sweep(args: argparse.Namespace, sample: Path) -> None:
    """TRL has no δ, so its sweep is five DPO runs. Both trainers reuse their cached reference."""
    ours, dpo, peer = [], [], []
    for number, delta in enumerate(DELTAS):
        ours.append(run_ours(args, sample, sample / "sweep", "--method", "dpo-bmc", "--delta", delta))
        if number < args.bmc_repeats:
            dpo.append(run_ours(args, sample, sample / "sweep", "--method", "dpo"))
        peer.append(run_trl(args, sample, sample / "trl-sweep", "best"))
    training, command = (
        sum(getattr(run, field) for run in peer) / sum(getattr(run, field) for run in ours)
        for field in ("seconds", "command_seconds")
    )
    print(f"\nFive values of δ on {sample.name}, over five runs of {PEERS['best']}: ", end="")
    print(f"{training:.2f}× in training, {command:.2f}× as commands.")
    if dpo:
        costs = [
            (a.seconds - a.reference_seconds) / (b.seconds - b.reference_seconds)
            for a, b in zip(ours, dpo, strict=False)
        ]
        print(f"DPO-BMC's steps take {spread(costs)} as long as DPO's.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--files", nargs="*", choices=FILES, default=list(FILES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch-size", type=int, choices=[1, 2, 4, 8, 16, 32, 64, 128], default=4)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--sweep", nargs="*", choices=FILES, default=["hh_harmless"], help="files to sweep δ on"
    )
    parser.add_argument(
        "--bmc-repeats", type=int, default=3, help="DPO runs to set beside the sweep's, up to 5"
    )
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        samples = {name: Path(scratch, name) for name in [*args.files, *args.sweep]}
        for name, folder in samples.items():
            folder.mkdir()
            write_sample(args.data, name, args.model, args.steps * args.batch_size, folder)
        print(
            f"{args.model}, float32, {os.cpu_count()} cores, {args.steps} steps of {args.batch_size} pairs\n"
        )
        if args.files:
            compare(args, {name: samples[name] for name in args.files})
        for name in args.sweep:
            sweep(args, samples[name])


if __name__ == "__main__":
    main()
