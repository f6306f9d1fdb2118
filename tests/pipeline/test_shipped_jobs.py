"""The shipped kinds of graph, run for real."""

import json
import subprocess

import pytest

from bmc_platform import models, run_job, storage
from tests.bridging import server
from tests.cluster.processes import BMC, clean_environment, kill_tree, started, wait_for
from tests.evaluation.support import chat, endpoint
from tests.support import tiny

pytestmark = pytest.mark.slow

SMALL = {"workers": 1, "cpus": 1, "max_steps": 2, "batch_size": 4}


def by_name(result):
    assert result["ok"], [stage["error"] for stage in result["stages"]]
    return {stage["name"]: stage for stage in result["stages"]}


def overrides(stage, **values):
    return {f"{stage}.{key}": value for key, value in values.items()}


def test_the_quickstart_edits_live_learns_and_scores(bmc, ray_cluster, smollm, mlflow_client, tmp_path):
    shorter = ["bridge.max_rows=8", "train.batch_size=4", "before.limit=4", "after.limit=4"]
    result = bmc("run", "quickstart", *shorter, "--out", tmp_path)
    assert result.status == 0, result.err
    for expected in ("Edits accepted", "{+", "0.6931", "Reward margin", "baseline", "bmc ui"):
        assert expected in result.out
    stages = by_name(storage.read_manifest(str(tmp_path)).summary)
    assert sum(stages["bridge"]["summary"]["statuses"].values()) == 8
    assert stages["train"]["summary"]["margin"] > 0
    assert models.fetch(str(tmp_path)) == tmp_path / stages["train"]["path"] / "model"

    # From the score back to the data.
    manifests = {name: storage.read_manifest(str(tmp_path / stage["path"])) for name, stage in stages.items()}
    score = mlflow_client.get_run(manifests["after"].mlflow_run_id).data
    assert score.params["train.method"] == "dpo-bmc"
    assert score.tags["bmc.from.train"] == manifests["train"].mlflow_run_id
    assert score.tags["bmc.input.bridge.data"] == manifests["bridge"].inputs["data"]


async def edit_or_weigh(call):
    if "better" in call.parts:
        return f"BETTER 5: {call.parts['better'].split()[-1]}"
    return f"{call.parts['draft']} The answer is {call.parts['reference'].split()[-1]}"


def delta_picked(stages):
    return stages[stages["best[method=dpo-bmc]"]["summary"]["winner"]]["axes"]["delta"]


def test_the_papers_graph_runs_from_questions_to_picked_winners(ray_cluster, tiny_model, answers):
    rows = [
        {"question": pair["prompt"], "solution": pair["chosen"]} for pair in tiny.sample_pairs(40, seed=3)
    ]
    sweep = [
        {"method": ["dpo-bmc"], "delta": [1, 3]},
        {"method": ["dpo-cw"], "data": "stage:continued"},
        {"method": ["dpo-ew"], "data": "stage:weighted"},
    ]
    answering = {"max_tokens": 40, "cpus": 1}
    with server.serving(edit_or_weigh) as editor:
        given = {"data": tiny.write_jsonl(answers / "questions.jsonl", rows), "model": tiny_model}
        given |= {
            "editor": server.MODEL,
            "endpoint": editor.url,
            "benchmark": "./sums.jsonl",
        }
        # Enough training for the model to end its answers.
        given |= overrides("sft", workers=1, epochs=30, batch_size=8, lr=1e-2)
        given |= overrides("pairs", **answering) | overrides("bridge", skip_gates=["no_closer", "copied"])
        experiment = overrides("train", **SMALL, sweep=sweep, validation_share=0.2)
        experiment |= overrides("continued", **answering) | {"baseline": "before"}
        experiment |= overrides("before", **answering) | overrides("after", **answering)
        stages = by_name(run_job("paper-qa", given | experiment, out="out"))

        given |= overrides("bridges", skip_gates=["no_closer", "copied"], sweep={"proportion": [0.5, 1]})
        same = {**SMALL, "validation_share": 0.2, "beta": 0.05}
        given |= overrides("by-data", **same, data="stage:bridges[proportion=0.5]", lora_rank=2)
        given |= overrides("by-loss", **same, sweep={"delta": [1, 3]})
        given |= overrides("score-data", **answering)
        given |= overrides("score-loss", **answering, model=f"stage:by-loss[delta={delta_picked(stages)}]")
        ablations = by_name(run_job("paper-ablations", given, out="out"))

    # The second job, in the same folder, ran only what the first had not.
    ran = {name for name, stage in ablations.items() if stage["status"] == "done"}
    assert ran == {"bridges[proportion=0.5]", "by-data", "score-data"}
    picked = stages["best[method=dpo-bmc]"]
    assert len(picked["summary"]["candidates"]) == 2
    scored = storage.read_manifest(f"out/{stages['after[method=dpo-bmc]']['path']}")
    assert scored.settings["model"].endswith(stages[picked["summary"]["winner"]]["path"])
    assert stages["bridge"]["summary"]["statuses"]["accepted"] > 0
    assert {
        stage["summary"]["results"]["sums"]["n"] for stage in stages.values() if stage["kind"] == "eval"
    } == {4}


