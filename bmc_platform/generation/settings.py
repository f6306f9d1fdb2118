"""How a stage reaches the model that writes for it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bmc_platform.settings import Input, KeyVariable, ResourceSettings, Runtime, Url


class GenerationSettings(ResourceSettings):
    endpoint: Url | None = Field(
        None, description="An OpenAI-compatible URL that serves the model. Default: we run the model."
    )
    api_key_env: KeyVariable = Field(
        "OPENAI_API_KEY", description="The environment variable that holds the endpoint's API key."
    )
    concurrency: Annotated[int, Runtime()] = Field(
        32, ge=1, le=1000, description="The most requests in flight to the endpoint."
    )
    requests_per_minute: Annotated[float | None, Runtime()] = Field(
        None, gt=0, description="The most requests a minute to the endpoint."
    )
    timeout: Annotated[float, Runtime()] = Field(
        300, gt=0, description="Seconds to wait for one answer from the endpoint."
    )
    attempts: Annotated[int, Runtime()] = Field(
        7, ge=1, le=100, description="How often a request to the endpoint is tried before its row has failed."
    )

    engine: Annotated[Literal["auto", "vllm", "transformers"], Runtime()] = Field(
        "auto",
        description="What runs the model. auto: vLLM where there is a GPU and vLLM, else transformers.",
    )
    template: Annotated[str | None, Input("name_or_file")] = Field(
        None, description="The chat template: 'instruction' or a Jinja file. Default: the model's own."
    )
    context_length: int | None = Field(
        None, ge=16, description="The most tokens of prompt and answer. Default: the model's, up to 32,768."
    )
    vllm_options: dict[str, str | int | float | bool] = Field(
        default_factory=dict, description="More of vLLM's engine arguments, such as quantization=fp8."
    )

    max_tokens: int | None = Field(
        None,
        ge=1,
        description="The most tokens of one answer. Default: about twice what the row should need, "
        "and 8,192 more for a model that reasons first.",
    )
    temperature: float | None = Field(
        None, ge=0, le=2, description="Default: 0, or the server's own where it allows no other."
    )
    seed: int = Field(0, ge=0, lt=2**30, description="Seeds sampling and the choice of rows.")

    max_failed: Annotated[float, Runtime()] = Field(
        0.05, ge=0, le=1, description="Stop if more than this share of the rows, rounded up, gets no answer."
    )
    input_price: Annotated[float | None, Runtime()] = Field(
        None,
        ge=0,
        description="The price of a million prompt tokens, for the cost in dry runs and summaries.",
    )
    output_price: Annotated[float | None, Runtime()] = Field(
        None, ge=0, description="The price of a million generated tokens."
    )

    @model_validator(mode="after")
    def _every_choice_has_an_effect(self) -> Self:
        if self.endpoint:
            idle = self._changed("engine", "template", "context_length", "vllm_options", "accelerator")
            idle += ["gpus"] * bool(self.gpus) + ["cpus"] * ((self.cpus or 1) > 1)
            idle += ["workers"] * ((self.workers or 1) > 1)
            if idle:
                raise ValueError(f"{idle[0]} is for a model that we run: leave it out, or endpoint")
        elif idle := self._changed("concurrency", "requests_per_minute", "timeout", "attempts"):
            raise ValueError(f"{idle[0]} is for an endpoint: leave it out, or give endpoint")
        if self.engine == "transformers" and self.vllm_options:
            raise ValueError("vllm_options is for the vllm engine: leave it out, or engine")
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("a cost needs both input_price and output_price")
        return self

    def _changed(self, *names: str) -> list[str]:
        fields = type(self).model_fields
        return [
            name
            for name in names
            if getattr(self, name) != fields[name].get_default(call_default_factory=True)
        ]

    def cost(self, prompt_tokens: int, completion_tokens: int) -> float | None:
        if self.input_price is None or self.output_price is None:
            return None
        return (prompt_tokens * self.input_price + completion_tokens * self.output_price) / 1e6
