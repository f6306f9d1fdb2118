"""The nodes that the connected Ray has, and those that its autoscaler may add."""

from collections import Counter
from collections.abc import Mapping

from bmc_platform.pipeline.placement import NodeType

ACCELERATOR = "accelerator_type:"


def _shape(resources: Mapping[str, float]) -> tuple[int, int, str | None]:
    kinds = [name.removeprefix(ACCELERATOR) for name in resources if name.startswith(ACCELERATOR)]
    return int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), kinds[0] if kinds else None


def node_types() -> list[NodeType]:
    import ray

    shapes = Counter(_shape(node["Resources"]) for node in ray.nodes() if node["Alive"])
    return [NodeType("node", *shape, running=count, most=count) for shape, count in shapes.items()]
