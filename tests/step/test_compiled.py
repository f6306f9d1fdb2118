"""Compiled layers. The path that GPUs take is traced with a stand-in in the place of the flash kernel."""

import copy
import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bmc_platform.training import attention, blockwise, selfcheck
from bmc_platform.training.forward import PackedModel
from bmc_platform.training.methods import LossConfig, parse_method
from tests.step import support

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def prepare(model):
    packed = PackedModel(model)
    assert selfcheck.compile_layers(packed, "cpu") is None
    packed.layers[1].forward = partial(checkpoint, packed.layers[1].forward, use_reentrant=False)
    return packed


def assert_one_graph_serves_every_layer_length_and_pass(family):
    reference, rows = support.make_model(family), support.make_rows()
    policy = support.disturbed(reference, 0.005)
    support.assert_matches_oracle("dpo-bmc", LossConfig(), policy, reference, rows, prepare)
    with torch.compiler.set_stance("fail_on_recompile"):
        model = prepare(copy.deepcopy(reference))
        examples = support.with_reference(model, support.make_rows(5, 40, seed=1))
        metrics, _ = support.fast_step(model, examples, parse_method("dpo-bmc"), LossConfig(beta=1))
    assert model.fusion.on
    assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_on_a_cpu(family):
    assert_one_graph_serves_every_layer_length_and_pass(family)


def settings(key, query_starts, key_starts, longest, scale, window):
    assert longest >= key_starts.diff().max() and window[1] == 0
    seen = window[0] + 1 if window[0] >= 0 else None
    return torch.arange(len(key)), torch.stack([query_starts, key_starts], 1), scale, seen, None


def forward(query, key, value, query_starts, key_starts, _, longest, causal, scale, window, *unused):
    arguments = settings(key, query_starts, key_starts, longest, scale, window)
    output = blockwise.blockwise_attention(query, key, value, *arguments)
    return output, query.new_zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


def backward(d_output, query, key, value, output, sums, *arguments):
    query_starts, key_starts, _, longest, _, _, scale, window = arguments
    arguments = settings(key, query_starts, key_starts, longest, scale, window)
    return tuple(blockwise.blockwise_gradients(d_output, query, key, value, *arguments))


def test_with_the_flash_kernel(monkeypatch):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda device, dtype: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    with torch.library._scoped_library("torch_attn", "IMPL") as library:
        library.impl("_varlen_attn", forward, "CPU")
        library.impl("_varlen_attn_backward", backward, "CPU")
        assert_one_graph_serves_every_layer_length_and_pass("mistral")


def test_the_attention_operator_declares_what_it_gives():
    layout = torch.tensor([0, 1, 2, 0, 1, 3, 4]), torch.tensor([[0, 0], [3, 3], [5, 7]])
    query, key, value = (torch.randn(5, *shape, requires_grad=True) for shape in ((4, 8), (2, 8), (2, 6)))
    results = torch.library.opcheck(blockwise.blockwise_attention, (query, key, value, *layout, 0.3, 3, 2.0))
    assert set(results.values()) == {"SUCCESS"}
