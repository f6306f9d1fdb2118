"""From settings and files to a run. Ray is left out, since its start takes far longer than these runs."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from bmc_platform.data.settings import TokenSettings
from bmc_platform.pipeline import inputs
from bmc_platform.settings import ResourceSettings
from bmc_platform.stage import StageContext
from bmc_platform.training import stage
from bmc_platform.training.settings import SftSettings, TrainSettings
from tests.support import tiny
from tests.training.support import train


@contextmanager
def planned(settings, folder):
    pinned = inputs.pin("train", settings)
    places = (str(folder / name) for name in ("out", "work", "cache"))
    context = StageContext("test", "key", *places, place=None, log_metrics=None, inputs=pinned.inputs)
    with stage.planned(pinned.settings, context) as plan:
        yield plan


def train_here(settings, folder):
    with planned(settings, folder) as plan, plan.stored():
        return plan.finish(train(replace(plan.run, precision="fp32")))


def edited_copy(model, folder, **changes):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_mistakes_are_found_before_anything_is_written(bmc, tiny_model, pairs_file, tmp_path):
    foreign = edited_copy(tiny_model, tmp_path / "foreign")
    tokenizer = json.loads((foreign / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (foreign / "tokenizer.json").write_text(json.dumps(tokenizer))
    damaged = edited_copy(tiny_model, tmp_path / "damaged")
    (damaged / "config.json").write_text("{")
    mistakes = {
        "bmc bridge": {"--method": "dpo-bmc"},
        "holds out 0 of the 24": {"--validation-share": 0.001},
        "nothing is held out": {"--validate-every": 2},
        "For validation: --validation-split": {"--validation-split": "test"},
        "is damaged": {"--reference": damaged},
        "another vocabulary": {"--reference": foreign},
        "--max-length 16": {
            "--model": edited_copy(tiny_model, tmp_path / "short", max_position_embeddings=16)
        },
        "is quantized": {
            "--model": edited_copy(tiny_model, tmp_path / "small", quantization_config={"bits": 4})
        },
    }
    for message, changes in mistakes.items():
        flags = {"--data": pairs_file, "--model": tiny_model, "--method": "dpo", **changes}
        outcome = bmc("train", *(word for flag in flags.items() for word in flag), "--out", tmp_path / "out")
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
        assert not list((tmp_path / "out").glob("[!.]*"))


def test_sft_learns_under_another_template_and_exports_it(tiny_model, tmp_path):
    rows = [{"prompt": pair["prompt"], "response": pair["chosen"]} for pair in tiny.sample_pairs(20)]
    data, more = (tiny.write_jsonl(tmp_path / f"{len(part)}.jsonl", part) for part in (rows[:16], rows[16:]))
    values = {"data": str(data), "validation_data": str(more), "model": str(tiny_model)}
    summary = train_here(
        SftSettings(**values, template="instruction", lr=1e-2, batch_size=8, epochs=3), tmp_path
    )
    assert summary.items() >= {"steps": 6, "sequences": 16, "held_out": 4}.items()
    assert summary["val_loss"] < summary["first_loss"] - 0.5
    assert "Instruction" in AutoTokenizer.from_pretrained(summary["model"]).chat_template


def test_a_distance_split_of_a_small_file_is_trained_on_whole(tiny_model, pairs_file, tmp_path):
    values = {"data": str(pairs_file), "model": str(tiny_model), "method": "orpo-mc", "distance_split": "2/6"}
    summary = train_here(TrainSettings(**values), tmp_path)
    assert summary.items() >= {"pairs": 4, "held_out": 0, "steps": 4}.items()
    assert sum(summary["dropped"].values()) == 20
    pairs = tiny.read_jsonl(tmp_path / "out/tokens.jsonl")
    assert [(pair["held_out"], pair["chosen"]["ref_logp"]) for pair in pairs] == [(False, None)] * 4


@pytest.fixture(scope="module")
def bridged_file(tmp_path_factory):
    def reply(text):
        return [{"role": "assistant", "content": text}]

    rows = [
        {
            "prompt": [{"role": "user", "content": pair["prompt"]}],
            "chosen": reply(pair["rejected"].replace("think", "know")),
            "rejected": reply(pair["rejected"]),
            "original_chosen": reply(pair["chosen"]),
            "original_rejected": reply(pair["rejected"]),
            "status": "accepted",
            "bmc_format": 1,
        }
        for pair in tiny.sample_pairs(24)
    ]
    return str(tiny.write_jsonl(tmp_path_factory.mktemp("bridged") / "bridged.jsonl", rows))


def winners(plan, positions):
    return [plan.tokenizer.decode(example.chosen) for example in plan.prepared.data.examples(positions)]


def test_every_method_is_validated_on_the_same_original_pairs(tiny_model, bridged_file, tmp_path):
    values = {"data": bridged_file, "model": str(tiny_model), "validation_share": 0.2, "max_steps": 1}
    with planned(TrainSettings(**values, method="dpo"), tmp_path) as plan:
        expected = winners(plan, plan.prepared.data.validation)
    with planned(TrainSettings(**values), tmp_path) as plan:
        assert winners(plan, plan.prepared.data.validation) == expected
        assert all("know" in text for text in winners(plan, plan.prepared.data.training))
    assert all(text.startswith("We add") for text in expected)
    assert train_here(TrainSettings(**values), tmp_path).items() >= {"pairs": 20, "held_out": 4}.items()
    shown = tiny.read_jsonl(tmp_path / "out/tokens.jsonl")
    assert ["know" in "".join(pair["chosen"]["tokens"]) for pair in shown] == [True] * 4
    assert all(pair["held_out"] and pair["chosen"]["ref_logp"] for pair in shown)


@pytest.mark.parametrize("method", ["dpo-bmc", "dpo-ew"])
def test_separate_validation_pairs_need_no_edits_or_weights(
    tiny_model, bridged_file, pairs_file, tmp_path, method
):
    spans = {f"{side}_spans": [{"start": 0, "end": 6, "weight": 1}] for side in ("chosen", "rejected")}
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [row | spans for row in tiny.read_jsonl(bridged_file)])
    values = {"data": str(data), "validation_data": str(pairs_file), "model": str(tiny_model)}
    summary = train_here(TrainSettings(**values, method=method, max_steps=1, batch_size=500), tmp_path)
    assert summary.items() >= {"pairs": 24, "held_out": 24, "batch_size": 24}.items()
    assert "val_margin" in summary


def test_a_model_replaced_in_its_folder_is_another_reference(tiny_model, pairs_file, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    settings = TrainSettings(data=str(pairs_file), model=str(folder), method="dpo")
    assert train_here(settings, tmp_path)["reference_computed"] == 24
    assert train_here(settings, tmp_path)["reference_computed"] == 0
    tiny.make_model(folder, seed=1)
    assert train_here(settings, tmp_path)["reference_computed"] == 24


def test_every_setting_reaches_the_run(tiny_model, bridged_file, tmp_path):
    def outcome(**values):
        settings = TrainSettings(data=bridged_file, model=str(tiny_model), **values)
        with planned(settings, tmp_path) as plan:
            data, blueprint = plan.prepared.data, replace(plan.run.blueprint, facts={})
            return replace(plan.run, blueprint=blueprint), data.digest(), len(data.validation)

    changes = {
        **dict.fromkeys(("lr", "warmup", "weight_decay", "max_grad_norm", "validation_share"), 0.3),
        **dict.fromkeys(("beta", "delta", "nll_weight", "tau", "alpha", "gamma", "kappa"), 0.3),
        **dict.fromkeys(("figa_a", "figa_b"), 0.3),
        **dict.fromkeys(("batch_size", "epochs", "max_steps", "seed", "lora_rank", "lora_alpha"), 3),
        **dict.fromkeys(("validate_every", "checkpoint_every", "keep_checkpoints", "token_budget"), 3),
        **dict.fromkeys(("shuffle", "recompute", "compile"), False),
        **dict.fromkeys(("precision", "export_precision"), "bf16"),
        "token_samples": 3,
        "schedule": "linear",
        "method": "dpo-bc",
        "reference": str(tiny.make_model(tmp_path / "other", seed=1)),
        "reference_weighting": "reference",
        "distance_split": "1/2",
        "validation_data": bridged_file,
    }
    methods = {
        "tau": "ipo",
        "alpha": "rdpo",
        "gamma": "simpo",
        "kappa": "orpo",
        "figa_a": "figa",
        "figa_b": "figa",
    }
    needs = {name: {"method": method} for name, method in methods.items()}
    needs |= {"lora_alpha": {"lora_rank": 2}, "validate_every": {"validation_share": 0.2}}
    tested_elsewhere = {*TokenSettings.model_fields, *ResourceSettings.model_fields, "validation_split"}
    assert changes.keys() == TrainSettings.model_fields.keys() - tested_elsewhere
    usual = outcome()
    for name, value in changes.items():
        before = outcome(**needs[name]) if name in needs else usual
        assert outcome(**needs.get(name, {}), **{name: value}) != before, name


def test_a_folders_other_split_is_validated_on(tiny_model, tmp_path):
    (tmp_path / "data").mkdir()
    for split, count in (("train", 6), ("test", 3)):
        tiny.write_jsonl(tmp_path / "data" / f"{split}.jsonl", tiny.sample_pairs(count, seed=count))
    values = {"data": str(tmp_path / "data"), "model": str(tiny_model), "validation_split": "test"}
    with planned(TrainSettings(**values, method="dpo"), tmp_path) as plan:
        assert (len(plan.prepared.data.training), len(plan.prepared.data.validation)) == (6, 3)
