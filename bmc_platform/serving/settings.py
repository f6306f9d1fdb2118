"""The settings of `bmc serve`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bmc_platform.settings import Input, KeyVariable, ResourceSettings, Settings


class ReplicaSettings(Settings):
    """How each served model runs."""

    template: Annotated[str | None, Input("name_or_file")] = Field(
        None, description="The chat template: 'instruction' or a Jinja file. Default: the model's own."
    )
    context_length: int | None = Field(
        None, ge=16, description="The most tokens of prompt and answer. Default: the model's, up to 32,768."
    )
    precision: Literal["fp32", "bf16"] | None = Field(
        None, description="The type to compute in. Default: bf16 on GPUs, fp32 on CPUs."
    )
    engine: Literal["auto", "vllm", "transformers"] = Field(
        "auto",
        description="What runs the models. auto: vLLM where there is a GPU and vLLM, else transformers.",
    )
    vllm_options: dict[str, str | int | float | bool] = Field(
        default_factory=dict, description="More of vLLM's engine arguments, such as quantization=fp8."
    )
    idle_seconds: float = Field(
        300, gt=0, description="How long a worker is idle before it is released, down to min_workers (0)."
    )


class ServeSettings(ResourceSettings, ReplicaSettings):
    model: list[str] = Field(
        min_length=1, description="A hub id, a folder or a run's output. Repeat it to serve several."
    )
    name: list[str] = Field(
        default_factory=list, description="What clients call each model. Default: the model as it is given."
    )
    host: str = Field(
        "127.0.0.1", min_length=1, description="The address to listen on. Any but loopback needs an API key."
    )
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on. 0 takes a free one.")
    api_key_env: KeyVariable = Field(
        "BMC_API_KEY", description="The environment variable that holds the key that clients must send."
    )

    @model_validator(mode="after")
    def _each_model_has_its_own_name(self) -> Self:
        if self.name and (len(self.name) != len(self.model) or not all(self.name)):
            raise ValueError("give one name for each model, or none")
        if len(self.named_models()) != len(self.model):
            raise ValueError("two models have the same name: give each its own with name")
        return self

    def named_models(self) -> dict[str, str]:
        return dict(zip(self.name or self.model, self.model, strict=True))
