"""The unweighted objectives against TRL's own trainers, on the same token ids."""

import copy

import pytest
import torch

from bmc_platform.training.forward import PackedModel
from bmc_platform.training.methods import LossConfig, parse_method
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


def assert_same_step(name, loss, trained, policy, reference, rows):
    loss.backward()
    for row in rows:
        row.update({f"{side}_diff": [0] * len(row[f"{side}_ids"]) for side in ("chosen", "rejected")})
    examples = support.with_reference(PackedModel(copy.deepcopy(reference)), rows)
    model = PackedModel(copy.deepcopy(policy))
    metrics, gradients = support.fast_step(model, examples, parse_method(name), CONFIG)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    support.assert_same_gradients(gradients, support.gradients(trained), 3e-5)


@pytest.mark.parametrize(
    ("name", "loss", "beta"), [("dpo", "sigmoid", CONFIG.beta), ("ipo", "ipo", CONFIG.tau)]
)
def test_objectives_with_a_reference(setup, tmp_path, name, loss, beta):
    tokenizer, policy, reference = setup
    trainer = trl.DPOTrainer(
        copy.deepcopy(policy),
        copy.deepcopy(reference),
        args=trl.DPOConfig(str(tmp_path), loss_type=[loss], beta=beta, **COMMON),
        train_dataset=datasets.Dataset.from_list(tiny.sample_pairs(4)),
        processing_class=tokenizer,
    )
    rows = list(trainer.train_dataset)
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    assert_same_step(name, loss, trainer.model, policy, reference, rows)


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
