"""The settings of the commands that reach a cluster from outside, and of `bmc doctor`."""

from typing import Annotated

from pydantic import Field

from bmc_platform.settings import KeyVariable, Positional, Settings, Url


class SubmitSettings(Settings):
    job: Annotated[str, Positional()] = Field(description="A job file, or the name of a shipped job.")
    overrides: Annotated[list[str], Positional()] = Field(
        [], description="KEY=VALUE, where KEY is one of the job's vars or STAGE.SETTING."
    )
    address: Url | None = Field(
        None, description="The cluster's dashboard, such as http://localhost:8265. Default: RAY_ADDRESS."
    )
    out: str = Field(
        min_length=1,
        description="The job's folder: a URI in object storage, or an absolute path on the cluster.",
    )
    cache: str | None = Field(None, description="Folder for what runs share. Default: inside the job's.")
    secret: list[KeyVariable] = Field(
        [], description="Another environment variable to pass on, besides those that the job names."
    )
    follow: bool = Field(False, description="Show the log until the job ends. Ctrl-C leaves it running.")
    dry_run: bool = Field(False, description="Check the job, say what would be sent, and call nothing.")


class DashboardSettings(Settings):
    address: Url | None = Field(
        None,
        description="The cluster's dashboard. Default: where this id was submitted, or else RAY_ADDRESS.",
    )


class JobIdSettings(DashboardSettings):
    id: Annotated[str, Positional()] = Field(
        pattern=r"^\w[\w.-]*$", description="The id that `bmc submit` or `ray job submit` printed."
    )


class LogsSettings(JobIdSettings):
    follow: bool = Field(False, description="Keep showing the log until the job ends.")


class DoctorSettings(Settings):
    address: str | None = Field(
        None,
        description="A cluster's dashboard URL, or on one of its nodes `auto`. "
        "Default: RAY_ADDRESS, or else a private local Ray.",
    )
    out: str = Field(".", min_length=1, description="A folder or URI that results will go into.")
    endpoint: list[Url] = Field([], description="An OpenAI-compatible endpoint to try.")
    api_key_env: KeyVariable = Field(
        "OPENAI_API_KEY", description="The environment variable that holds the endpoints' API key."
    )
    model: list[str] = Field([], description="A hub id or model folder to look for.")
