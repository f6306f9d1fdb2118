"""`bmc eval` against an endpoint or saved responses: results, failures, resuming and mistakes."""

import hashlib
import json
import subprocess
import sys
import uuid
from collections import Counter

import pytest

from bmc_platform import storage
from bmc_platform.errors import StageError, Stopped, UserError
from bmc_platform.scoring.settings import EvalSettings
from evals import sources
from tests.evaluation.support import Raw, asked, chat, context_at, endpoint, error, evaluate
from tests.support.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("quick_retries")


def number_in(body):
    return int(asked(body).split()[-1])


def doubles(body):
    return f"The answer is {2 * number_in(body)}."


def test_a_result_has_its_items_counts_and_protocol(bmc, tmp_path, sums, monkeypatch):
    special = {1: "The answer is 3.", 2: "No\u2028idea.", 3: chat("So far 1", "length")}
    monkeypatch.setenv("MY_KEY", "sk-kept-secret")
    with endpoint(lambda body: special.get(number_in(body)) or doubles(body)) as server:
        command = ["eval", "--benchmark", sums, "--model", "[bold]m", "--endpoint", server.url, "--limit", 10]
        command += ["--max-tokens", 77, "--api-key-env", "MY_KEY", "--out", tmp_path / "out"]
        result = bmc(*command, "--json").json["results"]["sums"]
        shown = " ".join(bmc(*command).out.split())
    counts = {key: result[key] for key in ("score", "n", "total", "limit", "cut_off", "unparsed", "failed")}
    assert counts == {
        "score": 70,
        "n": 10,
        "total": 100,
        "limit": 10,
        "cut_off": 1,
        "unparsed": 1,
        "failed": 0,
    }
    assert result["interval"] == pytest.approx([39.68, 89.22], abs=0.01)
    assert (result["protocol"]["max_tokens"], result["protocol"]["template"]) == (77, "the endpoint's")
    assert [(body["max_tokens"], body["temperature"]) for body in server.requests] == [(77, 0)] * 10
    rows = read_jsonl(tmp_path / "out/sums/items.jsonl")
    assert [row["verdict"] for row in rows[:4]] == ["correct", "wrong", "unparsed", "wrong"]
    assert (rows[1]["prompt"], rows[1]["response"], rows[1]["extracted"]) == ("Double 1", special[1], "3")
    assert result["mean_length"] == pytest.approx(sum(len(row["response"]) for row in rows) / 10)
    assert "[bold]m" in shown and "70.00" in shown and "only 10 of 100 items" in shown
    assert len((tmp_path / "out/sums/items.jsonl").read_text().splitlines()) == 10
    assert server.keys == {"Bearer sk-kept-secret"}
    assert not any(b"kept-secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert evaluate(tmp_path / "again", sums, responses=tmp_path / "out/sums/items.jsonl")["score"] == 70


def test_each_benchmark_sends_its_own_limits(tmp_path, data_dir):
    with endpoint(lambda body: "The answer is 18") as server:
        for name, tokens in [("gsm8k", 1024), ("ecqa", 512), ("tabmwp", 1024)]:
            result = evaluate(tmp_path, name, model="m", endpoint=server.url, data_dir=data_dir, limit=1)
            assert server.requests[-1]["max_tokens"] == result["protocol"]["max_tokens"] == tokens
    assert asked(server.requests[-1]).startswith("Coin collections\nName | Number of coins\n")


@pytest.mark.parametrize("server_kind", ["continues", "ignores", "refuses"])
def test_qa_answers_are_opened_where_the_server_can_and_the_result_says_how(tmp_path, data_dir, server_kind):
    def script(body):
        opened = body.get("continue_final_message", False)
        if opened and server_kind == "refuses":
            return error(400, "Unknown parameter")
        return chat(
            "The answer is have knowledge", prompt_tokens=7 if opened and server_kind == "continues" else 9
        )

    with endpoint(script) as server:
        result = evaluate(tmp_path, "ecqa", model="m", endpoint=server.url, data_dir=data_dir, limit=1)
    last = server.requests[-1]["messages"][-1]
    assert "Let's think step by step.\n" in last["content"] and result["score"] == 100
    expected = ("assistant", "continued") if server_kind == "continues" else ("user", "requested")
    assert (last["role"], result["protocol"]["opening_by"]) == expected


def test_a_failed_item_is_recorded_and_is_never_an_answer(tmp_path, sums):
    faults = {5: error(400, "Too long", "context_length_exceeded"), 6: error(500)}
    with endpoint(lambda body: faults.get(number_in(body)) or doubles(body)) as server:
        result = evaluate(tmp_path / "out", sums, model="m", endpoint=server.url)
    assert (result["score"], result["n"], result["failed"]) == (100, 98, 2)
    long, broken = read_jsonl(tmp_path / "out/sums/items.jsonl")[5:7]
    assert "Too long" in long["error"] and "500" in broken["error"]
    assert (broken["response"], broken["score"], broken["verdict"]) == (None, None, "failed")


def test_the_same_command_asks_again_for_just_what_went_unanswered(bmc, tmp_path, sums):
    with endpoint(lambda body: error(500) if number_in(body) == 6 else doubles(body)) as server:
        command = [
            "eval",
            "--benchmark",
            sums,
            "--model",
            "m",
            "--endpoint",
            server.url,
            "--out",
            tmp_path / "out",
        ]
        assert "Requests with no answer: 1." in bmc(*command).out
        server.script, server.requests = doubles, []
        assert bmc(*command, "--json").json["results"]["sums"]["n"] == 100
    assert list(map(number_in, server.requests)) == [6]


def test_too_many_failures_give_no_score_and_a_rerun_asks_only_for_the_rest(tmp_path, sums):
    with endpoint(lambda body: error(500) if number_in(body) >= 94 else doubles(body)) as server:
        with pytest.raises(StageError, match="6 of 100 failed, more than 5%"):
            evaluate(tmp_path / "out", sums, model="m", endpoint=server.url, concurrency=1)
        assert not (tmp_path / "out/sums").exists()
        server.script, server.requests = doubles, []
        assert evaluate(tmp_path / "out", sums, model="m", endpoint=server.url)["score"] == 100
    assert sorted(map(number_in, server.requests)) == list(range(94, 100))


@pytest.mark.parametrize("store", ["disk", "object store"])
def test_an_interrupted_evaluation_repeats_no_answer(tmp_path, sums, store):
    out = str(tmp_path / "eval[seed=1]") if store == "disk" else f"memory://{uuid.uuid4()}"
    context = context_at(out)

    def interrupt_at_40(body):
        if number_in(body) < 40:
            return doubles(body)
        context.stop.set()
        return error(503, retry_after="60")

    with endpoint(interrupt_at_40) as server:
        with pytest.raises(Stopped):
            evaluate(out, sums, context, model="m", endpoint=server.url, concurrency=1)
        server.script = doubles
        assert evaluate(out, sums, model="m", endpoint=server.url)["n"] == 100
    assert Counter(map(number_in, server.requests)) == Counter([*range(100), 40])
    lines = storage.read_text(f"{out}/sums/items.jsonl").splitlines()
    assert [json.loads(line)["index"] for line in lines] == list(range(100))


def test_an_answer_that_a_crash_left_half_written_is_asked_for_again(tmp_path, sums):
    with endpoint(doubles) as server:
        evaluate(tmp_path / "out", sums, model="m", endpoint=server.url, limit=5)
        next((tmp_path / "out/.work").glob("*/*")).write_text('{"respon')
        assert evaluate(tmp_path / "out", sums, model="m", endpoint=server.url, limit=5)["score"] == 100
    assert len(server.requests) == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"benchmark": ["gsm8"], "model": "m"}, "Did you mean 'gsm8k'"),
        ({"benchmark": ["arenahard"], "model": "m"}, "needs a judge"),
        ({"benchmark": ["gsm8k"]}, "either a model"),
        ({"benchmark": ["gsm8k"], "model": "m", "judge": "j"}, "only for alpacaeval2"),
        ({"benchmark": ["gsm8k"], "model": "m", "fewshot": 5}, "only for lm-eval's own"),
        ({"benchmark": ["gsm8k", "math"], "responses": "r.jsonl"}, "one benchmark"),
        ({"benchmark": ["gsm8k"], "responses": "r.jsonl", "max_tokens": 5}, "no effect"),
        ({"benchmark": ["gsm8k", "a/gsm8k.csv"], "model": "m"}, "both be named"),
        (
            {"benchmark": ["math"], "model": "m", "endpoint": "http://localhost/v1", "template": "x"},
            "its own chat",
        ),
    ],
)
def test_mistakes_are_found_in_the_settings(settings, message):
    with pytest.raises(UserError, match=message):
        EvalSettings.parse(settings)


