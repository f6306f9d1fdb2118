"""Checking a whole job before any of it runs, and saying what would run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bmc_platform import storage
from bmc_platform.data.settings import SourceSettings
from bmc_platform.errors import UserError, nearest
from bmc_platform.pipeline import graph, inputs, picking, screening
from bmc_platform.pipeline.graph import LIKE, PICK, Node
from bmc_platform.pipeline.jobs import REFERENCE, Job, JobSource, Overrides, load_job
from bmc_platform.pipeline.stages import STAGES, load
from bmc_platform.settings import Input, Settings
from bmc_platform.stage import Summary
from bmc_platform.training.methods import parse_method

# The stages whose output can stand in each kind of input.
MAKERS = {"model": ("sft", "train", "export", PICK), "data": ("pairs", "bridge", "weigh")}
SOURCE_MAKER = {"bridged": "bridge", "continued": "pairs", "weighted": "weigh"}


@dataclass(frozen=True)
class Plan:
    job: Job
    out: str
    nodes: list[Node]
    drafts: dict[Node, Settings]  # with the names of other stages where their outputs will stand


def plan_job(job: JobSource, overrides: Overrides = (), *, out: str | Path | None = None) -> Summary:
    """Check a job and list its runs, without the network."""
    plan = make_plan(job, overrides, out)
    check_data(plan)
    return {**about(plan), "dry_run": True, "stages": [entry(node) for node in plan.nodes]}


def check_data(plan: Plan) -> None:
    """Look once at each file in each way that it is read, however many runs of a sweep share it."""
    seen = set()
    for node, draft in plan.drafts.items():
        reading = draft.model_dump(include={*SourceSettings.model_fields, "method", "loser"})
        way = repr((node.kind, reading))
        if way not in seen and not reading.get("data", REFERENCE).startswith(REFERENCE):
            seen.add(way)
            with _blamed_on(node):
                load("pipeline.preview:check_first_row")(node.kind, draft)


def about(plan: Plan) -> Summary:
    return {
        **plan.job.model_dump(include={"name", "description", "hardware", "departures", "baseline"}),
        "out": plan.out,
    }


def entry(node: Node) -> Summary:
    needs = {setting: other.name for setting, other in node.needs.items()}
    return {"name": node.name, "stage": node.stage, "kind": node.kind, "axes": node.axes, "needs": needs}


def make_plan(source: JobSource, overrides: Overrides, out: str | Path | None) -> Plan:
    job = load_job(source, overrides)
    nodes = graph.expand(job)
    later = _descendants(nodes)
    for node in nodes:  # the user's own stages first, so that a mistake is reported where it was made
        with _blamed_on(node):
            _check(node, later[node])
    nodes = screening.with_screens(nodes, later, job.max_contamination)
    drafts: dict[Node, Settings] = {}
    for node in nodes:
        with _blamed_on(node):
            drafts |= {} if node.kind == PICK else {node: _draft(node)}
    outside = {item: node for node, draft in drafts.items() for item in inputs.each_input(draft)}
    for item, node in outside.items():
        with _blamed_on(node):
            if not item.value.startswith(REFERENCE):
                inputs.check_offline(item)
    _check_baseline(job, nodes, drafts)
    return Plan(job, storage.absolute(out or f"runs/{job.name}"), nodes, drafts)


def settings_of(node: Node, outputs: Mapping[str, str], like: Mapping[str, Any]) -> dict[str, Any]:
    """A node's values: those of the run that it is `like`, then its own, then the outputs that it needs."""
    own_data = "data" in node.values or "data" in node.needs
    inherited = {name: value for name, value in like.items() if not (own_data and name == "exclude")}
    return {**inherited, **node.values, **outputs}


@contextmanager
def _blamed_on(node: Node) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Stage '{node.name}': {error}") from None


def _descendants(nodes: list[Node]) -> dict[Node, list[Node]]:
    later: dict[Node, dict[Node, None]] = {node: {} for node in nodes}
    for node in reversed(nodes):
        for needed in node.needs.values():
            later[needed] |= {node: None, **later[node]}
    return {node: list(found) for node, found in later.items()}


def _any_winner(node: Node) -> Node:
    return picking.trained(next(iter(node.needs.values()))) if node.kind == PICK else node


def _draft_values(node: Node) -> dict[str, Any]:
    like = _draft_values(_any_winner(node.needs[LIKE])) if LIKE in node.needs else {}
    return settings_of(
        node, {key: REFERENCE + need.stage for key, need in node.needs.items() if key != LIKE}, like
    )


def _draft(node: Node) -> Settings:
    return load(STAGES[node.kind].settings).parse(_draft_values(node))


def _check(node: Node, later: list[Node]) -> None:
    if node.kind == PICK:
        picking.check(node, later)
        return
    markers = load(STAGES[node.kind].settings).marked(Input)
    if LIKE in node.needs and (theirs := _any_winner(node.needs[LIKE]).kind) != node.kind:
        raise UserError(f"A {node.kind} stage cannot be like a {theirs} stage.")
    for setting, needed in node.needs.items():
        if setting != LIKE and setting not in markers:
            raise UserError(
                f"'{setting}' cannot be another stage's output. {nearest(setting, [*markers, LIKE])}"
            )
        makers = MAKERS.get(markers[setting].kind, ()) if setting != LIKE else ()
        if makers and needed.kind not in makers:
            raise UserError(
                f"'{setting}' must come from {' or '.join(makers)}, and '{needed.stage}' runs {needed.kind}."
            )
    draft: Any = _draft(node)
    if node.kind == "train" and (data := node.needs.get("data")):
        maker = SOURCE_MAKER.get(parse_method(draft.method).source)
        if maker and maker not in _data_makers(data):
            raise UserError(
                f"{draft.method} trains on the output of {maker}, and '{data.stage}' runs {data.kind}."
            )


def _data_makers(node: Node) -> list[str]:
    return [node.kind, *(_data_makers(node.needs["data"]) if "data" in node.needs else [])]


def _check_baseline(job: Job, nodes: list[Node], drafts: Mapping[Node, Settings]) -> None:
    names = {*job.stages, *(node.name for node in nodes)}
    names |= {graph.label(value) for node in nodes for value in node.axes.values()}
    names |= {method for draft in drafts.values() if (method := getattr(draft, "method", None))}
    if job.baseline and job.baseline not in names:
        raise UserError(
            f"The baseline '{job.baseline}' is no stage or method of this job. {nearest(job.baseline, names)}"
        )
