"""One global batch through the model, shared among the workers: to learn from, or only to score."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from bmc_platform.training import packing, ranks, step
from bmc_platform.training.config import Metrics, Run
from bmc_platform.training.examples import Example
from bmc_platform.training.loading import Loaded


@dataclass(frozen=True)
class Share:
    """This worker's part of a global batch."""

    examples: Sequence[Example]  # the whole batch
    groups: list[list[int]]  # which of them are in each of this worker's micro-batches
    batches: list[packing.Batch]


def my_share(loaded: Loaded, examples: Sequence[Example]) -> Share:
    shared = loaded.model.shared
    groups = packing.plan(examples, ranks.world_size(), loaded.token_budget, shared)[ranks.rank()]
    batches = [packing.pack([examples[i] for i in group], shared).to(loaded.device) for group in groups]
    return Share(examples, groups, batches)


def accumulate_gradients(loaded: Loaded, share: Share, run: Run) -> torch.Tensor:
    """Gives this worker's part of the metrics' sums, still on the device."""
    # FSDP averages gradients over the workers, and their parts of the loss must add up.
    divide_by = step.divisor(share.examples, run.method) / ranks.world_size()
    totals = torch.zeros(len(step.SUMS), device=loaded.device)
    for batch in share.batches:
        loss, sums = step.micro_loss(loaded.model(batch), batch, run.method, run.loss, divide_by)
        loss.backward()
        totals += sums
    return totals


@torch.no_grad()
def log_probs(loaded: Loaded, examples: Sequence[Example]) -> list[np.ndarray]:
    """Each example's token log-probabilities, on every worker."""
    share = my_share(loaded, examples)
    outputs = [loaded.model(batch) for batch in share.batches]
    loaded.release_gathered()
    mine: dict[int, np.ndarray] = {}
    for group, output in zip(share.groups, outputs, strict=True):
        ends = np.cumsum([examples[index].scored for index in group], dtype=int)
        mine.update(zip(group, np.split(output.cpu().numpy(), ends), strict=False))
    everyone = {index: values for part in ranks.from_all(mine) for index, values in part.items()}
    return [everyone[index] for index in range(len(examples))]


@torch.no_grad()
def validate(loaded: Loaded, batches: Iterable[Sequence[Example]], run: Run) -> Metrics:
    totals = torch.zeros(len(step.SUMS), device=loaded.device)
    for examples in batches:
        for batch in my_share(loaded, examples).batches:
            totals += step.micro_loss(loaded.model(batch), batch, run.method, run.loss, 1)[1]
    loaded.release_gathered()
    metrics = step.summarise(ranks.add_up(totals).tolist(), run.method)
    names = ("loss", "margin", "accuracy", *(["kl"] if run.method.needs_reference else []))
    return {f"val_{name}": metrics[name] for name in names if name in metrics}
