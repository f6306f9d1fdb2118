"""λ, the weight of each token's log-probability."""

import torch
from torch import Tensor

from bmc_platform.training.methods import Weighting


def token_weights(weighting: Weighting, log_probs: Tensor, marks: Tensor, delta: float) -> Tensor:
    if weighting == "confidence":
        # 1 + min(1 / π, δ) in the diff. An overflow of 1 / π to infinity is clamped like any other value.
        return 1 + marks * torch.exp(-log_probs.detach()).clamp(max=delta)
    if weighting == "given":
        return 1 + marks * delta
    return torch.ones_like(marks)
