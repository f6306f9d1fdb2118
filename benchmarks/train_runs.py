"""One timed command: `bmc train`, or TRL with one of its sets of settings."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from train_data import timed_share

from bmc_platform import models
from bmc_platform.training.cpu import ALLOCATOR_ENVIRONMENT

BETA, LR = 0.05, 1e-6
# One pair at a time has the least padding, and the reference pass costs the same whenever it runs.
TRL_TUNED = {
    "per_device_train_batch_size": 1,
    "gradient_checkpointing": False,
    "precompute_ref_log_probs": True,
}
# The first was the fastest in the trials that docs/speed.md gives.
TRL_KERNELS = ("eager+compiled", "sdpa+compiled", "eager", "sdpa")
TRAINERS = {
    "ours": "bmc train",
    "shipped": "TRL as shipped",
    # Also given the settings of torch's matrix products and of malloc that our workers use.
    "best": "TRL at its best",
}


@dataclass
class Result:
    reference_seconds: float  # the timed pairs' share of the pass, by tokens
    step_seconds: list[float]
    losses: list[float]
    grad_norms: list[float]
    wall_seconds: float
    memory_gib: float  # of all the command's processes together
    kernels: str = ""

    @property
    def seconds(self) -> float:
        """The first step is a warm-up, in which gradients and optimiser state get their memory."""
        return self.reference_seconds + sum(self.step_seconds[1:])

    @property
    def command_seconds(self) -> float:
        """Without the warm-up, whose one long pair makes it dearer than its size for a trainer that pads."""
        return self.wall_seconds - self.step_seconds[0]


def run_ours(model: str, batch_size: int, sample: Path, cache: Path, *flags: object) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        command = [sys.executable, "-m", "bmc_platform", "train", "--json", "--no-shuffle"]
        command += ["--data", sample / "pairs.jsonl", "--model", model, "--out", out, "--cache", cache]
        command += ["--batch-size", batch_size, "--beta", BETA, "--lr", LR, "--precision", "fp32"]
        command += ["--schedule", "constant", "--warmup", 0, "--validation-share", 0, "--token-samples", 0]
        command += ["--compile", *flags]  # as it does by default on any of the whole files
        environment = {"MLFLOW_TRACKING_URI": f"sqlite:///{sample.parent}/mlflow.db"}
        text, *usage = _measure(command, Path(scratch, "log"), environment)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    curves = ([step[name] for step in steps] for name in ("seconds", "loss", "grad_norm"))
    return Result(json.loads(text)["reference_seconds"] * timed_share(sample, batch_size), *curves, *usage)


def run_trl(model: str, batch_size: int, sample: Path, cache: Path, peer: str, kernels: str) -> Result:
    # As shipped, TRL takes 8 pairs at a time and cuts them at 1,024 tokens, which would be other work.
    config = {"per_device_train_batch_size": min(8, batch_size)} if peer == "shipped" else dict(TRL_TUNED)
    config["gradient_accumulation_steps"] = batch_size // config["per_device_train_batch_size"]
    config |= {"beta": BETA, "learning_rate": LR, "max_length": None}
    with tempfile.TemporaryDirectory() as out:
        job = {"model": str(models.fetch(model)), "pairs": str(sample / "ids.jsonl"), "config": config}
        job |= {"out": out, "cache": str(cache), "fastest_matmul": peer == "best", "kernels": kernels}
        Path(out, "job.json").write_text(json.dumps(job))
        command = [sys.executable, Path(__file__).with_name("train_trl.py"), Path(out, "job.json")]
        environment = ALLOCATOR_ENVIRONMENT if peer == "best" else {}
        _, seconds, memory = _measure(command, Path(out, "log"), environment)
        result = json.loads(Path(out, "result.json").read_text())
    result["reference_seconds"] *= timed_share(sample, batch_size)
    return Result(**result, wall_seconds=seconds, memory_gib=memory, kernels=kernels)


def _measure(command: list, log: Path, environment: dict[str, str]) -> tuple[str, float, float]:
    """The command's output, its time, and the peak memory of its process tree."""
    start, peak, checked_at = time.perf_counter(), 0, 0
    with log.open("w") as errors, log.with_suffix(".out").open("w") as out:
        process = psutil.Popen(
            list(map(str, command)), stdout=out, stderr=errors, env=os.environ | environment
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                # PSS counts a shared page once. It is slow to read, so that waits until RSS has grown.
                if (resident := sum(member.memory_info().rss for member in tree)) > 1.01 * checked_at:
                    peak = max(peak, sum(member.memory_full_info().pss for member in tree))
                    checked_at = resident
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(1)
    if process.returncode:
        sys.exit(f"{command} failed:\n{log.read_text()[-3000:]}")
    return log.with_suffix(".out").read_text(), time.perf_counter() - start, peak / 2**30
