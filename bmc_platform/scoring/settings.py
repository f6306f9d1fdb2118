"""The settings of `bmc eval`, `bmc versus` and `bmc screen`."""

from collections import Counter
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from bmc_platform.data.settings import SourceSettings
from bmc_platform.errors import nearest
from bmc_platform.settings import Input, KeyVariable, ResourceSettings, Runtime, Url
from evals import names

NAMES = ", ".join(names.BUILT_IN)


def _check_benchmarks(benchmarks: list[str]) -> list[str]:
    for name in filter(names.is_harness_task, benchmarks):
        if not names.is_file(name) and not names.harness_has(name.removeprefix(names.HARNESS_PREFIX)):
            raise ValueError(
                f"'{name}' is not a benchmark, an lm-eval task or a file's path. "
                + nearest(name.lower(), names.BUILT_IN)
            )
    return list(dict.fromkeys(benchmarks))


Benchmarks = Annotated[list[str], AfterValidator(_check_benchmarks), Input("name_or_file")]
DataDir = Annotated[
    str | None,
    Input("file"),
    Field(description="A folder with one folder of files for each benchmark. Default: download them once."),
]


class AskingSettings(ResourceSettings):
    """How models and judges are asked, whether we serve them or not."""

    endpoint: Url | None = Field(None, description="An OpenAI-compatible URL that serves the model.")
    api_key_env: KeyVariable = Field(
        "OPENAI_API_KEY", description="The environment variable that holds the endpoint's API key."
    )
    template: Annotated[str | None, Input("name_or_file")] = Field(
        None, description="The chat template: 'instruction' or a Jinja file. Default: the model's own."
    )
    max_tokens: int | None = Field(
        None, ge=1, description="The most tokens of an answer. Default: what the protocol says."
    )
    limit: int | None = Field(None, ge=1, description="Score only the first N items. The result says so.")
    seed: int = Field(0, ge=0, lt=2**30, description="Seeds sampling, and the order shown to a judge.")
    judge_endpoint: Url | None = Field(None, description="An OpenAI-compatible URL that serves the judge.")
    judge_api_key_env: KeyVariable = Field(
        "OPENAI_API_KEY", description="The environment variable that holds the judge's API key."
    )
    judge_max_tokens: int = Field(4096, ge=1, description="The most tokens of a written judgment.")
    concurrency: Annotated[int | None, Runtime()] = Field(
        None,
        ge=1,
        le=1000,
        description="Requests in flight. Default: 64, or 256 for each GPU replica of ours.",
    )
    requests_per_minute: Annotated[float | None, Runtime()] = Field(
        None, gt=0, description="The most requests a minute to each endpoint."
    )
    timeout: Annotated[float | None, Runtime()] = Field(
        None, gt=0, description="Seconds to wait for one answer. Default: 600, or 3,600 for a model we serve."
    )

    @model_validator(mode="after")
    def _template_is_ours_to_set(self) -> Self:
        if self.template and self.endpoint:
            raise ValueError("an endpoint applies its own chat template: leave out template, or endpoint")
        return self


