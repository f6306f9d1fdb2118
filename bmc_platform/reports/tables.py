"""The comparison as text: the wording that every view shares, and the Markdown, CSV and JSON files."""

import csv
import io
import json
import re
from typing import Any

from bmc_platform import storage
from bmc_platform.errors import UserError
from bmc_platform.stage import Summary

Cell = dict[str, Any]

CSV_HEADER = (
    *("model", "benchmark", "metric", "judge", "n", "seeds", "score", "low", "high", "mean_length"),
    *("baseline", "difference", "difference_low", "difference_high", "p_value", "significant"),
)


def heading(column: dict[str, Any]) -> str:
    size = f"n={column['n']}"
    return column["name"] if size in column["name"] else f"{column['name']} ({size})"


def interval_text(interval: list[float] | None, sign: str = "") -> str:
    return f"[{interval[0]:{sign}z.1f}, {interval[1]:{sign}z.1f}]" if interval else ""


def score_text(cell: Cell) -> str:
    return f"{cell['score']:.1f} {interval_text(cell['interval'])}".rstrip()


def difference_text(difference: Cell) -> str:
    spread = interval_text(difference["interval"], "+") or "(not tested)"
    return f"{difference['points']:+z.1f} {spread}" + " *" * bool(difference["significant"])


def direction(difference: Cell | None) -> str:
    """Only a difference that noise does not explain is a gain or a loss."""
    if not (difference and difference["significant"]):
        return "level"
    return "gain" if difference["points"] > 0 else "loss"


def seeds_text(row: dict[str, Any]) -> str:
    counts = sorted({len(cell["seed_scores"]) for cell in row["results"].values()})
    return "/".join(map(str, counts))


def has_seeds(table: Summary) -> bool:
    return any(seeds_text(row) != "1" for row in table["rows"])


def legend(table: Summary) -> list[str]:
    """How to read the table, then whatever its reader should be warned of."""
    seeds = ", and over seeds in a row that has several"
    covered = seeds if has_seeds(table) else "; another seed could move them further"
    lines = [f"Scores are in percent, with 95% intervals over items{covered}."]
    differences = [
        c["difference"] for row in table["rows"] for c in row["results"].values() if c["difference"]
    ]
    if differences:
        baseline = table["baseline"]
        if sum(row["is_baseline"] for row in table["rows"]) > 1:
            baseline = f"the {baseline} row with the same job and swept values"
        lines.append(
            f"Differences are from {baseline}, by a paired bootstrap. A star marks one that is "
            "significant at 5%, with no correction for the number of comparisons."
        )
    if any(difference["interval"] is None for difference in differences):
        lines.append("A score that is not a mean over items, such as a length-controlled one, is not tested.")
    for column in table["columns"]:
        if column["judge"]:
            level = "; an interval that holds 50 shows no winner" * bool(column["opponent"])
            lines.append(f"{column['name']} is the {column['metric']}, judged by {column['judge']}{level}.")
        elif column["metric"] != "accuracy":
            lines.append(f"{column['name']} is {column['metric']}, in its own unit if it is not a share.")
    return lines + table["notes"]


def write(table: Summary, file: str) -> None:
    render = {"md": as_markdown, "csv": as_csv, "json": _as_json}[file.lower().rpartition(".")[2]]
    save(file, render(table))


def save(file: str, text: str) -> None:
    if storage.is_folder(file) or storage.read_manifest(file):
        raise UserError(f"{file} is a folder or another command's output. Give --out a new file's name.")
    try:
        # A model's answer can hold half of a surrogate pair, which no encoding has.
        storage.write_text(file, text.encode(errors="replace").decode())
    except OSError as error:
        raise UserError(f"Cannot write {file} ({error.strerror or error}). Give another --out.") from None


def _as_json(table: Summary) -> str:
    return json.dumps(table, indent=2) + "\n"


def as_markdown(table: Summary) -> str:
    compared = len(table["rows"]) > 1
    header = ["Model", *["Seeds"] * has_seeds(table)]
    for column in table["columns"]:
        header += [_markdown_text(heading(column)), *["Difference"] * compared]
    lines = [header, ["---", *["---:"] * (len(header) - 1)]]
    for row in table["rows"]:
        line = [_markdown_text(row["model"]), *[seeds_text(row)] * has_seeds(table)]
        for column in table["columns"]:
            cell = row["results"].get(column["name"])
            change = difference_text(cell["difference"]) if cell and cell["difference"] else ""
            line += [
                score_text(cell) if cell else "",
                *["baseline" if row["is_baseline"] else change] * compared,
            ]
        lines.append(line)
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{body}\n\n{' '.join(map(_markdown_text, legend(table)))}\n"


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def as_csv(table: Summary) -> str:
    """One line for each model on each benchmark."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(CSV_HEADER)
    for row in table["rows"]:
        for column in table["columns"]:
            if cell := row["results"].get(column["name"]):
                writer.writerow(map(_spreadsheet_value, _csv_line(row, column, cell)))
    return text.getvalue()


def _csv_line(row: dict[str, Any], column: dict[str, Any], cell: Cell) -> list[Any]:
    difference = cell["difference"] or {}
    return [
        *(row["model"], column["name"], column["metric"], column["judge"], column["n"]),
        *(len(cell["seed_scores"]), cell["score"], *(cell["interval"] or [None, None]), cell["mean_length"]),
        *(difference.get("against"), difference.get("points"), *(difference.get("interval") or [None, None])),
        *(difference.get("p_value"), difference.get("significant")),
    ]


def _spreadsheet_value(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+\-@]", value):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value
