"""The output head: each prediction's log-probability, from one slice of the vocabulary at a time.

Slicing the vocabulary, and not the tokens, reads the weight once and writes its gradient once, and
gives a token the same result in any batch. Shapes: E predictions, V the vocabulary, D the model's width.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException

CPU_SLICE, GPU_SLICE = 2048, 16384
# Logits kept for the backward pass save it a third of its work. Those beyond this are computed again.
CPU_KEPT_BYTES, GPU_KEPT_SHARE = 300 << 20, 0.1


class Shaping(NamedTuple):
    """What a model does to its head's output."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "Shaping":
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def apply(self, raw: Tensor) -> Tensor:
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def backward(self, gradient: Tensor, logits: Tensor) -> Tensor:
        if self.softcap:
            gradient = gradient * (1 - (logits / self.softcap) ** 2)
        return gradient * self.scale if self.scale != 1 else gradient


def kept_bytes(device: torch.device) -> int:
    """The most memory that logits hold between the forward pass and the backward pass."""
    if device.type == "cuda":
        return int(GPU_KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return CPU_KEPT_BYTES


def log_probs(hidden: Tensor, head: nn.Linear, targets: Tensor, shaping: Shaping, fused: bool) -> Tensor:
    """[E] from hidden states [E, D]. `fused` compiles the arithmetic on the logits."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    bias = None if head.bias is None else head.bias.to(dtype)
    keep = kept_bytes(hidden.device) if torch.is_grad_enabled() else 0
    with torch.autocast(device, enabled=False):
        return _LogProbs.apply(hidden.to(dtype), head.weight.to(dtype), bias, targets, shaping, keep, fused)


def _log_sum_exp(raw: Tensor, shaping: Shaping) -> Tensor:
    return shaping.apply(raw).logsumexp(1)


def _softmax_gradient(raw: Tensor, shaping: Shaping, normaliser: Tensor, upstream: Tensor) -> Tensor:
    logits = shaping.apply(raw)
    gradient = (logits - normaliser[:, None]).exp_().mul_(-upstream[:, None])
    return shaping.backward(gradient, logits).to(raw.dtype)


@cache
def _kernel(function: Callable[..., Tensor], fused: bool) -> Callable[..., Tensor]:
    if not fused:
        return function
    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Tensor:
        nonlocal compiled
        for tensor in filter(torch.is_tensor, arguments):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return compiled(*arguments)
        except TorchDynamoException:  # a little speed is not worth the run
            compiled = function
            return function(*arguments)

    return call


def _slices(weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each slice of V, a column [E, 1] in it for each target, and whether that is the target's own."""
    width = CPU_SLICE if weight.is_cpu else GPU_SLICE
    for start in range(0, len(weight), width):
        stop = min(start + width, len(weight))
        columns = targets[:, None] - start
        clamped = columns.clamp(0, stop - start - 1)
        yield slice(start, stop), clamped, clamped == columns


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, words: slice) -> Tensor:
    return nn.functional.linear(hidden, weight[words], None if bias is None else bias[words])


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shaping: Shaping,
        keep: int,
        fused: bool,
    ) -> Tensor:
        partial, kept, picked = [], {}, hidden.new_zeros(len(targets), 1)
        for words, columns, inside in _slices(weight, targets):
            raw = _project(hidden, weight, bias, words)
            partial.append(_kernel(_log_sum_exp, fused)(raw, shaping))
            picked = torch.where(inside, raw.gather(1, columns), picked)
            keep -= raw.nbytes
            if keep >= 0:
                kept[words.start] = raw
        normaliser, logits = torch.stack(partial, 1).logsumexp(1), shaping.apply(picked[:, 0])
        ctx.save_for_backward(hidden, weight, bias, targets, normaliser, logits)
        ctx.kept, ctx.shaping, ctx.fused = kept, shaping, fused
        return logits - normaliser

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser, logits = ctx.saved_tensors
        # 1 − π is taken before rounding to the compute type, where it would cancel for a confident token.
        at_target = ctx.shaping.backward(-upstream * torch.expm1(logits - normaliser), logits)
        at_target = at_target.to(hidden.dtype)[:, None]
        d_hidden = torch.zeros_like(hidden, dtype=normaliser.dtype)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, columns, inside in _slices(weight, targets):
            raw = ctx.kept.pop(words.start, None)
            if raw is None:
                raw = _project(hidden, weight, bias, words)
            d_raw = _kernel(_softmax_gradient, ctx.fused)(raw, ctx.shaping, normaliser, upstream)
            d_raw.scatter_(1, columns, torch.where(inside, at_target, d_raw.gather(1, columns)))
            d_hidden += d_raw @ weight[words]
            if d_weight is not None:
                torch.mm(d_raw.T, hidden, out=d_weight[words])
            if d_bias is not None:
                d_bias[words] = d_raw.sum(0)
        return d_hidden.to(hidden.dtype), d_weight, d_bias, None, None, None, None
