"""`bmc inspect` in the terminal. Users' text is only ever added as plain text, never as markup."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bmc_platform.data.records import REASONS

EDIT_STYLES = {"same": "", "removed": "red strike", "added": "green underline"}
TOKEN_STYLES = {"context": "dim", "trained": "green", "weighted": "bold yellow underline"}
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
BARS = " ▁▂▃▄▅▆▇█"
LABELS = {
    "prompt": "Prompt tokens",
    "chosen": "Chosen tokens",
    "rejected": "Rejected tokens",
    "edit_distance": "Edit distance",
    "sequence": "Sequence tokens",
    "trained": "Trained tokens",
}
POINTS = ("min", "median", "mean", "p90", "p99", "max")
ROWS_LISTED = 8
NAMES_LISTED = 12
LONGEST_RUN = 600


def printable(text: str) -> str:
    """Control characters as escapes, so that data cannot drive the terminal."""
    return CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def diff_text(marked: Iterable[Sequence[str]]) -> Text:
    """An edit from `diff.marked_words`. The brackets keep it readable without colour."""
    shown = {"same": "{}", "removed": "[-{}-]", "added": "{{+{}+}}"}
    return Text.assemble(*((shown[kind].format(printable(text)), EDIT_STYLES[kind]) for kind, text in marked))


def _listed(items: Sequence[object], most: int) -> str:
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def facts(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """The headline figures, as the terminal and the page both give them."""
    unit = summary["kind"]
    aside = sum(summary["dropped"].values())
    lines = [
        ("Data", summary["data"]),
        ("Shape", summary["shape"]),
        ("Template", f"{summary['template']}; a reply ends with {summary['end_of_turn']}"),
        ("Rows", f"{summary['rows']:,} read: {summary[unit]:,} {unit}, {aside:,} set aside"),
    ]
    if summary["unread_columns"]:
        lines.insert(2, ("Other columns", _listed(summary["unread_columns"], NAMES_LISTED)))
    if len(summary["files"]) > 1 or summary["files_left_out"]:
        files = _listed([uri.rpartition("/")[2] for uri in summary["files"]], NAMES_LISTED)
        left_out = _listed(summary["files_left_out"], NAMES_LISTED)
        lines.insert(1, ("Files", f"{files}; not read: {left_out}" if left_out else files))
    if unit == "pairs":
        saving = f"{summary['tokens']:,} computed in place of {summary['tokens_unshared']:,}"
        lines += [
            ("Pairs shown", summary["source"]),
            ("In the diff", f"{summary['diff_share']:.1%} of response tokens"),
            ("Prefix sharing", f"saves {summary['prefix_saving']:.1%} of tokens: {saving}"),
        ]
    else:
        share = f"{summary['trained_tokens']:,} of {summary['tokens']:,} tokens"
        lines.append(("Trained", f"{share}, in {summary['sequences']:,} sequences"))
    if summary["truncated"]:
        lines.append(("Truncated", f"{summary['truncated']:,} rows"))
    if summary["spelt_out"]:
        what = "tools, reasoning or a system turn that the template lacks, written as plain text"
        lines.append(("Spelt out", f"{summary['spelt_out']:,} rows hold {what}"))
    return lines


def set_aside_lines(summary: dict[str, Any], listed: int) -> list[tuple[str, str, str, str]]:
    """For each reason: its name, its count, its first row numbers and an explanation."""
    return [
        (
            reason,
            f"{len(rows):,}",
            _listed(rows, listed),
            summary["dropped_examples"].get(reason) or REASONS.get(reason, ""),
        )
        for reason, rows in summary["dropped_rows"].items()
    ]


def figures(name: str, distribution: dict[str, Any]) -> list[str]:
    return [format(distribution[point], ".2f" if name == "edit_distance" else ",.0f") for point in POINTS]


def describe(summary: dict[str, Any]) -> RenderableType:
    overview = Table.grid(padding=(0, 2))
    overview.add_column(style="bold", no_wrap=True)
    overview.add_column(overflow="fold")
    for label, value in facts(summary):
        overview.add_row(label, Text(printable(value)))
    parts: list[RenderableType] = [overview, ""]
    if summary["dropped"]:
        aside = Table("Set aside", "Count", "Rows", "Why", box=None, pad_edge=False)
        for line in set_aside_lines(summary, ROWS_LISTED):
            aside.add_row(*(Text(printable(cell), overflow="fold") for cell in line))
        parts += [aside, ""]
    spread = Table("", *POINTS, "spread", box=None, pad_edge=False)
    for name, distribution in summary["distributions"].items():
        counts = distribution["histogram"]
        bars = "".join(BARS[-(-count * (len(BARS) - 1) // max(counts))] for count in counts)
        spread.add_row(LABELS[name], *figures(name, distribution), bars)
    parts.append(spread)
    if summary["samples"]:
        key = [("not trained", "context"), ("trained", "trained"), ("⟦trained and weighted⟧", "weighted")]
        key = key if summary["kind"] == "pairs" else [key[0], ("⟦trained⟧", "trained")]
        parts += ["", Text("   ").join(Text(label, TOKEN_STYLES[mark]) for label, mark in key)]
    for sample in summary["samples"]:
        parts += ["", Text(f"Row {sample['row']}", "bold")]
        bracketed = "weighted" if summary["kind"] == "pairs" else "trained"
        for part, runs in sample["parts"].items():
            parts.append(Text.assemble((f"{part}: ", "bold"), _runs_text(runs, bracketed)))
    return Group(*parts)


def _runs_text(runs: list[list[str]], bracketed: str) -> Text:
    text = Text()
    for mark, run in runs:
        if len(run) > LONGEST_RUN:
            run = f"{run[: LONGEST_RUN // 2]} […] {run[-LONGEST_RUN // 2 :]}"
        text.append(printable(f"⟦{run}⟧" if mark == bracketed else run), TOKEN_STYLES[mark])
    return text
