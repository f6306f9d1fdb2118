"""A local job talks to nothing but itself, and Ctrl-C leaves nothing of it running."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess

import pytest
import yaml

from tests.cluster.processes import BMC, clean_environment, is_alive, program, started, wait_for
from tests.support import tiny

pytestmark = pytest.mark.slow

CALL = re.compile(r'\b(connect|bind|sendto|sendmsg|sendmmsg)\(.*?sin6?_port=htons\((\d+)\).*?"([\da-f.:]+)"')


def isolated():
    """A prefix that leaves a command loopback and nothing else, where the system allows it."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def test_a_whole_job_connects_and_listens_on_loopback_alone(tiny_model, pairs_file, tmp_path):
    questions = tiny.write_jsonl(tmp_path / "doubles.jsonl", [{"question": "Double 3.", "answer": "6"}])
    model, short = str(tiny_model), {"max_tokens": 8}
    stages = {
        "bridge": {"data": str(pairs_file), "editor": model, "max_rows": 8, "min_accepted": 0, **short},
        "train": {"data": "stage:bridge", "model": model, "method": "dpo-mc", "max_steps": 2, "workers": 2},
        "eval": {"model": "stage:train", "benchmark": [str(questions)], **short},
    }
    job, trace = tmp_path / "job.yaml", tmp_path / "trace"
    job.write_text(yaml.safe_dump({"stages": {name: {"run": name, **rest} for name, rest in stages.items()}}))
    strace = [program("strace"), "-f", "--seccomp-bpf", "-qq", "-s0", "-o", trace]
    strace += ["-e", "trace=connect,bind,sendto,sendmsg,sendmmsg"]
    # Only the product's own switches count, so those of the test run are left out.
    environment = {name: clean_environment()[name] for name in ("PATH", "HOME", "BMC_HOME")}
    done = subprocess.run(
        [*isolated(), *strace, *BMC, "run", job, "--out", tmp_path / "out", "--json"],
        env=environment | {"OMP_WAIT_POLICY": "PASSIVE"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert yaml.safe_load(done.stdout)["ok"]

    calls = set(CALL.findall(trace.read_text()))
    assert {"connect", "bind"} <= {call for call, _, _ in calls}
    assert [call for call in calls if not is_loopback(call[2]) or call[1] == "53"] == []


def test_ctrl_c_in_training_leaves_no_process(tiny_model, pairs_file, tmp_path):
    out, log = tmp_path / "out", tmp_path / "log"
    command = [*BMC, "train", "--data", pairs_file, "--model", tiny_model, "--method", "dpo", "--out", out]
    with started([*command, "--max-steps", 100_000], log, env=clean_environment()) as run:
        wait_for(lambda: (out / "metrics.jsonl").exists() or run.poll() is not None, log.read_text)
        family = run.children(recursive=True)
        assert "raylet" in [process.name() for process in family if is_alive(process)], log.read_text()
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait() == 130
        assert [process for process in family if is_alive(process)] == []
    assert "Traceback" not in log.read_text()
