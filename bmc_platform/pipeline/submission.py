"""`bmc submit`, `status`, `logs` and `stop`."""

import hashlib
import os
import re
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime

from bmc_platform import storage
from bmc_platform.data.summary import printable
from bmc_platform.errors import UserError
from bmc_platform.pipeline import jobs_api, planning, secrets, shipping, submitted
from bmc_platform.pipeline.jobs_api import JobsApi, Unreachable
from bmc_platform.pipeline.remote_settings import JobIdSettings, LogsSettings, SubmitSettings
from bmc_platform.pipeline.remote_summary import ACTIVE
from bmc_platform.progress import say
from bmc_platform.settings import Secret, Settings
from bmc_platform.stage import Summary

RECEIPT_FORMAT = 1
POLL_SECONDS = 1
SECONDS_TO_STOP = 30  # for a job to wind down, before Ray kills it
FAILED_POLLS = 60


def submit(settings: SubmitSettings) -> Summary:
    """Check a job here, and start it on the cluster, where it runs whatever becomes of this machine."""
    out = _on_cluster("--out", settings.out)
    cache = settings.cache and _on_cluster("--cache", settings.cache)
    plan = planning.make_plan(settings.job, settings.overrides, out)
    planning.check_data(plan)
    parcels = shipping.local_inputs(plan.job)
    uploads = _uploads_folder(out, cache, shipping.too_large(parcels))
    values = _credentials(list(plan.drafts.values()), settings.secret)
    sent = {"files": sorted({path for _, path in parcels}), "secrets": sorted(values)}
    if settings.dry_run:
        return {"status": "checked, and not sent", "job": plan.job.name, "out": out, **sent}

    api = _api(settings.address or jobs_api.default_address())
    api.ray_version()  # a wrong address or token should not wait for the uploads
    package = shipping.pack(plan.job, parcels, uploads)
    arguments = ["run", shipping.JOB_FILE, f"--out={out}", *([f"--cache={cache}"] if cache else [])]
    runtime_env = {
        "working_dir": api.upload(f"_ray_pkg_{hashlib.sha256(package).hexdigest()[:32]}.zip", package),
        "env_vars": {
            submitted.LETTER_VARIABLE: api.upload(
                f"bmc_{uuid.uuid4().hex}.zip", submitted.letter(arguments, values)
            ),
            "RAY_JOB_STOP_WAIT_TIME_S": str(SECONDS_TO_STOP),
        },
    }
    job_id = f"{re.sub(r'[^A-Za-z0-9]+', '-', plan.job.name).strip('-')[:40] or 'job'}-{uuid.uuid4().hex[:8]}"
    storage.write_json(_receipt(job_id), {"format": RECEIPT_FORMAT, "address": api.address})
    api.submit(job_id, submitted.ENTRYPOINT, runtime_env, {"job": plan.job.name, "out": out})
    if settings.follow:
        say(f"Submitted {job_id}. Ctrl-C leaves it running.")
        _follow(api, job_id)
    return {**_state(api, job_id), **sent}


def status(settings: JobIdSettings) -> Summary:
    return _state(_api_of(settings), settings.id)


def logs(settings: LogsSettings) -> Summary:
    api = _api_of(settings)
    if settings.follow:
        _follow(api, settings.id)
        return _state(api, settings.id)
    return {"id": settings.id, "logs": api.logs(settings.id)}


def stop(settings: JobIdSettings) -> Summary:
    """Submitting the job again resumes it."""
    api = _api_of(settings)
    api.stop(settings.id)
    deadline = time.monotonic() + 2 * SECONDS_TO_STOP
    while (state := _state(api, settings.id))["status"] in ACTIVE and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 2)
    return {**state, "ok": state["status"] not in ACTIVE}


def _on_cluster(flag: str, place: str) -> str:
    if storage.is_local(place) and not place.removeprefix("file://").startswith("/"):
        raise UserError(
            f"{flag} {place} would be in a folder that Ray deletes after the job. Give a URI such as "
            "s3://bucket/runs/name, or an absolute path that the cluster's nodes share."
        )
    return storage.absolute(place)


def _uploads_folder(out: str, cache: str | None, large: list[shipping.Parcel]) -> str:
    """Beside the job's folder, which must be empty when the job begins."""
    folder = cache if cache and not cache.startswith(f"{out}/") else storage.parent(out)
    if large and storage.is_local(folder):
        raise UserError(
            f"{large[-1].root / large[-1].name} does not fit in the {shipping.PACKAGE_BYTES >> 20} MiB "
            "that go with a job. Give an --out or --cache such as s3://bucket/folder, to send it there."
        )
    return storage.join(folder, ".bmc-uploads")


def _credentials(stages: list[Settings], extra: list[str]) -> dict[str, str]:
    if unset := [name for name in extra if not os.environ.get(name)]:
        raise UserError(f"--secret names {unset[0]}, which is not set here. Export it, or leave it out.")
    named = [
        getattr(stage, key)
        for stage in stages
        for key in stage.marked(Secret)
        # A stage that calls no endpoint has no use for the key that it names by default.
        if getattr(stage, key.replace("api_key_env", "endpoint"), True)
    ]
    values = secrets.collect([*named, *extra], for_other_machines=True)
    if not values.get("MLFLOW_TRACKING_URI", "").startswith(("http", "postgresql", "mysql")):
        values.pop("MLFLOW_TRACKING_URI", None)  # a store on this machine's disk
    return values


def _receipt(job_id: str) -> str:
    return str(storage.home() / "submissions" / f"{job_id}.json")


def _api(address: str | None) -> JobsApi:
    if not address:
        raise UserError("Name the cluster's dashboard: --address http://localhost:8265, or RAY_ADDRESS.")
    return JobsApi(address)


def _api_of(settings: JobIdSettings) -> JobsApi:
    address = settings.address
    with suppress(FileNotFoundError):
        receipt = storage.read_json(_receipt(settings.id))
        storage.check_format(_receipt(settings.id), receipt.get("format"), RECEIPT_FORMAT)
        address = address or receipt["address"]
    return _api(address or jobs_api.default_address())


def _state(api: JobsApi, job_id: str) -> Summary:
    details = api.details(job_id)
    labels, state = details.get("metadata") or {}, details["status"].lower()
    times = {
        name: datetime.fromtimestamp(details[key] / 1000, UTC).isoformat(timespec="seconds")
        for name, key in (("started", "start_time"), ("ended", "end_time"))
        if details.get(key)
    }
    return {
        "ok": state != "failed",
        "id": job_id,
        "status": state,
        "job": labels.get("job"),
        "out": labels.get("out"),
        "address": api.address,
        **times,
        "message": (details.get("message") or "").strip() if state == "failed" else None,
    }


def _follow(api: JobsApi, job_id: str) -> None:
    with suppress(KeyboardInterrupt):  # it ends the watching, and the job's state is then shown
        _show_log_until_the_end(api, job_id)


def _show_log_until_the_end(api: JobsApi, job_id: str) -> None:
    shown = failures = 0
    while True:
        try:
            has_ended = api.details(job_id)["status"].lower() not in ACTIVE
            log = api.logs(job_id)
        except Unreachable:
            failures += 1
            if not shown or failures > FAILED_POLLS:
                raise
        else:
            end = len(log) if has_ended else log.rfind("\n") + 1
            if end > shown:
                say(printable(log[shown:end].removesuffix("\n")))
            shown, failures = max(shown, end), 0
            if has_ended:
                return
        time.sleep(POLL_SECONDS)
