"""FSDP2 over plain gloo processes."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.training.support import (
    ROWS,
    assert_gives_the_trainers_log_probs,
    assert_same_update,
    curve,
    exported,
    make_run,
    on_workers,
    plain,
    save_model,
    train,
    weights_in,
)


def train_each(runs):
    return {name: train(run) for name, run in runs.items()}


def listening_addresses():
    return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def continued(run, out):
    """The same run, as if it had been killed before its last checkpoint."""
    shutil.copytree(Path(run.out, "checkpoints", "step-000004"), out / "checkpoints" / "step-000004")
    return replace(run, out=str(out))


@pytest.fixture(scope="module")
def two(llama, unbroken, tmp_path_factory):
    """Several runs on two workers, and the first worker's results."""
    folder = tmp_path_factory.mktemp("two")
    other = save_model(folder / "other", "mistral")
    variants = {
        "full": {"checkpoint_every": 1, "token_samples": 2, "token_budget": 50},
        "lora": {"lora_rank": 3, "recompute": True, "steps": 3},
        "one_pair": {"rows": ROWS[:1], "held_out": 0, "steps": 2},
        "named_reference": {"reference": other, "reference_digest": other, "steps": 2},
        "bf16": {"precision": "bf16"},
    }
    runs = {name: make_run(folder / name, llama, **changes) for name, changes in variants.items()}
    runs["from_one"] = continued(unbroken[0], folder / "from_one")
    return runs, on_workers(2, train_each, runs)[0]


@pytest.mark.parametrize("name", ["full", "lora", "one_pair", "named_reference"])
def test_two_workers_give_the_update_of_one(two, llama, tmp_path, name):
    run, result = two[0][name], two[1][name]
    alone = replace(run, out=str(tmp_path / "out"), cache=str(tmp_path / "cache"), token_budget=None)
    expected = train(alone)
    for metric in ("loss", "grad_norm", "margin", "val_margin", "logp_chosen"):
        assert curve(result, metric) == pytest.approx(curve(expected, metric), rel=1e-4, abs=1e-5)
    assert_same_update(exported(run), exported(alone), weights_in(llama))


def test_their_export_stays_tied_and_gives_the_trainers_log_probs(two):
    run, result = two[0]["full"], two[1]["full"]
    model = plain(Path(run.out, "model"))
    assert "lm_head.weight" not in exported(run)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_gives_the_trainers_log_probs(model, result)


def test_bfloat16_starts_at_ln_2_and_stays_near_float32(two, unbroken):
    losses = curve(two[1]["bf16"])
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert losses == pytest.approx(curve(unbroken[1]), abs=0.05)


def test_a_run_resumes_on_another_number_of_workers(two, unbroken, llama, tmp_path):
    on_one, on_three = (continued(two[0]["full"], tmp_path / name) for name in ("one", "three"))
    train(on_one)
    on_workers(3, train, on_three, address="127.0.0.1")
    for run in (two[0]["from_one"], on_one, on_three):
        assert_same_update(exported(run), exported(unbroken[0]), weights_in(llama))


@pytest.mark.parametrize("address", [None, "127.0.0.1"])
def test_workers_listen_on_their_own_address_only(address):
    assert on_workers(2, listening_addresses, address=address) == [{"127.0.0.1"}] * 2
