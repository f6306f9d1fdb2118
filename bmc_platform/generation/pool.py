"""The one way to generate over many rows: choose an engine, and stream what it writes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from bmc_platform import storage
from bmc_platform.generation import shards
from bmc_platform.generation.engine_choice import choose_engine
from bmc_platform.generation.requests import Arrivals, Request
from bmc_platform.generation.settings import GenerationSettings
from bmc_platform.progress import say
from bmc_platform.settings import ResourceSettings
from bmc_platform.stage import Placement, StageContext

if TYPE_CHECKING:
    from bmc_platform.generation.prompts import Prompts

LOCAL_ROWS_PER_SHARD = 16
LOCAL_OVERLAP = 8  # shards, which together are twice what the engine runs at once
ENDPOINT_ROWS_PER_SHARD = 64
SPARE_ENDPOINT_SHARDS = 5  # they wait their turn, so that no slot waits for Ray


@dataclass(frozen=True)
class Pool:
    uri: str  # where the requests wait
    rows_per_shard: int
    start: Callable[[str, list[shards.Span]], Arrivals]

    def generate(self, requests: Iterable[Request]) -> Arrivals:
        """Completions as they finish. After a worker has died, a row may come twice or not at all."""
        try:
            yield from self.start(self.uri, shards.write(self.uri, requests, self.rows_per_shard))
        finally:
            storage.remove(self.uri)


def connect(model: str, settings: GenerationSettings, context: StageContext, *, copies: bool) -> Pool:
    """Check the model, then start or reach Ray. `copies` says that answers mostly repeat their prompts."""
    uri = storage.join(context.work, "requests.jsonl")
    if settings.endpoint:
        from bmc_platform.generation.endpoint import probe

        temperature = probe(model, settings)
        context.place(ResourceSettings(workers=1, min_workers=0, gpus=0, cpus=1))
        return Pool(uri, ENDPOINT_ROWS_PER_SHARD, partial(_on_endpoint, model, settings, temperature))

    from bmc_platform.generation.prompts import Prompts

    prompts = Prompts(model, settings)
    # A pool starts with one worker, and grows as the cluster does.
    placed = context.place(settings.model_copy(update={"min_workers": settings.min_workers or 1}))
    if choose_engine(settings.engine, settings.vllm_options, placed.gpus) == "vllm":
        from bmc_platform.generation import vllm_pool

        source, revision = vllm_pool.model_source(model, context.work)
        config = vllm_pool.processor_config(source, revision, prompts.context, settings, placed, copies)
        return Pool(
            uri, vllm_pool.ROWS_PER_BATCH, partial(vllm_pool.start, vllm_pool.processor(config), prompts)
        )
    if placed.gpus and settings.engine == "auto":
        say("vLLM is not installed, so transformers generates, which is slower. bmc-platform[gpu] adds it.")
    return Pool(uri, LOCAL_ROWS_PER_SHARD, partial(_on_transformers, model, prompts, placed))


def _on_transformers(
    model: str, prompts: "Prompts", placed: Placement, uri: str, spans: list[shards.Span]
) -> Arrivals:
    from bmc_platform.generation import streaming
    from bmc_platform.generation.local import LocalWriter

    most = min(placed.workers, len(spans))
    return streaming.through_writers(
        uri,
        spans,
        partial(LocalWriter, model, prompts, placed.cpus),
        pool=(min(placed.min_workers or 1, most), most),
        overlap=LOCAL_OVERLAP,
        **placed.actor_options(),
    )


def _on_endpoint(
    model: str, settings: GenerationSettings, temperature: float | None, uri: str, spans: list[shards.Span]
) -> Arrivals:
    import ray

    from bmc_platform.generation import streaming
    from bmc_platform.generation.endpoint import EndpointWriter

    return streaming.through_writers(
        uri,
        spans,
        partial(EndpointWriter, model, settings, temperature),
        pool=(1, 1),
        overlap=settings.concurrency // ENDPOINT_ROWS_PER_SHARD + SPARE_ENDPOINT_SHARDS,
        # It only waits on the network, and it runs where the URL has just been seen to work.
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
