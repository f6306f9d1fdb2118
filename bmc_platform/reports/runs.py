"""Finished outputs, each linked to those it was made from: a job's stages, or single runs."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bmc_platform import storage
from bmc_platform.errors import UserError

SCORED = ("eval", "versus")


@dataclass(eq=False)
class Output:
    name: str
    uri: str
    manifest: storage.Manifest
    job: str | None = None  # the job's folder
    stage: str | None = None  # its name in the job file, without the sweep's values
    axes: dict[str, Any] = field(default_factory=dict)
    needs: dict[str, "Output"] = field(default_factory=dict)  # by setting
    tuning: bool = False  # trained or scored only so that a sweep could pick its winner

    @property
    def kind(self) -> str:
        return self.manifest.kind

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest.settings

    @property
    def summary(self) -> dict[str, Any]:
        return self.manifest.summary

    def lineage(self) -> list["Output"]:
        """Everything that it was made from, then itself."""
        return list(dict.fromkeys([*(o for need in self.needs.values() for o in need.lineage()), self]))

    def maker(self) -> "Output | None":
        """The run that trained the model which this one reads."""
        return self.needs.get("model")

    def lines(self, *path: str) -> Iterator[dict[str, Any]]:
        """The records of one of its JSON lines files, and none if it has no such file."""
        uri = storage.join(self.uri, *path)
        if not storage.exists(uri):
            return
        with storage.reader(uri) as file:
            try:
                yield from (json.loads(line) for line in file if line.strip())
            except ValueError as error:
                raise UserError(f"{uri} is damaged ({error}). Restore it, or run its stage afresh.") from None


@dataclass
class Runs:
    outputs: list[Output]
    jobs: list[storage.Manifest]

    def sources(self) -> list[Output]:
        """Those that were named, and those that they were made from."""
        return list(dict.fromkeys(source for output in self.outputs for source in output.lineage()))

    def of_kind(self, kind: str) -> list[Output]:
        return [output for output in self.sources() if output.kind == kind]

    def unfinished(self) -> list[dict[str, Any]]:
        stages = (stage for job in self.jobs for stage in job.summary["stages"])
        return [stage for stage in stages if not _is_finished(stage)]


def load(locations: Iterable[str]) -> Runs:
    runs = Runs([], [])
    opened: dict[str, Output] = {}
    for uri, location in {storage.absolute(location): location for location in locations}.items():
        manifest = storage.read_manifest(uri)
        if manifest is None:
            raise UserError(_why_not_a_run(location))
        if manifest.kind == "job":
            runs.jobs.append(manifest)
            runs.outputs += _job_outputs(uri, manifest.summary["stages"])
        else:
            runs.outputs.append(_single_output(uri, manifest, opened))
    return runs


def _why_not_a_run(location: str) -> str:
    if not storage.exists(location):
        return f"There is no run at {location}. Give what was the --out of a bmc command."
    if storage.exists(storage.join(location, storage.CLAIM)):
        return f"The run at {location} has not finished. Run its command again to resume it."
    return f"{location} is not a finished run: it has no manifest. Give what was the --out of a bmc command."


def _single_output(uri: str, manifest: storage.Manifest, opened: dict[str, Output]) -> Output:
    if uri in opened:
        return opened[uri]
    output = opened[uri] = Output(storage.name(uri), uri, manifest)
    for setting, digest in manifest.inputs.items():
        location = manifest.settings.get(setting)
        if not isinstance(location, str) or not _is_beside(location, uri):
            continue
        run = location if storage.read_manifest(location) else location.removesuffix("/model")
        # A run that has since been replaced is no longer the source. Its model folder has another digest.
        source = storage.read_manifest(run)
        if source and (source.digest == digest if run == location else source.created <= manifest.created):
            output.needs[setting] = _single_output(run, source, opened)
    return output


def _is_beside(location: str, uri: str) -> bool:
    """On this disk or in the run's own store: reading a run must not call any other."""
    return location.startswith("/") or (
        not storage.is_local(uri) and location.split("/")[:3] == uri.split("/")[:3]
    )


def _is_finished(stage: dict[str, Any]) -> bool:
    return stage["status"] in ("done", "reused")


def _job_outputs(job: str, stages: list[dict[str, Any]]) -> list[Output]:
    outputs = {}
    for stage in stages:
        if stage["kind"] == "pick" or not _is_finished(stage):
            continue
        uri = storage.join(job, stage["path"])
        if (manifest := storage.read_manifest(uri)) is None:
            raise UserError(f"Stage {stage['name']} is missing from {job}. Run the job again to remake it.")
        outputs[stage["name"]] = Output(stage["name"], uri, manifest, job, stage["stage"], stage["axes"])
    picks = [stage for stage in stages if stage["kind"] == "pick"]
    winners = {pick["name"]: pick["summary"]["winner"] for pick in picks if _is_finished(pick)}
    candidates = {name for pick in picks for name in pick["needs"].values()}
    for stage in stages:
        if output := outputs.get(stage["name"]):
            sources = {setting: winners.get(name, name) for setting, name in stage["needs"].items()}
            needs = {setting: outputs[name] for setting, name in sources.items() if name in outputs}
            # A run that is `like` another reads the same inputs, and is not made from it.
            output.needs = (needs.pop("like").needs if "like" in needs else {}) | needs
    final = [output for output in outputs.values() if output.kind in SCORED and output.name not in candidates]
    kept = {source for output in final for source in output.lineage()}
    for candidate in (outputs[name] for name in candidates & outputs.keys()):
        for output in candidate.lineage():
            output.tuning = output not in kept
    return list(outputs.values())
