"""What is decided before a model loads: settings, schedule, held-out rows and memory."""

from itertools import chain

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform.errors import UserError
from bmc_platform.training import hardware, holdout, samples
from bmc_platform.training.schedule import Schedule, count_steps, default_batch_size
from bmc_platform.training.settings import SftSettings, TrainSettings
from tests.support import tiny


def settings(kind=TrainSettings, **values):
    return kind.parse({"data": "pairs.jsonl", "model": "org/model", **values})


def result_of(**values):
    return settings(**values).result_settings()


def test_defaults_are_the_methods_own():
    assert result_of().items() >= {"method": "dpo-bmc", "beta": 0.05, "delta": 2.5, "lr": 5e-7}.items()
    assert result_of(method="SimPO").items() >= {"method": "simpo", "beta": 2, "gamma": 1}.items()
    assert result_of(lora_rank=8).items() >= {"lr": 5e-6, "lora_alpha": 16}.items()
    assert settings(SftSettings).peak_lr() == 2e-5


def test_only_what_changes_the_result_identifies_a_run():
    assert result_of(method="dpo", delta=1) == result_of(method="dpo", delta=3)
    assert result_of(method="dpo-mc", delta=1) != result_of(method="dpo-mc", delta=3)
    assert result_of(method="orpo", reference="org/other") == result_of(method="orpo")
    assert result_of(lr=5e-7, beta=0.05, workers=8, token_budget=64, checkpoint_every=3) == result_of()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"method": "dpo-bmx"}, "Did you mean 'dpo-bmc'"),
        ({"distance_split": "7/6"}, "such as 2/6"),
        ({"lr": 0}, "lr"),
        ({"beta": float("nan")}, "beta"),
        ({"lora_alpha": 8}, "needs lora_rank"),
        ({"gpus": 2}, "more workers"),
        ({"validation_share": 0.1, "validation_data": "more.jsonl"}, "not both"),
    ],
)
def test_bad_settings_are_explained(values, message):
    with pytest.raises(UserError, match=message):
        settings(**values)


@given(st.integers(1, 300), st.sampled_from(["cosine", "linear", "constant"]), st.floats(0, 1))
def test_the_rate_reaches_its_peak_and_is_never_zero(steps, shape, warmup):
    rates = [Schedule(steps, 1, 1.0, shape, warmup).lr_at(step) for step in range(1, steps + 1)]
    assert min(rates) > 0
    assert max(rates) == 1


def test_the_default_schedule_warms_up_for_a_tenth_and_then_falls():
    rates = [Schedule(30, 1, 3.0).lr_at(step) for step in range(1, 31)]
    assert rates[:3] == [1, 2, 3]
    assert rates[16] == pytest.approx(1.5)
    assert rates[2:] == sorted(rates[2:], reverse=True)


@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 3))
def test_each_epoch_sees_each_example_once(examples, batch_size, epochs):
    steps = count_steps(examples, batch_size, epochs, None)
    seen = list(chain.from_iterable(Schedule(steps, batch_size, 1.0).batches(examples)))
    assert len(seen) == examples * epochs
    assert all(sorted(seen[n : n + examples]) == list(range(examples)) for n in range(0, len(seen), examples))


def test_small_data_gets_a_smaller_batch_and_max_steps_may_repeat_it():
    assert [default_batch_size(count, None) for count in (5, 100, 2559, 61135)] == [1, 5, 127, 128]
    assert count_steps(32, 8, None, 10) == 10
    assert count_steps(32, 8, 1, 10) == 4


def held_out_rows(rows, share, prompt=lambda row: [row]):
    table = pa.table({"row": rows, "prompt_ids": [prompt(row) for row in rows]})
    return {row for row, flag in zip(rows, holdout.held_out(table, share), strict=True) if flag}


@given(st.integers(1, 400), st.floats(0.01, 0.5))
def test_held_out_rows_are_the_share_asked_for_whichever_others_survive(count, share):
    rows = list(range(1, count + 1))
    chosen = held_out_rows(rows, share)
    assert abs(len(chosen) - share * count) <= 3
    assert held_out_rows(rows[::3], share) == chosen & set(rows[::3])


def test_a_prompt_is_never_on_both_sides():
    chosen = held_out_rows(list(range(1, 200)), 0.2, prompt=lambda row: [row % 50])
    assert chosen
    assert not {row % 50 for row in chosen} & {row % 50 for row in set(range(1, 200)) - chosen}


def test_by_default_small_data_is_left_whole():
    counts = [holdout.default_share(rows, rows) * rows for rows in (999, 5000, 61135)]
    assert counts == pytest.approx([0, 100, 500])


def test_layers_are_recomputed_only_as_memory_requires():
    needs = hardware.Footprint(
        state=10**9, logits=0, layers=32, layer_per_token=200_000, input_per_token=8000
    )

    def fit(free, budget=None, recompute=None):
        return hardware.fit_activations(needs, free * 10**9, "cuda", 4000, budget, recompute)

    assert fit(200) == (hardware.AMPLE_TOKENS["cuda"], 0)
    budget, recomputed = fit(20)
    assert 0 < recomputed < 32
    assert (
        budget * needs.per_token(recomputed)
        <= 19e9 * hardware.USABLE_SHARE
        < 4000 * needs.per_token(recomputed - 1)
    )
    assert fit(2)[1] == 32
    assert fit(200, 512, True) == (512, 32)
    assert fit(2, 512, False) == (512, 0)


def test_token_texts_join_up_to_the_text():
    tokenizer, text = tiny.make_tokenizer(), "We add 北京 and é 🙂.<|im_end|>"
    ids = tokenizer.encode(text)
    texts = samples.token_texts(tokenizer, ids)
    assert (len(texts), "".join(texts)) == (len(ids), text)
