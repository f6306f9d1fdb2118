"""Half of a layer's activations are products of others that are kept anyway. These are not kept.

A norm's output, a gate and a gated value each cost one pass over memory to make again, and no matrix product.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

Recipe = Callable[[], Tensor]


def recomputing_cheap_ones() -> saved_tensors_hooks:
    return saved_tensors_hooks(_recipe, lambda recipe: recipe())


def _recipe(tensor: Tensor) -> Recipe:
    """The node that made a tensor runs after those that use it, so its own inputs are still there."""
    node: Any = tensor.grad_fn
    shape = tensor.shape
    while node is not None and node.name() == "ViewBackward0":
        node = node.next_functions[0][0]
    name = node and node.name()
    if name == "SiluBackward0":
        make = _once(node, lambda: torch.nn.functional.silu(node._saved_self))
    # A product keeps both factors only if both need a gradient.
    elif name == "MulBackward0" and all(source is not None for source, _ in node.next_functions):
        make = _once(node, lambda: node._saved_self * node._saved_other)
    else:
        kept = tensor.detach()
        return lambda: kept
    return lambda: make().reshape(shape)


def _once(node: Any, recipe: Recipe) -> Recipe:
    """All users of the node's output share one result, which is freed with the last of them."""
    known = node.metadata.get("recipe")
    shared = (known and known()) or cache(recipe)
    node.metadata["recipe"] = weakref.ref(shared)
    return shared
