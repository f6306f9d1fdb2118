"""Wall time of each command as a user calls it, from starting the process to its exit.

    python benchmarks/commands.py DATA_FOLDER

The quickstart runs once, and its output is the input of the commands that need a run. The large inputs are
made from the same files.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median

from generate import read_lines
from prepare import write_pairs
from train_data import write_lines

from bmc_platform import models

MODEL, LARGER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
BMC = Path(sys.executable).with_name("bmc")
URL = "http://127.0.0.1:9/v1"  # a dry run calls nothing
PAIRS, MODELS, STEPS = 61_000, 40, 50_000


def timed(folder: Path, repeats: int, title: str, *words: object, program: object = BMC) -> None:
    """The word OUT stands for an output that is new each time."""
    seconds = []
    for repeat in range(repeats):
        command = [f"{title}-{repeat}" if word == "OUT" else str(word) for word in (program, *words)]
        environment = os.environ | {"BMC_HOME": f"{folder}/home"}
        started = time.perf_counter()
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        seconds.append(time.perf_counter() - started)
        if result.returncode:
            sys.exit(f"{title} failed:\n{result.stderr}")
    print(f"{title:<44}{median(seconds):7.2f} s  [{min(seconds):.2f}, {max(seconds):.2f}]", flush=True)


def half_right(solutions: list[str]) -> Iterable[dict]:
    """Every second question gets the solution of the one before it."""
    return ({"index": index, "response": solutions[index - index % 2]} for index in range(len(solutions)))


def small(data: Path, folder: Path, once: Callable, run: Callable) -> None:
    pairs = data / "preferences/ultrafeedback_flat.jsonl"
    once("run quickstart", "run", "quickstart")
    (bridged,) = folder.glob("runs/quickstart/stages/bridge-*.jsonl")
    two_steps = "train", "--data", bridged, "--model", MODEL, "--max-steps", 2
    once("train, two steps with checkpoints", *two_steps, "--checkpoint-every", 1, "--out", "trained")
    run("--help", "--help")
    run("train --help", "train", "--help")
    run("run quickstart --dry-run", "run", "quickstart", "--dry-run")
    paper = "editor=e", "judge=j", f"endpoint={URL}", f"judge_endpoint={URL}"
    run("run paper-llama3 --dry-run", "run", "paper-llama3", *paper, "--dry-run")
    run("bridge --dry-run", "bridge", "--data", pairs, "--editor", MODEL, "--out", "OUT", "--dry-run")
    run("run quickstart, all cached", "run", "quickstart")
    run("inspect", "inspect", "--data", pairs, "--model", MODEL)
    for name, field in (("gsm8k", "answer"), ("math", "solution")):
        solutions = [row[field] for row in read_lines(data / "benchmarks" / name / "test.jsonl")]
        answers = write_lines(folder / f"{name}.jsonl", half_right(solutions))
        scoring = "--benchmark", name, "--responses", answers, "--data-dir", data / "benchmarks"
        run(f"eval {name}", "eval", *scoring, "--out", "OUT")
    run("export", "export", "trained", "--out", "OUT")
    run("compare", "compare", "runs/quickstart")
    run("report", "report", "runs/quickstart")
    run("doctor", "doctor")
    for call in ("plan_job('quickstart')", "run_job('quickstart')"):
        run(f"Python: {call}", "-c", f"import bmc_platform; bmc_platform.{call}", program=sys.executable)


def large(data: Path, folder: Path, once: Callable, run: Callable) -> None:
    write_pairs(str(data / "preferences/ultrafeedback_flat.jsonl"), PAIRS, "messages", folder / "many.jsonl")
    many, planned = ("--data", "many.jsonl"), ("--out", "OUT", "--dry-run")
    run(f"train --dry-run, {PAIRS:,} pairs", "train", *many, "--model", MODEL, "--method", "dpo", *planned)
    run(f"bridge --dry-run, {PAIRS:,} pairs", "bridge", *many, "--editor", MODEL, *planned)
    once(f"inspect, {PAIRS:,} pairs", "inspect", *many, "--model", MODEL)
    benchmark = "--benchmark", "gsm8k", "--data-dir", data / "benchmarks"
    once(f"screen, {PAIRS:,} pairs", "screen", *many, *benchmark, "--out", "screened.txt")

    scores = [shutil.copytree(folder / "eval gsm8k-0", folder / f"model-{n}") for n in range(MODELS)]
    run(f"compare, {MODELS} models", "compare", *scores)
    metrics = folder / "trained/metrics.jsonl"
    first = read_lines(metrics)[0]
    write_lines(metrics, (first | {"step": step + 1} for step in range(STEPS)))
    run(f"report, {MODELS} models and {STEPS:,} steps", "report", "trained", *scores, "--out", "all.html")

    (bridged,) = folder.glob("runs/quickstart/stages/bridge-*.jsonl")
    two_steps = "train", "--data", bridged, "--model", LARGER_MODEL, "--max-steps", 2, "--batch-size", 1
    once("train 360M, two steps", *two_steps, "--out", "larger", "--cache", "OUT")
    once(
        "the same with two checkpoints",
        *two_steps,
        "--checkpoint-every",
        1,
        "--out",
        "saved",
        "--cache",
        "OUT",
    )
    run("export 360M", "export", "saved", "--out", "OUT")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for model in (MODEL, LARGER_MODEL):
        models.fetch(model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for inputs in (small, large):
            inputs(
                arguments.data, folder, partial(timed, folder, 1), partial(timed, folder, arguments.repeats)
            )


if __name__ == "__main__":
    main()
