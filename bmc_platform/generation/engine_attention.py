"""Attention for many sequences in one unpadded row, over a cache of fixed-size blocks.

It is plugged into a model through transformers' `AttentionInterface`. Shapes: N tokens of the row,
H query heads, G key-value heads, D head width, B tokens of a block, T (token, head, block) triples.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

NAME = "bmc_paged"
BLOCK = 32
# Up to this many new tokens of a sequence read the cache in place. More are worth one copy of it.
SHORT = 16


@dataclass(frozen=True)
class Piece:
    """The next tokens of one sequence."""

    ids: list[int]
    start: int  # the position of the first
    blocks: list[int]  # where the sequence is cached, in order
    logits: int  # how many of the last tokens need logits

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


@dataclass
class Cache:
    """Each layer's keys (blocks, G, D, B) and values (blocks, G, B, D), shaped by the first it sees."""

    blocks: int
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def layer(self, index: int, key_NGD: Tensor, value_NGD: Tensor) -> tuple[Tensor, Tensor]:
        if index not in self.layers:
            groups = key_NGD.shape[1]
            self.layers[index] = (
                key_NGD.new_empty(self.blocks, groups, key_NGD.shape[2], BLOCK),
                value_NGD.new_empty(self.blocks, groups, BLOCK, value_NGD.shape[2]),
            )
        return self.layers[index]

    @property
    def bytes_per_block(self) -> int:
        return sum(tensor[0].nbytes for pair in self.layers.values() for tensor in pair)


@dataclass(frozen=True)
class Lookups:
    """Which rows of the cache each token reads, for layers of one shape."""

    query_T: Tensor
    key_rows_TD: Tensor
    value_rows_TB: Tensor
    hidden_TB: Tensor
    starts: Tensor  # where each (token, head) begins in T, and then the end


