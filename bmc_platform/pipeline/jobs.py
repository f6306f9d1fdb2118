"""From a job file and its overrides to stages whose values are complete."""

import copy
import os
import re
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from bmc_platform import storage
from bmc_platform.data import sources
from bmc_platform.errors import UserError, nearest
from bmc_platform.pipeline import job_yaml
from bmc_platform.pipeline.inputs import is_file_name
from bmc_platform.pipeline.stages import STAGES, load
from bmc_platform.settings import Input, Settings

JobSource = str | Path | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
Name = Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]

REFERENCE = "stage:"
REQUIRED = "???"
VARIABLE = re.compile(r"\$\{([\w-]+)\}")


class Job(Settings):
    name: str = Field("job", pattern=r"^\w[\w. -]*$", description="Its name in MLflow. Default: the file's.")
    description: str = Field("", description="What the job finds out.")
    hardware: str = Field("", description="What it needs to run on.")
    departures: str = Field("", description="Where it departs from the paper.")
    baseline: str | None = Field(None, description="The method or stage that the others are compared with.")
    max_contamination: float = Field(
        0.05, ge=0, le=1, description="Stop if more than this share of a training file is in a benchmark."
    )
    max_parallel: int = Field(8, ge=1, le=256, description="The most stages that run at once.")
    vars: dict[Name, Any] = Field(
        {}, description=f"Values used as ${{name}}. One that is {REQUIRED} must be given as an override."
    )
    stages: dict[Name, dict[str, Any]] = Field(min_length=1, description="The stages, by name.")


class _Overridden(str):
    """Text from an override. As a path it starts from the current folder, not the job file's."""


def shipped_jobs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("bmc_jobs"))).glob("*.yaml"))}


def load_job(source: JobSource, overrides: Overrides = ()) -> Job:
    """The job with its overrides applied, its vars filled in and its paths absolute."""
    written, folder = _read(source)
    Job.parse(written)
    for key, value in _override_items(overrides):
        _override(written, key, _each_text(value, _Overridden))
    variables = written.pop("vars", {})
    if missing := [f"{name}=..." for name, value in variables.items() if value == REQUIRED]:
        raise UserError(f"This job needs values: add {' '.join(missing)} to the command.")
    stages = _each_text(written["stages"], lambda text: _filled(text, variables))
    job = Job.parse({**written, "stages": stages})
    return map_inputs(job, lambda kind, value: _located(kind, value, folder))


def map_inputs(job: Job, change: Callable[[str, str], str]) -> Job:
    """The job with `change(kind, value)` in place of every file, data set or model that it names."""
    stages = copy.deepcopy(job.stages)
    for stage in stages.values():
        if not isinstance(stage.get("run"), str) or stage["run"] not in STAGES:
            continue
        markers: dict[str, Input] = load(STAGES[stage["run"]].settings).marked(Input)
        for values in [stage, *grids(stage)]:
            for name in markers.keys() & values.keys():
                kind, unless = markers[name].kind, markers[name].unless
                if unless and values.get(unless, stage.get(unless)):
                    continue

                def changed(text: str, kind: str = kind) -> str:
                    is_name = kind == "name_or_file" and not is_file_name(text)
                    return text if is_name or text.startswith(REFERENCE) else change(kind, text)

                values[name] = _each_text(values[name], changed)
    return job.model_copy(update={"stages": _each_text(stages, str)})


