"""Our settings and conversions against the real vLLM package, which needs no GPU to check them."""

import asyncio

import pytest

from bmc_platform.generation.engine_types import Request, Score
from bmc_platform.serving.replica import ModelSpec
from bmc_platform.serving.settings import ReplicaSettings
from bmc_platform.stage import Placement

vllm = pytest.importorskip("vllm")

from bmc_platform.serving import deployments, vllm_replica  # noqa: E402

PLACEMENT = Placement(workers=3, min_workers=None, cpus=2, gpus=2, accelerator="H100")


def test_a_replica_asks_for_its_gpus_on_one_node(ray_cluster, tiny_model):
    application = deployments.bind_model(str(tiny_model), ReplicaSettings(), PLACEMENT, "model")
    replica = application._bound_deployment._replica_config
    assert replica.deployment_def is vllm_replica.VllmReplica
    assert replica.placement_group_strategy == "STRICT_PACK"
    bundles = replica.placement_group_bundles
    assert [sum(bundle.get(kind, 0) for bundle in bundles) for kind in ("CPU", "GPU")] == [2, 2]
    assert all("accelerator_type:H100" in bundle for bundle in bundles)


def test_vllm_accepts_the_engine_arguments(tiny_model):
    from ray.llm._internal.serve.engines.vllm.vllm_engine import VLLMEngine

    spec = ModelSpec(str(tiny_model), None, 512, "fp32")
    config = vllm_replica.llm_config(str(tiny_model), spec, PLACEMENT, {"max_num_seqs": 8})
    arguments = vllm.AsyncEngineArgs(**config.get_engine_config().get_initialization_kwargs())
    model = arguments.create_model_config()
    assert (model.max_model_len, str(model.dtype), arguments.tensor_parallel_size) == (
        512,
        "torch.float32",
        2,
    )
    assert model.logprobs_mode == "raw_logprobs"
    assert VLLMEngine(config)._engine_client is None  # the attribute through which we generate


@pytest.mark.parametrize("top_p", [0, 0.5])
def test_vllm_accepts_the_sampling_parameters(top_p):
    request = Request([5] * 10, 99, 0.7, top_p, -1, ["x"], 2, 0, {7: 1.5}, 0.1, 0.2)
    params = vllm_replica.sampling_params(request, 16, [1])
    assert (params.max_tokens, params.stop_token_ids, params.logit_bias) == (6, [1], {7: 1.5})
    assert params.seed is not None


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_vllms_outputs_add_up_to_a_result(max_tokens):
    from vllm.logprobs import Logprob

    def output(text, token, finish, prompt_logprobs=None):
        table = {token: Logprob(-2.0), 9: Logprob(-1.0)}
        part = vllm.CompletionOutput(0, text, [token], None, [table], finish_reason=finish)
        return vllm.RequestOutput("id", None, [5, 6], prompt_logprobs, [part], finish is not None)

    async def outputs():
        yield output("a", 7, None, [None, {6: Logprob(-3.0)}])
        yield output("", 1, "stop")

    request = Request([5, 6], max_tokens, logprobs=1, prompt_logprobs=0)
    result = asyncio.run(vllm_replica.collect(outputs(), request, None))
    assert result.prompt_logprobs == [Score(6, -3.0, [])]
    assert result.logprobs == [Score(token, -2.0, [(9, -1.0)]) for token in (7, 1)][:max_tokens]
    assert (result.text, result.finish_reason) == (("a", "stop") if max_tokens else ("", "length"))
