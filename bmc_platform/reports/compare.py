"""`bmc compare`: models against benchmarks, and each one's difference from the baseline."""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from bmc_platform import storage
from bmc_platform.errors import UserError, nearest
from bmc_platform.reports import naming, pooling, runs, scoreboard, tables
from bmc_platform.reports.runs import SCORED, Runs
from bmc_platform.reports.scoreboard import Column, Row, Scoreboard
from bmc_platform.reports.settings import CompareSettings
from bmc_platform.stage import Summary

FORMAT = 1
NOTABLE_CUT_OFF = 0.05  # the share of a model's answers


def run(settings: CompareSettings) -> Summary:
    found = runs.load(settings.runs)
    for output in found.outputs:
        if not output.job and output.kind not in SCORED:
            raise UserError(
                f"{output.uri} is the output of `bmc {output.kind}`, which holds no scores. "
                "Give the output of `bmc eval` or of a job."
            )
    board = final_scores(found)
    if not board.rows:
        raise UserError("No evaluation has finished in this job. Add an eval stage, or run it to its end.")
    table = summarise(board, found, settings.baseline)
    for file in settings.out:
        tables.write(table, file)
    return table | {"files": [storage.absolute(file) for file in settings.out]}


def final_scores(found: Runs) -> Scoreboard:
    """A score that picked a sweep's winner flatters it, so those are left out unless there is no other."""
    scored = [output for output in found.outputs if output.kind in SCORED]
    return scoreboard.build([output for output in scored if not output.tuning] or scored)


def summarise(board: Scoreboard, found: Runs, baseline: str | None) -> Summary:
    notes = []
    wanted = baseline or next(
        (job.summary["baseline"] for job in found.jobs if job.summary["baseline"]), None
    )
    baselines = _rows_called(wanted, board.rows) if wanted else board.rows[:1]
    if not baselines:
        if baseline:
            raise UserError(
                f"No row is called '{baseline}'. {nearest(baseline, (r.name for r in board.rows))}"
            )
        baselines = board.rows[:1]
        notes.append(f"The job's baseline, {wanted}, has no score, so the first row stands in for it.")
    if unfinished := found.unfinished():
        notes.append(
            f"{len(unfinished)} of the job's stages did not finish, so rows or seeds may be missing."
        )
    if all(output.tuning for row in board.rows for output in row.outputs):
        notes.append("These are the scores that picked the winners, so they flatter them.")
    for benchmark, count in Counter(c.benchmark for c in board.columns if not c.length_controlled).items():
        if count > 1:
            notes.append(f"{benchmark} has {count} columns, because its judge, protocol or items differ.")
    for column in board.columns:
        notes += [] if column.length_controlled else _flaws(column, board.rows)
    return {
        "format": FORMAT,
        "baseline": baselines[0].name if len(baselines) == 1 else wanted,
        "columns": [_describe_column(column) for column in board.columns],
        "rows": [_describe_row(row, baselines) for row in board.rows],
        "notes": notes,
    }


def _flaws(column: Column, rows: list[Row]) -> Iterator[str]:
    """What moved a score, and was not the quality of the answers."""

    def listed(key: str, least: float) -> str:
        shares = {
            row.name: statistics.fmean(e.result.get(key) or 0 for e in row.cells[column]) / column.items
            for row in rows
            if column in row.cells
        }
        return ", ".join(f"{name} {share:.1%}" for name, share in shares.items() if share > least)

    if failed := listed("failed", 0):
        yield f"On {column.name}, items that got no answer or no judgment are left out: {failed}."
    if cut_off := listed("cut_off", NOTABLE_CUT_OFF):
        yield f"On {column.name}, answers were cut off at the token limit: {cut_off}."


def _rows_called(name: str, rows: list[Row]) -> list[Row]:
    """One row, or all of a method's rows in a sweep."""

    def aliases(row: Row) -> set[str | None]:
        sources = [source for output in row.outputs for source in (output, output.maker()) if source]
        method = naming.method(row.outputs[0])
        return {method, *(alias for source in sources for alias in (source.name, source.stage, source.uri))}

    exact = [row for row in rows if row.name == name]
    return exact or [row for row in rows if {name, storage.absolute(name)} & aliases(row)]


def _baseline_of(row: Row, baselines: list[Row]) -> Row | None:
    """Of several baselines, the one with the same sweep values, and if possible of the same job."""
    if row in baselines:
        return None
    if len(baselines) == 1:
        return baselines[0]
    alike = [
        baseline
        for baseline in baselines
        if all(row.axes.get(name) == value for name, value in baseline.axes.items() if name != "method")
    ]
    job = row.outputs[0].job
    return max(alike, key=lambda baseline: (baseline.outputs[0].job == job, len(baseline.axes)), default=None)


def _describe_column(column: Column) -> dict[str, Any]:
    return {
        "name": column.name,
        "benchmark": column.benchmark,
        "metric": column.metric,
        "judge": column.judge,
        "opponent": column.opponent,
        "n": column.items,
    }


def _describe_row(row: Row, baselines: list[Row]) -> dict[str, Any]:
    baseline = _baseline_of(row, baselines)
    return {
        "model": row.name,
        "is_baseline": row in baselines,
        "axes": row.axes,
        "runs": [output.uri for output in row.outputs],
        "results": {column.name: _describe_cell(row, column, baseline) for column in row.cells},
    }


def _describe_cell(row: Row, column: Column, baseline: Row | None) -> dict[str, Any]:
    trials = row.trials(column)
    score, interval = pooling.pooled_score(trials)
    results = [entry.result for entry in row.cells[column]]
    lengths = [result["mean_length"] for result in results if result.get("mean_length") is not None]
    difference = None
    if baseline and column in baseline.cells:
        difference = {"against": baseline.name} | pooling.difference(trials, baseline.trials(column))
    return {
        "score": score,
        "interval": interval,
        "seed_scores": [trial.score for trial in trials],
        "mean_length": statistics.fmean(lengths) if lengths else None,
        "length_unit": results[0].get("length_unit"),
        "difference": difference,
    }
