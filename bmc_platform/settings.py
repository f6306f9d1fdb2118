"""What every command's settings share.

A setting is one documented pydantic field, which gives the flag, the job key and the reference page.
Markers inside `Annotated` tell the pipeline how to treat it:

    data: Annotated[str, Input("data")] = Field(description="The preference file.")
    concurrency: Annotated[int, Runtime()] = Field(32, ge=1, description="Requests in flight.")
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar, get_origin
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from bmc_platform.errors import UserError, nearest

Marker = TypeVar("Marker")


@dataclass(frozen=True)
class Runtime:
    """The setting changes how a stage runs and not its result, so it is left out of the stage's key."""


@dataclass(frozen=True)
class Positional:
    """The setting is a positional argument on the command line."""


@dataclass(frozen=True)
class Secret:
    """The setting names an environment variable whose value workers need."""


@dataclass(frozen=True)
class Input:
    """The setting (a string or a list of them) names something whose content is part of the key.

    data: a file, folder, glob or hub data set. model: a hub id, folder or run. file: a file or folder.
    name_or_file: a file if it holds a slash or a dot, else a built-in name.
    When the setting called `unless` is given, the value is only a name that a server knows.
    """

    kind: Literal["data", "model", "file", "name_or_file"]
    unless: str | None = None


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError("a URL is recorded, so it cannot hold credentials or a query; use the environment")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("expected a URL such as http://localhost:8000/v1")
    return url.rstrip("/")


def _check_variable(name: str) -> str:
    if not (name.isidentifier() and name.isupper()):
        raise ValueError("give the upper-case name of an environment variable, never the key itself")
    return name


Url = Annotated[str, AfterValidator(_check_url)]
KeyVariable = Annotated[str, AfterValidator(_check_variable), Runtime(), Secret()]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,
        hide_input_in_errors=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], *, as_flags: bool = False) -> Self:
        """Validate `values`, and turn what is wrong with them into one message."""
        lists = {name for name, field in cls.model_fields.items() if get_origin(field.annotation) is list}
        # One value stands for a list of one.
        values = {
            key: [value] if key in lists and isinstance(value, str) else value
            for key, value in values.items()
        }
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = error.errors()
            # A misspelt key also leaves the intended one missing; the misspelling is the cause.
            unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
            sentences = (_explain(cls, problem, as_flags) for problem in unknown or problems)
            raise UserError(" ".join(dict.fromkeys(sentences))) from None

    @classmethod
    def named_fields(cls) -> dict[str, FieldInfo]:
        """The fields, under the names that users write."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def marked(cls, marker: type[Marker]) -> dict[str, Marker]:
        """The fields that carry this kind of marker."""
        return {
            name: item
            for name, field in cls.model_fields.items()
            for item in field.metadata
            if isinstance(item, marker)
        }

    def result_settings(self) -> dict[str, Any]:
        """The settings that change the result. Override it to leave out those that a choice makes idle."""
        return self.model_dump(mode="json", exclude=set(self.marked(Runtime)))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _explain(settings: type[Settings], problem: Mapping[str, Any], as_flags: bool) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    reason += "" if reason.endswith((".", "?")) else "."
    if not problem["loc"]:
        return reason
    key = str(problem["loc"][0])
    name = flag(key) if as_flags else f"'{key}'"
    if problem["type"] == "extra_forbidden":
        return f"Unknown setting {name}. {nearest(key, settings.named_fields())}"
    if problem["type"] == "missing":
        return f"{name} is required."
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        reason = "It must be text, so put it in quotes."
    return f"Bad value for {name}: {reason}"


class ResourceSettings(Settings):
    """What a stage asks of the cluster."""

    workers: Annotated[int | None, Runtime()] = Field(
        None, ge=1, description="The most workers. Default: one for each GPU of a node, or one on CPUs."
    )
    min_workers: Annotated[int | None, Runtime()] = Field(
        None, ge=0, description="The fewest workers to run with."
    )
    gpus: Annotated[int | None, Runtime()] = Field(
        None, ge=0, description="GPUs for each worker. Default: 1 where the cluster has or can add GPUs."
    )
    cpus: Annotated[int | None, Runtime()] = Field(
        None, ge=1, description="CPU cores for each worker. Default: an equal share of a node's."
    )
    accelerator: Annotated[str | None, Runtime()] = Field(
        None, description="The accelerator type as Ray names it, such as H100."
    )

    @model_validator(mode="after")
    def _least_is_within_most(self) -> Self:
        if self.workers and self.min_workers and self.min_workers > self.workers:
            raise ValueError("min_workers cannot be more than workers")
        return self
