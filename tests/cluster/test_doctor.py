import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bmc_platform.pipeline import doctor, machine


class KeyedModels(BaseHTTPRequestHandler):
    def do_GET(self):
        has_key = self.headers["Authorization"] == "Bearer right-key"
        status = 404 if self.path != "/v1/models" else 200 if has_key else 401
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "[red]editor"}]} if status == 200 else {}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), KeyedModels) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_healthy_machine_passes(bmc, ray_cluster, server, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "right-key")
    out = tmp_path / "not" / "there"
    outcome = bmc("doctor", "--out", out, "--endpoint", f"{server}/v1", "--model", tiny_model)
    assert outcome.status == 0, outcome.out
    for seen in ("torch", "runs a task", "Runs go to sqlite", "serves [red]editor", str(tmp_path)):
        assert seen in outcome.out
    assert list(tmp_path.iterdir()) == []


def test_each_failure_has_its_cure_and_hides_no_other(bmc, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "wrong-key")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.replace("//", "//me:wrong-password@"))
    monkeypatch.setattr("bmc_platform.pipeline.tracking.FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setattr(doctor.metadata, "requires", lambda _: ["torch<1", "vllm; extra == 'gpu'"])
    (tmp_path / "file").touch()
    outcome = bmc(
        *["doctor", "--json", "--address", server, "--out", tmp_path / "file" / "runs"],
        *["--endpoint", f"{server}/v1,{server}", "--model", tmp_path],
    )
    assert outcome.status == 1
    failed = [check for check in json.loads(outcome.out)["checks"] if check["status"] == "fail"]
    expected = [
        ("versions", "pip install 'torch<1'"),
        ("Ray", "tunnel"),
        ("storage", "--out"),
        ("MLflow", "MLFLOW_TRACKING_URI"),
        ("endpoint", "OPENAI_API_KEY"),
        ("endpoint", "/v1"),
        ("model", "hub id"),
    ]
    assert [check["name"] for check in failed] == [name for name, _ in expected]
    for check, (_, cure) in zip(failed, expected, strict=True):
        assert cure in check["cure"], check
    assert "wrong-" not in outcome.out + outcome.err


def test_a_gpu_that_cannot_be_used_is_reported(monkeypatch):
    monkeypatch.setattr(machine, "gpu_names", lambda: ["NVIDIA L4"] * 2)
    monkeypatch.setattr(doctor, "_installed", lambda _: None)
    monkeypatch.setattr(doctor, "_python_failure", lambda _: "Torch not compiled with CUDA enabled")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    gpus, vllm = doctor.check_gpus(), doctor.check_vllm()
    assert (gpus.status, vllm.status) == ("fail", "warn")
    assert gpus.finding.startswith("1 NVIDIA L4, but torch") and "[gpu]" in vllm.cure
