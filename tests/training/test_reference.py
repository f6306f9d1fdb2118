"""The reference cache: shared where the values are the same, and nowhere else."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

import pytest

from bmc_platform.errors import UserError
from bmc_platform.training import reference
from bmc_platform.training.dataset import Dataset, read_table
from bmc_platform.training.loading import Compute, load_policy
from bmc_platform.training.methods import LossConfig
from tests.step import oracle
from tests.training.support import (
    CPU,
    HELD_OUT,
    ROWS,
    curve,
    make_run,
    plain,
    save_model,
    train,
)


def computed_for(run, precision="fp32", report=lambda *_: None):
    data = Dataset(read_table(Path(run.data)))
    load = partial(load_policy, run, data, Compute(CPU, "fp32"), report)
    return reference.attach(run, data, Compute(CPU, precision), load, report)[0]


def test_other_methods_deltas_and_seeds_reuse_it(unbroken):
    run, result = unbroken
    assert result["reference_computed"] == len(ROWS)
    other = replace(run, method_name="ipo", loss=LossConfig(delta=1), schedule=replace(run.schedule, seed=5))
    assert computed_for(other) == 0


def test_other_weights_precision_or_token_ids_do_not(unbroken, llama, tmp_path):
    run = unbroken[0]
    changed = [ROWS[0] | {"prompt_ids": [1, *ROWS[0]["prompt_ids"][1:]]}, *ROWS[1:]]
    assert computed_for(replace(run, reference_digest="other")) == len(ROWS)
    assert computed_for(run, precision="bf16") == len(ROWS)
    assert computed_for(make_run(tmp_path, llama, changed, cache=run.cache)) == len(ROWS)


def test_a_short_run_scores_only_what_it_sees_and_a_longer_one_adds_the_rest(llama, tmp_path):
    assert computed_for(make_run(tmp_path, llama, steps=1)) == 4 + HELD_OUT
    assert computed_for(make_run(tmp_path, llama, steps=9)) == len(ROWS) - 4 - HELD_OUT


def test_a_damaged_file_is_computed_again(llama, tmp_path):
    run = make_run(tmp_path, llama)
    computed_for(run)
    (file,) = Path(run.cache).rglob("*.arrow")
    file.write_bytes(file.read_bytes()[:100])
    assert computed_for(run) == len(ROWS)


def test_a_cache_that_cannot_be_written_is_a_mistake(llama, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Choose another --cache"):
        computed_for(make_run(tmp_path, llama, cache=str(tmp_path / "file")))


def test_runs_that_start_together_compute_it_once(llama, tmp_path):
    run = make_run(tmp_path, llama)
    computing, waiting = Event(), Event()

    def hold_until_the_other_waits(event, value):
        computing.set()
        assert waiting.wait(120)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(computed_for, run, report=hold_until_the_other_waits)
        assert computing.wait(120)
        assert computed_for(run, report=lambda *_: waiting.set()) == 0
        assert first.result() == len(ROWS)


def test_a_named_reference_is_used(llama, tmp_path):
    other = save_model(tmp_path / "other", "mistral")
    run = make_run(tmp_path, llama, reference=other, reference_digest=other, steps=1, batch=11)
    expected = oracle.preference_loss("dpo-bmc", LossConfig(), plain(llama), plain(other), ROWS[:11]).item()
    assert abs(expected - math.log(2)) > 0.01
    assert curve(train(run)) == pytest.approx([expected], rel=1e-5)


def test_an_objective_without_a_reference_skips_the_pass(llama, tmp_path):
    run = make_run(tmp_path, llama, method_name="simpo-bmc", steps=1)
    (metrics,) = train(run)["history"]
    assert not Path(run.cache).exists()
    assert "val_margin" in metrics
    assert not {"kl", "val_kl"} & metrics.keys()
