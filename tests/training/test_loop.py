"""The whole loop on one worker."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from bmc_platform.errors import StageError, UserError
from bmc_platform.training import checkpoints, hardware, passes
from bmc_platform.training.methods import LossConfig
from tests.step import oracle
from tests.training.support import (
    HELD_OUT,
    ROWS,
    assert_same_update,
    curve,
    exported,
    make_run,
    plain,
    save_model,
    train,
    weights_in,
)

STORED_CURVE = [0.69315, 0.6919, 0.69734, 0.57211, 0.49289, 0.50868, 0.44511, 0.39901]


def test_the_loop_matches_a_plain_adamw_loop_on_the_padded_formula(llama, tmp_path):
    run = make_run(tmp_path, llama, weight_decay=0.5, token_budget=60)
    result = train(run)

    policy, reference = plain(llama), plain(llama)
    groups = [
        {"params": [p for p in policy.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.5 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups)
    for metrics, batch in zip(result["history"], run.schedule.batches(len(ROWS) - HELD_OUT), strict=True):
        loss = oracle.preference_loss("dpo-bmc", LossConfig(), policy, reference, [ROWS[i] for i in batch])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        for group in optimizer.param_groups:
            group["lr"] = metrics["lr"]
        optimizer.step()
        optimizer.zero_grad()
    assert max(curve(result, "grad_norm")) > 1
    expected = {name: weight.detach().float() for name, weight in policy.named_parameters()}
    assert_same_update(exported(run), expected, weights_in(llama))

    trained, untrained = (oracle.pair_log_probs(model, ROWS[-HELD_OUT:]) for model in (policy, reference))
    margins = [
        0.05 * ((winner - ref_winner).sum() - (loser - ref_loser).sum()).item()
        for (winner, loser), (ref_winner, ref_loser) in zip(trained, untrained, strict=True)
    ]
    assert result["history"][-1]["val_margin"] == pytest.approx(sum(margins) / HELD_OUT, abs=1e-4)
    assert result["history"][-1]["val_accuracy"] == sum(margin > 0 for margin in margins) / HELD_OUT


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("bloom", {"n_head": 4})])
def test_options_hold_with_and_without_a_shared_prefix(tmp_path, family, shape):
    model, other = (
        save_model(tmp_path / f"{size}", family, initializer_range=size, **shape) for size in (0.1, 0.2)
    )
    loss = LossConfig(beta=0.2, delta=40, nll_weight=0.5, reference_weighting="reference")
    options = {
        "reference": other,
        "reference_digest": other,
        "loss": loss,
        "recompute": True,
        "token_budget": 30,
    }
    result = train(make_run(tmp_path, model, steps=1, batch=11, **options))
    policy = plain(model)
    expected = oracle.preference_loss("dpo-bmc", loss, policy, plain(other), ROWS[:11])
    expected.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in policy.parameters()])
    assert (result["shared_prefix"], result["recomputed_layers"]) == (family == "llama", 2)
    assert curve(result) + curve(result, "grad_norm") == pytest.approx(
        [expected.item(), norm.item()], rel=1e-4
    )


def test_the_stored_loss_curve(tmp_path):
    generator = np.random.RandomState(0)  # unlike torch's initialisers, the same in every release
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **shape))
    for _, weight in sorted(model.named_parameters()):
        weight.data = torch.tensor(generator.normal(weight.ndim == 1, 0.1, weight.shape), dtype=torch.float32)
    model.save_pretrained(tmp_path / "base")
    ranges = {"prompt_ids": 64, "chosen_ids": 64, "rejected_ids": 64, "chosen_diff": 2, "rejected_diff": 2}
    rows = [{name: generator.randint(top, size=n) for name, top in ranges.items()} for n in range(3, 15)]
    result = train(make_run(tmp_path, str(tmp_path / "base"), rows, held_out=0, steps=8))
    assert curve(result) == pytest.approx(STORED_CURVE, abs=1e-4), str([round(x, 5) for x in curve(result)])


def test_every_step_has_its_metrics_and_the_first_loss_is_ln_2(unbroken):
    history = unbroken[1]["history"]
    expected = {
        "loss",
        "grad_norm",
        "lr",
        "margin",
        "accuracy",
        "mean_lambda",
        "tokens_per_second",
        "memory_gib",
    }
    expected |= {f"{kind}_{side}" for kind in ("reward", "logp") for side in ("chosen", "rejected")}
    assert all(expected <= metrics.keys() for metrics in history)
    assert history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert history[-1]["val_kl"] > 0


@pytest.mark.parametrize("changes", [{"token_budget": 1}, {"recompute": True}])
def test_memory_choices_leave_the_update_unchanged(unbroken, llama, tmp_path, changes):
    run = make_run(tmp_path, llama, **changes)
    result = train(run)
    assert result["recomputed_layers"] == (2 if "recompute" in changes else 0)
    assert curve(result) == pytest.approx(curve(unbroken[1]), abs=1e-5)
    assert_same_update(exported(run), exported(unbroken[0]), weights_in(llama))


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_updates_of_5e_7_survive_bfloat16_compute_and_the_export(tmp_path, lora_rank):
    model = save_model(tmp_path / "base", dtype=torch.bfloat16)
    run = make_run(tmp_path, model, precision="bf16", lr=5e-7, steps=2, lora_rank=lora_rank)
    result = train(run)
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = weights_in(model)[name], exported(run)[name]
    assert curve(result)[0] == pytest.approx(math.log(2), abs=1e-6)
    assert (after != before.float()).float().mean() > 0.8
    assert (after.bfloat16() == before).float().mean() > 0.9
    assert AutoModelForCausalLM.from_pretrained(Path(run.out) / "model").dtype == torch.float32


def test_supervised_fine_tuning_starts_at_the_oracles_loss_and_learns(llama, tmp_path):
    rows = [
        {
            "input_ids": row["prompt_ids"] + row["chosen_ids"],
            "trained": [0] * len(row["prompt_ids"]) + [1] * len(row["chosen_ids"]),
        }
        for row in ROWS
    ]
    run = make_run(tmp_path, llama, rows, method_name="sft", batch=11, steps=3, token_budget=40)
    result = train(run)
    assert curve(result)[0] == pytest.approx(oracle.sft_loss(plain(llama), rows[:11]).item(), rel=1e-5)
    assert curve(result)[-1] < curve(result)[0]
    assert curve(result, "val_loss")
    assert not Path(run.cache).exists()


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(llama, tmp_path):
    run = make_run(tmp_path, llama, lr=1e30, held_out=0, checkpoint_every=1)
    with pytest.raises(StageError, match=r"step 2, where the .* last good checkpoint is .*step-000001"):
        train(run)
    (kept,) = checkpoints.complete(run.out)
    assert all(weight.isfinite().all() for weight in checkpoints.read(kept).whole_weights().values())
    assert not (Path(run.out) / "model").exists()


def test_a_last_step_that_breaks_the_model_is_not_exported(llama, tmp_path):
    run = make_run(tmp_path, llama, lr=1e39, held_out=0, steps=1, token_samples=2)
    with pytest.raises(StageError, match="after its last step"):
        train(run)
    assert not (Path(run.out) / "model").exists()


def test_a_failed_allocation_says_what_to_change(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "accumulate_gradients", lambda *_: torch.empty(2**60))
    with pytest.raises(UserError, match=r"Out of memory.*--token-budget"):
        train(make_run(tmp_path, llama))


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "free_memory", lambda *_: 1000)
    with pytest.raises(UserError, match=r"Out of memory.*more workers, or LoRA"):
        train(make_run(tmp_path, llama))


def test_compiling_bfloat16_on_a_cpu_is_refused(unbroken, tmp_path):
    with pytest.raises(UserError, match="fp32 on CPUs"):
        train(replace(unbroken[0], out=str(tmp_path), compile=True, precision="bf16"))


def test_a_model_with_weights_missing_is_refused(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "whole", "mistral"))
    model.model.save_pretrained(tmp_path / "headless")
    with pytest.raises(UserError, match=r"no weights for lm_head"):
        train(make_run(tmp_path, str(tmp_path / "headless")))


def test_a_model_that_cannot_take_adapters_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"MambaForCausalLM\. Leave out --lora-rank"):
        train(make_run(tmp_path, save_model(tmp_path / "base", "mamba", state_size=4), lora_rank=2))


def test_a_token_that_the_model_lacks_is_refused(llama, tmp_path):
    with pytest.raises(UserError, match="token id 96"):
        train(make_run(tmp_path, llama, [ROWS[0] | {"prompt_ids": [96]}], held_out=0))
