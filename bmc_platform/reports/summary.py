"""What `bmc compare` and `bmc report` print."""

from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bmc_platform.data.summary import printable
from bmc_platform.reports import tables
from bmc_platform.stage import Summary

# More than this would wrap in a terminal of 80 columns.
BENCHMARKS_ABREAST = 2
STYLES = {"gain": "bold green", "loss": "bold red", "level": "dim"}


def describe_compare(summary: Summary) -> RenderableType:
    columns = summary["columns"]
    starts = range(0, len(columns), BENCHMARKS_ABREAST)
    return Group(
        *(_table(summary, columns[start : start + BENCHMARKS_ABREAST]) for start in starts),
        _plain(" ".join(tables.legend(summary)), "dim"),
        *(_plain(f"Wrote {file}") for file in summary.get("files", [])),
    )


def describe_report(summary: Summary) -> RenderableType:
    return _plain(f"Wrote {summary['path']}")


def _table(summary: Summary, columns: list[dict[str, Any]]) -> Table:
    # One benchmark leaves room for its difference alongside; two have theirs underneath.
    alongside = len(summary["columns"]) == 1 and len(summary["rows"]) > 1
    seeds = tables.has_seeds(summary)
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Model", overflow="fold")
    headings = [
        *["Seeds"] * seeds,
        *map(tables.heading, columns),
        *["Difference"] * alongside,
    ]
    for heading in headings:
        table.add_column(_plain(heading), justify="right", overflow="fold")
    for row in summary["rows"]:
        if not any(column["name"] in row["results"] for column in columns):
            continue
        cells = [_cell(row, row["results"].get(column["name"])) for column in columns]
        texts = cells[0] if alongside else [Text("\n").join(filter(None, cell)) for cell in cells]
        table.add_row(_plain(row["model"]), *[tables.seeds_text(row)] * seeds, *texts)
    return table


def _cell(row: dict[str, Any], cell: tables.Cell | None) -> list[Text]:
    if cell is None:
        return [Text("-"), Text()]
    if difference := cell["difference"]:
        change = Text(tables.difference_text(difference), STYLES[tables.direction(difference)])
    else:
        change = Text("baseline" * row["is_baseline"], "dim")
    return [Text(tables.score_text(cell)), change]


def _plain(text: str, style: str = "") -> Text:
    """Neither markup nor a terminal's escape codes."""
    return Text(printable(text), style)
