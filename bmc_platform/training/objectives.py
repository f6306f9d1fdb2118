"""The loss of each pair. Every objective is a pure function of sums over the two responses' tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bmc_platform.training.methods import LossConfig


class Response(NamedTuple):
    """Sums over one side's tokens, with one entry for each pair."""

    log_prob: Tensor  # Σ log π
    score: Tensor  # S = Σ λ log π
    reward: Tensor  # R = Σ λ (log π − log π_ref)
    diff_log_prob: Tensor  # Σ log π over the diff
    length: Tensor  # |y|


def dpo(winner: Response, loser: Response, config: LossConfig) -> Tensor:
    return -logsigmoid(config.beta * (winner.reward - loser.reward))


def ipo(winner: Response, loser: Response, config: LossConfig) -> Tensor:
    return (winner.reward / winner.length - loser.reward / loser.length - 1 / (2 * config.tau)) ** 2


def rdpo(winner: Response, loser: Response, config: LossConfig) -> Tensor:
    longer_by = winner.length - loser.length
    return -logsigmoid(config.beta * (winner.reward - loser.reward) + config.alpha * longer_by)


def simpo(winner: Response, loser: Response, config: LossConfig) -> Tensor:
    return -logsigmoid(
        config.beta * (winner.score / winner.length - loser.score / loser.length) - config.gamma
    )


def orpo(winner: Response, loser: Response, config: LossConfig) -> Tensor:
    return mean_nll(winner) - config.kappa * logsigmoid(_log_odds(winner) - _log_odds(loser))


def figa(winner: Response, loser: Response, config: LossConfig) -> Tensor:
    return -config.figa_a * winner.diff_log_prob + config.figa_b * loser.diff_log_prob


def sft(winner: Response, loser: Response, config: LossConfig) -> Tensor:
    return -winner.log_prob


def mean_nll(response: Response) -> Tensor:
    return -response.log_prob / response.length


def _log_odds(response: Response) -> Tensor:
    # The odds of a certain response are infinite.
    log_p = (response.score / response.length).clamp(max=-torch.finfo(torch.float32).eps)
    return log_p - torch.log(-torch.expm1(log_p))


OBJECTIVES: dict[str, Callable[[Response, Response, LossConfig], Tensor]] = {
    objective.__name__: objective for objective in (dpo, ipo, rdpo, simpo, orpo, figa, sft)
}
