"""The unweighted objectives against TRL's own trainers, on the same token ids."""

import copy
from dataclasses import replace

import pytest
import torch

from bmc_platform.training.examples import Example
from bmc_platform.training.forward import PackedModel
from bmc_platform.training.methods import SFT, LossConfig, parse_method
from tests.step import support
from tests.support import tiny

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

CONFIG = LossConfig(beta=0.3, tau=0.2, gamma=0.6, kappa=0.4)
COMMON = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


@pytest.fixture(scope="module")
def setup():
    tokenizer = tiny.make_tokenizer()
    reference = support.make_model(vocab_size=len(tokenizer), attention_dropout=0.0)
    return tokenizer, support.disturbed(reference, 0.005), reference


def assert_same_step(name, loss, trained, policy, reference, rows, config=CONFIG):
    loss.backward()
    for row in rows:
        row.update({f"{side}_diff": [0] * len(row[f"{side}_ids"]) for side in ("chosen", "rejected")})
    examples = support.with_reference(PackedModel(copy.deepcopy(reference)), rows)
    model = PackedModel(copy.deepcopy(policy))
    metrics, gradients = support.fast_step(model, examples, parse_method(name), config)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    support.assert_same_gradients(gradients, support.gradients(trained), 3e-5)


@pytest.mark.parametrize(
    ("name", "options", "nll_weight"),
    [
        ("dpo", {"loss_type": ["sigmoid"], "beta": CONFIG.beta}, 0),
        ("ipo", {"loss_type": ["ipo"], "beta": CONFIG.tau}, 0),
        ("dpo", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5], "beta": CONFIG.beta}, 0.5),
    ],
)
def test_objectives_with_a_reference(setup, tmp_path, name, options, nll_weight):
    tokenizer, policy, reference = setup
    # TRL's NLL is a mean over a micro-batch's tokens and ours over each winner's, so they agree on one pair.
    pairs = tiny.sample_pairs(1 if nll_weight else 4)
    trainer = trl.DPOTrainer(
        copy.deepcopy(policy),
        copy.deepcopy(reference),
        args=trl.DPOConfig(str(tmp_path), **options, **COMMON),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    rows = list(trainer.train_dataset)
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    assert_same_step(
        name, loss, trainer.model, policy, reference, rows, replace(CONFIG, nll_weight=nll_weight)
    )


def test_sft(setup, tmp_path):
    tokenizer, policy, _ = setup
    rows = [
        {"input_ids": [5, 6, 7, 8, 9, 10, 11], "trained": [0, 0, 1, 1, 0, 1, 1]},
        {"input_ids": [9, 4, 2], "trained": [0, 0, 1]},
    ]
    data = datasets.Dataset.from_list(rows).rename_column("trained", "assistant_masks")
    args = trl.SFTConfig(str(tmp_path), **COMMON)
    trainer = trl.SFTTrainer(copy.deepcopy(policy), args, train_dataset=data, processing_class=tokenizer)
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    examples = [Example.from_row(row) for row in rows]
    metrics, gradients = support.fast_step(PackedModel(copy.deepcopy(policy)), examples, SFT, CONFIG)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    support.assert_same_gradients(gradients, support.gradients(trainer.model), 3e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["simpo", "orpo"])
def test_objectives_without_a_reference(setup, tmp_path, name):
    from trl.experimental import cpo, orpo

    tokenizer, policy, reference = setup
    common = {"output_dir": str(tmp_path), "remove_unused_columns": False, **COMMON}
    if name == "simpo":
        options = {"loss_type": "simpo", "cpo_alpha": 0, "beta": CONFIG.beta, "simpo_gamma": CONFIG.gamma}
        kind, args = cpo.CPOTrainer, cpo.CPOConfig(**options, **common)
    else:
        kind, args = orpo.ORPOTrainer, orpo.ORPOConfig(beta=CONFIG.kappa, **common)
    data = datasets.Dataset.from_list(tiny.sample_pairs(1))
    trainer = kind(copy.deepcopy(policy), args=args, train_dataset=data, processing_class=tokenizer)
    row = trainer.train_dataset[0]
    batch = trainer.data_collator([row])
    loss = trainer.compute_loss(trainer.model, batch)
    start = row["chosen_labels"].count(-100)
    ours = {f"{side}_ids": row[f"{side}_input_ids"][start:] for side in ("chosen", "rejected")}
    ours["prompt_ids"] = row["chosen_input_ids"][:start]
    if name == "orpo":
        # TRL's NLL term also covers the prompt. Ours covers the winner alone.
        ids = torch.tensor([row["chosen_input_ids"]])
        with_prompt, without = (
            trainer.model(input_ids=ids, labels=labels).loss
            for labels in (ids, torch.tensor([row["chosen_labels"]]))
        )
        loss = loss - with_prompt + without
    assert_same_step(name, loss, trainer.model, policy, reference, [ours])
