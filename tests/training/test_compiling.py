"""When a run compiles its layers, and what happens when that fails."""

from dataclasses import replace
from itertools import chain, repeat

import pytest
import torch
from torch._dynamo.exc import TorchDynamoException
from torch._inductor import config as inductor

from bmc_platform.errors import UserError
from bmc_platform.training import head, loading
from tests.training.support import (
    assert_same_update,
    assert_same_weights,
    curve,
    exported,
    make_run,
    on_workers,
    save_model,
    train,
    train_until,
    weights_in,
)


@pytest.fixture(autouse=True)
def nothing_compiled():
    head._kernel.cache_clear()
    yield
    head._kernel.cache_clear()


def broken(function, **options):
    def call(*arguments, **keywords):
        raise TorchDynamoException("No working C++ compiler\nand a long trace")

    return call


def wrong(function, **options):
    return lambda *arguments, **keywords: function(*arguments, **keywords) * 1.1


def notes_of(run):
    notes = []
    train(run, report=lambda event, value: notes.append(value) if event == "note" else None)
    return notes


def test_a_short_run_does_not_compile(llama, tmp_path):
    assert notes_of(make_run(tmp_path, llama, steps=1)) == []


@pytest.mark.parametrize(
    ("compiler", "cause"), [(broken, "No working C++ compiler"), (wrong, "other results")]
)
def test_a_long_run_goes_on_if_compiling_fails(llama, tmp_path, monkeypatch, compiler, cause):
    train(plain := make_run(tmp_path / "plain", llama))
    monkeypatch.setitem(loading.FLOPS_WORTH_COMPILING, "cpu", 0)
    monkeypatch.setattr(torch, "compile", compiler)
    run = make_run(tmp_path / "long", llama)
    assert notes_of(run)[-1].endswith(f"{cause}).")
    assert_same_weights(exported(run), exported(plain))


@pytest.mark.parametrize("calls", [1, 30])
def test_a_compiler_that_fails_later_does_not_end_the_run(llama, tmp_path, monkeypatch, calls):
    def failing_later(function, **options):
        """A layer works for so many calls, the first of which is the check. The head never does."""
        turns = chain(repeat(function, calls if options.get("fullgraph") else 0), repeat(broken(function)))
        return lambda *arguments, **keywords: next(turns)(*arguments, **keywords)

    train(plain := make_run(tmp_path / "plain", llama, token_budget=30))
    monkeypatch.setattr(torch, "compile", failing_later)
    run = make_run(tmp_path / "compiled", llama, token_budget=30, compile=True)
    assert notes_of(run)[1:] == ["Going on without compiling (No working C++ compiler)."]
    assert_same_update(exported(run), exported(plain), weights_in(llama))


def test_torchs_own_switch_turns_compiling_off(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(loading.FLOPS_WORTH_COMPILING, "cpu", 0)
    with torch._dynamo.config.patch(disable=True):
        assert "TORCH_COMPILE_DISABLE" in notes_of(make_run(tmp_path, llama, steps=1))[-1]


def test_a_run_that_was_told_to_compile_stops_if_that_fails(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", broken)
    with pytest.raises(UserError, match=r"\(No working C\+\+ compiler\). Leave out --compile"):
        train(make_run(tmp_path, llama, compile=True))


@pytest.mark.slow
def test_a_machine_with_no_compiler_trains_all_the_same(llama, tmp_path):
    (notes,) = on_workers(1, train_with_no_compiler, make_run(tmp_path, llama))
    assert "No working C++ compiler" in notes[-1]
    assert (tmp_path / "out" / "model").exists()


def train_with_no_compiler(run):
    loading.FLOPS_WORTH_COMPILING["cpu"] = 0
    with (
        inductor.patch({"cpp.cxx": ("no-such-compiler",)}),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        return notes_of(run)


def train_with_no_compiler_on_the_second_worker(run):
    torch.compile = broken if torch.distributed.get_rank() else lambda function, **options: function
    loading.FLOPS_WORTH_COMPILING["cpu"] = 0
    return notes_of(run)


@pytest.mark.slow
def test_workers_give_up_compiling_together(llama, tmp_path):
    notes, _ = on_workers(2, train_with_no_compiler_on_the_second_worker, make_run(tmp_path, llama))
    assert notes[-1] == "Going on without compiling (it failed on another worker)."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "changes"), [(1, {"lora_rank": 3}), (2, {"batch": 3, "token_budget": 50})]
)
def test_compiling_leaves_the_update_as_it_is(llama, tmp_path, workers, changes):
    torch.compiler.reset()
    plain = make_run(tmp_path / "plain", llama, **changes)
    run = make_run(tmp_path / "compiled", llama, compile=True, **changes)
    result = on_workers(workers, train, run)[0] if workers > 1 else train(run)
    assert result["compiled"]
    assert curve(result) == pytest.approx(curve(train(plain)), rel=1e-4)
    assert_same_update(exported(run), exported(plain), weights_in(llama))


@pytest.mark.slow
def test_a_compiled_run_resumes_bit_for_bit(tmp_path):
    torch.compiler.reset()
    whole = make_run(tmp_path, save_model(tmp_path / "model"), compile=True, checkpoint_every=1)
    assert train(whole)["compiled"]
    resumed = replace(whole, out=str(tmp_path / "resumed"))
    train_until(resumed, 3)
    train(resumed)
    assert_same_weights(exported(resumed), exported(whole))
