"""Variable-length causal attention from matrix products, for wherever the flash kernel does not run.

It takes a block of queries at a time against only the keys that the block can see, and keeps no scores.
Shapes: K key heads, G query heads for each, T queries, N keys, D the head's width.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A CPU wants a block's scores in its cache. A GPU wants few launches.
CPU_BLOCK, GPU_BLOCK = 128, 1024


class Block(NamedTuple):
    """The last query sees up to the last key."""

    queries: slice
    keys: slice


@torch.compiler.disable
def blockwise_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: list[list[int]],
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """[tokens, heads, D] in and out. `starts` has the offsets of each sequence's queries, and of its keys."""
    blocks = list(_blocks(starts, CPU_BLOCK if query.is_cpu else GPU_BLOCK, window))
    with torch.autocast(query.device.type, enabled=False):
        return _Attention.apply(query, key, value, blocks, scale, window, softcap)


def _blocks(starts: list[list[int]], size: int, window: int | None) -> Iterator[Block]:
    for (first, end), (first_key, key_end) in zip(*map(pairwise, starts), strict=True):
        shift = key_end - end
        # Cutting at round key counts makes shapes recur, and oneDNN builds a kernel for each new shape.
        cuts = [cut - shift for cut in range(first_key, key_end, size) if cut - shift > first]
        for low, high in pairwise([first, *cuts, end]):
            seen_from = max(first_key, low + shift - window + 1) if window else first_key
            yield Block(slice(low, high), slice(seen_from, high + shift))


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """[T, K·G, D] to [K, T, G, D], in float32 at the least."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1).to(dtype)


def _rows(tensor: Tensor, span: slice) -> Tensor:
    """[K, span·G, D]: the query heads that share a key head make one taller matrix."""
    return tensor[:, span].contiguous().flatten(1, 2)


def _probabilities(
    query: Tensor, key: Tensor, future: Tensor, count: int, window: int | None, softcap: float | None
) -> tuple[Tensor, Tensor | None]:
    """A block's attention weights, and the slope of the soft cap."""
    scores, slope = query @ key.mT, None
    if softcap:
        slope = 1 - scores.div_(softcap).tanh_().square()
        scores.mul_(softcap)
    seen = key.shape[1]
    grid = scores.unflatten(1, (count, -1))
    grid[..., -count:] += future[:count, None, :count]
    if window and seen > window:
        too_old = torch.ones(count, seen, dtype=torch.bool, device=key.device).tril_(seen - count - window)
        grid.masked_fill_(too_old[:, None], -torch.inf)
    return scores.softmax(-1), slope


def _future(blocks: list[Block], like: Tensor) -> Tensor:
    size = max(block.queries.stop - block.queries.start for block in blocks)
    return like.new_full((size, size), -torch.inf).triu_(1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[Block],
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.settings = blocks, scale, window, softcap
        heads = key.shape[1]
        q, k, v = (_by_key_head(x, heads) for x in (query, key, value))
        k, future = k * scale, _future(blocks, q)
        output = q.new_empty(*query.shape[:2], value.shape[2])
        out = _by_key_head(output, heads)
        for queries, keys in blocks:
            count = queries.stop - queries.start
            weights, _ = _probabilities(_rows(q, queries), _rows(k, keys), future, count, window, softcap)
            out[:, queries] = (weights @ _rows(v, keys)).unflatten(1, (count, -1))
        return output.to(query.dtype)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        blocks, scale, window, softcap = ctx.settings
        heads = inputs[1].shape[1]
        q, k, v, d_out = (_by_key_head(x, heads) for x in (*inputs, d_output))
        k, future = k * scale, _future(blocks, q)
        gradients = [q.new_empty(inputs[0].shape), *(q.new_zeros(x.shape) for x in inputs[1:])]
        d_q, d_k, d_v = (_by_key_head(x, heads) for x in gradients)
        for queries, keys in blocks:
            count = queries.stop - queries.start
            q_rows, k_rows, d_rows = _rows(q, queries), _rows(k, keys), _rows(d_out, queries)
            weights, slope = _probabilities(q_rows, k_rows, future, count, window, softcap)
            d_scores = torch._softmax_backward_data(d_rows @ _rows(v, keys).mT, weights, -1, weights.dtype)
            if slope is not None:
                d_scores *= slope
            d_q[:, queries] = (d_scores @ k_rows).unflatten(1, (count, -1))
            d_k[:, keys, 0].add_(d_scores.mT @ q_rows, alpha=scale)
            d_v[:, keys, 0].add_(weights.mT @ d_rows)
        return (*(x.to(d_output.dtype) for x in gradients), None, None, None, None)
