"""Runs of the training core on random token ids, in this process or over plain gloo processes."""

import multiprocessing
import traceback
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from bmc_platform.training import loop, rendezvous
from bmc_platform.training.config import Blueprint, Run
from bmc_platform.training.schedule import Schedule
from tests.step import oracle
from tests.step.support import make_model, make_rows

CPU = torch.device("cpu")
ROWS = make_rows(count=9)  # 13 pairs: with 2 held out, batches of 4 end with a short one
HELD_OUT = 2


def save_model(folder, family="llama", dtype=torch.float32, **shape):
    make_model(family, **shape).to(dtype).save_pretrained(folder)
    return str(folder)


def make_run(folder, model, rows=ROWS, held_out=HELD_OUT, lora_rank=0, steps=5, lr=1e-3, batch=4, **changes):
    """A DPO-BMC run whose last `held_out` rows are for validation."""
    folder = Path(folder)
    (folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer" / "tokenizer_config.json").write_text("{}")
    table = pa.Table.from_pylist(
        [{"row": n + 1, **row, "held_out": n >= len(rows) - held_out} for n, row in enumerate(rows)]
    )
    with pa.ipc.new_file(folder / "examples.arrow", table.schema) as writer:
        writer.write_table(table)
    run = Run(
        key="key",
        blueprint=Blueprint(model, lora_rank, 2 * lora_rank),
        method_name="dpo-bmc",
        schedule=Schedule(steps, batch, lr),
        data=str(folder / "examples.arrow"),
        tokenizer=str(folder / "tokenizer"),
        out=str(folder / "out"),
        cache=str(folder / "cache"),
        reference_digest=model,
        precision="fp32",
    )
    return replace(run, **changes)


def train(run, device=CPU, **arguments):
    return loop.train(run, device, **arguments)


class Interrupted(Exception):
    pass


def train_until(run, step, device=CPU):
    """End the run abruptly once it has computed `step`, before any checkpoint of that step."""

    def report(event, value):
        if event == "step" and value["step"] == step:
            raise Interrupted

    with pytest.raises(Interrupted):
        loop.train(run, device, report)


def curve(result, name="loss"):
    return [metrics[name] for metrics in result["history"] if name in metrics]


def weights_in(folder):
    return {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def exported(run):
    return weights_in(Path(run.out) / "model")


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def assert_same_update(actual, expected, start, tolerance=2e-3):
    """Adam magnifies rounding where a gradient is near zero, so updates are compared as whole vectors."""
    assert actual.keys() == expected.keys() == start.keys()
    error, size = (
        torch.cat([(one[n] - expected[n]).flatten() for n in start]).norm() for one in (actual, start)
    )
    assert size > 0
    assert error <= tolerance * size


def plain(folder):
    return oracle.plain_copy(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def assert_gives_the_trainers_log_probs(model, result):
    assert result["samples"]
    for position, (log_probs, _) in result["samples"].items():
        (expected,) = oracle.pair_log_probs(model, [ROWS[position]])
        assert log_probs == pytest.approx(torch.cat(expected).tolist(), abs=5e-5)


def on_workers(count, function, *arguments, address=None):
    """What `function(*arguments)` returns on each of `count` processes of one group."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch.distributed.fsdp", "peft"])
    shared, results = context.Queue(), context.Queue()
    group = (count, shared, address)
    processes = [
        context.Process(target=_work, args=(rank, *group, results, function, arguments))
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    try:
        found = {}
        for _ in processes:
            rank, failure, value = results.get(timeout=240)
            assert not failure, failure
            found[rank] = value
        return [found[rank] for rank in range(count)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _work(rank, count, shared, address, results, function, arguments):
    def from_first(value):
        if rank:
            return shared.get()
        for _ in range(count - 1):
            shared.put(value)
        return value

    torch.set_num_threads(1)
    try:
        with rendezvous.process_group(CPU, rank, count, from_first, address):
            value = function(*arguments)
        results.put((rank, None, value))
    except Exception:
        results.put((rank, traceback.format_exc(), None))
