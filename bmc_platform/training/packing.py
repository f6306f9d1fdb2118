"""From examples to micro-batches: which go together, and how they lie in one row of tokens.

A pair is a tree. Its trunk is the prompt and the winner. Its branch is the loser from where the two
responses part, and it attends to the trunk up to that point.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bmc_platform.training.examples import Example

# What a rank with nothing to do runs, so that it takes part in every collective.
FILLER = Example(*np.zeros((3, 1), dtype=np.int64), marks=np.zeros(2), reference=np.full(2, -1.0))


class Tree(NamedTuple):
    """Lengths in tokens. The branch follows the trunk in the row, and sees its first `shared` tokens."""

    trunk: int
    shared: int = 0
    branch: int = 0


@dataclass(frozen=True)
class Batch:
    """A micro-batch. T tokens go in, E predictions come out, and S tokens of P examples are scored.

    E is under S where the two responses start alike, since both use the same predictions.
    """

    input_ids: Tensor  # [1, T], or one padded sequence in each row if nothing is shared
    position_ids: Tensor
    trees: tuple[Tree, ...]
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
    ids, positions, trees, rows = (_as_trees if shared else _as_rows)(members)
    targets = np.concatenate(
        [np.concatenate([_only_trained(e, e.chosen), e.rejected]) for e in members], dtype=np.int64
    )
    # A prediction is a position and a token, kept as one number so that duplicates are easy to find.
    unique, predictions = np.unique(rows << 32 | targets, return_inverse=True)
    lengths = np.array([(e.scored - len(e.rejected), len(e.rejected)) for e in members])
    references = [e.reference for e in members if e.reference is not None]
    return Batch(
        input_ids=torch.from_numpy(ids),
        position_ids=torch.from_numpy(positions),
        trees=trees,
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


# Token ids, their positions, the trees, and for each scored token the flat position that predicts it.
Arrangement = tuple[np.ndarray, np.ndarray, tuple[Tree, ...], np.ndarray]


def _as_trees(examples: Sequence[Example]) -> Arrangement:
    ids, positions, trees, rows = [], [], [], []
    start = 0
    for example in examples:
        prompt, common = len(example.prompt), example.common
        branch = example.rejected[common:-1]
        tree = Tree(prompt + len(example.chosen) - 1, prompt + common, len(branch))
        ids += [example.prompt, example.chosen[:-1], branch]
        positions += [np.arange(tree.trunk), tree.shared + np.arange(tree.branch)]
        winner = start + np.arange(prompt - 1, tree.trunk)
        rows.append(_only_trained(example, winner))
        if len(example.rejected):
            rows += [winner[: common + 1], start + tree.trunk + np.arange(tree.branch)]
        trees.append(tree)
        start += tree.trunk + tree.branch
    row = np.concatenate(ids, dtype=np.int64)
    return row[None], np.concatenate(positions)[None], tuple(trees), np.concatenate(rows)


def _as_rows(examples: Sequence[Example]) -> Arrangement:
    width = max(len(e.prompt) + max(len(e.chosen), len(e.rejected)) - 1 for e in examples)
    ids: list[np.ndarray] = []
    rows = []
    for example in examples:
        for response in filter(len, (example.chosen, example.rejected)):
            sequence = np.concatenate([example.prompt, response[:-1]], dtype=np.int64)
            predicting = len(ids) * width + np.arange(len(example.prompt) - 1, len(sequence))
            rows.append(_only_trained(example, predicting))
            # Padding comes last, where a causal model's real tokens cannot see it.
            ids.append(np.pad(sequence, (0, width - len(sequence))))
    return np.stack(ids), np.tile(np.arange(width), (len(ids), 1)), (), np.concatenate(rows)
