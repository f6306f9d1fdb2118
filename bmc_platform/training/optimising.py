"""The optimiser and its steps."""

import math
import time
from collections.abc import Iterator
from itertools import islice

import torch
from torch.distributed.tensor import DTensor

from bmc_platform.training import hardware, passes, ranks, step
from bmc_platform.training.checkpoints import MOMENTS
from bmc_platform.training.config import Metrics, Run
from bmc_platform.training.dataset import Dataset
from bmc_platform.training.loading import Loaded

SECONDS_BETWEEN_CHECKPOINTS = 600
VALIDATIONS = 5


def make_optimizer(policy: Loaded, run: Run) -> torch.optim.Optimizer:
    weights = policy.trained.values()
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": run.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=run.schedule.lr, fused=True)
    # Left to the first step, the moments would be scattered among the gaps that its activations leave.
    for weight in weights:
        moments = {name: torch.zeros_like(weight) for name in MOMENTS}
        optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
    return optimizer


def take_steps(
    run: Run, data: Dataset, policy: Loaded, optimizer: torch.optim.Optimizer, done: int
) -> Iterator[tuple[Metrics, bool]]:
    """After each step that is still to do: its metrics, and whether a checkpoint is due."""
    schedule = run.schedule
    batches = islice(data.training_batches(schedule), done, None)
    shares = (passes.my_share(policy, data.examples(batch)) for batch in batches)
    validate_every = run.validate_every or math.ceil(schedule.steps / VALIDATIONS)
    saved_at = started = time.monotonic()
    share = next(shares, None)
    for number in range(done + 1, schedule.steps + 1):
        assert share is not None
        lr, is_last = schedule.lr_at(number), number == schedule.steps
        sums = passes.accumulate_gradients(policy, share, run)
        norm = _update(policy, optimizer, lr, run.max_grad_norm)

        # A GPU is still working through the step, so the host's own work from here to `tolist` is free.
        overdue = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS and not is_last
        # The workers' clocks differ, so their votes for a checkpoint travel with the metrics.
        counts = [sums.new_full([1], count) for count in (*_work_in(share, policy), overdue)]
        totals = ranks.add_up(torch.cat([sums, *counts]))
        share = next(shares, None)
        *values, tokens, flops, votes, grad_norm = torch.cat([totals, norm.reshape(1)]).tolist()

        metrics = {"step": number, **step.summarise(values, run.method), "grad_norm": grad_norm, "lr": lr}
        if not run.method.needs_reference:
            metrics.pop("kl", None)
        metrics |= _speed(policy.device, int(tokens), flops, time.monotonic() - started)
        if len(data.validation) and (number % validate_every == 0 or is_last):
            held_out = map(data.examples, data.validation_batches(schedule.batch_size))
            metrics |= passes.validate(policy, held_out, run)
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


def _work_in(share: passes.Share, policy: Loaded) -> tuple[int, float]:
    """The tokens that went through the model, and the arithmetic that they took."""
    batches = [batch for batch in share.batches if not batch.is_filler]
    return sum(batch.input_ids.numel() for batch in batches), sum(map(policy.model.flops, batches))


def _speed(device: torch.device, tokens: int, flops: float, seconds: float) -> Metrics:
    peak = hardware.peak_flops(device)
    return {
        "tokens": tokens,
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "memory_gib": hardware.peak_memory_gib(device),
        **({"mfu": flops / seconds / (peak * ranks.world_size())} if peak else {}),
    }
