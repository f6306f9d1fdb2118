"""Start and stop the private Ray of a command that was given no cluster."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bmc_platform.environment import variables_set
from bmc_platform.errors import StageError
from bmc_platform.pipeline import fork_client, machine, worker_setup
from bmc_platform.pipeline.local_node import FORK_SOCKET, KEEP_LOGS, LOOPBACK
from bmc_platform.pipeline.stages import IMPORTING
from bmc_platform.progress import say
from bmc_platform.settings import ResourceSettings

MODEL_LIBRARIES = ("transformers.models.llama.modeling_llama", "transformers.models.auto.modeling_auto")
# What workers import, by the module that declares their stage's settings.
LIBRARIES = {
    "bmc_platform.bridging.settings": ("ray.data", *MODEL_LIBRARIES),
    "bmc_platform.generation.settings": ("ray.data", *MODEL_LIBRARIES),
    "bmc_platform.scoring.settings": ("ray.serve._private.replica", *MODEL_LIBRARIES),
    "bmc_platform.serving.settings": ("ray.serve._private.replica", *MODEL_LIBRARIES),
    "bmc_platform.training.settings": ("ray.train.v2.api.data_parallel_trainer", *MODEL_LIBRARIES),
}


@dataclass(frozen=True)
class Node:
    """A Ray on loopback, whose token only this process and its workers hold. It may still be starting."""

    folder: Path
    process: "subprocess.Popen[str]"
    variables: dict[str, str]

    def preload(self, settings: ResourceSettings) -> None:
        """Have the fork server import what this stage's workers will need. It does not wait for that."""
        with suppress(OSError):  # without a fork server, each worker imports for itself
            modules = LIBRARIES.get(type(settings).__module__, ())
            fork_client.send(str(self.folder / FORK_SOCKET), {"import": modules}).close()

    @contextmanager
    def ready(self) -> Iterator[str]:
        """Yield its address, with this process set up to join it."""
        with _driver_set_to(self.variables):  # imports Ray while the node starts
            assert self.process.stdout
            address = self.process.stdout.readline().strip()
            if not address:
                self.process.wait()
                last_lines = "\n".join((self.folder / "node.log").read_text().splitlines()[-8:])
                raise StageError(
                    f"The embedded Ray did not start. Its logs are in {self.folder}.\n{last_lines}"
                )
            if os.environ.get(KEEP_LOGS):
                say(f"Ray's logs are kept in {self.folder}/ray/session/logs.")
            yield address


@contextmanager
def started(for_workers: dict[str, str]) -> Iterator[Node]:
    # Sockets live here, and their paths may be about 100 bytes long.
    folder = Path(tempfile.mkdtemp(prefix="bmc-ray-", dir=os.environ.get("RAY_TMPDIR") or "/tmp"))
    (folder / "token").write_text(secrets.token_hex(32))
    private = {
        "BMC_EMBEDDED_RAY": "1",  # nobody else uses it, so stages need not tidy up after themselves
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # bind loopback, and do not look for a route out
    }
    with _node_process(folder, private | for_workers) as process:
        try:
            yield Node(folder, process, private)
        finally:
            _tell_to_stop(process)


def _node_process(folder: Path, private: dict[str, str]) -> "subprocess.Popen[str]":
    """Leaving its `with` block waits for it to end."""
    loopback_interface = "lo" if sys.platform == "linux" else "lo0"
    bypassed = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
    environment = {
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "VLLM_HOST_IP": LOOPBACK,
        "RAY_TRAIN_METRICS_ENABLED": "0",
        **os.environ,
        **private,
        "no_proxy": bypassed,
        worker_setup.RAY_HOOK_VARIABLE: worker_setup.EMBEDDED_HOOK,
    }
    # -P keeps the files of the user's folder from shadowing our imports.
    program = [sys.executable, "-P", "-m", "bmc_platform.pipeline.local_node"]
    with (folder / "node.log").open("w") as log, socket.socket(socket.AF_UNIX) as listener:
        passed = []
        if sys.platform == "linux" and not machine.gpus():  # neither macOS nor CUDA survives a fork
            listener.bind(str(folder / FORK_SOCKET))
            listener.listen(socket.SOMAXCONN)
            passed = [listener.fileno()]
        return subprocess.Popen(
            [*program, str(folder), str(machine.logical_cpus()), *map(str, passed)],
            pass_fds=passed,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            text=True,
            start_new_session=True,  # Ctrl-C is for the driver, which first lets its stages save
        )


def _tell_to_stop(node: "subprocess.Popen[str]") -> None:
    """Closing its input is not enough while a fork of this process holds the pipe."""
    assert node.stdin
    with suppress(BrokenPipeError):
        os.write(node.stdin.fileno(), b"\n")


@contextmanager
def _driver_set_to(variables: dict[str, str]) -> Iterator[None]:
    """Ray reads these once, on import, so one that is already imported is made to read them again."""
    with IMPORTING:
        from ray._private import ray_constants

    was_cluster, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with variables_set(variables):
            _reload_authentication()
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_cluster
        _reload_authentication()


def _reload_authentication() -> None:
    from ray._raylet import AuthenticationTokenLoader, Config

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
