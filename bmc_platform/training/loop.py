"""A whole training run on one worker. It needs torch, transformers and peft, and knows nothing of Ray.

With several workers, each calls `train` inside the same torch process group.
"""

import gc
import math
from contextlib import ExitStack, closing
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from bmc_platform import storage
from bmc_platform.errors import StageError, UserError
from bmc_platform.training import (
    checkpoints,
    export,
    hardware,
    optimising,
    passes,
    ranks,
    reference,
    rendezvous,
)
from bmc_platform.training.config import MEMORY_CURES, Report, Run
from bmc_platform.training.dataset import Dataset, read_table
from bmc_platform.training.loading import Compute, Loaded, load_frozen, load_policy


def _ignore(event: str, value: Any) -> None:
    pass


def train(run: Run, device: torch.device, report: Report = _ignore, neighbours: int = 1) -> dict[str, Any]:
    """Train from the start or from the newest checkpoint, and export the model.

    Only the first worker reports. `neighbours` is the number of workers on this node.
    """
    resumed = checkpoints.newest(run)
    # A run keeps its precision, even if it continues on other hardware.
    precision = resumed.precision if resumed else run.precision or hardware.choose_precision(device)
    compute = Compute(device, ranks.from_first(precision), neighbours)
    with ExitStack() as stack:
        if compute.precision != "fp32" and not dist.is_initialized():
            stack.enter_context(rendezvous.process_group(device))  # mixed precision is FSDP's work
        data = Dataset(read_table(stack.enter_context(storage.local_view(run.data))))
        try:
            return _train(run, data, compute, resumed, report if ranks.rank() == 0 else _ignore)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
    raise UserError(f"Out of memory on {device}. {MEMORY_CURES}")


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU's allocator, and CUDA's libraries, raise a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(s in str(error) for s in signs)


def _train(
    run: Run, data: Dataset, compute: Compute, resumed: checkpoints.Checkpoint | None, report: Report
) -> dict[str, Any]:
    untrained = cache(lambda: load_policy(run, data, compute, report))

    def load_reference() -> Loaded:
        return load_frozen(run.reference, run, data, compute, report) if run.reference else untrained()

    # This comes before a checkpoint is restored, so the reference is always the policy at step 0.
    computed, seconds = 0, 0.0
    if run.method.needs_reference:
        computed, seconds = reference.attach(run, data, compute, load_reference, report)
    if computed and run.reference:
        gc.collect()  # FSDP's modules refer to each other, and would keep the reference in memory
    policy = untrained()
    optimizer = optimising.make_optimizer(policy, run)
    history = list(resumed.history) if resumed else []
    if resumed:
        resumed.restore(policy.trained, optimizer)
        report("note", f"Resuming after step {resumed.step}.")
    report("start", list(history))
    fusion, compiled = policy.model.fusion, policy.compiled

    with closing(checkpoints.Saver(run, policy.trained, optimizer, compute.precision)) as saver:
        for metrics, checkpoint_due in optimising.take_steps(run, data, policy, optimizer, len(history)):
            saver.check()
            if bad := next((name for name, value in metrics.items() if not math.isfinite(value)), None):
                saver.wait()
                raise _diverged(run, compute, f"at step {metrics['step']}, where the {bad} is {metrics[bad]}")
            if compiled and not (compiled := fusion.on):
                report("note", f"Going on without compiling ({fusion.failure}).")
            history.append(metrics)
            report("step", metrics)
            if checkpoint_due:
                saver.save(history)
        optimizer.state.clear()
        samples = _token_samples(run, data, policy)
        saver.wait()
    if not all(np.isfinite(log_probs).all() for log_probs, _ in samples.values()):
        raise _diverged(run, compute, "after its last step, which left non-finite log-probabilities")
    weights = export.gather(policy.trained)
    if ranks.rank() == 0:
        export.write(run.out, weights, run.blueprint, run.tokenizer, history, run.export_precision)
    return {
        "history": history,
        "samples": samples,
        "precision": compute.precision,
        "workers": ranks.world_size(),
        "token_budget": policy.token_budget,
        "recomputed_layers": policy.recomputed_layers,
        "shared_prefix": policy.model.shared,
        "compiled": compiled,
        "reference_computed": computed,
        "reference_seconds": seconds,
        "train_seconds": seconds + sum(metrics["seconds"] for metrics in history),
    }


def _diverged(run: Run, compute: Compute, when: str) -> StageError:
    ranks.wait_for_all()  # the first worker completes the last checkpoint
    good = checkpoints.complete(run.out)
    kept = f" The last good checkpoint is {good[-1]}, which `bmc export` turns into a model." if good else ""
    other_cure = "" if compute.precision == "fp32" else " or with --precision fp32"
    return StageError(f"Training stopped {when}.{kept} Train into a new --out with a lower --lr{other_cure}.")


def _token_samples(run: Run, data: Dataset, policy: Loaded) -> dict[int, tuple[Any, Any]]:
    """The final model's and the reference's log-probabilities."""
    chosen = data.sampled(run.schedule, run.token_samples)
    values = passes.log_probs(policy, data.examples(chosen)) if chosen else []
    return {
        position: (log_probs, data.references.get(position))
        for position, log_probs in zip(chosen, values, strict=True)
    }