class EvalSettings(AskingSettings):
    """Score a model, or its saved responses, on benchmarks."""

    benchmark: Benchmarks = Field(
        min_length=1, description=f"{NAMES}, any lm-eval task, or a file of questions and answers."
    )
    model: Annotated[str | None, Input("model", unless="endpoint")] = Field(
        None, description="A hub id, a folder or a run's output. With an endpoint, the name that it knows."
    )
    responses: Annotated[str | None, Input("file")] = Field(
        None, description="Score these in place of a model: a file with the columns `index` and `response`."
    )
    data_dir: DataDir = None
    columns: dict[str, str] = Field(
        default_factory=dict, description="For your own file: its column for `prompt` and for `answer`."
    )
    judge: Annotated[str | None, Input("model", unless="judge_endpoint")] = Field(
        None, description="The judge of alpacaeval2 and arenahard, named as a model is."
    )
    judge_prompt: Annotated[str | None, Input("name_or_file")] = Field(
        None, description="For arenahard: a local judge_config.yaml, or 'own' for the prompt of versus."
    )
    fewshot: int | None = Field(
        None, ge=0, description="Examples in the prompt of one of lm-eval's tasks. Default: the task's own."
    )
    chat: bool = Field(False, description="Put the prompts of lm-eval's tasks in the chat template.")
    tokenizer: Annotated[str | None, Input("model")] = Field(
        None, description="The endpoint's tokenizer, for lm-eval's tasks. Default: the model's name."
    )

    @model_validator(mode="after")
    def _one_source_of_answers(self) -> Self:
        if bool(self.model) == bool(self.responses):
            raise ValueError("give either a model to evaluate or a file of its responses")
        if self.responses:
            if len(self.benchmark) > 1 or names.is_harness_task(self.benchmark[0]):
                raise ValueError(
                    "a file of responses answers one benchmark: a built-in one, or your own file"
                )
            if idle := self._given("endpoint", "template", "max_tokens"):
                raise ValueError(f"{idle} has no effect on saved responses: leave it out")
        return self

    @model_validator(mode="after")
    def _benchmarks_have_what_they_need(self) -> Self:
        label, count = Counter(map(names.label, self.benchmark)).most_common(1)[0]
        if count > 1:
            raise ValueError(f"two benchmarks would both be named '{label}': rename the file")
        judged = [name for name in self.benchmark if name in names.JUDGED]
        if judged and not self.judge:
            raise ValueError(f"{judged[0]} needs a judge: give --judge, and --judge-endpoint if it is hosted")
        if not judged and (idle := self._given("judge", "judge_endpoint")):
            raise ValueError(f"{idle} is only for {' and '.join(names.JUDGED)}: leave it out")
        if self.judge_prompt and "arenahard" not in judged:
            raise ValueError("judge_prompt is only for arenahard: leave it out")
        if self.columns and not any(map(names.is_question_file, self.benchmark)):
            raise ValueError("columns is only for your own file of questions: leave it out")
        idle = self._given("fewshot", "chat", "tokenizer")
        if idle and not any(map(names.is_harness_task, self.benchmark)):
            raise ValueError(f"{idle} is only for lm-eval's own tasks: leave it out")
        return self

    def _given(self, *fields: str) -> str | None:
        return next((name for name in fields if getattr(self, name)), None)

    def result_settings(self) -> dict[str, Any]:
        idle = () if "arenahard" in self.benchmark else ("judge_max_tokens",)
        return {name: value for name, value in super().result_settings().items() if name not in idle}


class VersusSettings(AskingSettings, SourceSettings):
    """Let a judge compare two models on your own prompts, in both orders."""

    model: Annotated[str, Input("model", unless="endpoint")] = Field(
        description="The model whose win rate is given. With an endpoint, the name that it knows."
    )
    baseline: Annotated[str, Input("model", unless="baseline_endpoint")] = Field(
        description="The model to beat, named in the same way."
    )
    baseline_endpoint: Url | None = Field(
        None, description="An OpenAI-compatible URL that serves the baseline."
    )
    baseline_api_key_env: KeyVariable = Field(
        "OPENAI_API_KEY", description="The environment variable that holds the baseline's API key."
    )
    judge: Annotated[str, Input("model", unless="judge_endpoint")] = Field(
        description="The judge, named in the same way."
    )


class ScreenSettings(SourceSettings):
    """List the training rows whose prompt is in a benchmark."""

    benchmark: Benchmarks = Field(min_length=1, description="The benchmarks that will be scored.")
    data_dir: DataDir = None
    max_share: float = Field(
        0.05, ge=0, le=1, description="Stop if more than this share of the rows is in a benchmark."
    )
    benchmark_columns: dict[str, str] = Field(
        default_factory=dict, description="For a benchmark that is your own file: its column for `prompt`."
    )
