"""One small job, and what it must leave behind wherever it runs and whatever befalls it."""

import json

import pytest
import requests
import yaml

from bmc_platform import storage
from tests.bridging.server import MODEL
from tests.support import tiny

API_KEY = "sk-editor-52c8e07b19aa"
STEPS = 12
MIDWAY = "step-000008/weights-0"  # of its second checkpoint, sent only once the first is complete


def write(folder, model, endpoint):
    pairs = tiny.sample_pairs(24)
    tiny.write_jsonl(folder / "pairs.jsonl", pairs)
    questions = [{"question": f"What is {number} times 2?", "answer": str(2 * number)} for number in (3, 4)]
    tiny.write_jsonl(folder / "doubles.jsonl", questions)
    stages = {
        "bridge": {"data": "pairs.jsonl", "editor": MODEL, "endpoint": endpoint, "api_key_env": "EDITOR_KEY"},
        "train": {
            "data": "stage:bridge",
            "model": str(model),
            "max_steps": STEPS,
            "batch_size": 4,
            "lr": 1e-3,
            "precision": "fp32",
            "checkpoint_every": 4,
            "gpus": 0,
        },
        "eval": {"model": "stage:train", "benchmark": ["./doubles.jsonl"], "max_tokens": 8, "gpus": 0},
    }
    stages = {name: {"run": name, **values} for name, values in stages.items()}
    (folder / "sums.yaml").write_text(yaml.safe_dump({"stages": stages}))
    del stages["eval"]
    (folder / "unscored.yaml").write_text(yaml.safe_dump({"stages": stages}))
    return folder / "sums.yaml"


def stage_uris(out):
    stages = storage.read_manifest(out).summary["stages"]
    return {stage["stage"]: storage.join(out, stage["path"]) for stage in stages}


def results(out):
    from safetensors.torch import load

    stages = stage_uris(out)
    with storage.reader(f"{stages['train']}/model/model.safetensors") as file:
        weights = load(file.read())
    rows = {
        name: [json.loads(line) for line in storage.read_text(uri).splitlines()]
        for name, uri in {"pairs": stages["bridge"], "steps": f"{stages['train']}/metrics.jsonl"}.items()
    }
    return {"weights": weights, **rows}


def assert_same(found, unbroken):
    import torch

    assert found["pairs"] == unbroken["pairs"]
    assert [step["step"] for step in found["steps"]] == list(range(1, STEPS + 1))
    losses = [step["loss"] for step in unbroken["steps"]]
    assert max(losses) - min(losses) > 0.05  # or any two runs would agree
    assert [step["loss"] for step in found["steps"]] == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(found["weights"], unbroken["weights"], atol=1e-4, rtol=0)


def mlflow(services, path, **query):
    response = requests.get(f"{services.mlflow_url}/api/2.0/mlflow/{path}", params=query)
    response.raise_for_status()
    return response.json()


def tracked_runs(services, out):
    """MLflow's runs of the job in `out`."""
    experiment = mlflow(services, "experiments/get-by-name", experiment_name="bmc")["experiment"]
    query = {"experiment_ids": [experiment["experiment_id"]], "filter": f"tags.`bmc.out` LIKE '{out}%'"}
    return requests.post(f"{services.mlflow_url}/api/2.0/mlflow/runs/search", json=query).json()["runs"]


def assert_tracked_once(services, out):
    manifests = [storage.read_manifest(uri) for uri in (out, *stage_uris(out).values())]
    runs = {run["info"]["run_id"]: run["info"]["status"] for run in tracked_runs(services, out)}
    assert runs == {manifest.mlflow_run_id: "FINISHED" for manifest in manifests if manifest.mlflow_run_id}
    train = storage.read_manifest(stage_uris(out)["train"]).mlflow_run_id
    history = mlflow(services, "metrics/get-history", run_id=train, metric_key="loss", max_results=1000)
    assert sorted(int(point["step"]) for point in history["metrics"]) == list(range(1, STEPS + 1))
    assert any(key.endswith(f"{train}/artifacts/summary.json") for key in keys(services, "mlflow/"))


def keys(services, prefix):
    return [item.key for item in services.bucket.objects.filter(Prefix=prefix)]
