"""Whole runs in processes of their own: faults and a kill, and a server that others wrote."""

import asyncio
import json
import math
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from aiohttp import web

from tests.bridging.server import by_rule, completion, error, last_word_from_reference, serving
from tests.bridging.support import command, number_of, saved_rows, text
from tests.support import tiny

pytestmark = pytest.mark.slow
ROWS, CONCURRENCY = 2000, 32
FAULTS = ["throttle", "crash", "hang", "drop", "broken"]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


async def inject(fault, call):
    if fault == "throttle":
        return error(429, "Slow down", **{"Retry-After": "0.05"})
    if fault == "crash":
        return error(500, "Internal error")
    if fault == "hang":
        await asyncio.sleep(600)
    if fault == "drop":
        call.request.transport.abort()
    return web.Response(text='{"choices": [{"message": {"content": "We ta', content_type="application/json")


def test_two_thousand_rows_survive_faults_and_a_kill(tmp_path):
    samples = tiny.sample_pairs(ROWS)
    data, out = tiny.write_jsonl(tmp_path / "in.jsonl", samples), tmp_path / "out.jsonl"
    chance, tries, injected, answered = random.Random(0), Counter(), Counter(), []
    first_fault = {row: chance.choices([*FAULTS, None], [3, 3, 1, 3, 3, 87])[0] for row in range(1, ROWS + 1)}
    cut_off, hopeless = set(range(7, ROWS, 50)), {11: "crash", 12: "drop", 13: "broken"}

    async def answer(call):
        row = number_of(call)
        tries[row] += 1
        if fault := hopeless.get(row) or (tries[row] == 1 and first_fault[row]):
            injected[fault] += 1
            return await inject(fault, call)
        await asyncio.sleep(0.1)
        answered.append((row, time.monotonic()))
        edit = await by_rule(call)
        return completion(edit[:-3], "length") if row in cut_off else edit

    with serving(answer, keep_calls=False) as server:
        options = ("--concurrency", CONCURRENCY, "--timeout", 4, "--attempts", 4, "--json")
        arguments = [
            sys.executable,
            "-m",
            "bmc_platform",
            *map(str, command(data, server.url, out, *options)),
        ]
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda: len(answered) > ROWS // 2 or process.poll() is not None)
                children = psutil.Process(process.pid).children(recursive=True)
            finally:
                process.kill()
        killed, before = time.monotonic(), len(answered)
        for child in psutil.wait_procs(children, timeout=30)[1]:
            with suppress(psutil.NoSuchProcess):
                assert child.status() == psutil.STATUS_ZOMBIE, f"{child.name()} outlived the kill"
        saved, wasted = saved_rows(tmp_path), len(answered) - before
        assert saved and not out.exists()
        unsaved = [killed - at for row, at in answered[:before] if row not in saved]
        print(f"{len(unsaved)} unsaved, the oldest {max(unsaved, default=0):.1f} s; {wasted} after the kill")
        resumed_from = len(answered)
        summary = json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout)

    assert set(injected) == set(FAULTS)
    assert {row for row, _ in answered[resumed_from:]} == set(range(1, ROWS + 1)) - saved - set(hopeless)
    assert summary["resumed"] == len(saved) > ROWS // 10
    rows = tiny.read_jsonl(out)
    assert [row["row"] for row in rows] == list(range(1, ROWS + 1))
    for row, sample in zip(rows, samples, strict=True):
        status = "failed" if row["row"] in hopeless else "cut_off" if row["row"] in cut_off else "accepted"
        edit = last_word_from_reference({"draft": sample["rejected"], "reference": sample["chosen"]})
        assert (row["status"], text(row, "chosen")) == (
            status,
            edit if status == "accepted" else sample["chosen"],
        )
        assert text(row, "rejected") == sample["rejected"]


@pytest.fixture
def third_party_server(smollm):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    serve = [
        "-m",
        "transformers.cli.transformers",
        "serve",
        str(smollm),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen([sys.executable, *serve, "--device", "cpu", "--dtype", "float32"]) as process:
        try:
            wait_until(listening)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def test_edits_from_transformers_serve_train_in_trl(
    bmc, ray_cluster, smollm, third_party_server, tiny_model, tmp_path
):
    from datasets import load_dataset
    from trl import DPOConfig, DPOTrainer

    facts = [
        (
            "What is the capital of Australia?",
            "Canberra has been Australia's capital since 1913.",
            "The capital of Australia is Sydney, a city in the south-east.",
        ),
        (
            "How many legs does a spider have?",
            "Spiders are arachnids, so they have eight legs.",
            "A spider walks on six legs, which are attached to its body.",
        ),
        ("What is 7 times 8?", "Seven eights make 56.", "If you multiply 7 by 8, the result is 54."),
    ]
    rows = [dict(zip(("prompt", "chosen", "rejected"), fact, strict=True)) for fact in facts]
    data, out = tiny.write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    reached = ("--editor", smollm, "--endpoint", third_party_server, "--concurrency", 1)
    summary = bmc("bridge", "--data", data, *reached, "--max-tokens", 40, "--out", out, "--json").json
    assert summary["written"] == 3 and summary["unanswered"] == 0
    assert text(tiny.read_jsonl(out)[0], "chosen") == facts[0][2].replace("Sydney", "Canberra")

    pairs = load_dataset("json", data_files=str(out), split="train", cache_dir=str(tmp_path / "datasets"))
    config = DPOConfig(
        str(tmp_path / "trl"),
        max_steps=4,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = DPOTrainer(str(tiny_model), args=config, train_dataset=pairs)
    trainer.train()
    losses = [step["loss"] for step in trainer.state.log_history if "loss" in step]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3) and losses[-1] < losses[0]
