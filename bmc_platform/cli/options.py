"""The settings that belong to the command line and not to a stage."""

from typing import Annotated

from pydantic import Field

from bmc_platform.cli.commands import Command
from bmc_platform.pipeline.stages import Kind, load
from bmc_platform.settings import Positional, Settings


class Printing(Settings):
    as_json: bool = Field(False, alias="json", description="Print the result as one JSON object.")


class ClusterOptions(Settings):
    address: str | None = Field(
        None, description="The Ray cluster to run on. Default: RAY_ADDRESS, or else a private local Ray."
    )


class RunOptions(ClusterOptions):
    cache: str | None = Field(
        None,
        description="Folder for what runs share, such as the reference pass. "
        "Default: .bmc-cache beside a stage's output, or inside a job's.",
    )
    dry_run: bool = Field(False, description="Check everything, say what would be done, and call nothing.")


class StageOptions(RunOptions):
    out: str = Field(min_length=1, description="Where to write the result: a path or a URI.")


class RunSettings(RunOptions):
    job: Annotated[str, Positional()] = Field(description="A job file, or the name of a shipped job.")
    overrides: Annotated[list[str], Positional()] = Field(
        [], description="KEY=VALUE, where KEY is one of the job's vars or STAGE.SETTING."
    )
    out: str | None = Field(None, description="The job's folder: a path or a URI. Default: runs/<job name>.")


class UiSettings(Settings):
    port: int = Field(5000, ge=1, le=65535, description="The loopback port to listen on.")
    browser: bool = Field(True, description="Open a browser, when run from a terminal.")


def groups(name: str, command: Command | Kind) -> list[type[Settings]]:
    """The settings that give a command its flags: its own first, and how to print last."""
    extra: list[type[Settings]] = [ClusterOptions] if name == "serve" else []
    return [load(command.settings), *([StageOptions] if isinstance(command, Kind) else extra), Printing]
