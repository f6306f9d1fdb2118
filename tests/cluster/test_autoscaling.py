"""Jobs submitted to a real autoscaling cluster that asks for a token."""

import json
import subprocess
import sys
import time

import pytest

from bmc_platform import storage
from tests.bridging import server as editor
from tests.cluster import autoscaling, job, servers
from tests.cluster.processes import BMC, clean_environment, wait_for

pytestmark = pytest.mark.slow

HUB_TOKEN = "hf_made_up_90d1b7c3e4f6"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with autoscaling.running(tmp_path_factory.mktemp("cluster") / "logs") as running:
        yield running


@pytest.fixture
def user(cluster, services, monkeypatch):
    """This process as someone who holds the cluster's token and the job's keys."""
    for name, value in {"RAY_AUTH_TOKEN": cluster.token, "EDITOR_KEY": job.API_KEY}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HF_TOKEN", HUB_TOKEN)


def test_a_wrong_or_missing_token_cannot_submit(bmc, cluster, job_file, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    before = cluster.get("api/jobs/").json()
    for token, message in {"": "needs a token", "not-the-token": "refused your token"}.items():
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        outcome = bmc("submit", job_file, "--address", cluster.url, "--out", "s3://results/never")
        assert outcome.status == 2 and message in outcome.err and "RAY_AUTH_TOKEN" in outcome.err
    plain = ["ray", "job", "submit", "--address", cluster.url, "--", "true"]
    refused = subprocess.run(plain, env=clean_environment(RAY_AUTH_MODE="token"), capture_output=True)
    assert refused.returncode and cluster.get("api/jobs/").json() == before


def test_a_job_outlives_its_client_and_a_killed_node(bmc, cluster, user, services, job_file, unbroken):
    assert cluster.workers() == []
    out = f"s3://{services.bucket.name}/killed"
    # Each training worker needs a whole node.
    submit = ["submit", job_file, "train.workers=2", "train.cpus=2", "--address", cluster.url, "--out", out]
    with services.s3.cut(at=job.MIDWAY) as s3:  # training cannot get past this before the kill
        job_id = json.loads(subprocess.check_output([*BMC, *submit, "--json"]))["id"]

        def has_ended():
            time.sleep(1)
            return cluster.get(f"api/jobs/{job_id}").json()["status"] not in ("PENDING", "RUNNING")

        wait_for(lambda: s3.is_cut or has_ended(), lambda: bmc("logs", job_id).out)
        assert s3.is_cut, bmc("logs", job_id).out
        trainers = [node for node in cluster.workers() if "GPU" not in " ".join(node.cmdline())]
        assert len(trainers) == 2
        cluster.kill(trainers[0])
    # In this process it would take a Ctrl-C that is meant for pytest.
    followed = subprocess.run([*BMC, "logs", job_id, "--follow"], capture_output=True, text=True)
    log = followed.stderr
    assert followed.returncode == 0 and "succeeded" in followed.stdout, log
    assert bmc("status", job_id, "--json").json["status"] == "succeeded"
    assert "add nodes for 2 workers with 2 CPUs" in log and "Resuming after step" in log
    assert "Waiting" not in log.partition("train: started")[0]  # an endpoint needs no node

    job.assert_same(job.results(out), unbroken)
    job.assert_tracked_once(services, out)
    assert storage.read_manifest(job.stage_uris(out)["eval"]).summary["results"]["doubles"]["n"] == 2
    wait_for(lambda: not cluster.workers(), "the nodes to go")

    listings = [
        "api/jobs/",
        "api/v0/runtime_envs?detail=1",
        "api/v0/actors?detail=1",
        "api/v0/tasks?detail=1",
    ]
    places = {path: cluster.get(path).content for path in listings}
    places |= {str(file): file.read_bytes() for file in cluster.folder.rglob("*") if file.is_file()}
    places |= {item.key: item.get()["Body"].read() for item in services.bucket.objects.all()}
    places["MLflow"] = json.dumps(job.tracked_runs(services, out)).encode()
    assert any(f"job-driver-{job_id}" in name for name in places) and job_id.encode() in places["api/jobs/"]
    for secret in (job.API_KEY, HUB_TOKEN, servers.S3_SECRET, cluster.token):
        assert [name for name, content in places.items() if secret.encode() in content] == []


ASKS_FOR_A_GPU = """
import os, ray
from bmc_platform.errors import UserError
from bmc_platform.pipeline import session
from bmc_platform.settings import ResourceSettings

for impossible in ({"accelerator": "H100"}, {"workers": 2}):
    try:
        session.place(ResourceSettings(**impossible))
    except UserError as error:
        print(error)

@ray.remote
class Worker:
    def has(self):
        return ray.get_gpu_ids(), os.environ["HF_TOKEN"] == os.environ["JUDGE_KEY"][::-1]

placed = session.place(ResourceSettings(accelerator="L4"))
print(ray.get(Worker.options(**placed.actor_options()).remote().has.remote()))
"""


def test_a_driver_on_the_head_gets_the_nodes_and_keys_that_it_asks_for(cluster):
    keys = {"HF_TOKEN": HUB_TOKEN, "JUDGE_KEY": HUB_TOKEN[::-1], "BMC_SECRETS": "JUDGE_KEY"}
    environment = {**cluster.environment, **keys, "RAY_ADDRESS": cluster.gcs_address}
    done = subprocess.run(
        [sys.executable, "-c", ASKS_FOR_A_GPU], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    no_such_gpu, too_many, worker = done.stdout.splitlines()
    assert (
        "never place a worker with 1 H100 GPU" in no_such_gpu and "pretend_gpu (1 CPU, 1 L4)" in no_such_gpu
    )
    assert "room for 1" in too_many
    assert "add nodes for 1 worker with 1 CPU and 1 L4 GPU" in done.stderr
    assert worker == "([0], True)"


def test_plain_ray_job_submit_needs_a_folder_that_the_nodes_share(cluster, pairs_file, tmp_path):
    out = tmp_path / "bridged.jsonl"

    def submit(endpoint, **variables):
        command = ["ray", "job", "submit", "--address", cluster.url, "--working-dir", pairs_file.parent]
        command += ["--runtime-env-json", json.dumps({"env_vars": variables}), "--"]
        command += ["python", "-m", "bmc_platform", "bridge", "--data", pairs_file.name, "--out", out]
        command += ["--editor", editor.MODEL, "--endpoint", endpoint]
        return subprocess.run(command, env=cluster.environment, capture_output=True, text=True)

    with editor.serving() as server:
        refused = submit(server.url)
        assert refused.returncode and "is on one node's disk" in refused.stdout
        assert list(tmp_path.iterdir()) == []
        done = submit(server.url, BMC_SHARED_PATHS=f"{tmp_path}:{cluster.folder}")
    assert done.returncode == 0, done.stdout
    assert len(out.read_text().splitlines()) == 24


def test_a_stopped_job_lets_go_of_its_folder(bmc, cluster, user, services, job_file):
    out = f"s3://{services.bucket.name}/stopped"
    job_id = bmc("submit", job_file, "--address", cluster.url, "--out", out, "--json").json["id"]
    wait_for(lambda: "bridge: started" in bmc("logs", job_id).out, lambda: bmc("logs", job_id).out)
    assert bmc("stop", job_id, "--json").json["status"] == "stopped"
    assert "The same command carries on" in bmc("logs", job_id).out
    assert not storage.exists(f"{out}/.lock")
    unknown = bmc("status", "no-such-job", "--address", cluster.url)
    assert unknown.status == 2 and "has no job no-such-job" in unknown.err


def test_doctor_reaches_the_cluster_and_its_stores(bmc, cluster, user, services):
    checks = bmc("doctor", "--address", cluster.url, "--out", "s3://results/doctor", "--json").json["checks"]
    findings = {check["name"]: check["finding"] for check in checks}
    assert "accepts your token" in findings["Ray"] and services.mlflow.url in findings["MLflow"]
    assert job.keys(services, "doctor/") == []
