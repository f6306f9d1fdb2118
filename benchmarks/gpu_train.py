"""DPO on one GPU: our training loop against a padded transformers step with a live reference.

    PYTHONPATH=. python benchmarks/gpu_train.py

It needs only torch, transformers, peft and pyarrow. Both sides compute in bfloat16 with float32 master
weights, on the same random model and pairs. Our time includes the reference pass. The first steps of
each side warm up, compile or choose settings, and are reported apart.
"""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pyarrow as pa
import torch
from gpu_padded import PaddedTrainer
from gpu_workload import SHAPES, make_model, make_rows

from bmc_platform.training import loop
from bmc_platform.training.config import Blueprint, Run
from bmc_platform.training.dataset import HELD_OUT
from bmc_platform.training.methods import LossConfig
from bmc_platform.training.schedule import Schedule

BETA, LR, WARM_STEPS = 0.05, 5e-7, 2
MICRO_BATCHES = (1, 2, 4, 8)


class Measured(Exception):
    """Ends our run after its last step, since saving the model is not what is timed."""


def run_ours(args: argparse.Namespace, rows: list[dict], folder: Path, method: str) -> list[dict]:
    """Each step's metrics, with `reference_seconds` for the reference pass over its pairs."""
    table = pa.Table.from_pylist([{**row, HELD_OUT: False} for row in rows])
    with pa.ipc.new_file(str(folder / "pairs.arrow"), table.schema) as writer:
        writer.write_table(table)
    run = Run(
        key=method,
        blueprint=Blueprint(str(folder / "model"), args.lora_rank, 2 * args.lora_rank),
        method_name=method,
        schedule=Schedule(len(rows) // args.batch_size, args.batch_size, LR, "constant", 0, shuffle=False),
        data=str(folder / "pairs.arrow"),
        tokenizer="",
        out=str(folder / method),
        cache=str(folder / method / "cache"),
        reference_digest="random",
        loss=LossConfig(beta=BETA),
        precision="bf16",
        token_budget=args.token_budget,
        compile=args.device.type == "cuda" and not args.no_compile,
    )
    stamps, steps = [], []

    def report(event: str, value: object) -> None:
        if event == "reference":
            stamps.append(time.perf_counter())
        elif event == "step":
            steps.append({**value, "reference_seconds": stamps[len(steps) + 1] - stamps[len(steps)]})
            if len(steps) == run.schedule.steps:
                raise Measured

    try:
        loop.train(run, args.device, report)
    except Measured:
        return steps
    raise RuntimeError("the run ended early")


def run_padded(args: argparse.Namespace, rows: list[dict], model: torch.nn.Module) -> list[dict]:
    trainer = PaddedTrainer(model, BETA, LR)
    # cuDNN's attention plans each new shape anew, and here nearly every shape is new.
    torch.backends.cuda.enable_cudnn_sdp(False)

    def timed(batch: list[dict], micro_batch: int, update: bool) -> dict:
        start = time.perf_counter()
        metrics = trainer.step(batch, micro_batch, update)
        return {**metrics, "seconds": time.perf_counter() - start}

    timed(rows[:4], 2, update=False)
    trials = {}
    for size in MICRO_BATCHES:
        try:
            trials[size] = timed(rows[: args.batch_size // 2], size, update=False)["seconds"]
        except torch.OutOfMemoryError:
            break
    print(
        "Padded, seconds for half a batch by pairs in a micro-batch:",
        {k: round(v, 2) for k, v in trials.items()},
    )
    best = min(trials, key=trials.get)
    release(args.device)
    return [timed(rows[at : at + args.batch_size], best, True) for at in range(0, len(rows), args.batch_size)]


def release(device: torch.device) -> float:
    """Gives the peak GiB since the last call."""
    gc.collect()
    if device.type != "cuda":
        return 0.0
    peak = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def spread(values: list[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    parser.add_argument("--lora-rank", type=int, default=0, help="train adapters, with no peer")
    parser.add_argument("--token-budget", type=int)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, Llama {args.shape}, {args.steps} × {args.batch_size} pairs")
    rows = make_rows((WARM_STEPS + args.steps) * args.batch_size, args.shape)
    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        make_model(args.shape, args.device).save_pretrained(Path(scratch, "model"))
        for method in ("dpo", "dpo-bmc"):
            release(args.device)
            steps = runs[method] = run_ours(args, rows, Path(scratch), method)
            seconds = [step["seconds"] + step["reference_seconds"] for step in steps]
            print(
                f"Ours, {method}: {spread([args.batch_size / s for s in seconds[WARM_STEPS:]])} pairs/s, "
                f"MFU {spread([100 * step.get('mfu', 0) for step in steps[WARM_STEPS:]])}%, "
                f"peak {release(args.device):.1f} GiB, first loss {steps[0]['loss']:.6f}, "
                f"warm-up {sum(seconds[:WARM_STEPS]):.1f} s"
            )
    if args.lora_rank:
        return
    padded = run_padded(args, rows, make_model(args.shape, args.device).float())
    speeds = [args.batch_size / step["seconds"] for step in padded[WARM_STEPS:]]
    print(f"Padded: {spread(speeds)} pairs a second, peak {release(args.device):.1f} GiB")
    both = list(zip(runs["dpo"], runs["dpo-bmc"], padded, strict=True))
    timed = both[WARM_STEPS:]
    print(
        "Ours is faster by",
        spread([p["seconds"] / (o["seconds"] + o["reference_seconds"]) for o, _, p in timed]),
    )
    print("With the reference cached, by", spread([p["seconds"] / o["seconds"] for o, _, p in timed]))
    print("DPO-BMC's step over DPO's:", spread([bmc["seconds"] / dpo["seconds"] for dpo, bmc, _ in timed]))
    gap = max(abs(ours["loss"] - peer["loss"]) for ours, _, peer in both)
    norm_gap = max(abs(ours["grad_norm"] / peer["grad_norm"] - 1) for ours, _, peer in both)
    print(f"Largest difference: {gap:.1e} in the loss, {norm_gap:.1%} in the gradient's norm")
    if gap > 0.02 or norm_gap > 0.05:
        sys.exit("The two trainers disagree.")


if __name__ == "__main__":
    main()
