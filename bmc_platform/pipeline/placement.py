"""Fit a stage's resource request to the nodes that a cluster has or can add."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bmc_platform.errors import UserError
from bmc_platform.settings import ResourceSettings
from bmc_platform.stage import Placement

UNLIMITED = 10**6


@dataclass(frozen=True)
class NodeType:
    name: str
    cpus: int
    gpus: int = 0
    accelerator: str | None = None
    running: int = 0
    most: int = 0  # how many there can be, the running ones included
    most_of_all: int | None = None  # the autoscaler's limit on the nodes of all its types together
    tickets: int | None = None  # the CPUs that Ray hands out, where those are more than the cores

    def holds(self, cpus: int, gpus: int, accelerator: str | None) -> int:
        """How many such workers fit on one node."""
        if cpus > self.cpus or (accelerator and accelerator != self.accelerator):
            return 0
        by_cpus = (self.tickets or self.cpus) // cpus
        return min(by_cpus, self.gpus // gpus) if gpus else by_cpus

    def __str__(self) -> str:
        gpus = f", {self.gpus} {self.accelerator or 'GPU'}" if self.gpus else ""
        count = f", up to {self.most}" if 1 < self.most < UNLIMITED else ""
        return f"{self.name} ({self.cpus} CPU{'s' * (self.cpus != 1)}{gpus}{count})"


def fit(request: ResourceSettings, nodes: Sequence[NodeType]) -> Placement:
    """Fill in the defaults, and refuse what these nodes can never give."""
    nodes = [node for node in nodes if node.most]
    accelerator = request.accelerator
    gpus = request.gpus
    if gpus is None:
        gpus = int(bool(accelerator) or any(node.gpus for node in nodes))
    if accelerator and not gpus:
        raise UserError(f"An accelerator ({accelerator}) is named, but gpus is 0. Leave out one of the two.")
    able = [node for node in nodes if node.holds(request.cpus or 1, gpus, accelerator)]
    if not able:
        raise _refusal(f"a worker with {_needs(request.cpus, gpus, accelerator)}", nodes)
    if not gpus:
        able = [node for node in able if not node.gpus] or able  # no GPU node comes up for CPU work

    # The defaults must suit whichever of these nodes the autoscaler brings up.
    per_node = min(node.holds(request.cpus or 1, gpus, accelerator) for node in able) if gpus else 1
    workers = request.workers or max(per_node, request.min_workers or 1)
    least = workers if request.min_workers is None else max(1, request.min_workers)
    cpus = request.cpus or min(_share(node, gpus, workers, able) for node in able)
    room = _room(nodes, cpus, gpus, accelerator)
    if room < least:
        wanted = f"{least} workers with {_needs(cpus, gpus, accelerator)} each; it has room for {room}"
        raise _refusal(wanted, nodes)
    return Placement(min(workers, room), request.min_workers, cpus, gpus, accelerator)


def _room(nodes: Sequence[NodeType], cpus: int, gpus: int, accelerator: str | None) -> int:
    """How many such workers the cluster holds at its largest."""
    room = added = 0
    for node in sorted(nodes, key=lambda node: -node.holds(cpus, gpus, accelerator)):
        count = node.most
        if node.most_of_all is not None:
            count = min(count, node.most_of_all - added)
            added += count
        room += count * node.holds(cpus, gpus, accelerator)
    return room


def _share(node: NodeType, gpus: int, workers: int, able: Sequence[NodeType]) -> int:
    """One worker's equal share of a node's cores."""
    # On a cluster one CPU stays free for the tasks that feed the workers, which would wait for ever.
    cores = node.cpus if node.tickets else node.cpus - 1
    if gpus:
        return max(1, cores // (node.gpus // gpus))
    neighbours = -(-workers // sum(other.most for other in able))
    return max(1, cores // neighbours)


def awaited(placement: Placement, nodes: Sequence[NodeType]) -> str | None:
    """What must come up before the stage can start, if anything."""
    needs = (placement.cpus, placement.gpus, placement.accelerator)
    least = placement.workers if placement.min_workers is None else max(1, placement.min_workers)
    missing = least - sum(node.holds(*needs) * node.running for node in nodes)
    if missing <= 0:
        return None
    addable = [node for node in nodes if node.holds(*needs) and node.running < node.most]
    kinds = " or ".join(map(str, [node for node in addable if not node.gpus] or addable))
    workers = "1 worker" if missing == 1 else f"{missing} workers"
    return f"Waiting for the cluster to add nodes for {workers} with {_needs(*needs)}: {kinds}."


def held_by_others(placement: Placement, free: Mapping[str, float]) -> str | None:
    """Says so when not even one worker fits beside the work that is running."""
    if free.get("CPU", 0) >= placement.cpus and free.get("GPU", 0) >= placement.gpus:
        return None
    needs = _needs(placement.cpus, placement.gpus, placement.accelerator)
    return f"Waiting for {needs}: other work holds the nodes that are up."


def _needs(cpus: int | None, gpus: int, accelerator: str | None) -> str:
    parts = [
        f"{cpus} CPU{'s' * (cpus > 1)}" if cpus else "",
        f"{gpus} {accelerator + ' ' if accelerator else ''}GPU{'s' * (gpus > 1)}" if gpus else "",
    ]
    return " and ".join(filter(None, parts)) or "1 CPU"


def _refusal(wanted: str, nodes: Sequence[NodeType]) -> UserError:
    return UserError(
        f"Ray can never place {wanted}. Its nodes: {'; '.join(map(str, nodes))}. "
        "Ask for less (workers, min_workers, gpus, cpus, accelerator), or use a cluster with such nodes."
    )
