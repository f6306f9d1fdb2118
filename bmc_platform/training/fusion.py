"""Compiling the decoder layers: one whole graph for every layer, length and pass, or none."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.utils._pytree import tree_leaves, tree_map_only

# Each kind of layer needs one, a named reference as many again, and very long rows get their own.
MOST_GRAPHS = 16


class Fusion:
    """Replaces each layer's `forward`, which leaves hooks such as FSDP's outside the compiled code."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.on = False
        self.failure: str | None = None
        self._layers = list(layers)

    def start(self) -> None:
        for layer in self._layers:
            layer.forward = self._switchable(layer.forward)
        self.on = True
        if torch._dynamo.config.disable:
            self.stop("TORCH_COMPILE_DISABLE is set")

    def stop(self, failure: str) -> None:
        self.on, self.failure = False, self.failure or failure

    def _switchable(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(eager, fullgraph=True)

        def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            # A lone token, such as an idle worker's filler, would be compiled apart.
            if self.on and hidden.shape[1] > 1:
                try:
                    return _run(compiled, hidden, args, kwargs)
                except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                    # Finishing the pass keeps this worker in step with the others.
                    self.stop(str(getattr(error, "inner_exception", error)).strip().partition("\n")[0])
            return eager(hidden, *args, **kwargs)

        return forward


def _run(compiled: Callable[..., Any], hidden: Tensor, args: tuple, kwargs: dict[str, Any]) -> Any:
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
    settings = torch._functorch.config.patch(
        force_non_lazy_backward_lowering=True,  # so that a failure comes here
        # On a CPU, making a norm's or a gate's output again costs no more than fetching it from memory.
        ban_recompute_materialized_backward=not hidden.is_cpu,
    )
    with settings, torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS), torch.enable_grad():
        output = compiled(hidden, *args, **kwargs)
    return output if training else tree_map_only(Tensor, Tensor.detach, output)
