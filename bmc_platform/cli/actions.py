"""What each command does with its parsed settings."""

from typing import Any

from bmc_platform import storage
from bmc_platform.cli.options import ClusterOptions, RunSettings, StageOptions, UiSettings
from bmc_platform.pipeline import execution, inputs, outputs, session
from bmc_platform.pipeline.stages import STAGES, load
from bmc_platform.settings import Settings
from bmc_platform.stage import Summary


def stage(name: str, settings: Settings, options: StageOptions) -> tuple[Summary, str | None]:
    """The stage's summary, and the function that describes it."""
    kind = STAGES[name]
    out = storage.absolute(options.out)
    if not options.dry_run:
        manifest = execution.run_stage(name, settings, out, cache=options.cache, address=options.address)
        return {**manifest.summary, "out": out}, kind.describe
    for item in inputs.each_input(settings):
        inputs.check_offline(item)
    if storage.is_local(out):
        outputs.check_shape(outputs.Output(out, is_file=bool(kind.suffix)))
    if kind.estimate:
        return load(kind.estimate)(settings), "bridging.summary:describe_estimate"
    if hasattr(settings, "data"):
        load("pipeline.preview:check_first_row")(name, settings)
    return {"out": out, "settings": settings.model_dump(mode="json")}, "pipeline.summary:describe_settings"


def run(settings: RunSettings) -> Summary:
    from bmc_platform.pipeline.planning import plan_job
    from bmc_platform.pipeline.runner import run_job

    if settings.dry_run:
        return plan_job(settings.job, settings.overrides, out=settings.out)
    return run_job(
        settings.job, settings.overrides, out=settings.out, cache=settings.cache, address=settings.address
    )


def serve(settings: Any, cluster: ClusterOptions) -> None:
    execution.prepare_process(cluster.address)
    for item in inputs.each_input(settings):
        inputs.check_offline(item)
    execution.carry_secrets(settings)
    load("serving.command:run")(settings, session.place)


def ui(settings: UiSettings) -> None:
    from bmc_platform.pipeline.ui import show

    show(settings.port, settings.browser)
