"""A whole training run on one worker. It needs torch, transformers and peft, and knows nothing of Ray.

With several workers, each calls `train` inside the same torch process group.
"""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from bmc_platform import storage
from bmc_platform.errors import StageError, UserError
from bmc_platform.training import checkpoints, export, hardware, passes, ranks, reference, rendezvous, step
from bmc_platform.training.config import MEMORY_CURES, Metrics, Report, Run
from bmc_platform.training.dataset import Dataset, read_table
from bmc_platform.training.loading import Compute, Loaded, load_frozen, load_policy

SECONDS_BETWEEN_CHECKPOINTS = 600
VALIDATIONS = 5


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
    computed = (
        reference.attach(run, data, compute, load_reference, report) if run.method.needs_reference else 0
    )
    if computed and run.reference:
        gc.collect()  # FSDP's modules refer to each other, and would keep the reference in memory
    policy = untrained()
    optimizer = _optimizer(policy, run)
    history = list(resumed.history) if resumed else []
    if resumed:
        resumed.restore(policy.trained, optimizer)
        report("note", f"Resuming after step {resumed.step}.")
    report("start", list(history))

    for metrics, checkpoint_due in _steps(run, data, policy, optimizer, compute, done=len(history)):
        history.append(metrics)
        report("step", metrics)
        if checkpoint_due:
            checkpoints.save(run, policy.trained, optimizer, compute.precision, history)

    optimizer.state.clear()
    samples = _token_samples(run, data, policy)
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
        "reference_computed": computed,
    }


def _optimizer(policy: Loaded, run: Run) -> torch.optim.Optimizer:
    weights = policy.trained.values()
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": run.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=run.schedule.lr, fused=True)


def _steps(
    run: Run, data: Dataset, policy: Loaded, optimizer: torch.optim.Optimizer, compute: Compute, done: int
) -> Iterator[tuple[Metrics, bool]]:
    """After each step: its metrics, and whether a checkpoint is due."""
    schedule = run.schedule
    batches = islice(data.training_batches(schedule), done, None)
    shares = (passes.my_share(policy, data.examples(batch)) for batch in batches)
    validate_every = run.validate_every or math.ceil(schedule.steps / VALIDATIONS)
    peak_flops = hardware.peak_flops(compute.device) if compute.precision == "bf16" else None
    saved_at = started = time.monotonic()
    upcoming = next(shares, None)
    number = done
    while share := upcoming:
        number += 1
        sums = passes.accumulate_gradients(policy, share, run)
        norm = _update(policy, optimizer, schedule.lr_at(number), run.max_grad_norm)
        # The workers' clocks differ, so their votes for a checkpoint travel with the metrics.
        overdue = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS and number < schedule.steps
        totals = ranks.add_up(torch.cat([sums, sums.new_full([1], overdue)]))
        # A GPU is still working through the step, so the host's own work here is free.
        upcoming = next(shares, None)
        tokens = sum(example.tokens for example in share.examples)
        flops = policy.model.flops(share.examples) if peak_flops else 0
        *values, votes, grad_norm = torch.cat([totals, norm.reshape(1)]).tolist()
        seconds = time.monotonic() - started

        metrics = {"step": number, **step.summarise(values, run.method), "grad_norm": grad_norm}
        if not run.method.needs_reference:
            metrics.pop("kl", None)
        metrics |= {"lr": schedule.lr_at(number), "tokens": tokens, "seconds": seconds}
        metrics |= {
            "tokens_per_second": tokens / seconds,
            "memory_gib": hardware.peak_memory_gib(policy.device),
        }
        if peak_flops:
            metrics["mfu"] = flops / seconds / (peak_flops * ranks.world_size())
        if len(data.validation) and (number % validate_every == 0 or number == schedule.steps):
            held_out = map(data.examples, data.validation_batches(schedule.batch_size))
            metrics |= passes.validate(policy, held_out, run)
        _require_finite(metrics, run)
        due = number % run.checkpoint_every == 0 if run.checkpoint_every else votes > 0
        yield metrics, due
        started = time.monotonic()
        saved_at = started if due else saved_at


def _update(policy: Loaded, optimizer: torch.optim.Optimizer, lr: float, max_norm: float) -> torch.Tensor:
    """Gives the gradient's norm before clipping."""
    norm = torch.nn.utils.clip_grad_norm_(policy.trained.values(), max_norm or math.inf, foreach=True)
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


def _require_finite(metrics: Metrics, run: Run) -> None:
    if bad := next((name for name, value in metrics.items() if not math.isfinite(value)), None):
        good = checkpoints.complete(run.out)
        kept = (
            f" The last good checkpoint is {good[-1]}, which `bmc export` turns into a model." if good else ""
        )
        raise StageError(
            f"Training stopped at step {metrics['step']}, where the {bad} is {metrics[bad]}.{kept} "
            "Start a new run with a lower --lr, or with --precision fp32."
        )


def _token_samples(run: Run, data: Dataset, policy: Loaded) -> dict[int, tuple[Any, Any]]:
    """The final model's and the reference's log-probabilities on held-out pairs, or else on seen ones."""
    positions = data.validation.tolist() or chain.from_iterable(data.training_batches(run.schedule))
    chosen = sorted(set(islice(positions, run.token_samples)))
    values = passes.log_probs(policy, data.examples(chosen)) if chosen else []
    return {
        position: (log_probs, data.references.get(position))
        for position, log_probs in zip(chosen, values, strict=True)
    }
