"""Evaluations of models that the product serves."""

import pytest

from evals import alpacaeval, names
from evals.journal import Journal
from tests.evaluation.support import chat, endpoint
from tests.support.tiny import read_jsonl

pytestmark = pytest.mark.slow

TEN = [name for name in names.BUILT_IN if name != "math5000"]


class Direct:
    """The model in plain transformers, with no server."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").requires_grad_(False)

    def ids(self, messages, opening=""):
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return self.tokenizer(text + opening, add_special_tokens=False, return_tensors="pt").input_ids

    def answer(self, prompt, max_tokens, opening=""):
        ids = self.ids([{"role": "user", "content": prompt}], opening)
        output = self.model.generate(ids, max_new_tokens=max_tokens, do_sample=False)
        return self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    def likeliest(self, messages):
        top = self.model(self.ids(messages)).logits[0, -1].log_softmax(-1).topk(5)
        return dict(zip(map(self.tokenizer.decode, top.indices), top.values.tolist(), strict=True))


def test_all_ten_run_on_a_served_model(bmc, ray_cluster, smollm, data_dir, tmp_path):
    with endpoint(lambda body: chat("[[A=B]]", logprobs={"m": -0.7, "M": -0.7})) as judge:
        command = ["eval", "--model", smollm, "--benchmark", ",".join(TEN), "--data-dir", data_dir]
        command += ["--limit", 2, "--max-tokens", 8, "--out", tmp_path / "out", "--json"]
        command += ["--judge", "even-handed", "--judge-endpoint", judge.url, "--judge-prompt", "own"]
        results = bmc(*command).json["results"]
    assert list(results) == TEN
    for name, result in results.items():
        assert (result["n"], result["failed"]) == (2, 0) and 0 < result["mean_tokens"] <= 8, name
    assert (results["gsm8k"]["cut_off"], results["gsm8k"]["context"]) == (2, 8192)
    assert results["alpacaeval2"]["score"] == results["arenahard"]["score"] == 50
    # The first tokens are the model's own: the template and the opening reached it as the protocol says.
    direct = Direct(smollm)
    for name, opening in [("gsm8k", ""), ("ecqa", "Let's think step by step.\n")]:
        for row in read_jsonl(tmp_path / "out" / name / "items.jsonl"):
            assert row["response"].startswith(direct.answer(row["prompt"], 1, opening))


def test_a_judge_can_be_a_model_that_we_serve(bmc, ray_cluster, smollm, data_dir, tmp_path):
    responses = tmp_path / "responses.jsonl"
    responses.write_text('{"index": 0, "response": "Hugh Jackman."}\n')
    command = ["eval", "--responses", responses, "--benchmark", "alpacaeval2", "--data-dir", data_dir]
    result = bmc(*command, "--judge", smollm, "--out", tmp_path / "out", "--json").json["results"][
        "alpacaeval2"
    ]
    (row,) = read_jsonl(tmp_path / "out/alpacaeval2/items.jsonl")
    first = row["shown_as"] == "m"
    shown = [row["response"], row["baseline"]] if first else [row["baseline"], row["response"]]
    likeliest = Direct(smollm).likeliest(alpacaeval.judge_messages(row["prompt"], *shown))
    second = alpacaeval.preference_for_second(likeliest)
    assert result["score"] == pytest.approx(100 * (1 - second if first else second), abs=5)


def test_a_killed_replica_loses_no_item_and_repeats_none(
    bmc, ray_cluster, tiny_model, sums, tmp_path, monkeypatch
):
    import ray

    def replicas():
        actors = ray.util.list_named_actors(all_namespaces=True)
        return {(actor["name"], actor["namespace"]) for actor in actors if "REPLICA" in actor["name"]}

    earlier, stored, killed, record = replicas(), [], [], Journal.record

    def record_and_kill(journal, key, entry):
        stored.append(key)
        if stored[9:10] == [key]:
            killed.extend(replicas() - earlier)
            ray.kill(ray.get_actor(*killed[0]))
        record(journal, key, entry)

    monkeypatch.setattr(Journal, "record", record_and_kill)
    command = ["eval", "--model", tiny_model, "--benchmark", sums, "--max-tokens", 12, "--concurrency", 8]
    result = bmc(*command, "--out", tmp_path / "out", "--json").json["results"]["sums"]
    rows = read_jsonl(tmp_path / "out/sums/items.jsonl")
    assert killed and (result["n"], result["failed"]) == (100, 0)
    assert len(stored) == len(set(stored)) == 100 and [row["index"] for row in rows] == list(range(100))
    direct = Direct(tiny_model)
    assert [row["response"] for row in rows] == [direct.answer(row["prompt"], 12) for row in rows]
