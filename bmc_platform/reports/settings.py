"""The settings of `bmc compare` and `bmc report`."""

from typing import Annotated

from pydantic import Field, field_validator

from bmc_platform import storage
from bmc_platform.settings import Positional, Settings

TABLE_ENDINGS = (".md", ".csv", ".json")

Baseline = Annotated[
    str | None,
    Field(
        description="The row that the others are compared with: its name, its stage or its folder. "
        "Default: the job's baseline, else the first row."
    ),
]


class CompareSettings(Settings):
    """Compare models on benchmarks, with intervals and a paired test of each difference."""

    runs: Annotated[list[str], Positional()] = Field(
        min_length=1, description="Outputs of `bmc run`, `bmc eval` or `bmc versus`."
    )
    baseline: Baseline = None
    out: list[str] = Field(default_factory=list, description="Also write the table as .md, .csv or .json.")

    @field_validator("out")
    @classmethod
    def _are_tables(cls, files: list[str]) -> list[str]:
        for file in files:
            if not file.lower().endswith(TABLE_ENDINGS):
                raise ValueError(f"the ending of {file} must name a format: {', '.join(TABLE_ENDINGS)}")
            if storage.name(file).lower().endswith(storage.MANIFEST):
                raise ValueError(f"{file} is how a run's own record is named: choose another name")
        return files


class ReportSettings(Settings):
    """Write one self-contained HTML page about a run."""

    runs: Annotated[list[str], Positional()] = Field(
        min_length=1, description="Outputs of a job, or of single stages such as bridge, train and eval."
    )
    baseline: Baseline = None
    out: str | None = Field(None, description="The page to write. Default: report.html in the first run.")

    @field_validator("out")
    @classmethod
    def _is_a_page(cls, file: str | None) -> str | None:
        if file is not None and not file.lower().endswith((".html", ".htm")):
            raise ValueError(f"give a file that ends in .html, such as {storage.join(file, 'report.html')}")
        return file
