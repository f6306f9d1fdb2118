"""What the report shows of scores: verdicts, answers side by side, splits and sweeps."""

from collections.abc import Iterator, Sequence
from typing import Any

from bmc_platform.reports import charts, naming, pooling, tables
from bmc_platform.reports.scoreboard import Column, Row, Scoreboard
from bmc_platform.reports.training_views import Models, mean
from bmc_platform.stage import Summary

SPLIT = "distance_split"
ANSWERED_ITEMS = 5
ANSWERING_MODELS = 8


def differences(table: Summary) -> list[dict[str, Any]]:
    """For each benchmark a plot of the differences, and which of them are more than noise."""
    plots = []
    for column in table["columns"]:
        cells = {row["model"]: row["results"].get(column["name"]) for row in table["rows"]}
        if found := {name: cell["difference"] for name, cell in cells.items() if cell and cell["difference"]}:
            ways = ("gain", "loss", "level")
            verdict = {way: [n for n, d in found.items() if tables.direction(d) == way] for way in ways}
            tested = any(difference["interval"] for difference in found.values())
            plots.append(charts.difference_plot(column["name"], found) | verdict | {"tested": tested})
    return plots


def duels(table: Summary) -> Iterator[dict[str, Any]]:
    """Each head-to-head, and whether its win rate is further from 50 than noise."""
    for column in (column for column in table["columns"] if column["opponent"]):
        for row in table["rows"]:
            if (cell := row["results"].get(column["name"])) and cell["interval"]:
                low, high = cell["interval"]
                direction = "gain" if low > 50 else "loss" if high < 50 else "level"
                yield {"column": column, "model": row["model"], "direction": direction}


def answers(board: Scoreboard) -> Iterator[dict[str, Any]]:
    """The first items on which the models' scores differ, whichever model that favours, then others."""
    for column in board.columns:
        entries = {row.name: row.cells[column][0] for row in board.rows if column in row.cells}
        entries = {
            name: entry for name, entry in list(entries.items())[:ANSWERING_MODELS] if entry.trial.items
        }
        if not entries:
            continue
        scores = [entry.trial.items or {} for entry in entries.values()]
        shared = [index for index in scores[0] if all(index in items for items in scores)]
        # A judge's probabilities always differ a little, so it is their side of a half that counts.
        disputed = {index for index in shared if len({items[index][0] > 0.5 for items in scores}) > 1}
        chosen = sorted(shared, key=lambda index: (index not in disputed, index))[:ANSWERED_ITEMS]
        items: dict[int, dict[str, Any]] = {index: {} for index in chosen}
        for name, entry in entries.items():
            for record in entry.output.lines(column.benchmark, "items.jsonl"):
                if record["index"] in items:
                    items[record["index"]][name] = record
        yield {
            "name": column.name,
            "opponent": column.opponent,
            "models": len(entries),
            "disputed": len(disputed),
            "shared": len(shared),
            "questions": items,
        }


def splits(models: Models, board: Scoreboard) -> dict[str, Any] | None:
    """Each edit-distance split's mean distance, mean gradient norm and scores."""
    scored = {output.maker(): row for row in board.rows for output in row.outputs}
    rows: list[dict[str, Any]] = []
    for outputs in models.values():
        if split := outputs[0].settings.get(SPLIT):
            result = scored.get(outputs[0])
            others = {name: value for name, value in naming.model_axes(outputs[0]).items() if name != SPLIT}
            rows.append(
                {
                    "split": naming.axis_text(split),
                    "name": naming.with_axes(naming.method(outputs[0]), others),
                    "distance": mean(output.summary.get("edit_distance") for output in outputs),
                    "grad_norm": mean(output.summary.get("mean_grad_norm") for output in outputs),
                    "scores": _scores(result) if result else {},
                }
            )
    if not rows:
        return None
    rows.sort(key=lambda row: (len(row["split"]), row["split"]))
    labels = list(dict.fromkeys(row["split"] for row in rows))
    benchmarks = list(dict.fromkeys(name for row in rows for name in row["scores"]))
    plotted: dict[str, dict[str, list[charts.Point]]] = {}
    for row in rows:
        measures = {f"Score on {name}": score for name, score in row["scores"].items()}
        measures |= {
            "Mean gradient norm": (row["grad_norm"], None),
            "Mean edit distance": (row["distance"], None),
        }
        for title, (value, interval) in measures.items():
            if value is not None:
                point = charts.Point(labels.index(row["split"]), value, interval)
                plotted.setdefault(title, {}).setdefault(row["name"], []).append(point)
    drawn = (
        charts.line_chart(title, "split", series, categories=labels) for title, series in plotted.items()
    )
    return {"rows": rows, "benchmarks": benchmarks, "charts": [chart for chart in drawn if chart]}


def _scores(row: Row) -> dict[str, tuple[float, list[float] | None]]:
    return {column.name: pooling.pooled_score(row.trials(column)) for column in row.cells}


def sweeps(board: Scoreboard) -> list[dict[str, Any]]:
    """For each swept setting and each benchmark, the score against that setting."""
    axes = dict.fromkeys(name for row in board.rows for name in row.axes if name not in ("method", SPLIT))
    drawn = (_sweep(axis, column, board.rows) for axis in axes for column in board.columns)
    return [chart for chart in drawn if chart]


def _sweep(axis: str, column: Column, rows: Sequence[Row]) -> dict[str, Any] | None:
    rows = [row for row in rows if axis in row.axes and column in row.cells]
    values = [row.axes[axis] for row in rows]
    numeric = all(type(value) in (int, float) for value in values)
    labels = list(dict.fromkeys(map(naming.axis_text, sorted(values) if numeric else values)))
    if len(labels) < 2:
        return None
    series: dict[str, list[charts.Point]] = {}
    for row in rows:
        label = naming.axis_text(row.axes[axis])
        point = charts.Point(labels.index(label), *pooling.pooled_score(row.trials(column)))
        series.setdefault(row.name.replace(f" {axis}={label}", ""), []).append(point)
    ordered = {name: sorted(points, key=lambda point: point.x) for name, points in series.items()}
    return charts.line_chart(f"{column.name} by {axis}", axis, ordered, categories=labels, joined=numeric)
