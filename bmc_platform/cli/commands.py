"""Every command, by import path, so that `bmc --help` loads nothing."""

from dataclasses import dataclass

from bmc_platform.pipeline.stages import STAGES, Kind


@dataclass(frozen=True)
class Command:
    """A command that writes no artefact of its own: `run(settings) -> summary`."""

    help: str
    settings: str
    run: str
    describe: str | None = None  # without one, the command prints as it goes


def _remote(about: str, settings: str, function: str) -> Command:
    return Command(
        about,
        f"pipeline.remote_settings:{settings}",
        f"pipeline.submission:{function}",
        "pipeline.remote_summary:describe_job",
    )


COMMANDS: dict[str, Command | Kind] = {
    "run": Command(
        "Run a job: a graph of stages",
        "cli.options:RunSettings",
        "cli.actions:run",
        "pipeline.summary:describe",
    ),
    "inspect": Command(
        "Show exactly what would be trained on",
        "data.settings:InspectSettings",
        "data.inspection:run",
        "data.summary:describe",
    ),
    **STAGES,
    "serve": Command(
        "Serve models with an OpenAI-compatible API", "serving.settings:ServeSettings", "cli.actions:serve"
    ),
    "compare": Command(
        "Compare runs, with intervals and paired differences",
        "reports.settings:CompareSettings",
        "reports.compare:run",
        "reports.summary:describe_compare",
    ),
    "report": Command(
        "Write a run's report as one HTML page",
        "reports.settings:ReportSettings",
        "reports.page:run",
        "reports.summary:describe_report",
    ),
    "ui": Command("Open MLflow", "cli.options:UiSettings", "cli.actions:ui"),
    "doctor": Command(
        "Check this machine and what it connects to",
        "pipeline.remote_settings:DoctorSettings",
        "pipeline.doctor:run",
        "pipeline.remote_summary:describe_doctor",
    ),
    "submit": _remote("Send a job to a cluster", "SubmitSettings", "submit"),
    "status": _remote("Show how a submitted job is doing", "JobIdSettings", "status"),
    "logs": Command(
        "Print a submitted job's log",
        "pipeline.remote_settings:LogsSettings",
        "pipeline.submission:logs",
        "pipeline.remote_summary:describe_logs",
    ),
    "stop": _remote("Stop a submitted job", "JobIdSettings", "stop"),
}
