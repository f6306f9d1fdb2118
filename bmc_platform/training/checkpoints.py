"""Checkpoints: DIR/checkpoints/step-N/, complete once it has checkpoint.json, which is written last."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from bmc_platform import storage
from bmc_platform.errors import StageError, UserError
from bmc_platform.training import ranks, saving, shards
from bmc_platform.training.config import Blueprint, Metrics, Run

FORMAT = 1
FOLDER, RECORD, TOKENIZER = "checkpoints", "checkpoint.json", "tokenizer"
MOMENTS = ("exp_avg", "exp_avg_sq")

Weights = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Checkpoint:
    uri: str
    key: str
    step: int
    workers: int
    precision: str
    shapes: dict[str, list[int]]
    blueprint: Blueprint
    history: list[Metrics]

    def whole_weights(self) -> Weights:
        weights = {name: torch.empty(shape) for name, shape in self.shapes.items()}
        self._read("weights", weights, rank=0, readers=1)
        return weights

    def restore(self, weights: Weights, optimizer: torch.optim.Optimizer) -> None:
        for weight in weights.values():
            count = torch.tensor(float(self.step), device=weight.device)
            optimizer.state[weight] = {"step": count, **{name: torch.zeros_like(weight) for name in MOMENTS}}
        self._read("weights", weights, ranks.rank(), ranks.world_size())
        self._read("optimizer", _moments(weights, optimizer), ranks.rank(), ranks.world_size())

    def _read(self, part: str, tensors: Weights, rank: int, readers: int) -> None:
        try:
            shards.read_into(storage.join(self.uri, part), self.workers, tensors, rank, readers)
        except torch.OutOfMemoryError:
            raise
        except (OSError, RuntimeError, KeyError) as error:
            raise _damaged(self.uri, error) from None


def read(uri: str) -> Checkpoint:
    try:
        stored = storage.read_json(storage.join(uri, RECORD))
    except ValueError as error:
        raise _damaged(uri, error) from None
    storage.check_format(uri, stored.pop("format", None), FORMAT)
    return Checkpoint(**stored | {"uri": uri, "blueprint": Blueprint(**stored["blueprint"])})


def _damaged(uri: str, error: Exception) -> UserError:
    return UserError(
        f"The checkpoint {uri} is damaged ({type(error).__name__}). Remove it to use the one before it."
    )


def complete(out: str) -> list[str]:
    """The URIs of a run's usable checkpoints, oldest first."""
    return [uri for uri in _folders(out) if storage.exists(storage.join(uri, RECORD))]


def _folders(out: str) -> list[str]:
    names = [name for name in storage.children(storage.join(out, FOLDER)) if re.fullmatch(r"step-\d+", name)]
    return [storage.join(out, FOLDER, name) for name in sorted(names, key=lambda name: int(name[5:]))]


def newest(run: Run) -> Checkpoint | None:
    """Where the run continues from. Clears away what an interrupted save left."""
    found = None
    if ranks.rank() == 0:
        usable = complete(run.out)
        found = read(usable[-1]) if usable else None
        if found and found.key != run.key:
            raise UserError(
                f"{found.uri} was made with other settings or data. Choose another output folder."
            )
        for uri in set(_folders(run.out)) - set(usable):
            storage.remove(uri)
    return ranks.from_first(found)


def save(
    run: Run, weights: Weights, optimizer: torch.optim.Optimizer, precision: str, history: list[Metrics]
) -> None:
    """Every worker calls this. Older checkpoints go only once the new one is complete."""
    uri = storage.join(run.out, FOLDER, f"step-{len(history):06d}")
    failure = None
    try:
        with saving.explained(uri):
            shards.write(storage.join(uri, "weights"), weights, ranks.rank())
            shards.write(storage.join(uri, "optimizer"), _moments(weights, optimizer), ranks.rank())
    except StageError as error:
        failure = error
    if failure := next(filter(None, ranks.from_all(failure)), None):
        if ranks.rank() == 0:
            storage.remove(uri)
        ranks.wait_for_all()
        raise failure
    if ranks.rank() == 0:
        shapes = {name: list(weight.shape) for name, weight in weights.items()}
        workers = ranks.world_size()
        _commit(
            Checkpoint(uri, run.key, len(history), workers, precision, shapes, run.blueprint, history), run
        )


def _commit(checkpoint: Checkpoint, run: Run) -> None:
    record: dict[str, Any] = asdict(checkpoint)
    del record["uri"]
    with saving.explained(checkpoint.uri), storage.local_view(run.tokenizer) as tokenizer:
        storage.upload(tokenizer, storage.join(checkpoint.uri, TOKENIZER))
        storage.write_json(storage.join(checkpoint.uri, RECORD), {"format": FORMAT, **record})
    for old in complete(run.out)[: -run.keep_checkpoints]:
        storage.remove(storage.join(old, RECORD))
        storage.remove(old)


def _moments(weights: Weights, optimizer: torch.optim.Optimizer) -> Weights:
    """A weight that has never had a gradient has no state yet, which is the same as zeros."""
    return {
        f"{name}.{moment}": state[moment] if state else torch.zeros_like(weight)
        for name, weight in weights.items()
        for state in [optimizer.state.get(weight)]
        for moment in MOMENTS
    }
