"""What training loads and exports, seen through plain transformers and peft."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from bmc_platform.training import pretrained
from tests.step import oracle
from tests.training.support import (
    assert_gives_the_trainers_log_probs,
    curve,
    exported,
    make_run,
    plain,
    save_model,
    train,
    weights_in,
)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "gpt2"])
def test_each_family_trains_from_bfloat16_files_and_exports_what_was_trained(tmp_path, family):
    base = save_model(tmp_path / "base", family, torch.bfloat16)
    run = make_run(tmp_path, base, steps=2, token_samples=2)
    result = train(run)
    assert result["shared_prefix"]
    assert curve(result)[0] == pytest.approx(math.log(2), abs=1e-6)
    assert exported(run).keys() == weights_in(base).keys()
    assert_gives_the_trainers_log_probs(plain(Path(run.out, "model")), result)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_is_exported_as_an_adapter_and_merged(tmp_path, family):
    base = save_model(tmp_path / "base", family)
    run = make_run(tmp_path, base, steps=2, lr=1e-2, lora_rank=4, token_samples=2, recompute=True)
    result = train(run)
    before, after = weights_in(base), exported(run)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed
    assert all(after[name].ndim == 2 and ("mlp" in name or "attn" in name) for name in changed)
    assert_gives_the_trainers_log_probs(plain(Path(run.out, "model")), result)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), f"{run.out}/adapter")
    assert_gives_the_trainers_log_probs(oracle.plain_copy(adapted.merge_and_unload()), result)

    # Trained further, the adapter is part of both the policy and its reference.
    further = make_run(tmp_path / "further", f"{run.out}/adapter", steps=1, token_samples=2)
    again = train(further)
    assert curve(again) == pytest.approx([math.log(2)], abs=1e-6)
    for position, (_, reference) in again["samples"].items():
        assert reference == pytest.approx(result["samples"][position][0], abs=5e-5)


def test_generation_stops_where_training_ended_a_turn_and_keeps_the_bases_settings(tmp_path):
    base = save_model(tmp_path / "base")
    # transformers loads these settings, and refuses to save them.
    Path(base, "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "temperature": 0.6}))
    run = make_run(tmp_path, base, steps=1, export_precision="bf16")
    train(replace(run, blueprint=replace(run.blueprint, stop_ids=[7])))
    model = pretrained.open_model(f"{run.out}/model")
    assert (model.generation_config.eos_token_id, model.generation_config.temperature) == ([7, 2], 0.6)
    assert model.dtype == torch.bfloat16


def test_weights_are_not_rounded_to_a_type_that_only_the_configuration_names(tmp_path):
    config = Path(save_model(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    assert pretrained.open_model(str(tmp_path)).dtype == torch.float32


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory map")
def test_an_opened_model_is_a_view_of_its_files(tmp_path):
    model = pretrained.open_model(save_model(tmp_path, "gemma2", torch.bfloat16))
    pretrained.restore_constants(model)
    regions = [
        range(*(int(end, 16) for end in region.addr.split("-")))
        for region in psutil.Process().memory_maps(grouped=False)
        if region.path.startswith(str(tmp_path))
    ]
    assert all(any(weight.data_ptr() in region for region in regions) for weight in model.parameters())
