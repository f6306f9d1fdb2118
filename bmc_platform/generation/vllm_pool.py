"""Generation by an autoscaling pool of vLLM actors, through `ray.data.llm`.

We render and decode the text ourselves, so that vLLM sees the very token ids that training does.
"""

import json
from functools import partial
from typing import Any

from ray.data import ActorPoolStrategy
from ray.data.block import Block, BlockAccessor
from ray.data.llm import Processor, build_processor, vLLMEngineProcessorConfig

from bmc_platform import models, storage
from bmc_platform.generation import shards, streaming
from bmc_platform.generation.prompts import Prompts
from bmc_platform.generation.requests import Arrivals, Completion
from bmc_platform.generation.settings import GenerationSettings
from bmc_platform.stage import Placement

# A batch is saved when its slowest row ends, so batches are small, and many overlap to fill the engine.
ROWS_PER_BATCH = 32
OVERLAPPING_BATCHES = 24
NGRAM_DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 8,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 4,
}
ERROR = "__inference_error__"  # Ray's column: a row that has it set passes the engine by
Row = dict[str, Any]


def model_source(model: str, work: str) -> tuple[str, str | None]:
    """A name under which every node's vLLM finds the weights, and the hub revision if there is one."""
    if models.is_hub_id(model):
        if models.fetch(model, weights=False).parent.name == "snapshots":
            repository, _, revision = model.partition("@")
            return repository, revision or None
    elif storage.exists(storage.join(folder := models.folder_uri(model), models.CONFIG)):
        return folder, None
    # What remains is an adapter, which `fetch` merges into its base on this node alone.
    merged = storage.join(work, "merged-model")
    storage.upload(models.fetch(model), merged)
    return merged, None


def processor_config(
    source: str,
    revision: str | None,
    context: int,
    settings: GenerationSettings,
    placed: Placement,
    copies: bool,
) -> vLLMEngineProcessorConfig:
    engine: dict[str, Any] = {
        "max_model_len": context,
        "tensor_parallel_size": placed.gpus,
        "enable_prefix_caching": True,  # every request starts with the same instruction
        "generation_config": "vllm",  # or the model's own sampling defaults would apply unrecorded
        "seed": settings.seed,
    }
    if revision:
        engine |= {"revision": revision, "tokenizer_revision": revision}
    if copies:
        engine["speculative_config"] = dict(NGRAM_DRAFTS)
    return vLLMEngineProcessorConfig(
        model_source=source,
        engine_kwargs=engine | {name: _typed(value) for name, value in settings.vllm_options.items()},
        concurrency=(max(1, placed.min_workers or 1), placed.workers),
        accelerator_type=placed.accelerator,
        batch_size=ROWS_PER_BATCH,
        max_concurrent_batches=OVERLAPPING_BATCHES,
        should_continue_on_error=True,
        chat_template_stage=False,
        tokenize_stage=False,
        detokenize_stage=False,
    )


def _typed(value: object) -> object:
    """A flag gives every value as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def processor(config: vLLMEngineProcessorConfig) -> Processor:
    return build_processor(config, postprocess=_what_was_generated)


def _what_was_generated(row: Row) -> Row:
    return {name: row[name] for name in ("row", "prefix", "num_input_tokens", "generated_tokens")}


class Encode:
    """From a shard's position to its rows, as the engine takes them."""

    def __init__(self, uri: str, prompts: Prompts) -> None:
        self._uri, self._prompts = uri, prompts

    def __call__(self, span: shards.Span) -> list[Row]:
        rows = []
        for request in shards.read(self._uri, **span):
            asked = self._prompts.encode(request)
            # A row that passes the engine by has the same columns and types as the others.
            sampling = {
                "max_tokens": 1,
                "temperature": 0.0,
                "seed": 0,
                "stop_token_ids": self._prompts.stop_ids,
            }
            row = {"row": request.row, "prefix": request.prefix, "sampling_params": sampling}
            if isinstance(asked, Completion):
                row |= {"tokenized_prompt": [0], "fault": asked.fault, ERROR: asked.detail}
            else:
                sampling |= {
                    "max_tokens": asked.max_tokens,
                    "temperature": asked.temperature,
                    "seed": asked.seed,
                }
                row |= {"tokenized_prompt": list(asked.prompt_ids), "fault": "failed", ERROR: ""}
            rows.append(row)
        return rows


def start(engines: Processor, prompts: Prompts, uri: str, spans: list[shards.Span]) -> Arrivals:
    rows = streaming.of_spans(spans).flat_map(
        Encode, fn_constructor_args=(uri, prompts), compute=ActorPoolStrategy(size=1), num_cpus=0.25
    )
    return streaming.arrivals(engines(rows), partial(decode, prompts))


def decode(prompts: Prompts, block: Block) -> list[Completion]:
    return [
        Completion(int(row["row"]), fault=row["fault"], detail=row[ERROR])
        if row[ERROR]
        else prompts.decode(
            int(row["row"]),
            row["prefix"],
            int(row["num_input_tokens"]),
            list(map(int, row["generated_tokens"])),
        )
        for row in BlockAccessor.for_block(block).iter_rows(public_row_format=True)
    ]
