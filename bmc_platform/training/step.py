"""One micro-batch's share of the loss and of the metrics. Nothing here waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bmc_platform.training.examples import Example
from bmc_platform.training.methods import LossConfig, Method
from bmc_platform.training.objectives import OBJECTIVES, Response, mean_nll
from bmc_platform.training.packing import Batch
from bmc_platform.training.weights import token_weights

SUMS = (
    "examples",
    "scored",
    "loss",
    "reward_chosen",
    "reward_rejected",
    "logp_chosen",
    "logp_rejected",
    "accuracy",
    "kl",
    "lambda",
)


def divisor(examples: Sequence[Example], method: Method) -> int:
    """What the loss of a global batch is a mean over: its pairs, or the trained tokens of demonstrations."""
    return sum(example.scored for example in examples) if method.objective == "sft" else len(examples)


def micro_loss(
    log_probs: Tensor, batch: Batch, method: Method, config: LossConfig, divide_by: float
) -> tuple[Tensor, Tensor]:
    """The loss to call `backward` on, and the `SUMS`. Both add up over micro-batches and ranks."""
    if batch.is_filler:
        return log_probs.sum() * 0, log_probs.new_zeros(len(SUMS))
    if batch.reference is None and method.needs_reference:
        raise ValueError(f"{method.objective} needs examples that carry the reference's log-probabilities")
    reference = log_probs.detach() if batch.reference is None else batch.reference
    weights = token_weights(method.weighting, log_probs, batch.marks, config.delta)
    rewards = weights * (log_probs - reference)
    if config.reference_weighting == "reference":
        own_weights = token_weights(method.weighting, reference, batch.marks, config.delta)
        rewards = weights * log_probs - own_weights * reference
    totals = _by_response(batch, log_probs, weights * log_probs, rewards, batch.marks * log_probs)
    winner, loser = (Response._make([*totals[:, :, side], batch.lengths[:, side]]) for side in (0, 1))
    losses = OBJECTIVES[method.objective](winner, loser, config)
    if config.nll_weight:
        losses = losses + config.nll_weight * mean_nll(winner)
    loss = losses.sum()
    with torch.no_grad():
        sums = _sums(loss, log_probs, reference, weights, batch, method, config)
    return (loss / divide_by).to(log_probs.dtype), sums


def summarise(sums: Sequence[float], method: Method) -> dict[str, float]:
    """The metrics, from the `SUMS` of a whole global batch or validation set."""
    total = dict(zip(SUMS, sums, strict=True))
    if method.objective == "sft":
        return {"loss": total["loss"] / total["scored"]}
    names = ["loss", "reward_chosen", "reward_rejected", "logp_chosen", "logp_rejected", "accuracy"]
    means = {name: total[name] / total["examples"] for name in names}
    means["margin"] = means["reward_chosen"] - means["reward_rejected"]
    means["mean_lambda"] = total["lambda"] / total["scored"]
    means["kl"] = total["kl"] / total["examples"]
    return means


def _by_response(batch: Batch, *values: Tensor) -> Tensor:
    """[len(values), P, 2]. In float64, since the loss is a small difference of these long sums."""
    stacked = torch.stack(values).double()
    totals = stacked.new_zeros(len(values), batch.lengths.numel()).index_add(1, batch.responses, stacked)
    return totals.unflatten(1, (-1, 2))


def _sums(
    loss: Tensor,
    log_probs: Tensor,
    reference: Tensor,
    weights: Tensor,
    batch: Batch,
    method: Method,
    config: LossConfig,
) -> Tensor:
    log_prob, log_ratio, kl = _by_response(batch, log_probs, log_probs - reference, _kl(log_probs, reference))
    # Rewards are unweighted, so that methods compare. With no reference, the reward is SimPO's.
    if method.needs_reference:
        reward = config.beta * log_ratio
    else:
        reward = (config.beta if method.objective == "simpo" else 1) * log_prob / batch.lengths.clamp(min=1)
    values = [
        loss.new_full((), len(batch.lengths)),
        batch.lengths.sum(),
        loss,
        *reward.sum(0),
        *log_prob.sum(0),
        (reward[:, 0] > reward[:, 1]).sum(),
        kl[:, 0].sum(),
        weights.sum(),
    ]
    return torch.stack([value.to(log_probs.dtype) for value in values])


def _kl(log_probs: Tensor, reference: Tensor) -> Tensor:
    """KL(π ‖ π_ref) between "this token" and "any other": the lower bound that cached values allow."""
    rest, reference_rest = (-torch.expm1(x.clamp(max=-1e-7)) for x in (log_probs, reference))
    return log_probs.exp() * (log_probs - reference) + rest * (rest / reference_rest).log()
