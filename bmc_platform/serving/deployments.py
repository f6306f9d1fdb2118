"""Models as Ray Serve deployments that scale with their load."""

import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve.handle import DeploymentHandle

from bmc_platform import models
from bmc_platform.data.templates import template_source
from bmc_platform.errors import StageError, UserError
from bmc_platform.generation.engine_choice import choose_engine
from bmc_platform.serving.protocol import MOST_WAITING
from bmc_platform.serving.replica import ModelSpec, TransformersReplica
from bmc_platform.serving.settings import ReplicaSettings
from bmc_platform.stage import Placement

REQUESTS_PER_REPLICA = 256
TARGET_PER_REPLICA = 32  # more than this, on average, asks for another
POLL_SECONDS = 0.05
OUR_CONTROLLER = b"bmc-serve-controller"  # the key under which Ray stores its id, if we started it

_control = threading.Lock()  # Serve's control functions are not thread-safe


def engine_for(settings: ReplicaSettings, placement: Placement) -> str:
    return choose_engine(settings.engine, settings.vllm_options, placement.gpus)


def bind_model(
    reference: str, settings: ReplicaSettings, placement: Placement, name: str, initial: int = 1
) -> serve.Application:
    template_text = template_source(settings.template) if settings.template else None
    spec = ModelSpec(models.pin(reference), template_text, settings.context_length, settings.precision)
    least = placement.min_workers or 0
    options: dict[str, Any] = {
        "name": name,
        "max_ongoing_requests": REQUESTS_PER_REPLICA,
        "max_queued_requests": MOST_WAITING,
        "max_constructor_retry_count": 1,
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": 600,  # a worker that is released first finishes its answers
        "logging_config": {"enable_access_log": False},
        "autoscaling_config": {
            "min_replicas": least,
            "initial_replicas": max(least, initial),
            "max_replicas": placement.workers,
            "target_ongoing_requests": TARGET_PER_REPLICA,
            "metrics_interval_s": 1,
            "look_back_period_s": 3,
            "upscale_delay_s": 5,
            "downscale_delay_s": settings.idle_seconds,
        },
    }
    replica: type = TransformersReplica
    arguments: tuple = (spec, placement.cpus, "cuda" if placement.gpus else "cpu")
    if engine_for(settings, placement) == "vllm":
        from bmc_platform.serving import vllm_replica

        replica, arguments = vllm_replica.VllmReplica, (spec, placement, settings.vllm_options)
        options |= vllm_replica.deployment_options(*arguments)
    else:
        options["ray_actor_options"] = placement.actor_options()
    with _control:
        return serve.deployment(replica, **options).bind(*arguments)


@contextmanager
def running(
    applications: Mapping[str, serve.Application], check_stop: Callable[[], None]
) -> Iterator[dict[str, DeploymentHandle]]:
    """Run each as an application of its own, with no route: Serve's proxy, if there is one, hides them."""
    prefix = f"bmc-{uuid.uuid4().hex[:12]}"
    names = {model: f"{prefix}-{number}" for number, model in enumerate(applications)}
    targets = [serve.RunTarget(applications[model], name, route_prefix=None) for model, name in names.items()]
    handles: list[DeploymentHandle] = []
    try:
        with _control:
            _start_serve()
            handles = serve.run_many(targets, wait_for_applications_running=False)
        for model, name in names.items():
            while not _has_started(model, name):
                check_stop()
                time.sleep(POLL_SECONDS)
        yield dict(zip(applications, handles, strict=True))
    finally:
        for handle in handles:
            handle.shutdown()
        _remove(set(names.values()))


def _controller_id() -> bytes | None:
    with suppress(ValueError):
        return ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)._actor_id.binary()
    return None


def _start_serve() -> None:
    if not _controller_id():
        serve.start(proxy_location="Disabled")
        _internal_kv_put(OUR_CONTROLLER, _controller_id())


def _has_started(model: str, name: str) -> bool:
    with _control:
        status = serve.status().applications.get(name)
    if status is None:
        raise StageError(f"Ray Serve was shut down while {model} was starting. Run the command again.")
    deployments = status.deployments.values()
    if status.status == "DEPLOY_FAILED":
        report = "\n".join([status.message, *(deployment.message for deployment in deployments)])
        if causes := re.findall(r"UserError: (.+)", report):
            raise UserError(f"Cannot serve {model}. {causes[-1]}")
        raise StageError(f"The worker for {model} did not start.\n{report}")
    return status.status == "RUNNING" or any(each.replica_states.get("RUNNING") for each in deployments)


def _remove(names: set[str]) -> None:
    with _control:
        if not (ray.is_initialized() and _controller_id()):
            return
        for name in names:
            serve.delete(name, _blocking=False)
    # A Serve without a proxy would give the cluster's next user no HTTP, so it does not outlast its use.
    while not os.environ.get("BMC_EMBEDDED_RAY"):
        with _control:
            left = serve.status().applications.keys()
            if not left and _internal_kv_get(OUR_CONTROLLER) == _controller_id():
                serve.shutdown()
        if not names & left:
            return
        time.sleep(POLL_SECONDS)
