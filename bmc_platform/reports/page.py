"""`bmc report`: one HTML page that holds everything it shows, and no script."""

from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bmc_platform import storage
from bmc_platform.bridging.statuses import MEANINGS
from bmc_platform.data.records import REASONS
from bmc_platform.reports import (
    charts,
    compare,
    naming,
    runs,
    score_views,
    scoreboard,
    tables,
    training_views,
)
from bmc_platform.reports.runs import SCORED, Output, Runs
from bmc_platform.reports.settings import ReportSettings
from bmc_platform.stage import Summary

COLOURS = 10  # as many as the style sheet has


def run(settings: ReportSettings) -> Summary:
    found = runs.load(settings.runs)
    first = storage.absolute(settings.runs[0])
    beside = storage.join(first, "report.html") if storage.is_folder(first) else f"{first}.report.html"
    path = storage.absolute(settings.out or beside)
    title = found.jobs[0].summary["name"] if found.jobs else ", ".join(o.name for o in found.outputs[:3])
    page = (
        _environment().get_template("report.html").render(title=title, **_content(found, settings.baseline))
    )
    tables.save(path, page)
    return {"path": path}


def _content(found: Runs, baseline: str | None) -> dict[str, Any]:
    board = compare.final_scores(found)
    table = compare.summarise(board, found, baseline) if board.rows else None
    shown = {output for row in board.rows for output in row.outputs}
    tuning = scoreboard.build(o for o in found.outputs if o.kind in SCORED and o.tuning and o not in shown)
    models = naming.by_model(_not_for_tuning(found.of_kind("train")))
    fine_tuned = naming.by_model(_not_for_tuning(found.of_kind("sft")))
    return {
        "jobs": found.jobs,
        "unfinished": found.unfinished(),
        "outputs": found.sources(),
        "table": table,
        "differences": score_views.differences(table) if table else [],
        "duels": list(score_views.duels(table)) if table else [],
        "answers": list(score_views.answers(board)),
        "bridges": found.of_kind("bridge"),
        "models": models,
        "curves": training_views.curves(models, training_views.CURVES),
        "sft_curves": training_views.curves(fine_tuned, training_views.SFT_CURVES),
        "held_out": training_views.held_out(models),
        "spans": training_views.span_confidence(models),
        "heat_maps": training_views.heat_maps(models),
        "splits": score_views.splits(models, board),
        "sweeps": score_views.sweeps(board),
        "tuning": score_views.sweeps(tuning),
        "picks": [s for job in found.jobs for s in job.summary["stages"] if "winner" in s["summary"]],
        "pen": _pens([*(row.name for row in board.rows), *models]),
    }


def _not_for_tuning(outputs: list[Output]) -> list[Output]:
    return [output for output in outputs if not output.tuning] or outputs


def _facts(output: Output) -> dict[str, Any]:
    """A run's settings and lineage. The page gets sent on, so of a local path it gives only the last part."""

    def shown(value: Any) -> Any:
        return ", ".join(map(naming.axis_text, value)) if isinstance(value, list) else naming.axis_text(value)

    settings = output.settings | {setting: source.name for setting, source in output.needs.items()}
    digests = {f"digest of {setting}": digest for setting, digest in output.manifest.inputs.items()}
    facts = settings | digests | {"code": output.manifest.code, "MLflow run": output.manifest.mlflow_run_id}
    return {name: shown(value) for name, value in facts.items() if value not in (None, [], {}, "")}


def _pens(names: list[str]) -> Callable[[str], str]:
    """A model keeps its colour through the page. Past the last colour, lines are dashed."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}

    def pen(name: str) -> str:
        dash, colour = divmod(numbers.setdefault(name, len(numbers)), COLOURS)
        return f"colour{colour} dash{dash % 3}"

    return pen


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "tables": tables,
        "frame": charts,
        "short_name": naming.short_name,
        "facts": _facts,
        "meanings": REASONS | MEANINGS,
    }
    environment.filters["number"] = lambda value, style=".3g": "–" if value is None else format(value, style)
    return environment
