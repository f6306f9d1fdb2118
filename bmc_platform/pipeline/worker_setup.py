"""What each Ray worker does before its first task. Ray calls these hooks by name."""

import sys
from typing import Any

from bmc_platform.environment import stay_quiet
from bmc_platform.pipeline import secrets

RAY_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
CLUSTER_HOOK = f"{__name__}.on_cluster"
EMBEDDED_HOOK = f"{__name__}.on_embedded"


def on_cluster() -> None:
    from ray._private.worker import global_worker

    stay_quiet()
    secrets.adopt()
    functions = global_worker.function_actor_manager
    load_actor_class = functions.load_actor_class

    def with_current_secrets(*arguments: Any) -> Any:
        # An idle worker may become an actor of a later job of this driver, which names other secrets.
        secrets.adopt()
        return load_actor_class(*arguments)

    functions.load_actor_class = with_current_secrets


def on_embedded() -> None:
    from ray._common import tls_utils

    on_cluster()
    add_port = tls_utils.add_port_to_grpc_server

    def on_loopback(server: Any, address: str) -> int:
        return add_port(server, address.replace("[::]:", "127.0.0.1:"))

    # Each Serve replica would listen on every interface, and Ray has no setting for it.
    for module in filter(None, (tls_utils, sys.modules.get("ray.serve._private.replica"))):
        vars(module)["add_port_to_grpc_server"] = on_loopback
