"""The embedded Ray: private, quiet, and gone when its program is."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bmc_platform.errors import UserError
from bmc_platform.pipeline import machine, session
from bmc_platform.settings import ResourceSettings
from bmc_platform.training.settings import TrainSettings
from tests.cluster.processes import clean_environment, is_alive, started, wait_for


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=clean_environment(**environment), capture_output=True, text=True)


def test_planning_a_local_job_does_not_import_ray():
    done = python(
        "import sys; from bmc_platform.pipeline import session\n"
        "session.carry_secrets(['KEY']); session.require_shared({'output': 'runs'}); session.disconnect()\n"
        "print(session.capacity(), 'ray' in sys.modules)"
    )
    assert done.stdout == f"{(machine.cores(), machine.gpus())} False\n", done.stderr


def test_a_dashboard_address_is_sent_to_submit():
    done = python(
        "from bmc_platform.pipeline import session; print(session.capacity()); session.connect()",
        RAY_ADDRESS="http://localhost:8265",
    )
    assert done.stdout == "None\n"
    assert "UserError" in done.stderr and "bmc submit" in done.stderr


def test_a_cluster_that_is_not_there_is_reported_at_once():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        done = python(f"from bmc_platform.pipeline import session; session.connect({address!r})")
    assert f"UserError: No Ray cluster answers at {address}" in done.stderr


def test_requests_are_fitted_to_real_cores(ray_cluster):
    assert ray_cluster(ResourceSettings(gpus=0)).cpus == machine.cores()
    with pytest.raises(UserError, match=rf"this machine \({machine.cores()} CPU"):
        ray_cluster(ResourceSettings(cpus=machine.cores() + 1))


def test_a_key_that_is_set_later_reaches_new_actors(ray_cluster, monkeypatch):
    import ray

    @ray.remote
    class Reader:
        def read(self):
            return os.environ.get("LATE_KEY"), os.environ["HOME"], str(ray.get_runtime_context().runtime_env)

    ray.get(ray.remote(lambda: None).remote())  # leaves an idle worker, started before the key was set
    monkeypatch.setenv("LATE_KEY", "late-value")
    session.carry_secrets(["LATE_KEY"])
    key, home, runtime_env = ray.get(Reader.remote().read.remote())
    assert (key, home) == ("late-value", os.environ["HOME"])
    assert "late-value" not in runtime_env


@pytest.mark.skipif(sys.platform != "linux" or machine.gpus() > 0, reason="workers are not forked here")
def test_workers_start_with_their_libraries_and_share_nothing_else(ray_cluster):
    import ray

    @ray.remote(num_cpus=0)
    class Worker:
        def describe(self):
            has_torch = "torch" in sys.modules
            import numpy

            return has_torch, os.environ["NAME"], os.getpgid(0), numpy.random.random()

    def start(**variables):
        return Worker.options(runtime_env={"env_vars": variables}).remote()

    ray_cluster(TrainSettings(data="pairs.jsonl", model="model"))
    workers = [start(NAME="first"), start(NAME="second"), start(NAME="fresh", PYTHONPATH="/nowhere")]
    has_torch, names, groups, draws = zip(*ray.get([each.describe.remote() for each in workers]), strict=True)
    assert (has_torch, names) == ((True, True, False), ("first", "second", "fresh"))
    assert len(set(groups)) == len(set(draws)) == 3
    ray.kill(workers[0])
    assert ray.get(workers[1].describe.remote())[1] == "second"


def test_only_the_holder_of_the_token_gets_in(ray_cluster):
    import grpc
    import ray
    from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

    token_file = Path(os.environ["RAY_AUTH_TOKEN_PATH"])
    assert token_file.parent.stat().st_mode & 0o077 == 0
    address = ray.get_runtime_context().gcs_address
    assert address.startswith("127.0.0.1:")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        list_nodes = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(channel).GetAllNodeInfo
        request = gcs_service_pb2.GetAllNodeInfoRequest()
        token = os.environ.get("RAY_AUTH_TOKEN") or token_file.read_text()
        assert list_nodes(request, metadata=[("authorization", f"Bearer {token}")]).node_info_list
        for metadata in ([], [("authorization", "Bearer wrong")]):
            with pytest.raises(grpc.RpcError) as refusal:
                list_nodes(request, metadata=metadata)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


HOLDS_AN_ACTOR = """
import os, subprocess, sys, threading
import ray  # before the session has set anything up
from bmc_platform.pipeline import session

threads = [threading.Thread(target=session.connect) for _ in range(3)]
[thread.start() for thread in threads], [thread.join() for thread in threads]

@ray.remote
class Parent:
    def start(self):
        print("a worker's chatter")
        subprocess.Popen(["sleep", "600"], start_new_session=True)

actor = Parent.remote()
ray.get(actor.start.remote())
print(os.path.dirname(os.environ["RAY_AUTH_TOKEN_PATH"]), flush=True)
sys.stdin.read()
session.disconnect()
assert not ray._private.auto_init_hook.enable_auto_connect
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_however_the_program_ends(ending, tmp_path):
    log = tmp_path / "stderr"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with started([sys.executable, "-c", HOLDS_AN_ACTOR], log, env=clean_environment(), **pipes) as driver:
        folder = Path(driver.stdout.readline().strip())
        assert (folder / "token").exists(), log.read_text()
        family = driver.children(recursive=True)
        assert [process.name() for process in family].count("raylet") == 1
        assert "sleep" in [process.name() for process in family]
        if ending:
            os.killpg(driver.pid, ending)  # as a terminal does
        else:
            driver.stdin.close()
        driver.wait()
        if ending in (signal.SIGTERM, signal.SIGKILL):
            wait_for(lambda: not any(map(is_alive, family)), "Ray to notice that its driver is gone")
        assert [process for process in family if is_alive(process)] == []
        assert not folder.exists()
        assert driver.stdout.read() == ""
        if ending != signal.SIGINT:
            assert log.read_text() == ""


LOSES_ITS_FORK_SERVER = """
import psutil, ray
from bmc_platform.pipeline import session

session.connect()
for process in psutil.Process().children(recursive=True):
    if "bmc_platform.pipeline.fork_server" in process.cmdline():
        process.kill()
print(ray.get(ray.remote(lambda: "works").remote()))
"""


@pytest.mark.slow
def test_workers_still_start_when_the_fork_server_has_been_killed():
    done = python(LOSES_ITS_FORK_SERVER)
    assert done.stdout == "works\n", done.stderr


def test_a_ray_that_was_started_early_and_never_joined_goes_too():
    done = python(
        "import psutil; from bmc_platform import settings; from bmc_platform.pipeline import session\n"
        "session.warm_up(settings.ResourceSettings()); started = psutil.Process().children()\n"
        "session.disconnect(); print(len(started), psutil.Process().children(recursive=True))"
    )
    assert (done.stdout, done.stderr) == ("1 []\n", "")


@pytest.mark.slow
def test_a_ray_that_the_program_joined_itself_is_used_and_left_running(ray_cluster):
    import ray

    done = subprocess.run(
        [
            sys.executable,
            "-c",
            f"import ray, psutil; ray.init({ray.get_runtime_context().gcs_address!r})\n"
            "from bmc_platform.pipeline import session\n"
            "session.connect(); session.disconnect()\n"
            "print(ray.is_initialized(), psutil.Process().children(), session.capacity())",
        ],
        capture_output=True,
        text=True,
    )
    assert done.stdout == "True [] None\n", done.stderr
    assert any(child.name() == "raylet" for child in psutil.Process().children(recursive=True))
