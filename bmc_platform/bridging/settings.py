"""The settings of `bmc bridge`, `bmc pairs` and `bmc weigh`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bmc_platform.data.settings import SourceSettings
from bmc_platform.generation.settings import GenerationSettings
from bmc_platform.settings import Input, Runtime

Gate = Literal[
    "cut_off", "empty", "unchanged", "refusal", "comment", "copied", "no_closer", "unrelated", "gold_answer"
]
Variant = Literal["improve-guided", "improve-unguided", "degrade-guided", "degrade-unguided"]
Task = Literal["auto", "qa", "math", "instruction"]


class AskingSettings(GenerationSettings, SourceSettings):
    """A stage that asks a model about each row of a file."""

    min_accepted: Annotated[float, Runtime()] = Field(
        0.25,
        ge=0,
        le=1,
        description="Stop, as early as it is clear, if a smaller share of answers is usable.",
    )


class BridgeSettings(AskingSettings):
    editor: Annotated[str, Input("model", unless="endpoint")] = Field(
        description="The model that edits: a hub id, a folder or a run's output, "
        "or the endpoint's name for it."
    )
    variant: Variant = Field(
        "improve-guided",
        description="improve edits the loser into a winner, and degrade the winner into a loser. "
        "guided shows the editor the other response.",
    )
    proportion: float = Field(
        1.0, ge=0, le=1, description="The share of pairs to bridge, chosen by seed. The rest stay original."
    )
    task: Task = Field(
        "auto",
        description="Which built-in instruction to use. auto: math for a row whose gold answer is a number "
        "or formula, qa for any other gold answer, and instruction for a row that has none.",
    )
    instruction: Annotated[str | None, Input("file")] = Field(
        None,
        description="A text file that replaces the whole request, with {prompt}, {chosen} and {rejected}.",
    )
    skip_gates: list[Gate] = Field(default_factory=list, description="The gates to switch off.")

    @model_validator(mode="after")
    def _one_instruction(self) -> Self:
        if self.instruction and self.task != "auto":
            raise ValueError("task chooses a built-in instruction: leave it out, or instruction")
        return self

    @property
    def improves(self) -> bool:
        return self.variant.startswith("improve")

    @property
    def guided(self) -> bool:
        return self.variant.endswith("-guided")


class PairsSettings(AskingSettings):
    model: Annotated[str, Input("model", unless="endpoint")] = Field(
        description="The model that writes the losers: usually the one to be trained."
    )
    loser: Literal["own", "continued"] = Field(
        "own",
        description="own: the model's answer to a question with a gold solution. "
        "continued: its continuation of the start of a pair's winner, for DPO-CW.",
    )
    prefix_share: float = Field(
        0.5, gt=0, lt=1, description="The share of the winner that a continued loser starts with."
    )
    keep_correct: bool = Field(
        False,
        description="Keep a row whose loser reaches the gold answer, and leave the verdict to the editor.",
    )
    max_tokens: int | None = Field(
        None,
        ge=1,
        description="The most tokens of one loser. Default: 1,024 or twice the winner's, whichever is more, "
        "and 8,192 more for a model that reasons first.",
    )

    @model_validator(mode="after")
    def _choices_suit_the_loser(self) -> Self:
        if self.loser == "continued" and self.endpoint:
            raise ValueError(
                "the chat API cannot continue a response: leave out endpoint, and we run the model ourselves"
            )
        if self.loser == "own" and self._changed("prefix_share"):
            raise ValueError("prefix_share is for loser=continued: leave it out")
        if self.loser == "continued" and self.keep_correct:
            raise ValueError(
                "keep_correct is for loser=own, as a continued file keeps every row: leave it out"
            )
        return self


class WeighSettings(AskingSettings):
    editor: Annotated[str, Input("model", unless="endpoint")] = Field(
        description="The model that marks the spans: a hub id, a folder or a run's output, "
        "or the endpoint's name for it."
    )
    instruction: Annotated[str | None, Input("file")] = Field(
        None,
        description="A text file that replaces the whole request, with {prompt}, {chosen} and {rejected}.",
    )
