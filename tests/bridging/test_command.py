"""`bmc bridge` on real Ray, through an endpoint that edits by rule."""

import asyncio
import socket
import threading
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from bmc_platform.bridging import stage
from bmc_platform.bridging.settings import BridgeSettings
from bmc_platform.errors import Stopped
from tests.bridging import server as endpoint
from tests.bridging.server import MODEL, by_rule, error, serving
from tests.bridging.support import command, context_in, number_of, saved_rows, text
from tests.support import tiny

KEY = "sk-test-0123456789"


def test_failures_are_recorded_and_the_rest_finish_in_order(bmc, ray_cluster, tmp_path, monkeypatch):
    samples = tiny.sample_pairs(150)
    data, out = tiny.write_jsonl(tmp_path / "in.jsonl", samples), tmp_path / "out.jsonl"
    faulty, in_flight = True, Counter()

    async def answer(call):
        if faulty and number_of(call) == 3:
            await asyncio.sleep(600)
        if number_of(call) == 5:
            return error(400, "This model's maximum context length is 8 tokens")
        in_flight["now"] += 1
        in_flight["most"] = max(in_flight["most"], in_flight["now"])
        await asyncio.sleep(0.01 * (number_of(call) % 5))
        in_flight["now"] -= 1
        return await by_rule(call)

    monkeypatch.setenv("EDITOR_KEY", KEY)
    with serving(answer, key=KEY) as server:
        arguments = command(
            data, server.url, out, "--api-key-env", "EDITOR_KEY", "--concurrency", 8, "--json"
        )
        first = bmc(*arguments, "--timeout", 2, "--attempts", 2)
        rows = tiny.read_jsonl(out)
        assert first.json["statuses"] == {"accepted": 148, "failed": 1, "too_long": 1}
        assert (first.json["prompt_tokens"], first.json["completion_tokens"]) == (14_800, 1_480)
        assert [row["row"] for row in rows] == list(range(1, 151))
        for row, sample in zip(rows, samples, strict=True):
            edit = endpoint.last_word_from_reference(
                {"draft": sample["rejected"], "reference": sample["chosen"]}
            )
            assert text(row, "chosen") == (sample["chosen"] if row["row"] in (3, 5) else edit)
        assert "no answer in 2 s" in rows[2]["status_detail"]
        assert 1 < in_flight["most"] <= 8
        assert not any(KEY in file.read_text() for file in tmp_path.rglob("*") if file.is_file())

        faulty = False
        server.calls.clear()
        assert bmc(*arguments).json["statuses"] == {"accepted": 149, "too_long": 1}
        assert set(map(number_of, server.calls)) == {3, 5}


def test_a_bad_editor_is_stopped_early_and_its_answers_are_kept(bmc, ray_cluster, tmp_path):
    data, out = tiny.write_jsonl(tmp_path / "in.jsonl", tiny.sample_pairs(3000)), tmp_path / "out.jsonl"

    async def decline(call):
        if len(server.calls) > 400:
            await asyncio.sleep(600)
        return "I cannot help with that."

    with serving(decline) as server:
        stopped = bmc(*command(data, server.url, out))
        asked = len(server.calls)
        again = bmc(*command(data, server.url, out))
    assert stopped.status == again.status == 1
    assert "0 of" in stopped.err and "refusal" in stopped.err and "I cannot help with that" in stopped.err
    assert "saved by an earlier run" in again.err
    assert asked <= len(server.calls) <= 400 + 32
    assert not out.exists()


@pytest.mark.slow
def test_credit_that_runs_out_stops_the_stage_and_loses_nothing(bmc, ray_cluster, pairs_file, tmp_path):
    credit = 10

    async def answer(call):
        nonlocal credit
        credit -= 1
        return await by_rule(call) if credit >= 0 else error(402, "Out of credit")

    with serving(answer) as server:
        arguments = command(pairs_file, server.url, tmp_path / "out.jsonl", "--concurrency", 1, "--json")
        stopped = bmc(*arguments)
        assert stopped.status == 2 and "no credit" in stopped.err
        assert len(server.calls) == 11
        credit = 14
        assert bmc(*arguments).json["statuses"] == {"accepted": 24}


def test_answers_are_saved_while_a_request_hangs_and_an_interrupt_ends_it(ray_cluster, pairs_file, tmp_path):
    context, hung_up = context_in(tmp_path, ray_cluster), threading.Event()

    async def hang_on_one(call):
        if number_of(call) != 3:
            return await by_rule(call)
        try:
            while len(saved_rows(tmp_path)) < 23:
                await asyncio.sleep(0.05)
            context.stop.set()
            await asyncio.sleep(600)
        finally:
            hung_up.set()

    with serving(hang_on_one) as server:
        with pytest.raises(Stopped):
            stage.run(BridgeSettings(data=str(pairs_file), editor=MODEL, endpoint=server.url), context)
        assert hung_up.wait(60)


def kill_the_worker():
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "MapWorker" in " ".join(child.cmdline()):
                child.kill()


@pytest.mark.slow
def test_a_lost_worker_is_replaced_but_not_for_ever(bmc, ray_cluster, pairs_file, tmp_path):
    kills = 3

    async def deadly(call):
        nonlocal kills
        if number_of(call) == 3 and kills:
            while len(saved_rows(tmp_path)) < 23:
                await asyncio.sleep(0.05)
            kills -= 1
            kill_the_worker()
            await asyncio.sleep(600)
        return await by_rule(call)

    with serving(deadly) as server:
        stopped = bmc(*command(pairs_file, server.url, tmp_path / "out.jsonl"))
    assert stopped.status == 1 and "Workers keep dying" in stopped.err and "Traceback" not in stopped.err
    assert Counter(map(number_of, server.calls)) == dict.fromkeys(range(1, 25), 1) | {3: 3}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("key", "denies access"), ("model", "does not serve"), ("url", "Nothing answers")],
)
def test_a_wrong_key_model_or_url_stops_before_any_work(
    bmc, pairs_file, tmp_path, monkeypatch, mistake, message
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-key" if mistake == "key" else KEY)
    with serving(key=KEY) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1" if mistake == "url" else server.url
        editor = "other" if mistake == "model" else MODEL
        result = bmc(
            "bridge",
            "--data",
            pairs_file,
            "--editor",
            editor,
            "--endpoint",
            url,
            "--out",
            tmp_path / "o.jsonl",
        )
    assert result.status == 2 and message in result.err and "sk-" not in result.err
    assert not server.calls and not list(tmp_path.glob("o.jsonl*"))
