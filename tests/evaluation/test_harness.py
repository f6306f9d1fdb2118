"""Our tasks under lm-eval itself, and lm-eval's tasks under `bmc eval`."""

import pytest
import yaml

from bmc_platform.errors import UserError
from evals import benchmarks
from evals.sources import Sources
from tests.evaluation.support import endpoint, evaluate
from tests.support.tiny import read_jsonl, sample_pairs, write_jsonl


def write_task(folder, name, **config):
    rows = [
        {"text": pair["prompt"], "options": [pair["chosen"], pair["rejected"]]} for pair in sample_pairs(12)
    ]
    files = {"test": str(write_jsonl(folder / "rows.jsonl", rows))}
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
    }
    path = folder / f"{name}.yaml"
    path.write_text(
        yaml.safe_dump({"task": name, "test_split": "test", "doc_to_text": "text"} | data | config)
    )
    return path


CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": 0}
CHOICE["metric_list"] = [{"metric": "acc"}, {"metric": "acc_norm"}]


def test_lm_eval_runs_our_task_files_as_we_do(data_dir, tmp_path):
    import lm_eval
    from lm_eval.api.model import LM
    from lm_eval.tasks import TaskManager

    names = ["ecqa", "qasc", "openbookqa", "strategyqa", "gsm8k", "math", "mawps", "tabmwp"]
    ours = {name: benchmarks.load(name, Sources(tmp_path, str(data_dir))) for name in names}

    class RightEveryOtherTime(LM):
        loglikelihood = loglikelihood_rolling = None

        def generate_until(self, requests):
            for request in requests:
                benchmark = ours[request.task_name.removeprefix("bmc_")]
                item, (prompt, decoding) = benchmark.items[request.doc_id], request.args
                assert prompt.startswith(item.prompt) and prompt.endswith(benchmark.opening or "")
                assert (decoding["max_gen_toks"], tuple(decoding["until"])) == (
                    benchmark.max_tokens,
                    benchmark.stop,
                )
                yield f"The answer is {item.gold if item.index % 2 else 987654}."

    manager = TaskManager(
        include_path=benchmarks.TASKS, include_defaults=False, metadata={"data_dir": str(data_dir)}
    )
    outcome = lm_eval.evaluate(
        RightEveryOtherTime(), manager.load([f"bmc_{name}" for name in names]), limit=4
    )
    assert [result["exact_match,none"] for result in outcome["results"].values()] == [0.5] * 8


@pytest.mark.parametrize("logprobs", [None, {"token_logprobs": [-1.0], "top_logprobs": [{"a": -1.0}]}])
def test_a_server_that_ignores_echo_is_an_error(tiny_model, tmp_path, logprobs):
    task = write_task(tmp_path, "choice", **CHOICE)
    answer = {"choices": [{"text": "a", "logprobs": logprobs}]}
    with endpoint(lambda body: answer) as server, pytest.raises(UserError, match="ignores `echo`"):
        evaluate(tmp_path / "out", task, model="m", endpoint=server.url, tokenizer=tiny_model)


@pytest.mark.slow
def test_lm_evals_tasks_score_as_they_do_on_the_model_itself(
    bmc, ray_cluster, tiny_model, tmp_path, monkeypatch
):
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    # The hub's data set is replaced, and all else about the task is lm-eval's own.
    rows = [
        {
            "question": pair["prompt"],
            "choices": {"label": ["A", "B"], "text": ["is", "so"]},
            "answerKey": "AB"[n % 3 > 0],
        }
        for n, pair in enumerate(sample_pairs(12))
    ]
    arc = datasets.DatasetDict(
        dict.fromkeys(["train", "validation", "test"], datasets.Dataset.from_list(rows))
    )
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda path, **kw: load(path, **kw) if path == "json" else arc
    )
    writing = {
        "generation_kwargs": {"until": ["plus"], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    }
    files = [
        write_task(tmp_path, "choice", **CHOICE),
        write_task(
            tmp_path, "reading", output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text"
        ),
        write_task(tmp_path, "writing", output_type="generate_until", doc_to_target="text", **writing),
    ]
    tasks = ["arc_easy", *map(str, files)]
    command = ["eval", "--model", tiny_model, "--benchmark", ",".join(tasks), "--out", tmp_path / "out"]
    ours = bmc(*command, "--json").json["results"]
    assert "word_perplexity" in bmc(*command).out

    manager = TaskManager(include_path=lm_eval.tasks.__path__[0] + "/arc", include_defaults=False)
    theirs = lm_eval.simple_evaluate(HFLM(str(tiny_model), device="cpu"), tasks=tasks, task_manager=manager)
    for name in ("arc_easy", "choice"):
        assert ours[name]["score"] == pytest.approx(100 * theirs["results"][name]["acc,none"])
        assert ours[name]["metrics"][name]["acc_norm,none"] == theirs["results"][name]["acc_norm,none"]
    assert ours["reading"]["score"] == pytest.approx(
        theirs["results"]["reading"]["word_perplexity,none"], rel=1e-3
    )
    written = [row["response"] for row in read_jsonl(tmp_path / "out/writing/items.jsonl")]
    assert written == [sample["resps"][0][0] for sample in theirs["samples"]["writing"]]
