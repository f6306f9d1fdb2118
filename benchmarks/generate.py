"""Generation on CPUs: `bmc bridge` against padded `generate`, and `bmc eval` against `lm_eval --model hf`.

    python benchmarks/generate.py DATA_FOLDER

DATA_FOLDER holds preferences/gsm8k_model_solutions.jsonl and benchmarks/gsm8k/. Both sides get the same
model, prompts and token limit, decode greedily in float32, and must write the same. Generation time is a
command's time less that of the same command on one row and one token.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bmc_platform import models
from bmc_platform.bridging import instructions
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
Run = Callable[[int, int], tuple[float, object]]  # (rows, token limit) -> (seconds, what was written)


def timed(command: list, scratch: str) -> tuple[float, str]:
    environment = {
        "HF_HUB_OFFLINE": "1",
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


def peer(args: argparse.Namespace, module: str) -> list:
    return [sys.executable, *(["-c", LENDING] if args.lend_matmul else ["-m"]), module]


def our_bridge(args: argparse.Namespace, rows: int, max_tokens: int) -> tuple[float, object]:
    scratch = tempfile.mkdtemp(dir=args.scratch)
    flags = ["--data", args.data / "preferences" / args.pairs, "--editor", args.model, "--max-rows", rows]
    flags += [f"--columns={field}={column}" for field, column in COLUMNS.get(args.pairs, {}).items()]
    flags += ["--max-tokens", max_tokens, "--gpus", 0, "--min-accepted", 0]
    seconds, out = timed([*BMC, "bridge", *flags, "--out", "bridged.jsonl", "--json"], scratch)
    return seconds, json.loads(out)["completion_tokens"]


def padded_bridge(args: argparse.Namespace, batch: int, rows: int, max_tokens: int) -> tuple[float, object]:
    scratch = tempfile.mkdtemp(dir=args.scratch)
    data, columns = str(args.data / "preferences" / args.pairs), COLUMNS.get(args.pairs, {})
    settings = BridgeSettings(data=data, columns=columns, editor=args.model, max_rows=rows)
    by_task, tokenizer = instructions.for_editing(settings), load_tokenizer(args.model)
    prompts = [
        prompt_ids(tokenizer, by_task[instructions.task_of(pair, settings)].messages(pair))
        for pair in read_pairs(settings, Tally())
    ]
    Path(scratch, "prompts.json").write_text(json.dumps(prompts))
    command = [*peer(args, "generate_padded"), args.model, "prompts.json", batch, max_tokens]
    seconds, out = timed(command, scratch)
    return seconds, json.loads(out)["completion_tokens"]


def our_eval(args: argparse.Namespace, rows: int, max_tokens: int) -> tuple[float, object]:
    scratch = tempfile.mkdtemp(dir=args.scratch)
    command = [*BMC, "eval", "--benchmark", "gsm8k", "--data-dir", args.data / "benchmarks", "--gpus", 0]
    command += ["--model", args.model, "--limit", rows, "--max-tokens", max_tokens, "--out", "scores"]
    seconds, _ = timed(command, scratch)
    with open(Path(scratch, "scores", "gsm8k", "items.jsonl")) as items:
        return seconds, [json.loads(item)["response"].strip() for item in items]


def lm_eval(args: argparse.Namespace, batch: int, rows: int, max_tokens: int) -> tuple[float, object]:
    scratch = tempfile.mkdtemp(dir=args.scratch)
    command = [*peer(args, "lm_eval"), "--model", "hf", "--device", "cpu", "--batch_size", batch]
    command += ["--model_args", f"pretrained={args.model},dtype=float32", "--apply_chat_template"]
    command += ["--include_path", Path(tasks.__file__).parent, "--tasks", "bmc_gsm8k", "--limit", rows]
    command += ["--metadata", json.dumps({"data_dir": str(args.data / "benchmarks")})]
    command += ["--gen_kwargs", f"max_gen_toks={max_tokens}", "--log_samples", "--output_path", "scores"]
    seconds, _ = timed(command, scratch)
    with open(next(Path(scratch).rglob("samples_*.jsonl"))) as lines:
        samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
    return seconds, [sample["resps"][0][0].strip() for sample in samples]


def agreement(ours: object, theirs: object) -> str:
    if isinstance(ours, list) and isinstance(theirs, list):
        return f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} answers equal"
    return f"{theirs:,} tokens, to our {ours:,}"


def compare(args: argparse.Namespace, names: tuple[str, str], ours: Run, theirs: Callable) -> None:
    """One row for us, and one for the peer at each batch size. The smallest ratio is the one that counts."""
    ours(1, 1)  # creates MLflow's tables and warms the file cache
    our_start, peer_start = ours(1, 1)[0], theirs(1, 1, 1)[0]
    whole, written = ours(args.rows, args.max_tokens)
    print(f"| {names[0]} | {whole:.1f} | {whole - our_start:.1f} | | | |", flush=True)
    for batch in args.batch_sizes:
        seconds, also_written = theirs(batch, args.rows, args.max_tokens)
        times = f"{seconds:.1f} | {seconds - peer_start:.1f}"
        ratios = f"{seconds / whole:.2f}× | {(seconds - peer_start) / (whole - our_start):.2f}×"
        print(
            f"| {names[1]}, batch {batch} | {times} | {ratios} | {agreement(written, also_written)} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", default=SOLUTIONS, help="a file in preferences/")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--only", choices=["bridge", "eval"])
    parser.add_argument("--lend-matmul", action="store_true", help="give the peers oneDNN too")
    args = parser.parse_args()
    args.model = str(models.fetch(args.model).absolute())
    print(f"{args.rows} rows, at most {args.max_tokens} tokens each.\n")
    print("| | Command, s | Generation, s | Command, over ours | Generation, over ours | Work |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as args.scratch:
        if args.only != "eval":
            names = ("bmc bridge", "padded generate")
            compare(args, names, partial(our_bridge, args), partial(padded_bridge, args))
        if args.only != "bridge":
            compare(args, ("bmc eval", "lm_eval --model hf"), partial(our_eval, args), partial(lm_eval, args))


if __name__ == "__main__":
    main()
