"""Compiling a decoder layer on a GPU, once for every layer, length and pass."""

import os
import shutil
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

# A short row gains nothing, and as the first to be compiled it would tune the kernels for the wrong size.
FEWEST_TOKENS = 1024


def can_compile() -> bool:
    """Triton builds its launchers with a C compiler."""
    return bool(find_spec("triton")) and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))


def compile_layer(layer: nn.Module) -> None:
    """Replace the layer's `forward`, which leaves hooks such as FSDP's outside the compiled code."""
    eager, compiled = layer.forward, torch.compile(layer.forward)

    def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("use_flash") or hidden.shape[1] < FEWEST_TOKENS:
            return eager(hidden, *args, **kwargs)
        # A pass without gradients would get other kernels, which round otherwise: the reference would
        # then differ from the untrained policy. So it runs the training kernels and drops their graph.
        training = torch.is_grad_enabled()
        if not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        for leaf in tree_leaves((hidden, args, kwargs)):
            if torch.is_tensor(leaf) and leaf.shape[:2] == hidden.shape[:2]:
                torch._dynamo.maybe_mark_dynamic(leaf, 1)
        for tensor in filter(torch.is_tensor, vars(kwargs["tree_layout"]).values()):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch.enable_grad():
            output = compiled(hidden, *args, **kwargs)
        return output if training else tree_map_only(Tensor, Tensor.detach, output)

    layer.forward = forward