class Batch:
    """What the layers of one forward pass share."""

    def __init__(self, pieces: list[Piece], cache: Cache, device: torch.device) -> None:
        self.pieces, self.cache, self.device = pieces, cache, device
        positions = [position for piece in pieces for position in range(piece.start, piece.end)]
        self.position_N = torch.tensor(positions, device=device)
        self.block_N = torch.tensor(
            [piece.blocks[at // BLOCK] for piece in pieces for at in range(piece.start, piece.end)],
            device=device,
        )
        self.slot_N = self.position_N % BLOCK
        self.long: list[tuple[slice, Piece, Tensor]] = []
        self.short: list[tuple[int, Piece]] = []
        first = 0
        for piece in pieces:
            rows = range(first, first := first + len(piece.ids))
            if len(rows) > SHORT:
                self.long.append((slice(rows.start, rows.stop), piece, self._tensor(piece.blocks)))
            else:
                self.short += [(row, piece) for row in rows]
        self._lookups: dict[tuple, Lookups] = {}

    def _tensor(self, values: list) -> Tensor:
        return torch.tensor(values, device=self.device)

    @cached_property
    def short_rows(self) -> Tensor:
        return self._tensor([row for row, _ in self.short])

    def lookups(self, heads: int, groups: int, width: int, window: int | None) -> Lookups:
        if known := self._lookups.get(shape := (heads, groups, width, window)):
            return known
        position = self.position_N[self.short_rows]
        counts = (position // BLOCK + 1).repeat_interleave(heads)
        starts = F.pad(counts.cumsum(0), (1, 0))
        query_T = torch.repeat_interleave(counts)
        token_T, head_T = query_T // heads, query_T % heads
        order_T = torch.arange(len(query_T), device=self.device) - starts[query_T]
        table = self._tensor([block for _, piece in self.short for block in piece.blocks])
        table_starts = self._tensor([0, *(len(piece.blocks) for _, piece in self.short)]).cumsum(0)
        page_T = (table[table_starts[token_T] + order_T] * groups + head_T // (heads // groups)).int()
        own_slot_T1 = (position[token_T] - order_T * BLOCK).int()[:, None]
        slot_B = torch.arange(BLOCK, device=self.device, dtype=torch.int32)
        self._lookups[shape] = Lookups(
            query_T=query_T,
            key_rows_TD=page_T[:, None] * width + torch.arange(width, device=self.device, dtype=torch.int32),
            # Later slots hold anything, even NaN, which a weight of zero would not cancel.
            value_rows_TB=page_T[:, None] * BLOCK + slot_B.minimum(own_slot_T1),
            hidden_TB=_hidden(own_slot_T1 - slot_B, window),
            starts=starts,
        )
        return self._lookups[shape]


def _hidden(distance: Tensor, window: int | None) -> Tensor:
    return (distance < 0) | (distance >= window) if window else distance < 0


def _window(module: torch.nn.Module) -> int | None:
    config: Any = module.config
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)


def _in_place(query_NHD: Tensor, keys: Tensor, values: Tensor, lookups: Lookups) -> Tensor:
    """Both products are weighted sums of cache rows, which `embedding_bag` takes with no copy or padding."""
    query_T, starts = lookups.query_T, lookups.starts
    score_TB = F.embedding_bag(
        lookups.key_rows_TD,
        keys.flatten(0, 2),
        mode="sum",
        per_sample_weights=query_NHD.flatten(0, 1).index_select(0, query_T),
    ).float()
    score_TB.masked_fill_(lookups.hidden_TB, -torch.inf)
    peak = torch.segment_reduce(score_TB.amax(1), "max", offsets=starts, unsafe=True)
    weight_TB = score_TB.sub_(peak.index_select(0, query_T)[:, None]).exp_()
    total = torch.segment_reduce(weight_TB.sum(1), "sum", offsets=starts, unsafe=True)
    weight_TB.div_(total.index_select(0, query_T)[:, None])
    return F.embedding_bag(
        lookups.value_rows_TB.flatten(),
        values.flatten(0, 2),
        (starts[:-1] * BLOCK).int(),
        mode="sum",
        per_sample_weights=weight_TB.flatten().to(values.dtype),
    ).unflatten(0, query_NHD.shape[:2])


def _from_copy(
    query_NHD: Tensor, keys: Tensor, values: Tensor, piece: Piece, blocks: Tensor, window: int | None
) -> Tensor:
    key_GSD = keys.index_select(0, blocks).permute(1, 0, 3, 2).flatten(1, 2)[:, : piece.end]
    value_GSD = values.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[:, : piece.end]
    seen = None
    if piece.start or window:
        position = torch.arange(piece.end, device=keys.device)
        seen = ~_hidden(position[piece.start :, None] - position, window)
    return F.scaled_dot_product_attention(
        query_NHD.transpose(0, 1)[None],
        key_GSD.contiguous()[None],
        value_GSD[None],
        attn_mask=seen,
        is_causal=seen is None,
        scale=1.0,
        enable_gqa=True,
    )[0].transpose(0, 1)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_batch: Batch,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention scores are capped or biased")
    batch, window = paged_batch, _window(module)
    query_NHD, key_NGD, value_NGD = (states[0].transpose(0, 1) for states in (query, key, value))
    _, heads, width = query_NHD.shape
    query_NHD = query_NHD * (scaling or width**-0.5)
    # Every write precedes every read, so a sequence can share blocks that this very pass fills.
    keys, values = batch.cache.layer(module.layer_idx, key_NGD, value_NGD)
    keys[batch.block_N, :, :, batch.slot_N] = key_NGD
    values[batch.block_N, :, batch.slot_N] = value_NGD

    output_NHD = value.new_empty(len(query_NHD), heads, value.shape[-1])
    if batch.short:
        lookups = batch.lookups(heads, key_NGD.shape[1], width, window)
        attended = _in_place(query_NHD.index_select(0, batch.short_rows), keys, values, lookups)
        output_NHD.index_copy_(0, batch.short_rows, attended)
    for rows, piece, blocks in batch.long:
        output_NHD[rows] = _from_copy(query_NHD[rows], keys, values, piece, blocks, window)
    return output_NHD[None], None


AttentionInterface.register(NAME, attend)
