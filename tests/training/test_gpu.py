"""The loop on a real GPU. These need only torch, transformers, peft and pyarrow."""

import math
from dataclasses import replace

import pytest
import torch

from bmc_platform.errors import UserError
from bmc_platform.training import hardware, passes, rendezvous
from tests.training.support import (
    assert_same_update,
    curve,
    exported,
    make_run,
    save_model,
    train,
    train_until,
    weights_in,
)

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def test_float32_under_fsdp_gives_the_cpus_update(unbroken, llama, tmp_path):
    run = make_run(tmp_path, llama)
    with rendezvous.process_group(GPU):
        result = train(run, GPU)
    assert curve(result) == pytest.approx(curve(unbroken[1]), abs=1e-4)
    assert_same_update(exported(run), exported(unbroken[0]), weights_in(llama), tolerance=1e-2)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bfloat16_starts_at_ln_2_and_stays_near_float32(llama, tmp_path, lora_rank):
    exact = make_run(tmp_path / "exact", llama, lora_rank=lora_rank)
    run = make_run(tmp_path, llama, lora_rank=lora_rank, precision=None, recompute=True, token_samples=2)
    result = train(run, GPU)
    assert result["precision"] == hardware.choose_precision(GPU)
    assert curve(result)[0] == pytest.approx(math.log(2), abs=1e-6)
    assert curve(result) == pytest.approx(curve(train(exact)), abs=0.05)
    assert_same_update(exported(run), exported(exact), weights_in(llama), tolerance=0.4)
    if hardware.peak_flops(GPU):
        assert all(0 < mfu < 1 for mfu in curve(result, "mfu"))


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_resumed_run_follows_the_unbroken_one(llama, tmp_path, lora_rank):
    whole = make_run(tmp_path, llama, lora_rank=lora_rank, precision="bf16", checkpoint_every=2)
    broken = replace(whole, out=str(tmp_path / "broken"))
    train_until(broken, step=4, device=GPU)
    assert curve(train(broken, GPU)) == pytest.approx(curve(train(whole, GPU)), abs=0.02)
    # GPU kernels add in no fixed order, so two runs round differently.
    assert_same_update(exported(broken), exported(whole), weights_in(llama), tolerance=0.1)


def test_updates_of_5e_7_reach_the_export(tmp_path):
    model = save_model(tmp_path / "base", dtype=torch.bfloat16)
    run = make_run(tmp_path, model, precision="bf16", lr=5e-7, steps=2)
    train(run, GPU)
    name = "model.layers.0.mlp.up_proj.weight"
    assert (exported(run)[name] != weights_in(model)[name].float()).float().mean() > 0.8


def test_running_out_of_memory_says_what_to_change(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "accumulate_gradients", lambda *_: torch.empty(2**40, device=GPU))
    with pytest.raises(UserError, match=r"Out of memory.*--token-budget"):
        train(make_run(tmp_path, llama, precision="bf16"), GPU)
