"""A served model on vLLM. `ray.serve.llm` places, starts and watches the engine; we give it token ids."""

import asyncio
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ray.serve.llm import LLMConfig
from ray.serve.llm.deployment import LLMServer
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from bmc_platform import models
from bmc_platform.errors import UserError
from bmc_platform.generation.engine_types import OnText, Request, Result, Score
from bmc_platform.serving.replica import ModelSpec, Replica
from bmc_platform.stage import Placement

DTYPES = {None: "auto", "fp32": "float32", "bf16": "bfloat16"}


def llm_config(source: str, spec: ModelSpec, placement: Placement, options: Mapping[str, Any]) -> LLMConfig:
    engine = {
        "dtype": DTYPES[spec.precision],
        "max_model_len": spec.context_length,
        "tensor_parallel_size": placement.gpus,
        "generation_config": "vllm",  # or the model's own sampling defaults would apply unasked
    }
    return LLMConfig(
        model_loading_config={"model_id": "served", "model_source": source},
        engine_kwargs=engine | dict(options),
        accelerator_type=placement.accelerator,
        # On one node, because the weights are on the disk of the node that fetched them.
        placement_group_config={"bundles": [{"GPU": 1}] * placement.gpus, "strategy": "STRICT_PACK"},
        deployment_config={"ray_actor_options": {"num_cpus": placement.cpus}},
        log_engine_metrics=False,
    )


def deployment_options(spec: ModelSpec, placement: Placement, options: Mapping[str, Any]) -> dict[str, Any]:
    return LLMServer.get_deployment_options(llm_config(spec.reference, spec, placement, options))


def sampling_params(request: Request, context_length: int, stop_ids: Sequence[int]) -> SamplingParams:
    return SamplingParams(
        max_tokens=max(1, min(request.max_tokens, context_length - len(request.prompt_ids))),
        temperature=request.temperature if request.top_p else 0,  # vLLM refuses an empty nucleus
        top_p=request.top_p or 1,
        seed=None if request.seed is None else request.seed % 2**63,  # to vLLM, -1 means none
        stop=list(request.stop),
        stop_token_ids=list(stop_ids),
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        logit_bias=dict(request.logit_bias) or None,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        output_kind=RequestOutputKind.DELTA,
    )


def _scores(tokens: Iterable[int], tables: Any, alternatives: int | None) -> list[Score]:
    if alternatives is None:
        return []
    scores = []
    for token, table in zip(tokens, tables, strict=True):
        if table is not None:  # the prompt's first token has none
            ranked = sorted(((id_, entry.logprob) for id_, entry in table.items()), key=lambda top: -top[1])
            scores.append(Score(token, table[token].logprob, ranked[:alternatives]))
    return scores


async def collect(outputs: Any, request: Request, on_text: OnText | None) -> Result:
    """Add up vLLM's stream of outputs."""
    texts, result = [], Result("", "length", len(request.prompt_ids))
    async for output in outputs:
        if output.prompt_logprobs and not result.prompt_logprobs:
            result.prompt_logprobs.extend(
                _scores(request.prompt_ids, output.prompt_logprobs, request.prompt_logprobs)
            )
        if not request.max_tokens:
            continue  # vLLM always writes one token, even when only the prompt's scores are wanted
        part = output.outputs[0]
        scores = _scores(part.token_ids, part.logprobs or [], request.logprobs)
        texts.append(part.text)
        result.token_ids.extend(part.token_ids)
        result.logprobs.extend(scores)
        if on_text:
            on_text(part.text, scores)
        if part.finish_reason == "stop":
            result = replace(result, finish_reason="stop")
        elif part.finish_reason not in (None, "length"):
            return replace(result, finish_reason="error", error=f"vLLM ended with '{part.finish_reason}'.")
    return replace(result, text="".join(texts))


class VllmReplica(Replica):
    async def __init__(  # type: ignore[misc]
        self, spec: ModelSpec, placement: Placement, options: Mapping[str, Any]
    ) -> None:
        super().__init__(spec)
        folder = await asyncio.to_thread(models.fetch, spec.reference)
        spec = replace(spec, context_length=self.prompter.context_length)
        try:
            self._server = LLMServer.sync_init(llm_config(str(folder), spec, placement, options))
            await self._server.start()
        except Exception as error:
            raise UserError(f"vLLM does not start ({type(error).__name__}: {error})") from error

    async def generate(self, request: Request, on_text: OnText | None = None) -> Result:
        if (length := len(request.prompt_ids)) >= self.prompter.context_length:
            why = "vLLM cannot score a prompt that fills the context. Shorten it by a token."
            return Result("", "too_long", length, error=why)
        params = sampling_params(request, self.prompter.context_length, self.prompter.stop_ids)
        prompt = {"prompt_token_ids": list(request.prompt_ids)}
        outputs = self._server.engine._engine_client.generate(prompt, params, uuid.uuid4().hex)
        return await collect(outputs, request, on_text)

    async def check_health(self) -> None:
        await self._server.check_health()

    async def __del__(self) -> None:
        if server := getattr(self, "_server", None):
            await server.__del__()
