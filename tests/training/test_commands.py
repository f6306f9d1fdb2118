"""`bmc train`, `bmc sft` and `bmc export`, on Ray Train."""

import math

import pytest
import ray
from transformers import AutoTokenizer

from bmc_platform.errors import Stopped
from bmc_platform.stage import Placement
from bmc_platform.training import ray_train
from tests.support import tiny
from tests.training.support import assert_same_weights, make_run, weights_in
from tests.training.tracked import tracked_steps


@pytest.fixture(scope="module")
def trained(bmc, ray_cluster, tiny_model, pairs_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "out"
    command = ["train", "--data", pairs_file, "--model", tiny_model, "--out", out, "--method", "dpo-mc"]
    command += ["--lr", 1e-3, "--batch-size", 5, "--validation-share", 0.2, "--precision", "fp32"]
    return command, out, bmc(*command, "--workers", 2, "--checkpoint-every", 2, "--json").json


def test_two_workers_train_and_every_step_is_recorded_once(trained):
    _, out, summary = trained
    lines = tiny.read_jsonl(out / "metrics.jsonl")
    assert [line["step"] for line in lines] == tracked_steps(out) == [1, 2, 3, 4]
    assert summary.items() >= {"workers": 2, "pairs": 20, "held_out": 4, "loss": lines[-1]["loss"]}.items()
    assert summary["first_loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert summary["val_margin"] > 0


def test_held_out_tokens_add_up_to_the_validation_margin(trained):
    _, out, summary = trained
    pairs = tiny.read_jsonl(out / "tokens.jsonl")
    rewards = [
        sign * 0.05 * (sum(pair[side]["logp"]) - sum(pair[side]["ref_logp"]))
        for pair in pairs
        for side, sign in (("chosen", 1), ("rejected", -1))
    ]
    assert sum(rewards) / len(pairs) == pytest.approx(summary["val_margin"], abs=1e-4)
    first = pairs[0]
    assert (
        "".join(first["chosen"]["tokens"]) == tiny.sample_pairs(24)[first["row"] - 1]["chosen"] + "<|im_end|>"
    )


def test_the_model_has_its_template_and_a_card_without_local_paths(trained, tmp_path_factory):
    model = trained[1] / "model"
    card = (model / "README.md").read_text()
    assert AutoTokenizer.from_pretrained(model).chat_template == tiny.CHATML
    assert all(fact in card for fact in ("DPO-MC", "pairs.jsonl", "delta: 2.5", "lr: 0.001"))
    assert str(tmp_path_factory.getbasetemp()) not in card


def test_the_same_command_is_done_and_a_changed_one_is_refused(bmc, trained):
    command, out, _ = trained
    before = (out / "metrics.jsonl").read_text()
    again, changed = bmc(*command), bmc(*command, "--delta", 1)
    assert (again.status, changed.status) == (0, 2)
    assert "Reward margin" in again.out
    assert "(delta was 2.5, now 1.0)" in changed.err
    assert (out / "metrics.jsonl").read_text() == before


def test_any_checkpoint_can_be_exported(bmc, trained, tmp_path):
    out = trained[1]
    assert bmc("export", out, "--out", tmp_path / "newest", "--json").json["step"] == 4
    assert_same_weights(weights_in(tmp_path / "newest/model"), weights_in(out / "model"))
    earlier = bmc("export", out / "checkpoints/step-000002", "--out", tmp_path / "earlier")
    assert "step-000002" in earlier.out
    assert "steps: 2" in (tmp_path / "earlier/model/README.md").read_text()
    assert AutoTokenizer.from_pretrained(tmp_path / "earlier/model").chat_template == tiny.CHATML
    assert "no complete checkpoint" in bmc("export", out / "model", "--out", tmp_path / "none").err


def test_a_workers_fatal_error_is_one_message_and_is_not_retried(bmc, ray_cluster, tiny_model, tmp_path):
    rows = [{"prompt": pair["prompt"], "response": pair["chosen"]} for pair in tiny.sample_pairs(8)]
    data = tiny.write_jsonl(tmp_path / "demonstrations.jsonl", rows)
    outcome = bmc("sft", "--data", data, "--model", tiny_model, "--out", tmp_path / "out", "--lr", 1e30)
    assert outcome.status == 1
    assert "Training stopped at step 2" in outcome.err
    assert "Traceback" not in outcome.err
    assert "lost" not in outcome.err
    assert len(tiny.read_jsonl(tmp_path / "out/metrics.jsonl")) == 1


@pytest.mark.slow
def test_stopping_frees_the_workers(ray_cluster, llama, tmp_path):
    def stop_at_first_step(event, value):
        if event == "step":
            raise Stopped

    with pytest.raises(Stopped):
        ray_train.fit(
            make_run(tmp_path, llama, steps=10**4), Placement(1, None, 1, 0), stop_at_first_step, lambda: None
        )
    groups = ray.util.placement_group_table().values()
    assert groups
    assert all(group["state"] == "REMOVED" for group in groups)
