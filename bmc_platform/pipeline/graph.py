"""A job's stages, expanded over their sweeps into a graph with one node for each run."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from bmc_platform import storage
from bmc_platform.errors import UserError, nearest
from bmc_platform.pipeline.jobs import REFERENCE, Job, grids
from bmc_platform.pipeline.stages import STAGES

MOST_NODES = 2000
PICK = "pick"
LIKE = "like"
SELECTOR = re.compile(rf"{REFERENCE}([\w-]+)(?:\[(.*)\])?")


@dataclass(eq=False)
class Node:
    stage: str  # its name in the job file
    kind: str
    axes: dict[str, Any]  # the swept values that tell it from its siblings, inherited ones included
    values: dict[str, Any]  # its settings, but for those in `needs`
    needs: dict[str, "Node"] = field(default_factory=dict)  # by setting; for a pick, its candidates

    @property
    def name(self) -> str:
        values = ",".join(f"{axis}={label(value)}" for axis, value in self.axes.items())
        return f"{self.stage}[{values}]" if values else self.stage


def label(value: Any) -> str:
    if isinstance(value, str):
        return (
            storage.name(value) if value.startswith("/") or "://" in value else value.removeprefix(REFERENCE)
        )
    return "+".join(map(label, value)) if isinstance(value, list) else str(value)


def expand(job: Job) -> list[Node]:
    """Every run of the job, each after those that it needs."""
    variants: dict[str, list[Node]] = {}
    for name in _in_order(job):
        stage = job.stages[name]
        kind = stage.get("run")
        if kind not in (*STAGES, PICK):
            what = "no `run`" if kind is None else f"the unknown `run: {kind}`"
            raise UserError(f"Stage '{name}' has {what}. {nearest(str(kind or ''), [*STAGES, PICK])}")
        nodes = _picks(name, stage, variants) if kind == PICK else _runs(name, stage, variants)
        room = MOST_NODES - sum(map(len, variants.values()))
        variants[name] = list(itertools.islice(nodes, room + 1))
        if len(variants[name]) > room:
            raise _too_many(name)
        variants[name] = _distinct(variants[name])
    return [node for nodes in variants.values() for node in nodes]


def _too_many(name: str) -> UserError:
    return UserError(f"With stage '{name}' the job has more than {MOST_NODES:,} runs. Narrow its sweeps.")


def _distinct(nodes: list[Node]) -> list[Node]:
    """Grids may overlap. Different runs may not share a name."""
    named: dict[str, Node] = {}
    for node in nodes:
        first = named.setdefault(node.name, node)
        if (first.values, first.needs) != (node.values, node.needs):
            raise UserError(
                f"Two different runs are both {node.name}. Put what differs in a list, to name it."
            )
    return list(named.values())


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(REFERENCE)


def _parse_reference(text: str) -> tuple[str, dict[str, str]]:
    match = SELECTOR.fullmatch(text)
    parts = [part.split("=", 1) for part in match[2].split(",")] if match and match[2] else []
    if match is None or any(len(part) != 2 for part in parts):
        raise UserError(f"Write '{text}' as {REFERENCE}NAME or {REFERENCE}NAME[setting=value].")
    return match[1], {axis.strip(): value.strip() for axis, value in parts}


def _in_order(job: Job) -> list[str]:
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for name, stage in job.stages.items():
        sorter.add(name)
        swept = (item for grid in grids(stage) for value in grid.values() for item in _listed(value))
        for text in filter(_is_reference, [*stage.values(), *swept]):
            needed, _ = _parse_reference(text)
            if needed not in job.stages:
                raise UserError(
                    f"Stage '{name}' needs the unknown stage '{needed}'. {nearest(needed, job.stages)}"
                )
            sorter.add(name, needed)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        raise UserError(f"These stages need each other in a circle: {' > '.join(error.args[1])}.") from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _same(a: Any, b: Any) -> bool:
    try:
        return float(a) == float(b)  # a selector's values are text
    except (TypeError, ValueError):
        return label(a) == label(b)


def _referred(text: str, variants: Mapping[str, list[Node]]) -> list[tuple[Node, dict[str, Any]]]:
    """The runs that a reference stands for, each with the axes that the reference leaves open."""
    name, wanted = _parse_reference(text)
    found = [
        (node, {axis: value for axis, value in node.axes.items() if axis not in wanted})
        for node in variants[name]
        if all(axis in node.axes and _same(node.axes[axis], value) for axis, value in wanted.items())
    ]
    if not found:
        raise UserError(
            f"No run matches '{text}'. {nearest(text, (REFERENCE + n.name for n in variants[name]))}"
        )
    return found


def _points(name: str, stage: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """(axes, values) at each point of the sweep. In a grid, a list is swept and a single value is set."""
    shared = {key: value for key, value in stage.items() if key not in ("run", "sweep")}
    for grid in grids(stage) or [{}]:
        swept = {axis: values for axis, values in grid.items() if isinstance(values, list)}
        if empty := [axis for axis, values in swept.items() if not values]:
            raise UserError(f"Stage '{name}' sweeps '{empty[0]}' over no values.")
        if math.prod(map(len, swept.values())) > MOST_NODES:
            raise _too_many(name)
        for point in itertools.product(*swept.values()):
            axes = dict(zip(swept, point, strict=True))
            yield axes, {**shared, **grid, **axes}


def _runs(name: str, stage: Mapping[str, Any], variants: Mapping[str, list[Node]]) -> Iterator[Node]:
    for axes, values in _points(name, stage):
        references = {key: value for key, value in values.items() if _is_reference(value)}
        plain = {key: value for key, value in values.items() if key not in references}
        # A run for each variant of what it needs. Where two sweeps share an axis, their values are paired.
        joined: list[tuple[dict[str, Any], dict[str, Node]]] = [(axes, {})]
        for key, text in references.items():
            options = _referred(text, variants)
            matches = (
                ({**theirs, **ours}, {**needs, key: node})
                for ours, needs in joined
                for node, theirs in options
                if all(_same(ours[axis], theirs[axis]) for axis in ours.keys() & theirs.keys())
            )
            joined = list(itertools.islice(matches, MOST_NODES + 1))
            if not joined:
                raise UserError(
                    f"{Node(name, '', axes, {}).name} has no matching run of '{text}'. "
                    "Where two stages sweep one setting, give both the same values."
                )
        yield from (Node(name, stage["run"], all_axes, dict(plain), needs) for all_axes, needs in joined)


def _picks(name: str, stage: Mapping[str, Any], variants: Mapping[str, list[Node]]) -> Iterator[Node]:
    if not _is_reference(stage.get("from")):
        raise UserError(f"Stage '{name}' needs `from: {REFERENCE}NAME`, the sweep to pick from.")
    candidates = _referred(stage["from"], variants)
    per = _listed(stage.get("per") or [])
    known = {axis for _, axes in candidates for axis in axes}
    if unknown := [axis for axis in map(str, per) if axis not in known]:
        raise UserError(
            f"Stage '{name}' picks per '{unknown[0]}', which is not swept. {nearest(unknown[0], known)}"
        )
    values = {key: value for key, value in stage.items() if key != "run"} | {"per": per}
    groups: dict[str, Node] = {}
    for candidate, axes in candidates:
        pick = Node(name, PICK, {axis: axes[axis] for axis in per if axis in axes}, values)
        groups.setdefault(pick.name, pick).needs[candidate.name] = candidate
    yield from groups.values()
