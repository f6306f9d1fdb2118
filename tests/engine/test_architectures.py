import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

pytest.importorskip("transformers", minversion="5.21")  # its continuous batching differs before that

from bmc_platform.generation.engine import Engine
from bmc_platform.generation.engine_types import Request
from tests.engine import oracle

SHAPE = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
# Each with its own settings, and whether its sequences can share a pass.
ARCHITECTURES = {
    "qwen2": ({}, True),
    "mistral": ({"sliding_window": 24}, True),
    "gemma3_text": (MIXED, True),
    "mixtral": ({"num_local_experts": 2}, True),
    "gpt2": ({}, True),
    "gemma2": (MIXED, False),
    "gemma4_text": (MIXED | {"global_head_dim": 16, "hidden_size_per_layer_input": 0}, False),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False),
    "mamba": ({}, False),
    "bloom": ({}, False),
}


def check(name, folder, tiny_model, device, precision="fp32", tolerance=1e-4):
    overrides, batches = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SHAPE | overrides)).eval()
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    requests = [Request(prompt, 20) for prompt in oracle.prompts(6)]
    requests.append(Request(oracle.prompts(2)[1][:70] * 8, 3, prompt_logprobs=0))
    with Engine(folder, tokenizer, stop_ids=(), device=device, precision=precision, threads=1) as engine:
        assert engine.batches == batches
        for request, result in zip(requests, engine.generate(requests), strict=True):
            oracle.assert_greedy(model, request, result, tolerance)
            oracle.assert_prompt_scores(model, request, result, max(tolerance * 3, 1e-3))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_gives_its_own_answers(name, tmp_path, tiny_model):
    check(name, tmp_path, tiny_model, "cpu")


def test_bfloat16_stays_close(tmp_path, tiny_model):
    check("qwen2", tmp_path, tiny_model, "cpu", "bf16", tolerance=0.3)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.3)])
@pytest.mark.parametrize("name", ["qwen2", "mistral", "gemma2"])
def test_on_cuda(name, precision, tolerance, tmp_path, tiny_model):
    check(name, tmp_path, tiny_model, "cuda", precision, tolerance)
