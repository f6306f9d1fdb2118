"""Generation on CPUs: `bmc bridge` against padded `generate`, and `bmc eval` against `lm_eval --model hf`.

    python benchmarks/generate.py DATA_FOLDER

DATA_FOLDER holds preferences/gsm8k_model_solutions.jsonl and benchmarks/gsm8k/. Both sides get the same
model, prompts and token limit, decode greedily in float32, and must write the same. The peer starts with all
rows in one batch, which is halved until that is slower, and its fastest then takes turns with us.
Generation time is a command's time less that of the same command on one row and one token.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from bmc_platform import models
from bmc_platform.bridging import instructions
from bmc_platform.bridging.asking import quoted
from bmc_platform.bridging.settings import BridgeSettings
from bmc_platform.data.reading import read_pairs
from bmc_platform.data.records import Tally
from bmc_platform.data.rendering import prompt_ids
from bmc_platform.data.templates import load_tokenizer
from evals import tasks

SOLUTIONS = "gsm8k_model_solutions.jsonl"
COLUMNS = {SOLUTIONS: {"prompt": "question", "chosen": "ground_truth", "rejected": "6b_finetuning.solution"}}
BMC = [sys.executable, "-m", "bmc_platform"]
# Runs a peer with float32 products sent to oneDNN, as ours are. transformers has no such setting.
LENDING = (
    "import runpy, sys; from bmc_platform.training.cpu import use_fastest_matmul; use_fastest_matmul(); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)
LEAST_AGREEMENT = 0.9  # two tokens that tie to within rounding send an answer another way
Outcome = tuple[float, Any]  # seconds, and what was written


def timed(command: list, scratch: str) -> tuple[float, str]:
    environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": f"{Path(scratch).parent}/datasets",
        "MLFLOW_TRACKING_URI": f"sqlite:///{Path(scratch).parent}/mlflow.db",
        "PYTHONPATH": str(Path(__file__).parent.absolute()),
    }
    start = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=scratch, env=os.environ | environment
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - start, done.stdout


def read_lines(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def peer(args: argparse.Namespace, module: str) -> list:
    return [sys.executable, *(["-c", LENDING] if args.lend_matmul else ["-m"]), module]


def our_bridge(args: argparse.Namespace, rows: int, max_tokens: int) -> Outcome:
    scratch = tempfile.mkdtemp(dir=args.scratch)
    flags = ["--data", args.data / "preferences" / args.pairs, "--editor", args.model, "--max-rows", rows]
    flags += [f"--columns={field}={column}" for field, column in COLUMNS.get(args.pairs, {}).items()]
    flags += ["--max-tokens", max_tokens, "--gpus", 0, "--min-accepted", 0]
    seconds, _ = timed([*BMC, "bridge", *flags, "--out", "bridged.jsonl"], scratch)
    return seconds, read_lines(Path(scratch, "bridged.jsonl"))


def padded_bridge(args: argparse.Namespace, batch: int, rows: int, max_tokens: int) -> Outcome:
    scratch = tempfile.mkdtemp(dir=args.scratch)
    data, columns = str(args.data / "preferences" / args.pairs), COLUMNS.get(args.pairs, {})
    settings = BridgeSettings(data=data, columns=columns, editor=args.model, max_rows=rows)
    by_task, tokenizer = instructions.for_editing(settings), load_tokenizer(args.model)
    prompts = {
        pair.row: prompt_ids(tokenizer, by_task[instructions.task_of(pair, settings)].messages(pair))
        for pair in read_pairs(settings, Tally())
    }
    Path(scratch, "prompts.json").write_text(json.dumps(prompts))
    command = [*peer(args, "generate_padded"), args.model, "prompts.json", batch, max_tokens]
    seconds, out = timed(command, scratch)
    return seconds, json.loads(out)


def same_edits(bridged: list[dict], replies: dict[str, str]) -> list[bool]:
    """A bridged row keeps an accepted edit whole, and both ends of a refused one."""
    return [
        row["chosen"][0]["content"] in replies[str(row["row"])]
        if row["status"] == "accepted"
        else row["status_detail"] == quoted(replies[str(row["row"])])
        for row in bridged
    ]


def our_eval(args: argparse.Namespace, rows: int, max_tokens: int) -> Outcome:
    scratch = tempfile.mkdtemp(dir=args.scratch)
    command = [*BMC, "eval", "--benchmark", "gsm8k", "--data-dir", args.data / "benchmarks", "--gpus", 0]
    command += ["--model", args.model, "--limit", rows, "--max-tokens", max_tokens, "--out", "scores"]
    seconds, _ = timed(command, scratch)
    return seconds, read_lines(Path(scratch, "scores", "gsm8k", "items.jsonl"))


def lm_eval(args: argparse.Namespace, batch: int, rows: int, max_tokens: int) -> Outcome:
    scratch = tempfile.mkdtemp(dir=args.scratch)
    command = [*peer(args, "lm_eval"), "--model", "hf", "--device", "cpu", "--batch_size", batch]
    command += ["--model_args", f"pretrained={args.model},dtype=float32", "--apply_chat_template"]
    command += ["--include_path", Path(tasks.__file__).parent, "--tasks", "bmc_gsm8k", "--limit", rows]
    command += ["--metadata", json.dumps({"data_dir": str(args.data / "benchmarks")})]
    command += ["--gen_kwargs", f"max_gen_toks={max_tokens}", "--log_samples", "--output_path", "scores"]
    seconds, _ = timed(command, scratch)
    samples = read_lines(next(Path(scratch).rglob("samples_*.jsonl")))
    return seconds, {sample["doc_id"]: sample["resps"][0][0] for sample in samples}


def same_responses(items: list[dict], responses: dict[int, str]) -> list[bool]:
    return [item["response"].strip() == responses[item["index"]].strip() for item in items]


class Contest(NamedTuple):
    names: list[str]
    ours: Callable[..., Outcome]
    theirs: Callable[..., Outcome]
    same: Callable[..., list[bool]]
    rows: int
    max_tokens: int


CONTESTS = {
    "bridge": Contest(["bmc bridge", "padded generate"], our_bridge, padded_bridge, same_edits, 16, 96),
    "eval": Contest(["bmc eval", "lm_eval --model hf"], our_eval, lm_eval, same_responses, 32, 128),
}


def spread(values: list[float], digits: int) -> str:
    ends = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):.{digits}f}{ends}"


def compare(args: argparse.Namespace, contest: Contest) -> bool:
    """Print the rows of one contest, and say whether its sides agreed."""
    names, ours, theirs, same, rows, max_tokens = contest
    size = (args.rows or rows, args.max_tokens or max_tokens)
    our_start, peer_start = ours(args, 1, 1)[0], theirs(args, 1, 1, 1)[0]
    seconds, written = ours(args, *size)
    our_times, peer_times, equal = [seconds], {}, {}
    batch = size[0]
    while batch:
        seconds, also_written = theirs(args, batch, *size)
        peer_times[batch], equal[batch] = [seconds], same(written, also_written)
        batch = batch // 2 if [seconds] == min(peer_times.values()) else 0
    best = min(peer_times, key=peer_times.get)
    for _ in range(args.repeats - 1):
        our_times.append(ours(args, *size)[0])
        peer_times[best].append(theirs(args, best, *size)[0])

    our_net = [seconds - our_start for seconds in our_times]
    label = f"{names[0]}, {size[0]} rows of up to {size[1]} tokens"
    print(f"| {label} | {spread(our_times, 1)} | {spread(our_net, 1)} | | | |")
    for batch, times in peer_times.items():
        net = [seconds - peer_start for seconds in times]
        cells = [f"{names[1]}, batch {batch}{' (best)' * (batch == best)}", spread(times, 1), spread(net, 1)]
        cells += [
            spread([a / b for a, b in product(*pair)], 2) for pair in ((times, our_times), (net, our_net))
        ]
        print("|", " | ".join(cells), f"| {sum(equal[batch])} of {len(equal[batch])} |", flush=True)
    return min(map(mean, equal.values())) >= LEAST_AGREEMENT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", default=SOLUTIONS, help="a file in preferences/")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", choices=CONTESTS)
    parser.add_argument("--lend-matmul", action="store_true", help="give the peers oneDNN too")
    args = parser.parse_args()
    args.model = str(models.fetch(args.model).absolute())
    print("Medians, with their ranges.\n")
    print("| | Command, s | Generation, s | Command, over ours | Generation, over ours | Equal answers |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as args.scratch:
        our_eval(args, 1, 1)  # creates MLflow's tables, and warms the file cache for both sides
        agreed = [compare(args, CONTESTS[name]) for name in ([args.only] if args.only else CONTESTS)]
    if not all(agreed):
        sys.exit("Two sides wrote different answers, so their times cannot be compared.")


if __name__ == "__main__":
    main()
