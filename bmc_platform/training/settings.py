"""Settings of `bmc train`, `bmc sft` and `bmc export`."""

import re
from dataclasses import asdict, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from bmc_platform.data.settings import TokenSettings
from bmc_platform.errors import UserError
from bmc_platform.settings import Input, Positional, ResourceSettings, Runtime, Settings
from bmc_platform.training.methods import METHODS, LossConfig, canonical_name, parse_method

Precision = Literal["fp32", "bf16"]
ExportPrecision = Annotated[
    Precision,
    Field(
        description="The type of the exported weights. bf16 is half the size, and rounds small updates away."
    ),
]
LOSS_FIELDS = {field.name for field in fields(LossConfig)}
DEFAULT = LossConfig()
LORA_LR_FACTOR = 10


class LoopSettings(TokenSettings, ResourceSettings):
    """What preference training and supervised fine-tuning share."""

    lr: float | None = Field(None, gt=0, description="The peak learning rate.")
    batch_size: int | None = Field(
        None,
        ge=1,
        description="Examples in a step, over all workers. Default: 128, or fewer so as to give 20 steps.",
    )
    epochs: int | None = Field(
        None, ge=1, description="Passes over the data. Default: one, or as many as max_steps takes."
    )
    max_steps: int | None = Field(None, ge=1, description="End after this many steps, schedule included.")
    schedule: Literal["cosine", "linear", "constant"] = Field(
        "cosine", description="How the learning rate falls after the warm-up."
    )
    warmup: float = Field(0.1, ge=0, le=1, description="The share of the steps in which the rate rises.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay, on matrices only.")
    max_grad_norm: float = Field(1.0, ge=0, description="Clip the gradient to this norm. 0 does not clip.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the order of the data and LoRA's first weights.")
    shuffle: bool = Field(True, description="Shuffle the data in each epoch.")
    lora_rank: int = Field(
        0, ge=0, description="Train LoRA adapters of this rank on every linear layer. 0 trains all weights."
    )
    lora_alpha: int | None = Field(None, ge=1, description="LoRA's scale. Default: twice the rank.")
    precision: Precision | None = Field(
        None,
        description="The compute type. Trained weights and optimiser state are always float32. "
        "Default: bf16 where the hardware has it.",
    )
    export_precision: ExportPrecision = "fp32"
    validation_data: Annotated[str | None, Input("data")] = Field(
        None, min_length=1, description="Separate validation data, with the same columns as the data."
    )
    validation_split: str | None = Field(
        None, description="The split to validate on: of validation_data if that is given, else of the data."
    )
    validation_share: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="The share of the rows to hold out. Default: none in a run of under 1,000 rows, "
        "else 2% and at most 500 rows.",
    )
    validate_every: Annotated[int | None, Runtime()] = Field(
        None, ge=1, description="Steps between validations. Default: five times in a run."
    )
    checkpoint_every: Annotated[int | None, Runtime()] = Field(
        None, ge=1, description="Steps between checkpoints. Default: one every 10 minutes."
    )
    keep_checkpoints: Annotated[int, Runtime()] = Field(
        2, ge=1, description="How many of the newest checkpoints to keep."
    )
    token_budget: Annotated[int | None, Runtime()] = Field(
        None, ge=1, description="Tokens in a micro-batch. Default: chosen from the free memory."
    )
    recompute: Annotated[bool | None, Runtime()] = Field(
        None, description="Recompute activations. Default: in as few layers as memory allows."
    )
    compile: Annotated[bool | None, Runtime()] = Field(
        None,
        description="Compile the layers, in bf16 on GPUs and fp32 on CPUs. "
        "Default: if the run is long enough to gain.",
    )

    @model_validator(mode="after")
    def _choices_agree(self) -> Self:
        if self.lora_alpha and not self.lora_rank:
            raise ValueError("lora_alpha needs lora_rank; give both or neither")
        if self.validation_share and (self.validation_data or self.validation_split):
            raise ValueError("give either validation_share or separate validation data, not both")
        if self.gpus and self.gpus > 1:
            raise ValueError("a training worker uses one GPU; for more GPUs, ask for more workers")
        return self

    def _usual_lr(self) -> float:
        return 2e-5

    def peak_lr(self) -> float:
        return self.lr or float(f"{self._usual_lr() * (LORA_LR_FACTOR if self.lora_rank else 1):g}")

    def lora_scale(self) -> int:
        return self.lora_alpha or 2 * self.lora_rank

    def result_settings(self) -> dict[str, Any]:
        return super().result_settings() | {"lr": self.peak_lr(), "lora_alpha": self.lora_scale() or None}