def test_the_judged_graph_scores_an_edit_distance_split(
    ray_cluster, tiny_model, pairs_file, shared_data, tmp_path
):
    with server.serving() as editor, endpoint(lambda body: chat("m", logprobs={"m": -1, "M": -1})) as judge:
        given = {"data": pairs_file, "split": None, "model": tiny_model, "baseline": None}
        given |= {"editor": server.MODEL, "endpoint": editor.url, "judge": "j", "judge_endpoint": judge.url}
        given |= overrides("bridge", skip_gates=["no_closer", "copied"])
        given |= overrides("train", **SMALL, method="dpo-bmc", distance_split="2/6")
        given |= overrides("after", data_dir=shared_data / "benchmarks", limit=2, max_tokens=8, cpus=1)
        stages = by_name(run_job("paper-splits", given, out=tmp_path))
    assert stages["train"]["summary"]["pairs"] == 24 / 6
    assert stages["after"]["summary"]["results"]["alpacaeval2"]["score"] == 50


def test_a_killed_sweep_is_finished_once_by_two_commands_at_once(
    tiny_model, pairs_file, tmp_path, mlflow_client
):
    train = {"run": "train", "data": str(pairs_file), "model": str(tiny_model), "method": "dpo-mc", **SMALL}
    stages = {"train": {**train, "sweep": {"distance_split": ["1/2", "2/2"]}}}
    (tmp_path / "job.yaml").write_text(json.dumps({"max_parallel": 1, "stages": stages}))
    command = [*BMC, "run", tmp_path / "job.yaml", "--out", tmp_path / "out", "--json"]
    folder = tmp_path / "out" / "stages"

    with started(command, tmp_path / "log", env=clean_environment()) as first:
        wait_for(lambda: len(list(folder.glob("train-*"))) == 2, (tmp_path / "log").read_text)
        kill_tree(first)
    (finished,) = folder.glob("*/manifest.json")
    before = finished.read_bytes()

    both = [subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) for _ in range(2)]
    results = [json.loads(process.communicate()[0]) for process in both]
    ended = sorted([stage["status"] for stage in result["stages"]] for result in results)
    assert ended == [["reused", "done"], ["reused", "reused"]]
    assert finished.read_bytes() == before
    parent = mlflow_client.get_run(storage.read_manifest(str(tmp_path / "out")).mlflow_run_id).info
    children = mlflow_client.search_runs(
        [parent.experiment_id], f"tags.mlflow.parentRunId = '{parent.run_id}'"
    )
    assert [child.info.status for child in children] == ["FINISHED", "FINISHED"]