def test_a_model_with_no_chat_template_is_refused_before_ray_starts(tmp_path, sums):
    for name in ("config.json", "tokenizer_config.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=r"no chat template.*--template instruction"):
        evaluate(tmp_path / "out", sums, model=tmp_path)


def test_scoring_responses_imports_nothing_heavy(tmp_path, sums):
    responses = write_jsonl(tmp_path / "responses.jsonl", [{"index": 4, "response": "8"}])
    program = f"""
import sys
from bmc_platform.scoring import settings, summary
settings.EvalSettings.parse({{"benchmark": ["hellaswag", "lm-eval:gsm8k"], "model": "m"}})
assert not {{"numpy", "openai", "pyarrow"}} & sys.modules.keys()
from tests.evaluation.support import evaluate
assert evaluate({str(tmp_path / "out")!r}, {str(sums)!r}, responses={str(responses)!r})["score"] == 100
assert not {{"torch", "ray", "lm_eval", "transformers", "sympy", "datasets", "openai"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_file_is_downloaded_once_and_only_if_its_checksum_holds(tmp_path, origin, monkeypatch):
    content = b'{"question": "1 + 1?", "answer": "#### 2"}\n'
    monkeypatch.setenv("BMC_HOME", str(tmp_path / "home"))
    monkeypatch.setitem(sources.origins()["gsm8k/test.jsonl"], "sha256", hashlib.sha256(content).hexdigest())
    responses = write_jsonl(tmp_path / "responses.jsonl", [{"index": 0, "response": "2"}])
    for served, message in [
        (Raw(404), "Could not download .* --data-dir"),
        (Raw(200, content[1:]), "SHA-256"),
    ]:
        origin.files["/v1/gsm8k/test.jsonl"] = served
        with pytest.raises(UserError, match=message):
            evaluate(tmp_path / "out", "gsm8k", responses=responses)
    origin.files["/v1/gsm8k/test.jsonl"], origin.fetched = Raw(200, content), []
    for _ in range(2):
        assert evaluate(tmp_path / "out", "gsm8k", responses=responses)["score"] == 100
    assert len(origin.fetched) == 1
    (tmp_path / "home/benchmarks/gsm8k/test.jsonl").write_text("damaged")
    assert evaluate(tmp_path / "out", "gsm8k", responses=responses)["score"] == 100


def test_a_data_folder_is_used_without_downloads_and_other_files_are_flagged(tmp_path, origin):
    from pyarrow import parquet, table

    responses = write_jsonl(tmp_path / "responses.jsonl", [{"index": 6, "response": r"\boxed{0.5}"}])
    with pytest.raises(UserError, match=r"has no math5000/algebra\.parquet"):
        evaluate(tmp_path / "out", "math5000", responses=responses, data_dir=tmp_path)
    (tmp_path / "math5000").mkdir()
    for name in filter(lambda name: name.startswith("math5000"), sources.origins()):
        parquet.write_table(
            table({"problem": [name], "solution": [r"So $\boxed{\frac{1}{2}}$."]}), tmp_path / name
        )
    result = evaluate(tmp_path / "out", "math5000", responses=responses, data_dir=tmp_path)
    assert (result["score"], result["total"], result["protocol"]["official_data"]) == (100, 7, False)
    assert not origin.fetched
