"""Tiny models of each family, random pairs, and a whole step on one worker."""

import copy

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bmc_platform.training.examples import Example
from bmc_platform.training.forward import PackedModel
from bmc_platform.training.methods import parse_method
from bmc_platform.training.packing import pack, plan
from bmc_platform.training.step import divisor, micro_loss, summarise
from tests.step import oracle

VOCABULARY = 96
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ATTENTION = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
SLIDING = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
# Windows are shorter than the pairs and caps are under the logits, so that both take effect.
FAMILIES = {
    "llama": {**ATTENTION, "tie_word_embeddings": True, "attention_dropout": 0.5},
    "mistral": {**ATTENTION, "sliding_window": 5},
    "qwen2": {**ATTENTION, **SLIDING},
    "qwen3": {**ATTENTION, **SLIDING, "head_dim": 16},
    "gemma2": {
        **ATTENTION,
        "head_dim": 8,
        "query_pre_attn_scalar": 3,
        "sliding_window": 6,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    "phi3": {**ATTENTION, "sliding_window": 9, "resid_pdrop": 0.5},
    "gpt2": {"n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "cohere": {**ATTENTION, "logit_scale": 0.5},
    "granite": {**ATTENTION, "logits_scaling": 3.0, "attention_multiplier": 0.5},
    "phi": {**ATTENTION},
    "gemma3_text": {
        **ATTENTION,
        "head_dim": 8,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mixtral": {**ATTENTION, "num_local_experts": 4},
}


def make_model(family="llama", **overrides):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | overrides)
    return disturbed(AutoModelForCausalLM.from_config(config))


def disturbed(model, size=0.02):
    """A copy that has moved a little, in which no bias is zero and no norm's weight is one."""
    model = copy.deepcopy(model).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += size * torch.randn_like(weight)
    return model


def make_rows(count=3, longest=20, seed=0):
    """Random pairs, then ones that start alike, where one response starts the other, and of single tokens."""
    generator = np.random.default_rng(seed)

    def ids():
        return generator.integers(VOCABULARY, size=generator.integers(1, longest)).tolist()

    start = ids()
    responses = [(ids(), ids()) for _ in range(count)]
    responses += [(start + ids(), start + ids()), (start, start + ids()), (start + ids(), start), ([3], [4])]
    rows = [{"prompt_ids": ids(), "chosen_ids": chosen, "rejected_ids": loser} for chosen, loser in responses]
    for row in rows[::2]:
        row["prompt_ids"] = [7, 8, 9, *row["prompt_ids"]]
    for row in rows:
        for side in ("chosen", "rejected"):
            row[f"{side}_diff"] = generator.integers(2, size=len(row[f"{side}_ids"])).tolist()
    return rows


def score(model, examples):
    with torch.no_grad():
        values = model(pack(examples, model.shared).to(model.model.device)).cpu()
    return [part.numpy() for part in values.split([example.scored for example in examples])]


def with_reference(reference, rows):
    examples = [Example.from_row(row) for row in rows]
    return [e.with_reference(values) for e, values in zip(examples, score(reference, examples), strict=True)]


def gradients(model):
    found = {name: weight.grad.float() for name, weight in model.named_parameters() if weight.requires_grad}
    model.zero_grad()
    return found


def fast_step(model, examples, method, config, ranks=1, budget=10**6):
    """The metrics and the gradients of one global batch."""
    total = 0
    for groups in plan(examples, ranks, budget, model.shared):
        for group in groups:
            batch = pack([examples[index] for index in group], model.shared).to(model.model.device)
            loss, sums = micro_loss(model(batch), batch, method, config, divisor(examples, method))
            loss.backward()
            total = total + sums
    return summarise(total.tolist(), method), gradients(model.model)


def oracle_step(name, config, policy, reference, rows):
    policy = oracle.plain_copy(policy)
    loss = oracle.preference_loss(name, config, policy, oracle.plain_copy(reference), rows)
    loss.backward()
    return loss.item(), gradients(policy)


def assert_same_gradients(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    largest = max(float(gradient.abs().max()) for gradient in expected.values())
    assert largest > 1e-3
    for name, gradient in expected.items():
        assert float((actual[name] - gradient).abs().max()) <= tolerance * largest, name


def assert_matches_oracle(name, config, policy, reference, rows, prepare=PackedModel):
    loss, expected = oracle_step(name, config, policy, reference, rows)
    examples = with_reference(prepare(copy.deepcopy(reference)), rows)
    metrics, actual = fast_step(prepare(copy.deepcopy(policy)), examples, parse_method(name), config)
    assert abs(metrics["loss"] - loss) <= 1e-5 * max(1, abs(loss))
    assert_same_gradients(actual, expected)
