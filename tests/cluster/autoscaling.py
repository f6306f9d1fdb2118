"""Ray's real autoscaler, with nodes that are processes on this machine."""

import secrets
import shutil
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests
import yaml

from tests.cluster.processes import clean_environment, free_ports, kill_tree, started, wait_for

PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider"
HEAD = "ray.head.default"  # the name that this provider gives it
MEMORY = {"object_store_memory": 200 * 2**20}
NODE_TYPES = {
    HEAD: {"resources": {"CPU": 0}, "max_workers": 0},
    "cpu": {"resources": {"CPU": 2, **MEMORY}, "max_workers": 2},
    "pretend_gpu": {"resources": {"CPU": 1, "GPU": 1, "accelerator_type:L4": 1, **MEMORY}, "max_workers": 1},
}


@dataclass
class Cluster:
    url: str
    gcs_address: str
    token: str
    folder: Path
    head: psutil.Process
    environment: dict  # of its nodes

    def get(self, path):
        response = requests.get(f"{self.url}/{path}", headers={"Authorization": f"Bearer {self.token}"})
        response.raise_for_status()
        return response

    def workers(self):
        """The raylet of each worker node."""
        found = []
        for process in self.head.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.name() == "raylet" and (words := process.cmdline()) and "--head" not in words:
                    found.append(process)
        return found

    def kill(self, raylet):
        kill_tree(raylet)


def _config(gcs_address, head_id):
    switches = (
        "use_node_id_as_ip",
        "disable_node_updaters",
        "disable_launch_config_check",
        "launch_multiple",
    )
    provider = {"type": "external", "module": f"{PROVIDER}.FakeMultiNodeProvider", "gcs_address": gcs_address}
    return {
        "cluster_name": "test",
        "max_workers": 3,
        "idle_timeout_minutes": 0.2,
        "provider": {**provider, "head_node_id": head_id, **dict.fromkeys(switches, True)},
        "head_node_type": HEAD,
        "available_node_types": {name: {**kind, "node_config": {}} for name, kind in NODE_TYPES.items()},
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{step}_commands": [] for step in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{node}_start_ray_commands": [] for node in ("head", "worker")},
    }


@contextmanager
def running(logs):
    """Its files are kept in the new folder `logs`."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

    folder = Path(tempfile.mkdtemp(prefix="bmc-cl-", dir="/tmp"))  # short, for the paths of sockets
    gcs, dashboard, agent, client, *metrics = free_ports(6)
    (folder / "cluster.yaml").write_text(yaml.safe_dump(_config(f"127.0.0.1:{gcs}", FAKE_HEAD_NODE_ID)))
    # Without this file in its home, the dashboard probes cloud metadata addresses.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    token = secrets.token_hex(32)
    environment = clean_environment(
        HOME=str(folder),
        PYTHONUNBUFFERED="1",
        BMC_HOME=str(folder / "bmc"),
        RAY_TMPDIR=str(folder),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=token,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        GLOO_SOCKET_IFNAME="lo",
        RES_OPTIONS="attempts:0",  # torch would ask DNS for the name of each peer on another node
        RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="0",
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        RAY_health_check_period_ms="1000",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        AUTOSCALER_METRIC_PORT=str(metrics[0]),
        DASHBOARD_METRIC_PORT=str(metrics[1]),
    )
    fake = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
    }
    command = [
        *["ray", "start", "--head", "--block", "--num-cpus=0", "--num-gpus=0", "--disable-usage-stats"],
        *["--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"],
        *[f"--port={gcs}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"],
        f"--ray-client-server-port={client}",
        f"--object-store-memory={MEMORY['object_store_memory']}",
        f"--autoscaling-config={folder / 'cluster.yaml'}",
    ]
    log = folder / "head.log"
    try:
        with started(command, log, env=environment | fake, cwd=folder) as head:
            wait_for(lambda: "Ray runtime started" in log.read_text() or head.poll(), log.read_text)
            assert head.poll() is None, log.read_text()
            yield Cluster(
                f"http://127.0.0.1:{dashboard}", f"127.0.0.1:{gcs}", token, folder, head, environment
            )
    finally:
        shutil.copytree(folder, logs, ignore=shutil.ignore_patterns("sockets", "session_latest"))
        shutil.rmtree(folder, ignore_errors=True)
