"""The one way to generate over many rows: choose an engine, and stream what it writes."""

from collections.abc import Callable, Generator, Iterable
from functools import partial

from bmc_platform import storage
from bmc_platform.generation import shards
from bmc_platform.generation.engine_choice import choose_engine
from bmc_platform.generation.requests import Completion, Request
from bmc_platform.generation.settings import GenerationSettings
from bmc_platform.progress import say
from bmc_platform.settings import ResourceSettings
from bmc_platform.stage import StageContext

Arrivals = Generator[list[Completion], None, None]
Generate = Callable[[Iterable[Request]], Arrivals]

LOCAL_ROWS_PER_SHARD = 16
LOCAL_OVERLAP = 8  # shards, which together are twice what the engine runs at once
ENDPOINT_ROWS_PER_SHARD = 64
MOST_ENDPOINT_OVERLAP = 64


def connect(model: str, settings: GenerationSettings, context: StageContext, *, copies: bool) -> Generate:
    """Check that the model can be reached, then start or reach Ray. Nothing is written yet.

    The function returned yields completions in any order, as they finish. After a worker has died,
    a row may come twice or not at all. `copies` says that answers mostly repeat their prompts.
    """
    uri = storage.join(context.work, "requests.jsonl")
    if settings.endpoint:
        return _endpoint(model, settings, context, uri)

    from bmc_platform.generation.prompts import Prompts

    prompts = Prompts(model, settings)
    # A pool starts with one worker, and grows as the cluster does.
    placed = context.place(settings.model_copy(update={"min_workers": settings.min_workers or 1}))
    engine = choose_engine(settings.engine, settings.vllm_options, placed.gpus)
    if placed.gpus and engine == "transformers" and settings.engine == "auto":
        say("vLLM is not installed, so transformers generates, which is slower. bmc-platform[gpu] adds it.")

    def with_vllm(requests: Iterable[Request]) -> Arrivals:
        from bmc_platform.generation import streaming, vllm_pool

        source, revision = vllm_pool.model_source(model, context.work)
        config = vllm_pool.processor_config(source, revision, prompts.context, settings, placed, copies)
        rows = vllm_pool.encoded(uri, shards.write(uri, requests, vllm_pool.ROWS_PER_BATCH), prompts)
        return streaming.arrivals(vllm_pool.processor(config)(rows), partial(vllm_pool.decode, prompts))

    def with_transformers(requests: Iterable[Request]) -> Arrivals:
        from bmc_platform.generation import streaming
        from bmc_platform.generation.local import LocalWriter

        spans = shards.write(uri, requests, LOCAL_ROWS_PER_SHARD)
        most = min(placed.workers, len(spans))
        dataset = streaming.through_writers(
            uri,
            spans,
            partial(LocalWriter, model, prompts, placed.cpus),
            pool=(min(placed.min_workers or 1, most), most),
            overlap=LOCAL_OVERLAP,
            **placed.actor_options(),
        )
        return streaming.arrivals(dataset)

    return with_vllm if engine == "vllm" else with_transformers


def _endpoint(model: str, settings: GenerationSettings, context: StageContext, uri: str) -> Generate:
    from bmc_platform.generation import endpoint

    temperature = endpoint.probe(model, settings)
    context.place(ResourceSettings(workers=1, min_workers=0, gpus=0, cpus=1))

    def generate(requests: Iterable[Request]) -> Arrivals:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from bmc_platform.generation import streaming

        # A request that hangs holds its shard open, so there are more shards than requests in flight.
        overlap = min(settings.concurrency + 2, MOST_ENDPOINT_OVERLAP)
        dataset = streaming.through_writers(
            uri,
            shards.write(uri, requests, ENDPOINT_ROWS_PER_SHARD),
            partial(endpoint.EndpointWriter, model, settings, temperature),
            pool=(1, 1),
            overlap=overlap,
            # It only waits on the network, and it runs where the URL has just been seen to work.
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            ),
        )
        return streaming.arrivals(dataset)

    return generate
