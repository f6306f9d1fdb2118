"""Attention over packed trees, plugged into any model through transformers' `AttentionInterface`.

Each branch is the end of an ordinary causal sequence. With the keys of those sequences gathered,
the whole tree is one call of variable-length attention.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from bmc_platform.training.blockwise import blockwise_attention
from bmc_platform.training.packing import Branch, send

IMPLEMENTATION = "bmc_trees"
# Later versions of torch want to be told that there are fewer key heads than query heads.
_GROUPED: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Layout:
    """Where each branch's queries and its gathered keys start."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        queries, keys = zip(*branches, strict=True)
        starts = np.cumsum([[0, *queries], [0, *map(len, keys)]], axis=1, dtype=np.int32)
        self.starts = torch.from_numpy(starts.T.copy())
        self.query_starts, self.key_starts = (send(torch.from_numpy(row), device) for row in starts)
        self.key_rows = send(torch.from_numpy(np.concatenate(keys)), device)
        # A length held as a tensor's size can vary in compiled code, where a plain number would be fixed.
        self.longest = torch.empty(max(map(len, keys)), 0, device=device)


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8
    )


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_layout: Layout,
    use_flash: bool,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """[1, heads, T, width] in and [1, T, heads, width] out, as the interface asks."""
    layout, width = tree_layout, query.shape[-1]
    scale = width**-0.5 if scaling is None else scaling
    # Under autocast the rotation leaves queries and keys in float32.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    if not use_flash or softcap or width % 8 or width > 256 or value.shape[-1] != width:
        settings = layout.key_rows, layout.starts, scale, sliding_window, softcap
        return blockwise_attention(query, key, value, *settings)[None], None
    key, value = key.index_select(0, layout.key_rows), value.index_select(0, layout.key_rows)
    longest = layout.longest.shape[0]
    window = (sliding_window - 1 if sliding_window else -1, 0)
    bounds = (layout.query_starts, layout.key_starts, longest, longest)
    output: Any = varlen_attn(query, key, value, *bounds, scale=scale, window_size=window, **_GROUPED)
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, tree_attention)
