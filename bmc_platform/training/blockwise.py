"""Variable-length causal attention from matrix products, for wherever the flash kernel does not run.

It takes a block of queries at a time against only the keys that the block can see, and keeps no scores.
It is a torch operator, so a compiled layer sees one call whatever the lengths.
Shapes: K key heads, G query heads for each, T queries, N keys, D the head's width.
"""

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


class _Operands:
    """The inputs by key head, in float32 at the least, and their blocks."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_rows: Tensor,
        starts: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> None:
        self.heads, self.group = key.shape[1], query.shape[1] // key.shape[1]
        self.dtype = torch.promote_types(query.dtype, torch.float32)
        self.window, self.softcap = window, softcap
        self.query = self.by_key_head(query)
        self.key = key.index_select(0, key_rows).to(self.dtype).mul_(scale).transpose(0, 1)
        self.value = value.index_select(0, key_rows).to(self.dtype).transpose(0, 1)
        size = CPU_BLOCK if query.is_cpu else GPU_BLOCK
        self.blocks = _blocks(starts.tolist(), size, window)
        tallest = max(block.queries.stop - block.queries.start for block in self.blocks)
        self.future = self.key.new_full((tallest, tallest), -torch.inf).triu_(1)[:, None]

    def by_key_head(self, tensor: Tensor) -> Tensor:
        """[T, K·G, D] to [K, T, G, D]."""
        return tensor.unflatten(1, (self.heads, -1)).transpose(0, 1).to(self.dtype)

    def weights(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | None]:
        """A block's attention weights, and the slope of the soft cap."""
        scores, slope = torch.bmm(query, key.mT), None
        if self.softcap:
            slope = 1 - scores.div_(self.softcap).tanh_().square()
            scores.mul_(self.softcap)
        count, seen = query.shape[1] // self.group, key.shape[1]
        grid = scores.view(self.heads, count, self.group, seen)
        grid[..., -count:].add_(self.future[:count, :, :count])
        if self.window and seen > self.window:
            too_old = torch.ones(count, seen, dtype=torch.bool, device=key.device)
            grid.masked_fill_(too_old.tril_(seen - count - self.window)[:, None], -torch.inf)
        return torch.softmax(scores, -1, out=scores), slope


def _blocks(starts: list[list[int]], size: int, window: int | None) -> list[Block]:
    blocks = []
    for (first, first_key), (end, key_end) in pairwise(starts):
        shift = key_end - end
        # Cutting at round key counts makes shapes recur, and oneDNN builds a kernel for each new shape.
        # Near either end a cut would leave a sliver, which costs more in calls than it saves in scores.
        cuts = [cut - shift for cut in range(first_key, key_end, size)]
        cuts = [cut for cut in cuts if min(cut - first, end - cut) > size // 3]
        for low, high in pairwise([first, *cuts, end]):
            seen_from = max(first_key, low + shift - window + 1) if window else first_key
            blocks.append(Block(slice(low, high), slice(seen_from, high + shift)))
    return blocks


def _rows(tensor: Tensor, span: slice) -> Tensor:
    """[K, span·G, D]: the query heads that share a key head make one taller matrix."""
    return tensor[:, span].contiguous().flatten(1, -2)


@torch.library.custom_op("bmc::blockwise_attention", mutates_args=())
def blockwise_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_rows: Tensor,
    starts: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """[tokens, heads, D] in and out. `key_rows` lists the keys of each sequence in turn. `starts`, on
    the host, has a row for each sequence and one for the end: where its queries start, and its keys."""
    x = _Operands(query, key, value, key_rows, starts, scale, window, softcap)
    output = query.new_empty(*query.shape[:2], value.shape[2], dtype=x.dtype)
    out = x.by_key_head(output)
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys in x.blocks:
            weights, _ = x.weights(_rows(x.query, queries), _rows(x.key, keys))
            out[:, queries] = torch.bmm(weights, _rows(x.value, keys)).unflatten(1, (-1, x.group))
    return output.to(query.dtype)


@torch.library.custom_op("bmc::blockwise_attention_backward", mutates_args=())
def blockwise_gradients(
    d_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_rows: Tensor,
    starts: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    x = _Operands(query, key, value, key_rows, starts, scale, window, softcap)
    d_query = query.new_empty(query.shape, dtype=x.dtype)
    d_out, d_q = x.by_key_head(d_output), x.by_key_head(d_query)
    d_k, d_v = torch.zeros_like(x.key), torch.zeros_like(x.value)
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys in x.blocks:
            q, k, d = _rows(x.query, queries), _rows(x.key, keys), _rows(d_out, queries)
            weights, slope = x.weights(q, k)
            d_v[:, keys].add_(torch.bmm(weights.mT, d))
            d_scores = torch.bmm(d, _rows(x.value, keys).mT)
            torch._softmax_backward_data(d_scores, weights, -1, x.dtype, grad_input=d_scores)
            if slope is not None:
                d_scores *= slope
            d_q[:, queries] = torch.bmm(d_scores, k).unflatten(1, (-1, x.group))
            d_k[:, keys].add_(torch.bmm(d_scores.mT, q), alpha=scale)
    d_key, d_value = (
        gathered.new_zeros(like.shape).index_add_(0, key_rows, gathered.transpose(0, 1))
        for like, gathered in ((key, d_k), (value, d_v))
    )
    return [gradient.to(d_output.dtype) for gradient in (d_query, d_key, d_value)]


def _keep(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
    return (*blockwise_gradients(d_output, *ctx.saved_tensors, *ctx.settings), *[None] * 5)


blockwise_attention.register_autograd(_backward, setup_context=_keep)
blockwise_attention.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
blockwise_gradients.register_fake(lambda d, q, k, v, *_: [d.new_empty(x.shape) for x in (q, k, v)])
