"""Running a job into its folder, and recording there how each stage ended."""

from pathlib import Path

from bmc_platform import storage
from bmc_platform.errors import UserError
from bmc_platform.pipeline import execution, inputs, lineage, outputs, planning, tracking
from bmc_platform.pipeline.graph import Node
from bmc_platform.pipeline.jobs import REFERENCE, JobSource, Overrides
from bmc_platform.pipeline.planning import Plan
from bmc_platform.pipeline.scheduling import Outcome, run_nodes
from bmc_platform.stage import Summary

JOB = "job"


def run_job(
    job: JobSource,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    cache: str | Path | None = None,
    address: str | None = None,
) -> Summary:
    """Run every stage that has not finished in `out`, and say how each ended.

    A mistake in the job raises `UserError` before anything runs. A stage that fails leaves the others
    running, and the result's `ok` false.
    """
    execution.prepare_process(address)
    plan = planning.make_plan(job, overrides, out)
    _check_reachable(plan)
    folder = outputs.Output(plan.out, is_file=False)
    _check_is_ours(folder)
    if outputs.read_claim(folder) is None:  # a job that is being resumed or reused should not wait for this
        planning.check_data(plan)
    cache = storage.absolute(cache or storage.join(plan.out, ".bmc-cache"))
    execution.require_shared(list(plan.drafts.values()), plan.out, cache)
    execution.carry_secrets(*plan.drafts.values())
    with outputs.exclusively(folder, lambda: None):
        # The claim stays: its id leads every later run of this folder to the same parent in MLflow.
        run = tracking.Run(plan.job.name, outputs.claim(folder, JOB, JOB), lambda: _labels(plan))
        outcomes: dict[Node, Outcome] = {}
        try:
            run_nodes(plan, execution.Surroundings(cache, job_run=run), outcomes)
        except BaseException:
            run.abandon("KILLED")
            raise
        summary = _summary(plan, outcomes)
        _record(plan, summary, run)
    return summary


def _check_reachable(plan: Plan) -> None:
    """Find a mistyped hub id or URI now, and not when its stage comes up hours later."""
    for item in {item for draft in plan.drafts.values() for item in inputs.each_input(draft)}:
        if not item.value.startswith(REFERENCE):
            inputs.identify(item)


def _check_is_ours(folder: outputs.Output) -> None:
    outputs.check_shape(folder)
    holds_anything = folder.holds_anything()
    claim = outputs.read_claim(folder)
    if claim["kind"] != JOB if claim else holds_anything:
        raise UserError(f"{folder.uri} already holds something other than a job. Choose another --out.")


def _labels(plan: Plan) -> tuple[tracking.Labels, tracking.Labels]:
    tags = {"bmc.kind": JOB, "bmc.out": plan.out, "bmc.code": lineage.code_version()}
    return {}, {**tags, "mlflow.note.content": plan.job.description or None}


def _summary(plan: Plan, outcomes: dict[Node, Outcome]) -> Summary:
    stages = [
        {
            **planning.entry(node),
            "status": outcomes[node].status,
            "path": outcomes[node].path,
            "summary": outcomes[node].summary,
            "error": _message(outcomes[node].error),
        }
        for node in plan.nodes
    ]
    errors = [outcome.error for outcome in outcomes.values() if outcome.error]
    status = 0 if not errors else 2 if all(isinstance(error, UserError) for error in errors) else 1
    return {**planning.about(plan), "ok": not errors, "exit_status": status, "stages": stages}


def _message(error: Exception | None) -> str | None:
    return (str(error).strip() or type(error).__name__)[:2000] if error else None


def _record(plan: Plan, summary: Summary, run: tracking.Run) -> None:
    earlier = storage.read_manifest(plan.out)
    if run.id:
        run.finish({**summary, "exit_status": None}, "FINISHED" if summary["ok"] else "FAILED")
    key = inputs.digest([stage["path"] for stage in summary["stages"]])
    manifest = storage.Manifest(
        JOB,
        key,
        key,
        execution.now(),
        settings=plan.job.model_dump(mode="json", exclude={"vars"}),
        summary=summary,
        code=lineage.code_version(),
        mlflow_run_id=run.id or (earlier.mlflow_run_id if earlier else None),
    )
    storage.write_manifest(plan.out, manifest)
