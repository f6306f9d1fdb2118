"""Running one stage: everything around its function, the same from a command, a job or Python."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from bmc_platform import storage
from bmc_platform.environment import stay_quiet
from bmc_platform.errors import Stopped, UserError, nearest
from bmc_platform.pipeline import inputs, lineage, outputs, session, tracking
from bmc_platform.pipeline.inputs import Pinned
from bmc_platform.pipeline.stages import STAGES, load
from bmc_platform.progress import say
from bmc_platform.settings import ResourceSettings, Secret, Settings
from bmc_platform.stage import Placement, StageContext
from bmc_platform.storage import Manifest

Result = TypeVar("Result")

SECONDS_TO_STOP = 10


@dataclass(frozen=True)
class Surroundings:
    """What a stage takes from the command or job that runs it."""

    cache: str
    stop: threading.Event = field(default_factory=threading.Event)
    job_run: tracking.Run | None = None

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Stopped


def run_stage(
    kind: str,
    settings: Settings,
    out: str | Path,
    *,
    cache: str | Path | None = None,
    address: str | None = None,
) -> Manifest:
    """Run one stage into `out`, resume it, or return what it has already produced there."""
    if kind not in STAGES:
        raise UserError(f"Unknown stage '{kind}'. {nearest(kind, STAGES)}")
    if not isinstance(settings, expected := load(STAGES[kind].settings)):
        raise UserError(f"The {kind} stage takes {expected.__name__}, not {type(settings).__name__}.")
    prepare_process(address)
    out = storage.absolute(out)
    around = Surroundings(storage.absolute(cache or storage.join(storage.parent(out), ".bmc-cache")))
    stage = inputs.pin(kind, settings)
    running = in_background(lambda: execute(stage, out, f"{kind} {storage.name(out)}", around))
    try:
        manifest, reused = running.result()
    except KeyboardInterrupt:
        wind_down(around, [running])
        raise
    if reused:
        say(f"{out} already holds this result.")
    return manifest


def prepare_process(address: str | None) -> None:
    stay_quiet()
    if address:
        session.use_address(address)


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Off the main thread no library can take over Ctrl-C, and a daemon cannot hold up the exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def wind_down(around: Surroundings, running: list[Future]) -> None:
    say("Stopping.")
    around.stop.set()
    wait(running, timeout=SECONDS_TO_STOP)


def execute(stage: Pinned, out: str, name: str, around: Surroundings) -> tuple[Manifest, bool]:
    """The stage's manifest, and whether it was there already."""
    output = outputs.Output(out, is_file=bool(STAGES[stage.kind].suffix))

    def reusable() -> Manifest | None:
        manifest = outputs.finished(output, stage)
        # A command asks again for rows that got no answer. In a job that would redo all that follows.
        again = manifest and manifest.summary.get("unanswered") and around.job_run is None
        return None if again and storage.exists(output.work_for(stage.key)) else manifest

    # Looked at before the lock too, which must not be put into a folder that is someone else's.
    if manifest := reusable():
        return manifest, True
    if around.job_run is None:  # a job has done this for all its stages
        require_shared([stage.settings], out, around.cache)
        carry_secrets(stage.settings)
    with outputs.exclusively(output, around.check_stop):
        if manifest := reusable():
            return manifest, True
        return _produce(stage, output, name, around), False


def require_shared(every_settings: list[Settings], out: str, cache: str) -> None:
    """Refuse, before any work, what the nodes of a cluster could not all see."""
    uses_ray = [settings for settings in every_settings if isinstance(settings, ResourceSettings)]
    if not uses_ray:
        return
    folders = {
        f"model folder {storage.name(item.value)}": storage.absolute(item.value)
        for settings in uses_ray
        for item in inputs.each_input(settings)
        if item.kind == "model" and storage.is_local(item.value) and storage.exists(item.value)
    }
    session.require_shared({"output": out, "cache": cache, "MLflow store": tracking.store_uri(), **folders})


def carry_secrets(*every_settings: Settings) -> None:
    session.carry_secrets({getattr(each, key) for each in every_settings for key in each.marked(Secret)})


def _produce(stage: Pinned, output: outputs.Output, name: str, around: Surroundings) -> Manifest:
    if inputs.runs_a_model(stage.settings):
        session.warm_up(stage.settings)
    # The second has the defaults that depend on other settings filled in.
    recorded = stage.settings.model_dump(mode="json") | stage.settings.result_settings()
    attempt = outputs.claim(output, stage.kind, stage.key, settings=recorded, inputs=stage.inputs)
    run = tracking.Run(name, attempt, lambda: lineage.describe(stage, output.uri), parent=around.job_run)

    def place(request: ResourceSettings) -> Placement:
        # The stage's cheap checks have passed, so there is a run worth recording. Ray starts meanwhile.
        opening = in_background(run.open)
        try:
            return session.place(request)
        finally:
            opening.result()

    context = StageContext(
        name,
        stage.key,
        output.uri,
        output.work_for(stage.key),
        around.cache,
        place,
        run.log_metrics,
        stage.inputs,
        around.stop,
    )
    try:
        if tracking.uses_server():
            run.open()  # a wrong address should stop the stage before its work, not after
        summary = load(STAGES[stage.kind].run)(stage.settings, context)
        run.finish(summary)
    except BaseException as error:
        run.abandon("KILLED" if isinstance(error, Stopped) else "FAILED")
        outputs.release_if_empty(output)
        raise
    # A folder is too large to hash. The attempt tells a rerun's weights from the ones it replaced.
    digest = inputs.content_digest([output.uri]) if output.is_file else inputs.digest([stage.key, attempt])
    manifest = Manifest(
        stage.kind, stage.key, digest, now(), recorded, stage.inputs, summary, lineage.code_version(), run.id
    )
    storage.write_manifest(output.uri, manifest)
    if not summary.get("unanswered"):
        outputs.remove_work(output, stage.key)
    storage.remove(output.claim)
    return manifest


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
