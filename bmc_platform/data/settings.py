"""Settings for reading a data set and turning it into tokens."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from bmc_platform.errors import nearest
from bmc_platform.settings import Input, Settings

MAPPED_FIELDS = (
    *("prompt", "chosen", "rejected", "messages", "response", "solution", "answer"),
    *("system", "input", "history", "tools"),
)


class SourceSettings(Settings):
    data: Annotated[str, Input("data")] = Field(
        min_length=1,
        description="The data: a JSON, JSON lines, Parquet, CSV or TSV file, a folder or glob of them, "
        "a saved `datasets` folder, or a hub data set.",
    )
    split: str | None = Field(
        None,
        description="The split of a hub data set, a folder or a file with a `split` column. Default: train.",
    )
    subset: str | None = Field(None, description="The configuration of a hub data set that has several.")
    revision: str | None = Field(None, description="The branch, tag or commit of a hub data set.")
    columns: dict[str, str] = Field(
        default_factory=dict,
        description="Where each field is, when the names are not recognised: `chosen=feedback.corrected`. "
        f"A dot goes into a nested value and `a+b` joins two. Fields: {', '.join(MAPPED_FIELDS)}.",
    )
    exclude: Annotated[str | None, Input("file")] = Field(
        None, description="A file of row numbers, one a line, to set aside as benchmark questions."
    )
    max_rows: int | None = Field(None, ge=1, description="Read only the first rows.")

    @field_validator("columns")
    @classmethod
    def _fields_are_known(cls, columns: dict[str, str]) -> dict[str, str]:
        for name in columns:
            if name not in MAPPED_FIELDS:
                raise ValueError(
                    f"'{name}' is not a field; write FIELD=YOUR_COLUMN. {nearest(name, MAPPED_FIELDS)}"
                )
        if {"response", "solution"} <= columns.keys():
            raise ValueError("response and solution are two names for one field; map one of them")
        return columns


class TokenSettings(SourceSettings):
    model: Annotated[str, Input("model")] = Field(
        min_length=1, description="The model: a hub id, a folder or a run's output."
    )
    template: Annotated[str | None, Input("name_or_file")] = Field(
        None,
        description="The chat template: `instruction` for the paper's Instruction/Response template, "
        "or a Jinja file. Default: the model's own.",
    )
    max_length: int = Field(2048, ge=4, description="The most tokens in a prompt with one response.")
    truncate: bool = Field(
        False,
        description="Shorten overlong responses, keeping their end-of-turn token, instead of setting "
        "the row aside.",
    )


class InspectSettings(TokenSettings):
    pairs: Literal["stored", "original"] = Field(
        "stored", description="Which pairs of a bridged file to show: the bridged ones, or the originals."
    )
    samples: int = Field(3, ge=0, le=200, description="How many rows to show token by token.")
    dump: str | None = Field(None, description="Write every row here as JSON lines, as training sees it.")
    html: str | None = Field(None, description="Write the result here as one self-contained page.")
