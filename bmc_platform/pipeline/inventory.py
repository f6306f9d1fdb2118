"""The nodes that the connected Ray has, and those that its autoscaler may add."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from bmc_platform.pipeline.placement import UNLIMITED, NodeType

ACCELERATOR = "accelerator_type:"
HEAD = "node:__internal_head__"
KUBERNETES_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def _node(name: str, resources: Mapping[str, float], **counts: Any) -> NodeType:
    kinds = [key.removeprefix(ACCELERATOR) for key in resources if key.startswith(ACCELERATOR)]
    cpus, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
    return NodeType(name, cpus, gpus, kinds[0] if kinds else None, **counts)


def running_nodes() -> list[NodeType]:
    import ray

    return [
        _node("head" if HEAD in node["Resources"] else "worker", node["Resources"], running=1, most=1)
        for node in ray.nodes()
        if node["Alive"]
    ]


def node_types() -> list[NodeType]:
    import ray

    context = ray.get_runtime_context()
    return combined(_addable(context.gcs_address, context.get_job_id()), running_nodes())


def combined(addable: Sequence[NodeType], running: Sequence[NodeType]) -> list[NodeType]:
    """Count each running node under the type that it is of, or else under a type of its own."""
    types = list(addable)
    for node in running:
        alike = [
            index
            for index, kind in enumerate(types)
            if node.name != "head" != kind.name
            and (kind.cpus, kind.gpus) == (node.cpus, node.gpus)
            and kind.accelerator in (None, node.accelerator)
        ]
        if not alike:
            types.append(node)
            continue
        index = min(alike, key=lambda index: types[index].running >= types[index].most)
        count = types[index].running + 1
        most = max(count, types[index].most)
        types[index] = replace(types[index], accelerator=node.accelerator, running=count, most=most)
    return types


@cache
def _addable(gcs_address: str, job_id: str) -> list[NodeType]:
    """Read once for each connection. Only managed platforms register their node types with Ray."""
    import ray
    from ray._private.state import state

    if registered := state.get_cluster_config():
        return [
            _node(group.name, group.resources, most=group.max_count if group.max_count >= 0 else UNLIMITED)
            for group in registered.node_group_configs
        ]
    on_head = ray.remote(num_cpus=0, resources={HEAD: 0.001})(_read_autoscaler)
    return ray.get(on_head.remote(gcs_address))


def _read_autoscaler(gcs_address: str) -> list[NodeType]:
    config = _kuberay_config() if "RAY_CLUSTER_NAME" in os.environ else _launcher_config(gcs_address)
    return worker_types(config) if config else []


def worker_types(config: Mapping[str, Any]) -> list[NodeType]:
    """The worker types of an autoscaler's configuration."""
    limit = config.get("max_workers", UNLIMITED)
    return [
        _node(
            name,
            kind.get("resources", {}),
            most=min(kind.get("max_workers", limit), limit),
            most_of_all=limit,
        )
        for name, kind in config["available_node_types"].items()
        if name != config["head_node_type"]
    ]


def _launcher_config(gcs_address: str) -> dict[str, Any] | None:
    """The file that this cluster's autoscaler was started with."""
    import yaml

    port = f":{gcs_address.rpartition(':')[2]}"  # the head has more names than one
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.split("=", 1) for word in process.info["cmdline"] or [] if "=" in word)
        if flags.get("--gcs-address", "").endswith(port) and "--autoscaling-config" in flags:
            path = Path(process.cwd(), os.path.expanduser(flags["--autoscaling-config"]))
            return yaml.safe_load(path.read_text())
    return None


def _kuberay_config() -> dict[str, Any] | None:
    import requests
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    if not KUBERNETES_NAMESPACE.exists():
        return None
    try:
        client = KubernetesHttpApiClient(KUBERNETES_NAMESPACE.read_text().strip())
        resource = client.get(f"rayclusters/{os.environ['RAY_CLUSTER_NAME']}")
    except requests.HTTPError:
        return None  # only a head with an autoscaler is allowed to read its cluster
    return _derive_autoscaling_config_from_ray_cr(resource)
