"""Running a plan's nodes side by side, as their inputs and the machine allow."""

import time
import traceback
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, Literal

from bmc_platform import storage
from bmc_platform.errors import StageError, UserError
from bmc_platform.pipeline import execution, inputs, picking, planning, session
from bmc_platform.pipeline.execution import Surroundings
from bmc_platform.pipeline.graph import LIKE, PICK, Node
from bmc_platform.pipeline.inputs import Pinned
from bmc_platform.pipeline.planning import Plan
from bmc_platform.pipeline.stages import STAGES, load
from bmc_platform.progress import say
from bmc_platform.settings import Settings
from bmc_platform.stage import Summary


@dataclass
class Outcome:
    status: Literal["running", "done", "reused", "failed", "skipped"]
    path: str | None = None  # within the job's folder
    values: dict[str, Any] = field(default_factory=dict)  # the settings that it ran with
    summary: Summary = field(default_factory=dict)
    error: Exception | None = None

    @property
    def finished(self) -> bool:
        return self.status in ("done", "reused")


@dataclass(frozen=True)
class _Ready:
    node: Node
    stage: Pinned
    outcome: Outcome


def run_nodes(plan: Plan, around: Surroundings, outcomes: dict[Node, Outcome]) -> None:
    """Fill `outcomes`. A failure costs only what depends on it."""
    waiting = list(plan.nodes)
    ready: list[_Ready] = []
    running: dict[Future[None], _Ready] = {}
    try:
        while waiting or ready or running:
            for node in [node for node in waiting if _inputs_are_settled(node, outcomes)]:
                waiting.remove(node)
                outcomes[node], stage = _prepare(node, plan, outcomes)
                ready += [_Ready(node, stage, outcomes[node])] if stage else []
            for item in list(ready):
                if len(running) < plan.job.max_parallel and _fits(item, list(running.values())):
                    ready.remove(item)
                    running[execution.in_background(lambda item=item: _run(item, plan, around))] = item  # type: ignore[misc]
            if not any(_inputs_are_settled(node, outcomes) for node in waiting):
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    del running[future]
                    future.result()
    except KeyboardInterrupt:
        execution.wind_down(around, list(running))
        raise


def _inputs_are_settled(node: Node, outcomes: dict[Node, Outcome]) -> bool:
    return all(need in outcomes and outcomes[need].status != "running" for need in node.needs.values())


def _prepare(node: Node, plan: Plan, outcomes: dict[Node, Outcome]) -> tuple[Outcome, Pinned | None]:
    """The node's outcome so far, and the stage if it still has to run."""
    finished = {need: outcomes[need].summary for need in node.needs.values() if outcomes[need].finished}
    if not (finished if node.kind == PICK else len(finished) == len(set(node.needs.values()))):
        return Outcome("skipped"), None
    try:
        if node.kind == PICK:  # a candidate that failed, by diverging say, has lost
            winner, summary = picking.choose(node, finished)
            return Outcome("done", outcomes[winner].path, outcomes[winner].values, summary), None
        values = _values(node, plan, outcomes)
        stage = inputs.pin(node.kind, load(STAGES[node.kind].settings).parse(values))
        # Named by its key, so that a changed setting never overwrites an earlier result.
        path = f"stages/{node.kind}-{stage.key[:12]}{STAGES[node.kind].suffix}"
        manifest = storage.read_manifest(storage.join(plan.out, path))
        if manifest and manifest.key == stage.key:
            return Outcome("reused", path, values, manifest.summary), None
        return Outcome("running", path, values), stage
    except (UserError, StageError) as error:
        say(f"{node.name} failed: {error}")
        return Outcome("failed", error=error), None


def _values(node: Node, plan: Plan, outcomes: dict[Node, Outcome]) -> dict[str, Any]:
    outputs = {}
    for setting, need in node.needs.items():
        uri = storage.join(plan.out, str(outcomes[need].path))
        # A screen that found nothing leaves the key alone, so adding a benchmark retrains nothing.
        if setting != LIKE and (need.kind != "screen" or storage.read_text(uri).strip()):
            outputs[setting] = uri
    return planning.settings_of(
        node, outputs, outcomes[node.needs[LIKE]].values if LIKE in node.needs else {}
    )


def _run(item: _Ready, plan: Plan, around: Surroundings) -> None:
    name, outcome, started = item.node.name, item.outcome, time.monotonic()
    say(f"{name}: started")
    try:
        manifest, reused = execution.execute(
            item.stage, storage.join(plan.out, str(outcome.path)), name, around
        )
    except Exception as error:
        around.check_stop()
        expected = isinstance(error, UserError | StageError | OSError)
        say(f"{name} failed: {error if expected else traceback.format_exc()}")
        outcome.error, outcome.status = error, "failed"
    else:
        say(f"{name}: finished in {time.monotonic() - started:.0f} s")
        outcome.summary, outcome.status = manifest.summary, "reused" if reused else "done"


def _fits(item: _Ready, running: list[_Ready]) -> bool:
    if any(other.stage.key == item.stage.key for other in running):
        return False  # the same work under another name, which will be there to reuse
    if not running or (capacity := session.capacity()) is None:
        return True
    demands = [_demand(each.stage.settings, *capacity) for each in [item, *running]]
    return all(sum(wanted) <= has for has, *wanted in zip(capacity, *demands, strict=True))


def _demand(settings: Settings, cores: int, gpus: int) -> tuple[int, int]:
    """The cores and GPUs of this machine that a stage keeps busy. By default that is all of them."""
    if not inputs.runs_a_model(settings):
        return 0, 0
    if gpus and settings.gpus != 0:
        return 0, settings.workers * (settings.gpus or 1) if settings.workers else gpus
    return settings.cpus * (settings.workers or 1) if settings.cpus else cores, 0
