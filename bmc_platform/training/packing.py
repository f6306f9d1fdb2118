"""From examples to micro-batches: which go together, and how they lie in one row of tokens.

The sequences of a micro-batch form a prefix tree, and each of its tokens goes through the model once:
a pair's prompt, what its responses share at their start, and a system prompt that all pairs share.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bmc_platform.training.examples import Example, common_start

# What a rank with nothing to do runs, so that it takes part in every collective.
_TOKEN = np.zeros(1, dtype=np.int64)
FILLER = Example(_TOKEN, _TOKEN, _TOKEN, marks=np.zeros(2), reference=np.full(2, -1.0))


class Branch(NamedTuple):
    """The next `length` tokens of the row. They are the end of the sequence whose tokens lie at `path`."""

    length: int
    path: np.ndarray


@dataclass(frozen=True)
class Batch:
    """A micro-batch. T tokens go in, E predictions come out, and S tokens of P examples are scored.

    E is under S where the two responses start alike, since both use the same predictions.
    """

    input_ids: Tensor  # [1, T], or one padded sequence in each row if nothing is shared
    position_ids: Tensor
    branches: tuple[Branch, ...]
    rows: Tensor  # [E] the flat position that makes each prediction
    targets: Tensor  # [E] the token that it predicts
    predictions: Tensor  # [S] each scored token's prediction
    responses: Tensor  # [S] each scored token's response: 2p for example p's winner, 2p + 1 for its loser
    marks: Tensor  # [S]
    reference: Tensor | None  # [S]
    lengths: Tensor  # [P, 2]
    is_filler: bool

    def to(self, device: torch.device | str) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict = {name: send(value, device) for name, value in values.items() if torch.is_tensor(value)}
        return replace(self, **moved)


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    if torch.device(device).type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def plan(
    examples: Sequence[Example], ranks: int, token_budget: int, shared: bool = True
) -> list[list[list[int]]]:
    """For each rank, its micro-batches as indices into `examples`.

    Every rank has equally many, some of them perhaps empty. Only a lone example exceeds the budget.
    Without sharing, rows are padded, so each example goes alone.
    """
    budget = token_budget if shared else 1
    sizes = [min(example.tokens, budget) for example in examples]
    rounds = max(-(-sum(sizes) // (budget * ranks)), 1)
    while (groups := _balance(sizes, rounds * ranks, budget)) is None:
        rounds += 1 + rounds // 32
    # Ranks wait for each other in every round, so a round holds groups of like size.
    groups.sort(key=lambda group: -sum(examples[index].tokens for index in group))
    return [groups[rank::ranks] for rank in range(ranks)]


def _balance(sizes: list[int], count: int, budget: int) -> list[list[int]] | None:
    """Largest first, each to the lightest of `count` groups. None if they do not fit."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, number = loads[0]
        if load + sizes[index] > budget:
            return None
        groups[number].append(index)
        heapq.heapreplace(loads, (load + sizes[index], number))
    return groups


def pack(examples: Sequence[Example], shared: bool = True) -> Batch:
    """The batch that scores `examples`, in order. With none, a filler that counts for nothing."""
    members = examples or [FILLER]
    responses = [(e, response) for e in members for response in (e.chosen, e.rejected) if len(response)]
    sequences = [np.concatenate([e.prompt, response[:-1]], dtype=np.int64) for e, response in responses]
    ids, positions, branches, paths = (_as_tree if shared else _as_rows)(sequences)
    rows = np.concatenate(
        [_only_trained(e, path[len(e.prompt) - 1 :]) for (e, _), path in zip(responses, paths, strict=True)]
    )
    targets = np.concatenate([_only_trained(*response) for response in responses], dtype=np.int64)
    # A prediction is a position and a token, kept as one number so that duplicates are easy to find.
    unique, predictions = np.unique(rows << 32 | targets, return_inverse=True)
    lengths = np.array([(e.scored - len(e.rejected), len(e.rejected)) for e in members])
    references = [e.reference for e in members if e.reference is not None]
    return Batch(
        input_ids=torch.from_numpy(ids),
        position_ids=torch.from_numpy(positions),
        branches=branches,
        rows=torch.from_numpy(unique >> 32),
        targets=torch.from_numpy(unique & 0xFFFFFFFF),
        predictions=torch.from_numpy(predictions),
        responses=torch.from_numpy(np.repeat(np.arange(lengths.size), lengths.ravel())),
        marks=_floats([e.marks for e in members]),
        reference=_floats(references) if len(references) == len(members) else None,
        lengths=torch.from_numpy(lengths).float(),
        is_filler=not examples,
    )


def _floats(parts: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.float32))


def _only_trained(example: Example, values: np.ndarray) -> np.ndarray:
    return values if example.trained is None else values[example.trained]


# Token ids, their positions, the branches, and the flat positions of each sequence's tokens.
Arrangement = tuple[np.ndarray, np.ndarray, tuple[Branch, ...], list[np.ndarray]]


def _as_tree(sequences: list[np.ndarray]) -> Arrangement:
    ids, positions, branches, paths = [], [], [], list(sequences)
    previous = path = sequences[0][:0]
    start = 0
    # In dictionary order, no earlier sequence shares more with this one than the one just before it.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes()):
        sequence = sequences[index]
        shared = common_start(previous, sequence)
        length = len(sequence) - shared
        previous, path = sequence, np.concatenate([path[:shared], start + np.arange(length)])
        paths[index] = path
        if length:
            ids.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            branches.append(Branch(length, path))
            start += length
    return np.concatenate(ids)[None], np.concatenate(positions)[None], tuple(branches), paths


def _as_rows(sequences: list[np.ndarray]) -> Arrangement:
    width = max(map(len, sequences))
    # Padding comes last, where a causal model's real tokens cannot see it.
    ids = np.stack([np.pad(sequence, (0, width - len(sequence))) for sequence in sequences])
    paths = [row * width + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
    return ids, np.tile(np.arange(width), (len(ids), 1)), (), paths
