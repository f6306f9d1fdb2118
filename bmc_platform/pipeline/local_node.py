"""The program that holds the embedded Ray: `python -m bmc_platform.pipeline.local_node FOLDER CPUS [SOCKET]`.

It prints Ray's address, waits for its parent to go, and then ends every process below it. Being a
process of its own, it outlives the thread that asked for Ray and still cleans up after a SIGKILL.
SOCKET is the descriptor on which the fork server is to listen, if there is to be one.
"""

import ctypes
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import psutil

from bmc_platform.pipeline import fork_client
from bmc_platform.training.cpu import ALLOCATOR_ENVIRONMENT

LOOPBACK = "127.0.0.1"
KEEP_LOGS = "BMC_RAY_LOGS"
PR_SET_CHILD_SUBREAPER = 36
NOT_SERVED = -1
FORK_SOCKET = "fork"

SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    # A busy or suspended machine is slow, not dead.
    "health_check_failure_threshold": 1_000_000,
    "worker_register_timeout_seconds": 600,
    "agent_register_timeout_ms": 600_000,
    "gcs_rpc_server_reconnect_timeout_s": 600,
    "worker_niceness": 0,  # or whatever else wakes would take a core from them at once
    "num_workers_soft_limit": 2,  # idle workers to keep
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


def start_ray(folder: str, cpus: int, agent_port: int, forks: bool) -> Any:
    """A head with only what Train, Data and Serve need: the control store, a raylet and one agent."""
    from ray import _raylet
    from ray._private import ray_constants, services
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    class Head(Node):
        def start_api_server(self, **_: Any) -> None:
            # Even with the dashboard off, this process would probe cloud metadata addresses. Train waits
            # for its address to be registered, and carries on at once when given one with no host.
            self.get_gcs_client().internal_kv_put(
                ray_constants.DASHBOARD_ADDRESS.encode(), b":0", True, ray_constants.KV_NAMESPACE_DASHBOARD
            )

        def start_raylet(self, *arguments: Any, **options: Any) -> None:
            # The raylet waits for these reports, and gives up if a busy machine delays them.
            for name, port in {
                _raylet.RUNTIME_ENV_AGENT_PORT_NAME: agent_port,
                _raylet.METRICS_AGENT_PORT_NAME: NOT_SERVED,
                _raylet.METRICS_EXPORT_PORT_NAME: NOT_SERVED,
                _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME: NOT_SERVED,
            }.items():
                _raylet.persist_port(self.get_session_dir_path(), self.node_id, name, port)
            super().start_raylet(*arguments, **options)

    start_process = services.start_ray_process

    def changed(word: str) -> str:
        flag, _, value = word.partition("=")
        if flag == "--dashboard_agent_command":
            # The raylet insists on an agent that lives as long as it does. `cat` waits on the same pipe.
            return f"{flag}=sh -c cat"
        if flag == "--python_worker_command" and forks:
            client = [sys.executable, "-I", "-S", fork_client.__file__, f"{folder}/{FORK_SOCKET}"]
            return f"{flag}={subprocess.list2cmdline(client)} {value}"
        return word

    services.start_ray_process = lambda command, *arguments, **options: start_process(
        list(map(changed, command)), *arguments, **options
    )
    parameters = RayParams(
        node_ip_address=LOOPBACK,
        num_cpus=cpus,
        resources={"TPU": 0},  # looking for one asks a metadata server
        temp_dir=f"{folder}/ray",  # Ray opens its folder to all users, so it gets one inside ours
        session_name="session",
        no_monitor=True,
        include_dashboard=False,
        include_log_monitor=bool(os.environ.get(KEEP_LOGS)),
        runtime_env_agent_port=agent_port,
        _system_config=dict(SYSTEM_CONFIG),
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
    )
    return Head(parameters, head=True, shutdown_at_exit=False, spawn_reaper=sys.platform == "linux")


def start_fork_server(listener: int) -> None:
    program = [sys.executable, "-P", "-m", "bmc_platform.pipeline.fork_server"]
    # A fork cannot take on the malloc settings that training asks for, so every worker gets them.
    malloc = {"GLIBC_TUNABLES": ALLOCATOR_ENVIRONMENT["GLIBC_TUNABLES"]}
    subprocess.Popen(program, stdin=listener, env={**os.environ, **malloc})
    os.close(listener)


def reserve_port() -> socket.socket:
    """While this is open the system gives its port to nobody else, though Ray's agent may bind it."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind((LOOPBACK, 0))
    return held


def end_everything(folder: str, *, keep_logs: bool) -> None:
    me = psutil.Process()
    # A dying raylet may just have started one more worker, so look again until none is left.
    while children := me.children(recursive=True):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=0.2)
    if not keep_logs:
        shutil.rmtree(folder, ignore_errors=True)


def end_with_parent(parent: int, folder: str) -> None:
    # A fork of the parent would hold the pipe open, so the parent's id is watched as well.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    end_everything(folder, keep_logs=bool(os.environ.get(KEEP_LOGS)))
    os._exit(0)


def main() -> None:
    folder, cpus, *listener = sys.argv[1:]
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray's processes must not inherit the pipe
    reservation = reserve_port()
    agent_port = reservation.getsockname()[1]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphaned workers stay below us
    else:
        reservation.close()
    if listener:
        start_fork_server(int(listener[0]))
    watcher = threading.Thread(target=end_with_parent, args=(os.getppid(), folder), daemon=True)
    watcher.start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        node = start_ray(folder, int(cpus), agent_port, forks=bool(listener))
        print(node.gcs_address, file=answer, flush=True)
        watcher.join()
    except Exception:
        traceback.print_exc()
        end_everything(folder, keep_logs=True)
    finally:
        if sys.exc_info()[0] is SystemExit:
            end_everything(folder, keep_logs=False)


if __name__ == "__main__":
    main()
