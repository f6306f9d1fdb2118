"""Wall time of each command as a user calls it, from starting the process to its exit.

    python benchmarks/commands.py DATA_FOLDER

The quickstart runs once, and its output is the input of the commands that need a run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from bmc_platform import models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BMC = str(Path(sys.executable).with_name("bmc"))
URL = "http://127.0.0.1:9/v1"  # a dry run calls nothing


def timed(title: str, command: list[str], folder: str, repeats: int) -> None:
    seconds = []
    for repeat in range(repeats):
        started = time.perf_counter()
        result = subprocess.run(
            [word.replace("OUT", f"{title}-{repeat}") for word in command],
            cwd=folder,
            env=os.environ | {"BMC_HOME": f"{folder}/home"},
            capture_output=True,
            text=True,
        )
        seconds.append(time.perf_counter() - started)
        if result.returncode:
            sys.exit(f"{title} failed:\n{result.stderr}")
    print(f"{title:<44}{median(seconds):7.2f} s  [{min(seconds):.2f}, {max(seconds):.2f}]", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    models.fetch(MODEL)
    pairs, benchmarks = arguments.data / "preferences/ultrafeedback_flat.jsonl", arguments.data / "benchmarks"
    with tempfile.TemporaryDirectory() as folder:
        answers = ({"index": index, "response": f"The answer is {index}."} for index in range(1319))
        Path(folder, "answers.jsonl").write_text("\n".join(map(json.dumps, answers)))
        timed("run quickstart", [BMC, "run", "quickstart"], folder, 1)
        (bridged,) = Path(folder).glob("runs/quickstart/stages/bridge-*.jsonl")
        train = ["--data", str(bridged), "--model", MODEL, "--max-steps", "2", "--checkpoint-every", "1"]
        timed("train, two steps with checkpoints", [BMC, "train", *train, "--out", "trained"], folder, 1)
        paper = [f"{name}={URL}" for name in ("endpoint", "judge_endpoint")]
        commands = {
            "--help": ["--help"],
            "train --help": ["train", "--help"],
            "run quickstart --dry-run": ["run", "quickstart", "--dry-run"],
            "run paper-llama3 --dry-run": ["run", "paper-llama3", "editor=e", "judge=j", *paper, "--dry-run"],
            "bridge --dry-run": ["bridge", "--data", pairs, "--editor", MODEL, "--out", "OUT", "--dry-run"],
            "run quickstart, all cached": ["run", "quickstart"],
            "inspect": ["inspect", "--data", pairs, "--model", MODEL],
            "eval --responses, all of GSM8k": [
                *("eval", "--benchmark", "gsm8k", "--responses", "answers.jsonl"),
                *("--data-dir", benchmarks, "--out", "OUT"),
            ],
            "export": ["export", "trained", "--out", "OUT"],
            "compare": ["compare", "runs/quickstart"],
            "report": ["report", "runs/quickstart"],
        }
        for title, words in commands.items():
            timed(title, [BMC, *map(str, words)], folder, arguments.repeats)
        for call in ("plan_job('quickstart')", "run_job('quickstart')"):
            program = f"import bmc_platform; bmc_platform.{call}"
            timed(f"Python: {call}", [sys.executable, "-c", program], folder, arguments.repeats)


if __name__ == "__main__":
    main()