def grids(stage: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A sweep is one grid, or a list of them."""
    sweep = stage.get("sweep") or []
    found = sweep if isinstance(sweep, list) else [sweep]
    if not all(isinstance(grid, dict) for grid in found):
        raise UserError("A sweep gives settings their lists of values, as in `sweep: {delta: [1.5, 2.5]}`.")
    return found


def _read(source: JobSource) -> tuple[dict[str, Any], str]:
    if isinstance(source, Mapping):
        return _each_text(dict(source), str), os.getcwd()
    uri = storage.absolute(source)
    if not storage.exists(uri) or storage.is_folder(uri):
        shipped = shipped_jobs()
        if str(source) not in shipped:
            raise UserError(
                f"'{source}' is neither a job file nor a shipped job. {nearest(str(source), shipped)}"
            )
        uri = str(shipped[str(source)])
    with storage.reader(uri) as file:
        start = file.read(4 * job_yaml.MOST_CHARACTERS + 4)
    try:
        written = job_yaml.parse(start.decode("utf-8-sig"), str(source))
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text. Save the job as UTF-8.") from None
    if not isinstance(written, dict):
        raise UserError(f"{source} is not a job: it needs a `stages` mapping.")
    name = re.sub(r"[^\w. -]|^\W", "_", Path(uri).stem)
    # Copied value by value, so that overriding one use of an alias leaves the others alone.
    return {"name": name, **_each_text(written, str)}, storage.parent(uri)


def _override_items(overrides: Overrides) -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return list(overrides.items())
    if bad := [text for text in overrides if "=" not in text]:
        raise UserError(f"Write the override '{bad[0]}' as KEY=VALUE, such as train.lr=1e-6.")
    pairs = (text.split("=", 1) for text in overrides)
    return [(key, _override_value(key, text)) for key, text in pairs]


def _override_value(key: str, text: str) -> Any:
    if not text.strip():  # as an unset shell variable leaves it
        raise UserError(f"The override '{key}=' has no value. For the default, write {key}=null.")
    # Anything else is taken as it stands, so that a path may hold `#`, `*` or `: `.
    is_yaml = text[0] in "[{\"'" or re.fullmatch(r"[-+]?[\w.][\w.+-]*", text)
    return job_yaml.parse(text, f"the value of {key}") if is_yaml else text


def _override(written: dict[str, Any], key: str, value: Any) -> None:
    head, *rest = key.removeprefix("stages.").removeprefix("vars.").split(".")
    variables, stages = written.setdefault("vars", {}), written["stages"]
    own = Job.model_fields.keys() - {"vars", "stages"}
    if not rest:
        if head not in variables and head not in own:
            dotted = [f"{name}.{head}" for name, stage in stages.items() if _has_setting(stage, head)]
            advice = f"Did you mean '{dotted[0]}'?" if dotted else nearest(head, [*variables, *own])
            raise UserError(f"Unknown override '{key}'. {advice}")
        (variables if head in variables else written)[head] = value
        return
    if head not in stages:
        raise UserError(f"Unknown stage '{head}' in the override '{key}'. {nearest(head, stages)}")
    stage = stages[head]
    swept = rest[0] == "sweep" and len(rest) > 1
    if len(rest) == 1:  # one value in place of a swept setting
        for grid in grids(stage):
            grid.pop(rest[0], None)
    targets = (grids(stage) or [stage.setdefault("sweep", {})]) if swept else [stage]
    for target in targets:
        for part in rest[swept:-1]:
            target = target.setdefault(part, {})
            if not isinstance(target, dict):
                raise UserError(f"Cannot set '{key}': '{part}' is not a mapping.")
        target[rest[-1]] = value


def _has_setting(stage: Mapping[str, Any], name: str) -> bool:
    kind = STAGES.get(str(stage.get("run")))
    return kind is not None and name in load(kind.settings).model_fields


def _each_text(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(item, change) for item in value]
    if isinstance(value, Path):
        return change(str(value))
    return change(value) if isinstance(value, str) else value


def _filled(text: str, variables: Mapping[str, Any]) -> Any:
    def value(match: re.Match[str]) -> Any:
        if match[1] not in variables:
            raise UserError(f"Unknown var '{match[1]}' in '{text}'. {nearest(match[1], variables)}")
        return variables[match[1]]

    first = VARIABLE.match(text)
    if first and first.end() == len(text):
        return copy.deepcopy(value(first))
    # The start of a path says where it is from.
    return (_Overridden if isinstance(value(first) if first else text, _Overridden) else str)(
        VARIABLE.sub(lambda match: str(value(match)), text)
    )


def _located(kind: str, value: str, folder: str) -> str:
    if not storage.is_local(value) or value.startswith(("/", "~", "file://")):
        return storage.absolute(value)
    base = os.getcwd() if isinstance(value, _Overridden) else folder
    path = storage.absolute(storage.join(base, value.removeprefix("./")))
    could_be_on_hub = kind in ("model", "data") and not value.startswith(".") and value.count("/") <= 1
    if kind == "data":
        could_be_on_hub &= "/" in value and not any(sources.suffixes(value)) and "*" not in value
    return value if could_be_on_hub and not storage.exists(path) else path
