"""What `bmc submit` checks and packs before it calls the cluster."""

import io
import shutil
import zipfile

import pytest
import yaml

from bmc_platform import storage
from bmc_platform.errors import UserError
from bmc_platform.pipeline import inputs, jobs_api, planning, shipping

OUT = "s3://bucket/runs/sums"


@pytest.fixture
def project(tmp_path, tiny_model, pairs_file):
    """A job that reads a folder, a glob, a template and a run's output."""
    home = tmp_path / "my project"
    for name in ("folder/train.jsonl", "folder/.env", "parts/a/1.jsonl", "parts/b/2.jsonl", "parts/b/3.txt"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(pairs_file, home / name)
    shutil.copytree(tiny_model, home / "run" / "model")
    storage.write_text(str(home / "run" / "checkpoints" / "large"), "not needed")
    storage.write_manifest(str(home / "run"), storage.Manifest("sft", "key", "digest", "today"))
    shutil.copy(tiny_model / "chat_template.jinja", home / "chat.jinja")
    train = {"run": "train", "model": "./run", "method": "dpo", "template": "chat.jinja", "lr": "${lr}"}
    sweep = {"data": ["./folder", "parts/*/*.jsonl"]}
    job = {"vars": {"lr": 0.1}, "stages": {"train": {**train, "sweep": sweep}}}
    (home / "job.yaml").write_text(yaml.safe_dump(job))
    return home


def keys(plan):
    return {node.name: inputs.pin(node.kind, draft).key for node, draft in plan.drafts.items()}


def unpacked(project, target):
    plan = planning.make_plan(project / "job.yaml", ["lr=1e-6"], OUT)
    package = shipping.pack(plan.job, shipping.local_inputs(plan.job), "memory://uploads")
    zipfile.ZipFile(io.BytesIO(package)).extractall(target)
    return keys(plan), package


def test_the_packed_job_is_the_same_job_without_this_machine(project, tmp_path):
    expected, package = unpacked(project, tmp_path / "node")
    assert unpacked(project, tmp_path / "again")[1] == package
    shutil.rmtree(project)
    assert keys(planning.make_plan(tmp_path / "node" / "job.yaml", [], OUT)) == expected
    shipped = {file.name for file in (tmp_path / "node").rglob("*")}
    assert not shipped & {".env", "3.txt", "large"}


def test_large_inputs_go_through_object_storage(project, tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "PACKAGE_BYTES", 20_000)
    expected, package = unpacked(project, tmp_path / "node")
    assert len(package) < 20_000 and "memory://uploads/" in (tmp_path / "node" / "job.yaml").read_text()
    monkeypatch.setattr(storage, "upload", None)  # a second submission uploads nothing
    unpacked(project, tmp_path / "again")
    shutil.rmtree(project)
    assert keys(planning.make_plan(tmp_path / "node" / "job.yaml", [], OUT)) == expected


def test_a_dry_run_names_what_would_be_sent_and_no_value(bmc, project, monkeypatch):
    for name in ("HF_TOKEN", "OPENAI_API_KEY", "WANTED", "UNRELATED"):
        monkeypatch.setenv(name, "a-secret-value")
    outcome = bmc("submit", project / "job.yaml", "--out", OUT, "--secret", "WANTED", "--dry-run", "--json")
    assert {"HF_TOKEN", "WANTED"} <= set(outcome.json["secrets"])
    assert not {"OPENAI_API_KEY", "UNRELATED"} & set(outcome.json["secrets"])
    assert str(project / "run") in outcome.json["files"] and "a-secret-value" not in outcome.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out", "runs/here"], "s3://bucket"),
        (["--out", OUT, "train.lrr=1"], "Did you mean 'lr'"),
        (["--out", OUT, "train.model=./gone"], "No model at"),
        (["--out", OUT, "train.method=dpo-bmc"], "bmc bridge"),
        (["--out", OUT, "--secret", "NOT_SET"], "not set here"),
        (["--out", OUT], "--address"),
        (["--out", OUT, "--address", "localhost:6379"], "expected a URL"),
        (["--out", "/shared/run", "--dry-run"], "does not fit"),
    ],
)
def test_a_mistake_is_found_before_the_cluster_is_called(bmc, project, monkeypatch, words, message):
    monkeypatch.setattr(shipping, "PACKAGE_BYTES", 20_000)
    outcome = bmc("submit", project / "job.yaml", *words)
    assert outcome.status == 2 and message in outcome.err


def test_keys_are_not_sent_in_plain_text_across_the_internet(monkeypatch):
    def resolves_to(address):
        monkeypatch.setattr(jobs_api.socket, "getaddrinfo", lambda *_: [(2, 1, 6, "", (address, 0))])

    resolves_to("10.0.0.7")
    jobs_api.JobsApi("http://head.invalid:8265")
    resolves_to("100.128.0.1")
    jobs_api.JobsApi("https://head.invalid")
    with pytest.raises(UserError, match="plain HTTP"):
        jobs_api.JobsApi("http://head.invalid:8265")
