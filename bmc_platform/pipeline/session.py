"""This process's one connection to Ray: a cluster, or else an embedded Ray started on first use."""

import atexit
import logging
import os
import socket
import sys
import threading
import uuid
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from bmc_platform.environment import stay_quiet, variables_set
from bmc_platform.errors import UserError
from bmc_platform.pipeline import embedded, inventory, machine, placement, secrets, sharing, worker_setup
from bmc_platform.pipeline.local_node import KEEP_LOGS
from bmc_platform.pipeline.placement import NodeType
from bmc_platform.pipeline.stages import IMPORTING
from bmc_platform.progress import say
from bmc_platform.settings import ResourceSettings
from bmc_platform.stage import Placement

RAY_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


@dataclass
class _State:
    address: str | None = None  # as asked for; the connection is made later
    opened: ExitStack | None = None  # what `disconnect` undoes
    is_embedded: bool = False
    secrets_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    secret_names: set[str] = field(default_factory=set)


_state = _State()
_lock = threading.RLock()


def use_address(address: str | None) -> None:
    """Choose the cluster that `connect` will reach. None leaves it to RAY_ADDRESS."""
    with _lock:
        if address and _state.opened and address != _state.address:
            disconnect()
        _state.address = address


def cluster_address() -> str | None:
    """The address of the cluster in use, or None for the embedded Ray."""
    address = _state.address or os.environ.get("RAY_ADDRESS")
    if not address and RAY_JOB_VARIABLE in os.environ:
        return "auto"
    return None if address == "local" else address or None


def _ray_is_up() -> bool:
    # Another thread may be halfway through importing Ray.
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def is_embedded() -> bool:
    """Whether stages run, or will run, on a Ray of our own."""
    with _lock:
        return _state.is_embedded if _state.opened else not (cluster_address() or _ray_is_up())


def connect(address: str | None = None) -> None:
    """Make Ray ready for use. Safe to call again, and from any thread."""
    with _lock:
        if address:
            use_address(address)
        if not _ray_is_up():
            disconnect()  # the program may have shut Ray down behind our back
            _open(cluster_address())
        _quiet_loggers()


def _open(address: str | None) -> None:
    stay_quiet()
    if address:
        _check_address(address)
    with ExitStack() as stack:
        key = {secrets.KEY_VARIABLE: _state.secrets_key}
        if address:
            _join(address, {"env_vars": key, "worker_process_setup_hook": worker_setup.CLUSTER_HOOK})
        else:
            _join(stack.enter_context(embedded.running(key)), None)
        import ray

        stack.callback(ray.shutdown)
        _state.is_embedded = not address
        _publish_secrets()
        if address:
            stack.callback(lambda: _ray_is_up() and secrets.withdraw(_state.secrets_key))
        _state.opened = stack.pop_all()
    # Registered after Ray's own handler so that it runs first: that one sleeps before it disconnects.
    atexit.unregister(disconnect)
    atexit.register(disconnect)


def _check_address(address: str) -> None:
    if "://" in address:
        raise UserError(
            "A driver cannot join a cluster by a URL (--address or RAY_ADDRESS). From outside it, use "
            "`bmc submit JOB --address http://HOST:8265`. On one of its nodes, use `--address auto`. "
            "To run on this machine alone, use `--address local`."
        )
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError):  # Ray would keep trying for minutes
            raise UserError(
                f"No Ray cluster answers at {address}. Give its head as HOST:PORT, or `auto` on a node."
            ) from None


def _join(address: str, runtime_env: dict[str, Any] | None) -> None:
    with IMPORTING:
        import ray
        from ray._private import auto_init_hook, ray_constants, utils, worker

    # A stage that outlived the session would otherwise start a stock Ray, open and calling out.
    auto_init_hook.enable_auto_connect = False
    # Ray reports a lost worker on standard output, which is for results.
    worker.print_to_stdstream = lambda data, ignore_prefix: worker.print_worker_logs(
        data, sys.stderr, ignore_prefix
    )
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True  # it prints a stack dump on SIGTERM
    set_sigterm_handler, utils.set_sigterm_handler = utils.set_sigterm_handler, lambda handler: None
    verbose = bool(os.environ.get(KEEP_LOGS))
    try:
        # Ray's C++ half gives advice as errors, on the terminal.
        with variables_set({} if verbose else {"RAY_BACKEND_LOG_LEVEL": "fatal"}):
            ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR, log_to_driver=verbose)
    except ConnectionError as error:
        if runtime_env is None:
            raise
        raise UserError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip().splitlines()[0]} "
            "Check the address, and set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN if it needs a token."
        ) from None
    finally:
        utils.set_sigterm_handler = set_sigterm_handler  # signals belong to the program


def _quiet_loggers() -> None:
    if not os.environ.get(KEEP_LOGS):
        for name in ("ray", "ray.data", "ray.train", "ray.serve"):
            logging.getLogger(name).setLevel(logging.ERROR)
            logging.getLogger(name).addFilter(_is_error)  # importing a library resets its level


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def disconnect() -> None:
    """Undo what `connect` did. A Ray that the program started itself is left alone."""
    with _lock:
        opened, _state.opened = _state.opened, None
        if opened:
            opened.close()


def carry_secrets(names: Iterable[str]) -> None:
    """Give workers these environment variables, besides the hub's, the object stores' and MLflow's."""
    with _lock:
        _state.secret_names.update(names)
        if _state.opened and _ray_is_up():
            _publish_secrets()


def _publish_secrets() -> None:
    values = secrets.collect(_state.secret_names, for_other_machines=not _state.is_embedded)
    secrets.publish(_state.secrets_key, values)


def capacity() -> tuple[int, int] | None:
    """The cores and GPUs that stages share, or None on a cluster, which queues work itself."""
    return (machine.cores(), machine.gpus()) if is_embedded() else None


def node_types() -> list[NodeType]:
    connect()
    if not is_embedded():
        return inventory.node_types()
    (node,) = inventory.running_nodes()
    tickets = node.cpus - machine.SPARE_TICKETS
    return [replace(node, name="this machine", cpus=machine.cores(), tickets=tickets)]


def place(settings: ResourceSettings) -> Placement:
    """Connect, fill in the request's defaults, and refuse one that the cluster can never meet."""
    nodes = node_types()
    placed = placement.fit(settings, nodes)
    if not is_embedded():
        import ray

        waiting = placement.awaited(placed, nodes)
        if waiting := waiting or placement.held_by_others(placed, ray.available_resources()):
            say(waiting)
    return placed


def require_shared(uris: Mapping[str, str]) -> None:
    """On a cluster that has or can have several nodes, refuse what only one of them can see."""
    if not is_embedded():
        sharing.check(uris, several_nodes=sum(node.most for node in node_types()) > 1)
