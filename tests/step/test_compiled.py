"""The path that GPUs take, traced on a CPU. A stand-in takes the place of the flash kernel."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bmc_platform.training import attention, blockwise, fusion
from bmc_platform.training.forward import PackedModel
from bmc_platform.training.methods import LossConfig, parse_method
from tests.step import support

pytestmark = pytest.mark.slow


def settings(query_starts, key_starts, longest, scale, window):
    assert longest >= key_starts.diff().max() and window[1] == 0
    seen = window[0] + 1 if window[0] >= 0 else None
    return list(blockwise._blocks([query_starts.tolist(), key_starts.tolist()], 16, seen)), scale, seen, None


def forward(query, key, value, query_starts, key_starts, _, longest, causal, scale, window, *unused):
    context = SimpleNamespace(save_for_backward=lambda *tensors: None)
    arguments = settings(query_starts, key_starts, longest, scale, window)
    output = blockwise._Attention.forward(context, query, key, value, *arguments)
    return output, query.new_zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


def backward(d_output, query, key, value, output, sums, *arguments):
    query_starts, key_starts, _, longest, _, _, scale, window = arguments
    context = SimpleNamespace(
        saved_tensors=(query, key, value), settings=settings(query_starts, key_starts, longest, scale, window)
    )
    return blockwise._Attention.backward(context, d_output)[:3]


def test_one_whole_graph_serves_every_layer_length_and_pass(monkeypatch):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda device, dtype: True)
    monkeypatch.setattr(fusion, "can_compile", lambda: True)
    monkeypatch.setattr(fusion, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    reference, rows = support.make_model("mistral"), support.make_rows()

    def prepare(model):
        packed = PackedModel(model, compile=True)
        packed.layers[1].forward = partial(checkpoint, packed.layers[1].forward, use_reentrant=False)
        return packed

    with torch.library._scoped_library("torch_attn", "IMPL") as library:
        library.impl("_varlen_attn", forward, "CPU")
        library.impl("_varlen_attn_backward", backward, "CPU")
        policy = support.disturbed(reference, 0.005)
        support.assert_matches_oracle("dpo-bmc", LossConfig(), policy, reference, rows, prepare)
        with torch.compiler.set_stance("fail_on_recompile"):
            model = prepare(copy.deepcopy(reference))
            examples = support.with_reference(model, support.make_rows(5, 40, seed=1))
            metrics, _ = support.fast_step(model, examples, parse_method("dpo-bmc"), LossConfig(beta=1))
    assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-6)
