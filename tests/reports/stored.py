"""Outputs as the stages store them, with figures that a test chooses."""

import math
import os
import random
import uuid

from bmc_platform import storage
from evals.results import figures
from tests.support.tiny import read_jsonl, write_jsonl

HOSTILE = '<script>document.title="run"</script><img src="http://127.0.0.1:9/x" onerror="alert(1)">{{7*7}}'


def finish(path, kind, settings, summary, inputs=None):
    digest = uuid.uuid4().hex
    inputs = dict(inputs or {})
    for name in ("model", "data", "responses", "baseline"):
        if name in settings and name not in inputs:
            source = storage.read_manifest(str(settings[name]))
            inputs[name] = source.digest if source else str(settings[name])
    settings = {
        name: str(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()
    }
    manifest = storage.Manifest(kind, digest, digest, "2027-01-01T00:00:00+00:00", settings, inputs, summary)
    storage.write_manifest(str(path), manifest)
    return path


def evaluation(path, scores, *, benchmark="gsm8k", weights=None, text="Because.", result=None, **settings):
    (path / benchmark).mkdir(parents=True)
    rows = [
        {
            "index": index,
            "prompt": f"Question {index}. {text}",
            "response": f"Answer {index} of {path.name}. {text}",
            "gold": f"gold {index}",
            "verdict": "failed" if score is None else "correct" if score else "wrong",
            "score": score,
            "weight": 0 if score is None else weights[index] if weights else 1,
        }
        for index, score in enumerate(scores)
    ]
    write_jsonl(path / benchmark / "items.jsonl", rows)
    protocol = {"data_sha256": f"{len(rows):064}", "seed": settings.get("seed", 0)}
    summary = figures(rows) | {"metric": "accuracy", "judge": None, "protocol": protocol, "items_format": 1}
    summary |= result or {}
    settings = settings if "model" in settings else settings | {"responses": f"{path}.jsonl"}
    return finish(path, "eval", settings, {"results": {benchmark: summary}})


def head_to_head(path, scores):
    evaluation(path, scores, benchmark="prompts", result={"judge": "wise", "metric": "win rate"})
    items = path / "prompts" / "items.jsonl"
    write_jsonl(items, [row | {"baseline": "What the old one said."} for row in read_jsonl(items)])
    summary = storage.read_manifest(str(path)).summary
    return finish(path, "versus", {"model": "org/new", "baseline": "org/old"}, summary)


def response(text="two"):
    return {
        "tokens": ["One", " ", text, " three", "."],
        "diff": [0, 0, 1, 1, 0],
        "logp": [-0.5, -0.5, -6.0, -2.0, -1.0],
        "ref_logp": [-0.5, -1.5, -10.0, -1.0, -1.0],
    }


def training(path, method="dpo", *, steps=30, text="two", prompts=("Count.",), **settings):
    path.mkdir(parents=True)
    noise = random.Random(path.name)
    lines = [
        {
            "step": step,
            "loss": math.exp(-step / 50) * 0.69 + noise.gauss(0, 0.01),
            "grad_norm": 2 + noise.random(),
        }
        | ({"val_kl": step * noise.random() / 100} if step % 10 == 0 else {})
        for step in range(1, steps + 1)
    ]
    write_jsonl(path / "metrics.jsonl", lines)
    pair = {"row": 0, "held_out": True, "chosen": response(text), "rejected": response()}
    write_jsonl(path / "tokens.jsonl", [pair | {"prompt": f"{prompt} {text}"} for prompt in prompts])
    summary = {"method": method, "val_margin": 0.54, "val_accuracy": 0.722, "val_kl": 0.1, "held_out": 90}
    summary |= {"mean_grad_norm": 2.5, "edit_distance": 0.4}
    return finish(
        path, "train", {"method": method, "beta": 0.1, "model": "org/start", "seed": 0} | settings, summary
    )


def bridged(path, text="seven"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{}\n")
    diff = [["same", "It is"], ["removed", " six"], ["added", f" {text}"], ["same", "."]]
    summary = {
        "rows": 10,
        "written": 9,
        "statuses": {"accepted": 8, "copied": 1},
        "dropped": {"no_change": 1},
        "edit_distance_before": 0.8,
        "edit_distance_after": 0.25,
        "samples": [{"row": 3, "prompt": f"Add. {text}", "status": "accepted", "diff": diff}],
    }
    return finish(path, "bridge", {"editor": text}, summary)


def coin_flips(count, share, seed):
    generator = random.Random(seed)
    return [float(generator.random() < share) for _ in range(count)]


class Job:
    def __init__(self, folder):
        self.folder, self.stages = folder, []

    def add(self, stage, kind, axes, needs=None, status="done", summary=None):
        """Returns the folder in which to store the stage's output. Its name is the stage's."""
        name = stage + "".join(f",{key}={value}".replace("/", "of") for key, value in axes.items())
        needs = {setting: path.name for setting, path in (needs or {}).items()}
        entry = {"name": name, "stage": stage, "kind": kind, "axes": axes, "needs": needs, "path": name}
        self.stages.append(entry | {"status": status, "summary": summary or {}})
        return self.folder / name

    def train_and_score(self, axes, scores, stages=("train", "test"), text="two", **needs):
        model = training(self.add(stages[0], "train", axes, needs), text=text, **axes, **needs)
        return evaluation(self.add(stages[1], "eval", axes, {"model": model}), scores, model=model, text=text)

    def finish(self, baseline=None, name="trial"):
        summary = {"name": name, "description": "A trial.", "baseline": baseline, "stages": self.stages}
        return finish(self.folder, "job", {}, summary)


def whole_job(folder, text="two"):
    """Something for every section of the report."""
    job = Job(folder)
    data = bridged(job.add("bridge", "bridge", {}), text)
    for number, method in enumerate(["dpo", "dpo-bmc"]):
        for seed in (1, 2, 3):
            scores = coin_flips(300, 0.4 + 0.3 * number, seed)
            job.train_and_score({"method": method, "seed": seed}, scores, text=text, data=data)
        for split in ("1/2", "2/2"):
            axes = {"method": method, "distance_split": split}
            job.train_and_score(
                axes, coin_flips(300, 0.45, split + method), ("split", "split-test"), data=data
            )
    for delta in (1.5, 3.5, 2.5):
        axes = {"method": "dpo-bmc", "delta": delta}
        job.train_and_score(axes, coin_flips(300, delta / 5, delta), ("delta", "delta-test"), data=data)
    return job.finish("dpo", name=text)
