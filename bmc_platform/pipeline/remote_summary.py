"""Submitted jobs and `bmc doctor` in the terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bmc_platform.data.summary import printable
from bmc_platform.stage import Summary

CHECK_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}
JOB_LINES = ("id", "status", "job", "out", "address", "started", "ended", "files", "secrets", "message")
ACTIVE = ("pending", "running")


def describe_job(summary: Summary) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for key in JOB_LINES:
        if value := summary.get(key):
            table.add_row(key, Text(printable(", ".join(value) if isinstance(value, list) else value)))
    if summary["status"] not in ACTIVE:
        return table
    job = summary["id"]
    return Group(table, Text(f"\nFollow it with `bmc logs {job} --follow`, or end it with `bmc stop {job}`."))


def describe_logs(summary: Summary) -> RenderableType:
    """A log is a plain string, which is printed with its lines as they are."""
    return printable(summary["logs"].rstrip("\n")) if "logs" in summary else describe_job(summary)


def describe_doctor(summary: Summary) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for check in summary["checks"]:
        finding = Text(printable(check["finding"]))
        if check["cure"]:
            finding.append(f"\n{printable(check['cure'])}", style="cyan")
        table.add_row(Text(check["status"], CHECK_STYLES[check["status"]]), Text(check["name"]), finding)
    return table
