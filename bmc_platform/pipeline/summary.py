"""A job's plan and its result, for the terminal."""

import os
import shlex
from collections import Counter
from contextlib import suppress

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from bmc_platform import storage
from bmc_platform.errors import UserError
from bmc_platform.pipeline.graph import PICK
from bmc_platform.pipeline.stages import STAGES, load
from bmc_platform.stage import Summary

MOST_RUNS_LISTED = 20
COLOURS = {"done": "green", "reused": "cyan", "failed": "red", "skipped": "yellow"}


def describe(job: Summary) -> RenderableType:
    return _plan(job) if job.get("dry_run") else _result(job)


def describe_settings(stage: Summary) -> RenderableType:
    table = _table("setting", "value")
    for name, value in stage["settings"].items():
        if value not in (None, [], {}):
            table.add_row(name, Text(str(value)))
    return Group(table, Text(f"\nThe settings are valid. The result would go to {stage['out']}."))


def _table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def _plan(job: Summary) -> RenderableType:
    table = _table("run", "kind", "needs")
    for stage in job["stages"]:
        needs = stage["needs"].values()
        listed = f"{len(needs)} candidates" if stage["kind"] == PICK else ", ".join(dict.fromkeys(needs))
        table.add_row(Text(stage["name"]), stage["kind"], Text(listed))
    notes = [
        f"{key.capitalize()}: {job[key].strip()}"
        for key in ("description", "hardware", "departures")
        if job[key]
    ]
    ending = f"\nThe job is valid: {len(job['stages'])} runs, into {job['out']}. Finished ones are reused."
    return Group(Text(job["name"], "bold"), *map(Text, notes), "", table, Text(ending))


def _result(job: Summary) -> RenderableType:
    parts: list[RenderableType] = []
    runs_of = Counter(stage["stage"] for stage in job["stages"])
    table = _table("run", "status", f"output, in {_shown(job['out'])}")
    for stage in job["stages"]:
        # A sweep's runs are told by the table of scores; a stage that ran once tells its own story.
        if stage["summary"] and runs_of[stage["stage"]] == 1 and _has_a_story(stage):
            story = load(STAGES[stage["kind"]].describe)(stage["summary"])
            parts += [Text(stage["name"], "bold"), Padding(story, (0, 0, 1, 2), expand=False)]
        detail = stage["error"] or stage["summary"].get("winner") or stage["path"] or ""
        if len(job["stages"]) <= MOST_RUNS_LISTED or stage["kind"] == PICK or stage["error"]:
            table.add_row(Text(stage["name"]), Text(stage["status"], COLOURS[stage["status"]]), Text(detail))
    parts += [table, ""] if table.row_count else []
    if table.row_count < len(job["stages"]):
        counts = Counter(stage["status"] for stage in job["stages"])
        ended = ", ".join(f"{count} {status}" for status, count in counts.items())
        parts += [Text(f"Runs: {ended}. The report and --json give each one's output."), ""]
    with suppress(UserError):  # raised when nothing has been scored
        settings = load("reports.settings:CompareSettings")(runs=[job["out"]])
        parts += [load("reports.summary:describe_compare")(load("reports.compare:run")(settings)), ""]
    if not job["ok"]:
        parts.append(Text("Some stages failed. The same command runs only what is unfinished.", "red"))
    parts.append(Text(f"MLflow: bmc ui    Report: bmc report {shlex.quote(_shown(job['out']))}"))
    return Group(*parts)


def _has_a_story(stage: Summary) -> bool:
    return stage["kind"] not in (PICK, "eval")


def _shown(uri: str) -> str:
    return uri.removeprefix(os.getcwd() + "/") if storage.is_local(uri) else uri
