"""The results of `bmc bridge`, `bmc pairs` and `bmc weigh` in the terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bmc_platform.bridging.statuses import ACCEPTED, MEANINGS
from bmc_platform.data.records import REASONS
from bmc_platform.data.summary import diff_text, printable

Summary = dict[str, Any]
LONGEST_PROMPT = 200
MOST_RUNS = 13
RUN_ENDS = 100  # characters shown at each end of a long run of a diff


def describe_bridge(summary: Summary) -> RenderableType:
    distances = f"{summary['edit_distance_before']:.2f} before, {summary['edit_distance_after']:.2f} after"
    parts = [_result(summary, "Edits accepted", ("Edit distance", f"{distances} (mean, in words)"))]
    for sample in [sample for sample in summary["samples"] if sample["status"] != "unchanged"][:1]:
        prompt = " ".join(sample["prompt"].split())
        prompt = prompt if len(prompt) <= LONGEST_PROMPT else prompt[:LONGEST_PROMPT] + "…"
        verdict = "accepted" if sample["status"] == ACCEPTED else f"refused ({sample['status']})"
        heading = Text.assemble((f"Row {sample['row']}, {verdict}: ", "bold"), printable(prompt))
        parts += ["", heading, diff_text(_around_changes(sample["diff"]))]
    return Group(*parts)


def describe_pairs(summary: Summary) -> RenderableType:
    return _result(summary, "Losers accepted")


def describe_weigh(summary: Summary) -> RenderableType:
    return _result(summary, "Pairs weighted")


def describe_estimate(summary: Summary) -> RenderableType:
    cost = "give --input-price and --output-price" if summary["cost"] is None else f"about {_money(summary)}"
    facts = _facts(
        ("Rows", f"{summary['rows']:,} read, {summary['requests']:,} to ask about"),
        ("Tokens", f"about {summary['prompt_tokens']:,} in and {summary['completion_tokens']:,} out"),
        ("Cost", cost),
        ("Not counted", "a model's reasoning, and retries"),
    )
    return Group(facts, *_statuses(summary))


def _around_changes(diff: list[list[str]]) -> list[list[str]]:
    shown = [
        [operation, f"{text[:RUN_ENDS]} […] {text[-RUN_ENDS:]}" if len(text) > 3 * RUN_ENDS else text]
        for operation, text in diff[:MOST_RUNS]
    ]
    return [*shown, ["same", " […]"]] if diff[MOST_RUNS:] else shown


def _result(summary: Summary, label: str, *more: tuple[str, str]) -> RenderableType:
    tokens = f"{summary['prompt_tokens']:,} in, {summary['completion_tokens']:,} out"
    lines = [
        ("Rows", f"{summary['rows']:,} read, {summary['written']:,} written"),
        (label, f"{summary['statuses'].get(ACCEPTED, 0):,}"),
        *more,
        ("Tokens", tokens if summary["cost"] is None else f"{tokens}, costing {_money(summary)}"),
    ]
    if summary["unanswered"]:
        lines.append(
            ("No answer", f"{summary['unanswered']:,}; the command asks for these again if it is rerun")
        )
    return Group(_facts(*lines), *_statuses(summary))


def _facts(*lines: tuple[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for line in lines:
        table.add_row(*line)
    return table


def _statuses(summary: Summary) -> list[RenderableType]:
    table = Table("Status", "Rows", "", box=None, pad_edge=False)
    table.columns[1].justify = "right"
    for status, count in (summary["statuses"] | summary["dropped"]).items():
        meaning = (MEANINGS if status in summary["statuses"] else REASONS).get(status, "")
        fate = "left out" if status in summary["dropped"] else ""
        table.add_row(status, f"{count:,}", ": ".join(filter(None, [fate, meaning])))
    return ["", table] if table.row_count else []


def _money(summary: Summary) -> str:
    return f"{summary['cost']:,.2f}" if summary["cost"] >= 0.1 else f"{summary['cost']:.4f}"
