"""Running graphs whose stages need no Ray."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from bmc_platform import UserError, models, run_job, storage
from tests.bridging import server
from tests.support import tiny

JOB = {
    "name": "scores",
    "stages": {
        "score": {
            "run": "eval",
            "benchmark": "./sums.jsonl",
            "sweep": {"responses": ["good.jsonl", "poor.jsonl"]},
        }
    },
}


def statuses(result):
    return [stage["status"] for stage in result["stages"]]


def test_only_what_changed_runs_again_and_nothing_is_overwritten(answers):
    first = run_job(JOB, out="out")
    assert first["ok"] and statuses(first) == ["done", "done"]
    assert statuses(run_job(JOB, {"score.concurrency": 2}, out="out")) == ["reused", "reused"]

    Path("poor.jsonl").write_text(Path("poor.jsonl").read_text().replace("99", "2"))
    changed = run_job(JOB, out="out")
    assert statuses(changed) == ["reused", "done"]
    assert changed["stages"][1]["summary"]["results"]["sums"]["score"] == 50
    assert (
        storage.read_manifest(f"out/{first['stages'][1]['path']}").summary["results"]["sums"]["score"] == 25
    )


def test_one_failed_branch_leaves_the_others_and_sets_the_exit_status(bmc, answers, tiny_model):
    tiny.write_jsonl(
        answers / "leaky.jsonl", [{"prompt": f"{n} + 1?", "chosen": "a", "rejected": "b"} for n in range(4)]
    )
    stages = {
        **JOB["stages"],
        "train": {"run": "train", "data": "leaky.jsonl", "model": str(tiny_model), "method": "dpo"},
        "after": {"run": "eval", "model": "stage:train", "benchmark": "./sums.jsonl"},
    }
    Path("job.yaml").write_text(yaml.safe_dump({"stages": stages}))
    result = bmc("run", "job.yaml")
    assert result.status == 2 and "are benchmark questions" in result.err and "Traceback" not in result.err
    ended = {stage["stage"]: stage["status"] for stage in storage.read_manifest("runs/job").summary["stages"]}
    assert ended == {"train.screen": "failed", "train": "skipped", "after": "skipped", "score": "done"}
    assert "75.0" in result.out


def test_independent_stages_run_side_by_side(answers):
    seen = set()

    async def once_both_have_asked(call):
        seen.add(call.body["max_tokens"])
        while len(seen) < 2:
            await asyncio.sleep(0.01)
        return "The answer is 1."

    with server.serving(once_both_have_asked) as endpoint:
        stage = {"run": "eval", "benchmark": "./sums.jsonl", "model": server.MODEL, "endpoint": endpoint.url}
        result = run_job(
            {"stages": {"score": {**stage, "timeout": 20, "sweep": {"max_tokens": [10, 20]}}}}, out="out"
        )
    assert statuses(result) == ["done", "done"]


def test_mlflow_has_a_parent_for_the_job_and_a_child_for_each_stage(answers, mlflow_client):
    run_job(JOB, out="out")
    result = run_job(JOB, ["score.limit=2"], out="out")
    parent = mlflow_client.get_run(storage.read_manifest("out").mlflow_run_id)
    children = mlflow_client.search_runs(
        [parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    )
    assert (parent.info.run_name, parent.info.status) == ("scores", "FINISHED")
    assert sorted(child.data.metrics["sums/score"] for child in children) == [25, 50, 75, 100]

    manifest = storage.read_manifest(f"out/{result['stages'][0]['path']}")
    child = mlflow_client.get_run(manifest.mlflow_run_id)
    assert child.data.params["limit"] == "2"
    assert child.data.tags["bmc.input.responses"] == manifest.inputs["responses"]
    assert child.data.tags["bmc.code"] == manifest.code


def test_a_cached_job_loads_neither_ray_nor_mlflow(answers):
    Path("job.yaml").write_text(yaml.safe_dump(JOB))
    run_job("job.yaml")
    program = """
import sys
from bmc_platform.cli.main import dispatch
assert dispatch(["run", "job.yaml"]) == 0
assert not {"torch", "ray", "mlflow"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("reused") == 2, result.stderr


@pytest.mark.parametrize("other", [{}, {"loss": 0.5}])
def test_a_job_with_two_runs_does_not_stand_for_either_model(tmp_path, other):
    runs = [
        {"name": "train[method=dpo]", "kind": "train", "path": "stages/a", "summary": {"loss": 0.6}},
        {"name": "train[method=dpo-bmc]", "kind": "train", "path": "stages/b", "summary": other},
    ]
    storage.write_manifest(str(tmp_path), storage.Manifest("job", "k", "k", "", summary={"stages": runs}))
    with pytest.raises(UserError, match=r"Name one\. train\[method=dpo\] is .*stages/a"):
        models.pin(str(tmp_path))
