"""Attention for many sequences in one unpadded row, which reads transformers' paged cache in place.

It is plugged into a model through transformers' `AttentionInterface`. Shapes: N tokens of the row,
H query heads, G key-value heads, D head width, B tokens of a block, T (token, head, block) triples.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

NAME = "bmc_paged"
BLOCK = 32
# Up to this many new tokens of a sequence read the cache in place. More are worth one copy of it.
SHORT = 16


class Piece(NamedTuple):
    """The next tokens of one sequence."""

    ids: list[int]
    start: int  # the position of the first
    blocks: list[int]  # where the sequence is cached, in order
    logits: int  # how many of the last tokens need logits


class Batch:
    """What the layers of a pass share. `pages(layer)` is keys and values, with blocks `stride` apart."""

    def __init__(self, pieces: Sequence[Piece], pages: Callable, stride: int, device: torch.device) -> None:
        self.pieces, self.pages = pieces, pages
        most = max(len(piece.blocks) for piece in pieces)
        table = [piece.blocks + [0] * (most - len(piece.blocks)) for piece in pieces]
        self.table = torch.tensor(table, device=device) * stride
        places = [(row, piece.start + at) for row, piece in enumerate(pieces) for at in range(len(piece.ids))]
        self.piece_N, self.position_N = torch.tensor(places, device=device).T.contiguous()
        self.page_N, self.slot_N = self.table[self.piece_N, self.position_N // BLOCK], self.position_N % BLOCK
        self.short = (self.piece_N.bincount() <= SHORT)[self.piece_N].nonzero()[:, 0]
        self.readers: dict[tuple, InPlace] = {}


class InPlace:
    """Both products are weighted sums of cache rows, which `embedding_bag` takes with no copy or padding."""

    def __init__(self, batch: Batch, heads: int, groups: int, width: int, window: int | None) -> None:
        piece, position, device = (
            batch.piece_N[batch.short],
            batch.position_N[batch.short],
            batch.short.device,
        )
        counts = (position // BLOCK + 1).repeat_interleave(heads)
        self.starts = F.pad(counts.cumsum(0), (1, 0))  # where each (token, head) begins in T, then the end
        self.query_T = torch.repeat_interleave(counts)
        token_T, group_T = self.query_T // heads, self.query_T % heads // (heads // groups)
        order_T = torch.arange(len(token_T), device=device) - self.starts[self.query_T]
        page_T1 = (batch.table[piece[token_T], order_T] * groups + group_T).int()[:, None]
        own_slot_T1 = (position[token_T] - order_T * BLOCK).int()[:, None]
        slot_B = torch.arange(BLOCK, device=device).int()
        self.key_rows_TD = page_T1 * width + torch.arange(width, device=device).int()
        # Later slots hold anything, even NaN, which a weight of zero would not cancel.
        self.value_rows_TB = page_T1 * BLOCK + slot_B.minimum(own_slot_T1)
        self.hidden_TB = _hidden(own_slot_T1 - slot_B, window)

    def __call__(self, query_NHD: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        query_T, starts = self.query_T, self.starts
        query_TD = query_NHD.flatten(0, 1).index_select(0, query_T)
        score_TB = F.embedding_bag(
            self.key_rows_TD, keys.flatten(0, 2), mode="sum", per_sample_weights=query_TD
        )
        score_TB = score_TB.float().masked_fill_(self.hidden_TB, -torch.inf)
        peak = torch.segment_reduce(score_TB.amax(1), "max", offsets=starts, unsafe=True)
        weight_TB = score_TB.sub_(peak.index_select(0, query_T)[:, None]).exp_()
        total = torch.segment_reduce(weight_TB.sum(1), "sum", offsets=starts, unsafe=True)
        weights = weight_TB.div_(total.index_select(0, query_T)[:, None]).flatten().to(values.dtype)
        rows, bags = self.value_rows_TB.flatten(), (starts[:-1] * BLOCK).int()
        output = F.embedding_bag(rows, values.flatten(0, 2), bags, mode="sum", per_sample_weights=weights)
        return output.view(query_NHD.shape)


def _hidden(distance: Tensor, window: int | None) -> Tensor:
    return (distance < 0) | (distance >= window) if window else distance < 0


def _from_copy(
    query_NHD: Tensor, keys: Tensor, values: Tensor, start: int, pages: Tensor, window: int | None
) -> Tensor:
    position = torch.arange(end := start + len(query_NHD), device=keys.device)
    pages = pages[: (end - 1) // BLOCK + 1]
    key_GSD = keys.index_select(0, pages).permute(1, 0, 3, 2).flatten(1, 2)[:, :end].contiguous()
    value_GSD = values.index_select(0, pages).transpose(0, 1).flatten(1, 2)[:, :end]
    seen = ~_hidden(position[start:, None] - position, window) if start or window else None
    states = (query_NHD.transpose(0, 1)[None], key_GSD[None], value_GSD[None])
    output = F.scaled_dot_product_attention(*states, seen, is_causal=seen is None, scale=1.0, enable_gqa=True)
    return output[0].transpose(0, 1)


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention scores are capped or biased")
    batch: Batch = options["paged_batch"]
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    window = getattr(module.config, "sliding_window", None) if slides else None
    query_NHD, key_NGD, value_NGD = (states[0].transpose(0, 1) for states in (query, key, value))
    (_, heads, width), groups = query_NHD.shape, key_NGD.shape[1]
    query_NHD = query_NHD * (options.get("scaling") or width**-0.5)
    # Nothing else looks inside a page, so each is laid out as `InPlace` reads it.
    keys, values = batch.pages(module.layer_idx)
    keys, values = keys.view(len(keys), groups, width, BLOCK), values.view(len(values), groups, BLOCK, width)
    keys[batch.page_N, :, :, batch.slot_N] = key_NGD
    values[batch.page_N, :, batch.slot_N] = value_NGD

    output_NHD = value.new_empty(query_NHD.shape)
    if len(batch.short):
        if (shape := (heads, groups, width, window)) not in batch.readers:
            batch.readers[shape] = InPlace(batch, *shape)
        attended = batch.readers[shape](query_NHD.index_select(0, batch.short), keys, values)
        output_NHD.index_copy_(0, batch.short, attended)
    end = 0
    for index, piece in enumerate(batch.pieces):
        rows = slice(end, end := end + len(piece.ids))
        if len(piece.ids) > SHORT:
            output_NHD[rows] = _from_copy(
                query_NHD[rows], keys, values, piece.start, batch.table[index], window
            )
    return output_NHD[None], None


AttentionInterface.register(NAME, attend)
