"""Every method against the padded oracle, and what the formulas imply."""

import copy
import math
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from bmc_platform.errors import UserError
from bmc_platform.training.examples import Example
from bmc_platform.training.forward import PackedModel
from bmc_platform.training.methods import METHODS, SFT, LossConfig, parse_method
from bmc_platform.training.packing import pack
from bmc_platform.training.step import micro_loss, summarise
from tests.step import oracle, support

CONFIG = LossConfig(beta=0.03, delta=2.5, tau=0.3, alpha=0.1, gamma=0.4, kappa=0.7, figa_a=1.2, figa_b=0.3)


@pytest.fixture(scope="module")
def models():
    reference = support.make_model()
    return support.disturbed(reference, 0.002), reference


def rows_for(name):
    rows = support.make_rows()
    if name == "dpo-ew":
        for row in rows:
            for side in ("chosen", "rejected"):
                row[f"{side}_weights"] = np.linspace(0, 1, len(row[f"{side}_ids"])).tolist()
    return rows


def loss_of(name, config, log_probs, reference, marks=(1, 1), chosen=1):
    """The loss, its sums and its gradient for one pair with given log-probabilities."""
    ids = np.arange(len(marks))
    pair = Example(ids[:1], ids[:chosen], ids[chosen:], np.array(marks), reference=np.array(reference))
    log_probs = torch.tensor(log_probs, requires_grad=True)
    loss, sums = micro_loss(log_probs, pack([pair]), parse_method(name), config, 1)
    loss.backward()
    return loss.item(), summarise(sums.tolist(), parse_method(name)), log_probs.grad


@pytest.mark.parametrize("name", METHODS)
def test_loss_and_gradients_match_the_oracle(models, name):
    support.assert_matches_oracle(name, CONFIG, *models, rows_for(name))


@pytest.mark.parametrize("name", [name for name in METHODS if name.endswith("-bmc")])
@pytest.mark.parametrize("changes", [{"nll_weight": 0.4}, {"reference_weighting": "reference"}])
def test_options_match_the_oracle_where_lambda_is_not_clipped(name, changes):
    row = support.make_rows()[0]
    generator = torch.Generator().manual_seed(0)
    sizes = [len(row["chosen_ids"]), len(row["rejected_ids"])]
    policy, reference = -1.5 * torch.rand(2, sum(sizes), generator=generator)
    config = replace(CONFIG, delta=3, **changes)
    marks = row["chosen_diff"] + row["rejected_diff"]
    loss, _, gradient = loss_of(name, config, policy.tolist(), reference.tolist(), marks, sizes[0])
    policy = policy.double().requires_grad_()
    expected = oracle.pair_loss(name, config, row, policy.split(sizes), reference.double().split(sizes))
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradient, policy.grad.float(), rtol=1e-5, atol=1e-7)


def test_sft_matches_the_oracle_on_the_assistants_tokens_only(models):
    rows = [
        {"input_ids": [5, 6, 7, 8, 9, 10, 11, 12], "trained": [0, 0, 1, 1, 0, 1, 1, 0]},
        {"input_ids": [9, 2], "trained": [0, 1]},
        {"input_ids": [4, 4, 3, 2], "trained": [1, 1, 1, 1]},
    ]
    plain = oracle.plain_copy(models[0])
    expected = oracle.sft_loss(plain, rows)
    expected.backward()
    examples = [Example.from_row(row) for row in rows]
    model = PackedModel(copy.deepcopy(models[0]))
    metrics, gradients = support.fast_step(model, examples, SFT, LossConfig(), ranks=2, budget=6)
    assert metrics == {"loss": pytest.approx(expected.item(), rel=1e-5)}
    support.assert_same_gradients(gradients, support.gradients(plain))


def test_delta_zero_is_exactly_dpo():
    values = [-0.2, -3.0], [-1.0, -2.0]
    bmc, dpo = loss_of("dpo-bmc", LossConfig(delta=0), *values), loss_of("dpo", LossConfig(), *values)
    assert bmc[:2] == dpo[:2] and torch.equal(bmc[2], dpo[2])


@pytest.mark.parametrize(("weighting", "reward"), [("policy", 9.5), ("reference", 18.2)])
def test_the_formula_and_the_authors_code_give_their_known_rewards(weighting, reward):
    config = LossConfig(beta=0.1, delta=3, reference_weighting=weighting)
    loss, _, _ = loss_of("dpo-bmc", config, [math.log(0.9), -1.0], [math.log(0.01), -1.0])
    assert -math.log(math.expm1(loss)) / 0.1 == pytest.approx(reward, abs=0.05)


@pytest.mark.parametrize("name", METHODS)
def test_a_method_lists_exactly_the_settings_that_change_its_loss(name):
    values = [-0.2, -3.0, -0.7], [-1.0, -0.5, -2.0], (1, 1, 1)
    base = loss_of(name, LossConfig(), *values)[0]
    changes = {field.name: 0.77 for field in fields(LossConfig)} | {"reference_weighting": "reference"}
    matter = {key for key in changes if loss_of(name, LossConfig(**{key: changes[key]}), *values)[0] != base}
    assert matter == set(parse_method(name).settings)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("log_probs", [[0.0, 0.0], [-500.0, 0.0], [0.0, -500.0]])
def test_certain_and_impossible_tokens_stay_finite(name, log_probs):
    _, metrics, gradient = loss_of(name, LossConfig(), log_probs, [-1.0, 0.0])
    assert all(map(math.isfinite, metrics.values())) and gradient.isfinite().all()


def test_metrics_are_unweighted_and_report_both_responses():
    config = LossConfig(beta=0.5, delta=3)
    _, metrics, _ = loss_of("dpo-bmc", config, [math.log(0.5), -4.0], [math.log(0.25), -3.0], (1, 0))
    del metrics["loss"]
    assert metrics == pytest.approx(
        {
            "reward_chosen": 0.5 * math.log(2),
            "reward_rejected": -0.5,
            "margin": 0.5 * math.log(2) + 0.5,
            "accuracy": 1,
            "logp_chosen": math.log(0.5),
            "logp_rejected": -4,
            "mean_lambda": (3 + 1) / 2,
            "kl": 0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75),
        }
    )


def test_names_follow_the_literature_and_a_misspelling_is_offered_its_cure():
    assert parse_method("R-DPO-BMC") == METHODS["rdpo-bmc"]
    with pytest.raises(UserError, match="Did you mean 'dpo-bmc'"):
        parse_method("dpo_bmc")
