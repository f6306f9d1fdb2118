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

from bmc_platform.environment import stay_quiet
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
    opened: ExitStack | None = None  # the connection, which `disconnect` undoes
    node: embedded.Node | None = None  # which may be started before there is a connection
    node_stack: ExitStack = field(default_factory=ExitStack)
    is_embedded: bool = False
    secrets_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    secret_names: set[str] = field(default_factory=set)


_state = _State()
_lock = threading.RLock()


def use_address(address: str | None) -> None:
    """Choose the cluster that `connect` will reach. None leaves it to RAY_ADDRESS."""
    with _lock:
        if address and (_state.opened or _state.node) and address != _state.address:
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
            if _state.opened:
                disconnect()  # the program has shut Ray down behind our back
            _open(cluster_address())
        _quiet_loggers()


def warm_up(settings: ResourceSettings) -> None:
    """Start the embedded Ray and its workers' imports, and return without waiting for either."""
    with _lock:
        if is_embedded():
            _embedded_node().preload(settings)


def _embedded_node() -> embedded.Node:
    if _state.node is None:
        stay_quiet()
        _state.node = _state.node_stack.enter_context(
            embedded.started({secrets.KEY_VARIABLE: _state.secrets_key})
        )
        atexit.register(disconnect)
    return _state.node


def _open(address: str | None) -> None:
    stay_quiet()
    if address:
        _check_address(address)
    with ExitStack() as stack:
        if address:
            key = {secrets.KEY_VARIABLE: _state.secrets_key}
            _join(address, {"env_vars": key, "worker_process_setup_hook": worker_setup.CLUSTER_HOOK})
        else:
            stack.callback(_stop_node)
            _join(stack.enter_context(_embedded_node().ready()), None)
        import ray

        stack.callback(ray.shutdown)
        _state.is_embedded = not address
        _publish_secrets()
        if address:
            stack.callback(_withdraw_secrets)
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
    worker.print_to_stdstream = _relay
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True  # it prints a stack dump on SIGTERM
    set_sigterm_handler, utils.set_sigterm_handler = utils.set_sigterm_handler, lambda handler: None
    verbose = bool(os.environ.get(KEEP_LOGS))
    try:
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


def _relay(data: dict[str, Any], ignore_prefix: bool) -> None:
    """Ray would print its notices on standard output, which is for results. One of a retry is noise."""
    from ray._private.worker import print_worker_logs

    lines = [line for line in data["lines"] if "retries remaining" not in line]
    print_worker_logs({**data, "lines": lines}, sys.stderr, ignore_prefix)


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
        _stop_node()


def _stop_node() -> None:
    _state.node = None
    _state.node_stack.close()


def carry_secrets(names: Iterable[str]) -> None:
    """Give workers these environment variables, besides the hub's, the object stores' and MLflow's."""
    with _lock:
        _state.secret_names.update(names)
        if _state.opened and _ray_is_up():
            _publish_secrets()


def _publish_secrets() -> None:
    values = secrets.collect(_state.secret_names, for_other_machines=not _state.is_embedded)
    secrets.publish(_state.secrets_key, values)


def _withdraw_secrets() -> None:
    if _ray_is_up():
        secrets.withdraw(_state.secrets_key)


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
    if type(settings) is ResourceSettings and settings.min_workers == 0:
        connect()  # a stage that only calls an endpoint does so beside the driver, and waits for no node
        return Placement(workers=1, min_workers=0, cpus=1, gpus=0)
    warm_up(settings)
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
