"""Our vLLM settings against the real package. `make check-vllm` installs it and runs these."""

import asyncio
from importlib.util import find_spec

import pytest

from bmc_platform.generation.requests import Completion
from bmc_platform.generation.settings import GenerationSettings
from bmc_platform.stage import Placement
from tests.generation.test_local import asking, generated

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: run make check-vllm")
POOL = Placement(workers=8, min_workers=1, cpus=4, gpus=2, accelerator="H100")


def config_for(model, placed=POOL, revision=None, **values):
    from bmc_platform.generation import vllm_pool

    return vllm_pool.processor_config(str(model), revision, 128, GenerationSettings(**values), placed, True)


def checked(config):
    """What vLLM makes of the arguments that Ray hands it, as far as it goes without a GPU."""
    from vllm import AsyncEngineArgs
    from vllm.config import ParallelConfig

    ours = {name: value for name, value in config.engine_kwargs.items() if name != "task_type"}
    arguments = AsyncEngineArgs(model=config.model_source, **ours)
    model = arguments.create_model_config()
    return arguments, model, arguments.create_speculative_config(model, ParallelConfig())


def test_vllm_accepts_every_engine_setting(tiny_model):
    config = config_for(tiny_model, revision="main", seed=3, vllm_options={"gpu_memory_utilization": "0.8"})
    arguments, model, drafts = checked(config)
    assert (model.max_model_len, model.seed, model.generation_config) == (128, 3, "vllm")
    assert (arguments.tensor_parallel_size, arguments.enable_prefix_caching) == (2, True)
    assert arguments.gpu_memory_utilization == 0.8
    assert (drafts.method, drafts.num_speculative_tokens) == ("ngram", 8)
    assert (config.concurrency, config.accelerator_type) == ((1, 8), "H100")


@pytest.mark.parametrize("options", [{"enable_prefix_cashing": True}, {"dtype": "float7"}])
def test_the_check_would_see_a_wrong_setting(tiny_model, options):
    with pytest.raises((TypeError, ValueError)):
        checked(config_for(tiny_model, vllm_options=options))


def test_weights_are_named_so_that_any_node_finds_them(tiny_model, smollm, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from bmc_platform.generation.vllm_pool import model_source
    from tests.conftest import SMOLLM

    assert model_source(str(tiny_model), "") == (str(tiny_model), None)
    assert model_source(f"{SMOLLM}@{smollm.name}", "") == (SMOLLM, smollm.name)
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(str(tiny_model)), LoraConfig())
    adapter.save_pretrained(tmp_path / "adapter")
    source, _ = model_source(str(tmp_path / "adapter"), str(tmp_path / "work"))
    assert checked(config_for(source))[1].architectures == ["LlamaForCausalLM"]


def with_scripted_model(stage):
    """Ray's own stage and vLLM's own request and output types, around a model that repeats its prompt."""
    from ray.llm._internal.batch.stages.base import StatefulStageUDF
    from ray.llm._internal.batch.stages.vllm_engine_stage import vLLMEngineStageUDF, vLLMEngineWrapper

    class Model:
        async def generate(self, request_id, prompt, sampling_params, **_):
            from vllm import CompletionOutput, RequestOutput

            ids = prompt["prompt_token_ids"]
            if len(ids) > 60:
                raise ValueError("Scripted fault")
            written = [*ids[3:], *sampling_params.stop_token_ids][: sampling_params.max_tokens]
            yield RequestOutput(
                request_id, None, ids, None, [CompletionOutput(0, "", written, None, None)], True
            )

    class Scripted(vLLMEngineStageUDF):
        def __init__(self, data_column, expected_input_keys, should_continue_on_error, **_):
            StatefulStageUDF.__init__(self, data_column, expected_input_keys)
            self.should_continue_on_error = should_continue_on_error
            self.engine_kwargs = {"disable_log_stats": True}
            self.llm = object.__new__(vLLMEngineWrapper)
            vars(self.llm).update(
                engine=Model(),
                request_id=0,
                task_type="generate",
                semaphore=asyncio.Semaphore(8),
                idx_in_batch_column=self.IDX_IN_BATCH_COLUMN,
            )

    stage.fn = Scripted
    stage.map_batches_kwargs["num_gpus"] = 0


def test_rows_pass_through_rays_vllm_processor(ray_cluster, tiny_model, tmp_path):
    from bmc_platform.generation import shards, vllm_pool
    from bmc_platform.generation.prompts import Prompts

    prompts = Prompts(str(tiny_model), GenerationSettings(context_length=128, max_tokens=30, temperature=0.5))
    requests = [asking(row, f"What is {row}?", "We" * (row % 2)) for row in range(70)]
    requests += [asking(70, "plus " * 40), asking(71, "plus " * 80), asking(72, "plus " * 500)]
    processor = vllm_pool.processor(config_for(tiny_model, Placement(1, 1, cpus=1, gpus=1)))
    (stage,) = processor.stages.values()
    with_scripted_model(stage)

    uri = str(tmp_path / "requests.jsonl")
    arrivals = vllm_pool.start(processor, prompts, uri, shards.write(uri, requests, vllm_pool.ROWS_PER_BATCH))
    found = sorted((found for arrived in arrivals for found in arrived), key=lambda found: found.row)

    assert [completion.row for completion in found] == list(range(73))
    for request, completion in zip(requests[:70], found, strict=False):
        assert completion.text == f"{request.prefix}What is {request.row}?\nassistant\n{request.prefix}"
        assert not completion.cut_off
    assert found[70].cut_off and found[70].completion_tokens == 30
    assert found[71] == Completion(71, fault="failed", detail="ValueError: Scripted fault")
    assert found[72].fault == "too_long"


@pytest.mark.gpu
@pytest.mark.slow
def test_vllm_really_generates(ray_cluster, smollm, tmp_path):
    requests = [asking(0, "What is the capital of France?"), asking(1, "word " * 2000)]
    answer, overlong = generated(smollm, requests, tmp_path, ray_cluster, engine="vllm", context_length=1024)
    assert "Paris" in answer.text and not answer.cut_off
    assert overlong.fault == "too_long"
