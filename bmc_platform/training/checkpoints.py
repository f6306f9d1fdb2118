"""Checkpoints: DIR/checkpoints/step-N/, complete once it has checkpoint.json, which is written last."""

import re
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pickle import UnpicklingError
from typing import Any

import torch

from bmc_platform import models, storage
from bmc_platform.errors import UserError
from bmc_platform.training import ranks, saving, shards
from bmc_platform.training.config import Blueprint, Metrics, Run

FORMAT = 1
FOLDER, RECORD, TOKENIZER = "checkpoints", models.CHECKPOINT_RECORD, "tokenizer"
PARTS = ("weights", "optimizer")
MOMENTS = ("exp_avg", "exp_avg_sq")
POLL_SECONDS = 0.05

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
            optimizer.state[weight]["step"].fill_(self.step)
        self._read("weights", weights, ranks.rank(), ranks.world_size())
        self._read("optimizer", _moments(weights, optimizer), ranks.rank(), ranks.world_size())

    def _read(self, part: str, tensors: Weights, rank: int, readers: int) -> None:
        try:
            shards.read_into(storage.join(self.uri, part), self.workers, tensors, rank, readers)
        except torch.OutOfMemoryError:
            raise
        except (OSError, RuntimeError, KeyError, UnpicklingError) as error:
            raise _damaged(self.uri, error) from None


def read(uri: str) -> Checkpoint:
    try:
        stored = dict(storage.read_json(storage.join(uri, RECORD)))
        storage.check_format(uri, stored.pop("format"), FORMAT)
        return Checkpoint(uri, blueprint=Blueprint(**stored.pop("blueprint")), **stored)
    except (ValueError, TypeError, KeyError) as error:
        raise _damaged(uri, error) from None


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


class Saver:
    """Training waits only until the tensors are in local files. These are then flushed to the disk, or
    uploaded, beside the next steps. Older checkpoints go only once the new one is complete."""

    def __init__(self, run: Run, weights: Weights, optimizer: torch.optim.Optimizer, precision: str) -> None:
        self._run, self._weights, self._optimizer, self._precision = run, weights, optimizer, precision
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._closed = threading.Event()

    def save(self, history: list[Metrics]) -> None:
        """Every worker calls this."""
        self.wait()
        run, step = self._run, len(history)
        uri = storage.join(run.out, FOLDER, f"step-{step:06d}")
        shapes = {name: list(weight.shape) for name, weight in self._weights.items()}
        checkpoint = Checkpoint(
            uri, run.key, step, ranks.world_size(), self._precision, shapes, run.blueprint, list(history)
        )
        with saving.explained(uri), ExitStack() as files:
            for part, tensors in zip(
                PARTS, (self._weights, _moments(self._weights, self._optimizer)), strict=True
            ):
                target = shards.file_of(storage.join(uri, part), ranks.rank())
                shards.write(files.enter_context(storage.writer(target)), tensors)
            self._saving = self._thread.submit(self._finish, checkpoint, files.pop_all(), ranks.rank())

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        if self._saving:
            self._saving.result()

    def close(self) -> None:
        """After an error the other workers' files may never come, so they are not waited for."""
        self._closed.set()
        self._thread.shutdown()

    def _finish(self, checkpoint: Checkpoint, files: ExitStack, rank: int) -> None:
        with saving.explained(checkpoint.uri):
            files.close()
            storage.write_text(_receipt(checkpoint, rank), "")
            if rank == 0 and self._all_have_written(checkpoint):
                _commit(checkpoint, self._run)

    def _all_have_written(self, checkpoint: Checkpoint) -> bool:
        for rank in range(checkpoint.workers):
            while not storage.exists(_receipt(checkpoint, rank)):
                if self._closed.wait(POLL_SECONDS):
                    return False
        return True


def _receipt(checkpoint: Checkpoint, rank: int) -> str:
    """A worker leaves this once its files are stored. That they exist is not enough, since a store may
    keep the start of an upload whose worker died."""
    return storage.join(checkpoint.uri, f"written-{rank}")


def _commit(checkpoint: Checkpoint, run: Run) -> None:
    for rank in range(checkpoint.workers):
        storage.remove(_receipt(checkpoint, rank))
    record: dict[str, Any] = asdict(checkpoint)
    del record["uri"]
    with storage.local_view(run.tokenizer) as tokenizer:
        storage.upload(tokenizer, storage.join(checkpoint.uri, TOKENIZER))
    storage.write_json(storage.join(checkpoint.uri, RECORD), {"format": FORMAT, **record})
    for old in complete(run.out)[: -run.keep_checkpoints]:
        storage.remove(storage.join(old, RECORD))
        storage.remove(old)


def _moments(weights: Weights, optimizer: torch.optim.Optimizer) -> Weights:
    return {
        f"{name}.{moment}": optimizer.state[weight][moment]
        for name, weight in weights.items()
        for moment in MOMENTS
    }