class SftSettings(LoopSettings):
    lr: float | None = Field(
        None, gt=0, description="The peak learning rate. Default: 2e-5, or 2e-4 with LoRA."
    )


class TrainSettings(LoopSettings):
    lr: float | None = Field(
        None, gt=0, description="The peak learning rate. Default: 5e-7, or 5e-6 with LoRA."
    )
    method: str = Field("dpo-bmc", description=f"One of {', '.join(METHODS)}.")
    reference: Annotated[str | None, Input("model")] = Field(
        None, min_length=1, description="The reference model. Default: the model as it is before training."
    )
    beta: float | None = Field(
        None, gt=0, description="β of DPO, R-DPO and SimPO. Default: 0.05, or 2 for SimPO."
    )
    delta: float = Field(DEFAULT.delta, ge=0, description="δ: a token's weight is at most 1 + δ.")
    tau: float = Field(DEFAULT.tau, gt=0, description="τ of IPO.")
    alpha: float = Field(DEFAULT.alpha, ge=0, description="α, R-DPO's length penalty.")
    gamma: float = Field(DEFAULT.gamma, ge=0, description="γ, SimPO's target margin.")
    kappa: float = Field(DEFAULT.kappa, ge=0, description="κ, the weight of ORPO's odds ratio.")
    figa_a: float = Field(DEFAULT.figa_a, ge=0, description="FIGA's weight on the winner's diff.")
    figa_b: float = Field(DEFAULT.figa_b, ge=0, description="FIGA's weight on the loser's diff.")
    nll_weight: float = Field(0.0, ge=0, description="The weight of an added mean NLL of the winner.")
    reference_weighting: Literal["policy", "reference"] = Field(
        DEFAULT.reference_weighting,
        description="Whose probabilities weight the reference's term: the policy's, as in the paper's "
        "formula, or the reference's own, as in the authors' released code.",
    )
    distance_split: str | None = Field(
        None, description="I/N: train on the I-th of N equal parts by edit distance, the closest being 1."
    )
    token_samples: int | None = Field(
        None,
        ge=0,
        le=1024,
        description="Pairs to score token by token at the end, for reports. Default: up to 64 held-out "
        "pairs, or else one training pair in 32, from 4 to 64.",
    )

    @field_validator("method")
    @classmethod
    def _method_is_known(cls, name: str) -> str:
        try:
            return canonical_name(name)
        except UserError as error:
            raise ValueError(str(error)) from None

    @field_validator("distance_split")
    @classmethod
    def _split_is_a_fraction(cls, text: str | None) -> str | None:
        if text is None:
            return None
        found = re.fullmatch(r"(\d+)/(\d+)", text)
        if not (found and 1 <= int(found[1]) <= int(found[2])):
            raise ValueError("expected I/N with I from 1 to N, such as 2/6")
        return f"{int(found[1])}/{int(found[2])}"

    def _usual_lr(self) -> float:
        return 5e-7

    def distance_part(self) -> tuple[int, int] | None:
        if not self.distance_split:
            return None
        index, count = self.distance_split.split("/")
        return int(index), int(count)

    def idle(self) -> set[str]:
        """The settings that this method does not use. A sweep may pass them to every method alike."""
        method = parse_method(self.method)
        return (LOSS_FIELDS - set(method.settings)) | (set() if method.needs_reference else {"reference"})

    def loss_config(self) -> LossConfig:
        given = self.model_dump(include=LOSS_FIELDS - self.idle(), exclude_none=True)
        return replace(parse_method(self.method).defaults, **given)

    def result_settings(self) -> dict[str, Any]:
        values = super().result_settings() | asdict(self.loss_config())
        return {name: value for name, value in values.items() if name not in self.idle()}


class ExportSettings(Settings):
    checkpoint: Annotated[str, Positional(), Input("file")] = Field(
        min_length=1, description="A folder under a run's checkpoints/, or a run's output for its newest one."
    )
    export_precision: ExportPrecision = "fp32"
