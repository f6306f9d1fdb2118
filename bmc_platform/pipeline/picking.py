"""Choosing a sweep's winner, on validation data only."""

from collections.abc import Mapping
from statistics import fmean
from typing import Literal

from pydantic import Field

from bmc_platform.errors import StageError, UserError
from bmc_platform.pipeline.graph import PICK, Node
from bmc_platform.pipeline.inputs import is_file_name
from bmc_platform.settings import Settings
from bmc_platform.stage import Summary


class PickSettings(Settings):
    source: str = Field(
        alias="from", description="A swept train or sft stage, or an eval of one on your validation file."
    )
    per: list[str] = Field([], description="Pick one winner for each value of these swept settings.")
    by: Literal["score", "val_accuracy", "val_margin", "val_loss"] | None = Field(
        None, description="What decides. Default: an eval's score, train's val_accuracy, sft's val_loss."
    )


MEASURES = {"eval": ["score"], "train": ["val_accuracy", "val_margin"], "sft": ["val_loss"]}


def trained(candidate: Node) -> Node:
    """The run that a candidate stands for: itself, or the one that it scored."""
    return candidate.needs["model"] if candidate.kind == "eval" else candidate


def benchmarks(node: Node) -> list[str]:
    given = node.values.get("benchmark") or []
    return given if isinstance(given, list) else [given]


def measure(pick: Node) -> str:
    kind = next(iter(pick.needs.values())).kind
    if kind not in MEASURES:
        raise UserError(f"A pick is from {' or '.join(MEASURES)}, not from {kind}.")
    by = PickSettings.parse(pick.values).by or MEASURES[kind][0]
    if by not in MEASURES[kind]:
        raise UserError(f"A pick from {kind} is by {' or '.join(MEASURES[kind])}, not by {by}.")
    return by


def check(pick: Node, later: list[Node]) -> None:
    measure(pick)
    reported = {name for node in later if node.kind == "eval" for name in benchmarks(node)}
    for candidate in pick.needs.values():
        if candidate.kind != "eval":
            continue
        if "model" not in candidate.needs or candidate.needs["model"].kind == PICK:
            raise UserError(f"'{candidate.stage}' scores no train or sft stage, so there is nothing to pick.")
        if tests := [name for name in benchmarks(candidate) if name in reported or not is_file_name(name)]:
            raise UserError(
                f"A winner picked on {tests[0]} would be picked on test data. "
                f"Give '{candidate.stage}' a validation file of your own, or pick from the train stage."
            )


def choose(pick: Node, finished: Mapping[Node, Summary]) -> tuple[Node, Summary]:
    """The winning run among the candidates that finished. The first listed wins a tie."""
    by = measure(pick)
    values = {}
    for candidate, summary in finished.items():
        if by == "score":
            values[trained(candidate)] = fmean(result["score"] for result in summary["results"].values())
        elif summary.get(by) is None:
            raise StageError(f"{candidate.name} has no {by}. Give it validation_share or validation_data.")
        else:
            values[candidate] = summary[by]
    winner = (min if by == "val_loss" else max)(values, key=values.__getitem__)
    return winner, {"winner": winner.name, "by": by, "candidates": {n.name: v for n, v in values.items()}}
