"""Served models, for this process (`served`) or for a Serve configuration file (`build_app`)."""

import secrets
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from bmc_platform.errors import UserError
from bmc_platform.serving import deployments
from bmc_platform.serving.api import build_api
from bmc_platform.serving.listener import answering, listen, read_key, url_of
from bmc_platform.serving.protocol import MOST_WAITING
from bmc_platform.serving.settings import ReplicaSettings, ServeSettings
from bmc_platform.stage import Placement


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(repr=False)
    engine: str
    max_lengths: dict[str, int]  # each model's context, in tokens


@contextmanager
def served(
    models: Mapping[str, str],
    placement: Placement,
    *,
    template: str | None = None,
    max_length: int | None = None,
    precision: str | None = None,
    check_stop: Callable[[], None] = lambda: None,
) -> Iterator[Endpoint]:
    """Serve `{name: reference}` on a free loopback port, under a key of its own. Safe on any thread."""
    settings = ReplicaSettings.parse(
        {"template": template, "context_length": max_length, "precision": precision}
    )
    key = secrets.token_urlsafe()
    with (
        listen("127.0.0.1", 0) as listener,
        serving(models, settings, placement, listener, key, placement.workers, check_stop) as endpoint,
    ):
        yield endpoint


@contextmanager
def serving(
    models: Mapping[str, str],
    settings: ReplicaSettings,
    placement: Placement,
    listener: socket.socket,
    api_key: str | None,
    initial_workers: int = 1,
    check_stop: Callable[[], None] = lambda: None,
) -> Iterator[Endpoint]:
    """The front runs in this process, so its address and key are ours whatever else the cluster serves."""
    applications = {
        name: deployments.bind_model(reference, settings, placement, "model", initial_workers)
        for name, reference in models.items()
    }
    with deployments.running(applications, check_stop) as handles:
        lengths = {name: handle.context_length.remote().result() for name, handle in handles.items()}
        with answering(build_api(handles, api_key), listener):
            yield Endpoint(url_of(listener), api_key, deployments.engine_for(settings, placement), lengths)


class Front:
    """The front as a deployment. Serve's proxy may listen anywhere and checks nothing, so it needs a key."""

    def __init__(self, handles: dict[str, DeploymentHandle], api_key_env: str) -> None:
        self._handles, self._api_key = handles, read_key(api_key_env)
        if not self._api_key:
            raise UserError(f"Set {api_key_env}, on every node, to the API key that clients must send.")

    async def __serve_build_asgi_app__(self) -> Any:
        return build_api(self._handles, self._api_key)


def build_app(arguments: dict[str, Any]) -> serve.Application:
    """The `import_path` for `serve deploy` or a KubeRay RayService. It takes the settings of `bmc serve`."""
    if own := sorted({"host", "port"} & arguments.keys()):
        raise UserError(f"Set {own[0]} in the Serve configuration's http_options, not in args.")
    lists = {key: [arguments[key]] for key in ("model", "name") if isinstance(arguments.get(key), str)}
    settings = ServeSettings.parse(arguments | lists)
    placement = Placement(
        workers=settings.workers or settings.min_workers or 1,
        min_workers=settings.min_workers,
        cpus=settings.cpus or 1,
        gpus=int(bool(settings.accelerator)) if settings.gpus is None else settings.gpus,
        accelerator=settings.accelerator,
    )
    bound = {
        name: deployments.bind_model(reference, settings, placement, f"model-{number}")
        for number, (name, reference) in enumerate(settings.named_models().items())
    }
    front = serve.deployment(
        serve.ingress()(Front),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=4 * MOST_WAITING,
        max_constructor_retry_count=1,
    )
    return front.bind(bound, settings.api_key_env)
