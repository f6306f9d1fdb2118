"""The fast step on CUDA. These need only torch, transformers and peft."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bmc_platform.training import attention, head, selfcheck
from bmc_platform.training.examples import Example
from bmc_platform.training.forward import PackedModel
from bmc_platform.training.methods import LossConfig, parse_method
from bmc_platform.training.packing import pack
from bmc_platform.training.step import micro_loss
from tests.step import oracle, support

pytestmark = pytest.mark.gpu
BMC, CONFIG, CUDA = parse_method("dpo-bmc"), LossConfig(beta=0.01), torch.device("cuda")


def distance(actual, expected):
    difference = sum(float((actual[name] - gradient).square().sum()) for name, gradient in expected.items())
    return math.sqrt(difference / sum(float(gradient.square().sum()) for gradient in expected.values()))


def assert_near_oracle(reference, prepare=PackedModel):
    """In bfloat16, the fast step is about as near the float32 oracle as the oracle itself is."""
    policy, rows = support.disturbed(reference, 0.005).bfloat16(), support.make_rows(6, 200)
    reference = reference.bfloat16()
    exact_models = (copy.deepcopy(model).float() for model in (policy, reference))
    loss, exact = support.oracle_step("dpo-bmc", CONFIG, *exact_models, rows)
    _, rounded = support.oracle_step("dpo-bmc", CONFIG, policy, reference, rows)
    assert selfcheck.choose_path(PackedModel(policy), CUDA, 600) is None
    model = prepare(policy)
    examples = support.with_reference(PackedModel(reference), rows)
    metrics, gradients = support.fast_step(model, examples, BMC, CONFIG)
    assert metrics["loss"] == pytest.approx(loss, abs=0.01)
    assert distance(gradients, exact) < max(1.5 * distance(rounded, exact), 0.02)
    return model, rows


@pytest.mark.parametrize("family", support.FAMILIES)
def test_float32_matches_the_oracle(family):
    reference = support.make_model(family).cuda()
    policy = support.disturbed(reference, 0.005)
    support.assert_matches_oracle("dpo-bmc", LossConfig(), policy, reference, support.make_rows())


# Rounding can send a token to another expert, so a mixture need not stay near its oracle.
@pytest.mark.parametrize("family", [family for family in support.FAMILIES if family != "mixtral"])
def test_bfloat16_is_near_the_oracle(family):
    assert_near_oracle(support.make_model(family).cuda())


def test_lora_in_bfloat16_is_near_the_oracle():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    assert_near_oracle(get_peft_model(support.make_model(), lora).cuda())


@pytest.mark.parametrize("window", [None, 37])
def test_the_variable_length_kernel_matches_a_dense_mask(window):
    assert attention.has_flash_kernel(CUDA, torch.bfloat16)
    batch = pack([Example.from_row(row) for row in support.make_rows(4, 300)])
    positions = batch.position_ids[0]
    mask, start = torch.zeros(len(positions), len(positions), dtype=torch.bool), 0
    for length, path in batch.branches:
        mask[start : start + length, path] = True
        start += length
    behind = positions[:, None] - positions
    mask &= (behind >= 0) & (behind < (window or len(positions)))
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(positions), 64, device=CUDA).bfloat16() for heads in (8, 2, 2)]
    exact = [tensor.float().requires_grad_() for tensor in inputs]
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, mask.cuda(), enable_gqa=True)
    options = {"tree_layout": attention.Layout(batch.branches, CUDA), "use_flash": True}
    inputs = [tensor.requires_grad_() for tensor in inputs]
    actual = attention.tree_attention(None, *inputs, None, sliding_window=window, **options)[0].transpose(
        1, 2
    )
    upstream = torch.randn_like(actual)
    results = [actual, *torch.autograd.grad(actual, inputs, upstream)]
    wanted = [expected, *torch.autograd.grad(expected, exact, upstream.float())]
    for result, want in zip(results, wanted, strict=True):
        assert (result - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_compiled_and_recomputed_layers_are_near_the_oracle_and_start_at_ln_2(family, monkeypatch):
    def prepare(model):
        packed = PackedModel(model)
        assert selfcheck.compile_layers(packed, "cuda") is None
        packed.layers[1].forward = partial(checkpoint, packed.layers[1].forward, use_reentrant=False)
        return packed

    torch.compiler.reset()
    monkeypatch.setattr(head, "GPU_SLICE", 48)
    model, rows = assert_near_oracle(support.make_model(family).cuda(), prepare)
    with torch.compiler.set_stance("fail_on_recompile"):
        for some in (rows, rows[:5]):
            metrics, _ = support.fast_step(
                model, support.with_reference(model, some), BMC, LossConfig(beta=1)
            )
            assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert model.fusion.on


def test_a_micro_batch_never_waits_for_the_device():
    reference = support.make_model().cuda().bfloat16()
    rows = support.make_rows()
    with torch.no_grad():
        values = [torch.cat(pair).cpu().numpy() for pair in oracle.pair_log_probs(reference, rows)]
    examples = [Example.from_row(row).with_reference(v) for row, v in zip(rows, values, strict=True)]
    model = PackedModel(reference)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = pack(examples).to(CUDA)
        loss, _ = micro_loss(model(batch), batch, BMC, CONFIG, len(examples))
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isclose(loss.item(), math.log(2), atol=0.01)
