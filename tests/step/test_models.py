"""Model families on the fast path, and the self-check's fallbacks."""

import copy
import math
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from bmc_platform.errors import UserError
from bmc_platform.training import blockwise, cpu, head
from bmc_platform.training.examples import Example
from bmc_platform.training.forward import PackedModel
from bmc_platform.training.methods import LossConfig, parse_method
from bmc_platform.training.packing import pack
from bmc_platform.training.selfcheck import choose_path
from tests.step import support

BMC = parse_method("dpo-bmc")
LONG_ROPE = {
    "max_position_embeddings": 128,
    "original_max_position_embeddings": 64,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
}
DYNAMIC_ROPE = {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}


def checked(path, longest=60):
    def prepare(model):
        packed = PackedModel(model)
        message = choose_path(packed, "cpu", longest)
        assert packed.path == path, message
        assert message is None if path == "trees" else type(model).__name__ in message
        return packed

    return prepare


def assert_trains_exactly(reference, prepare):
    policy = support.disturbed(reference, 0.005)
    support.assert_matches_oracle("dpo-bmc", LossConfig(), policy, reference, support.make_rows(), prepare)


@pytest.mark.parametrize("family", support.FAMILIES)
def test_each_family_shares_its_prefix_and_matches_the_oracle(family, monkeypatch):
    # Several blocks for each sequence, and several slices of logits of which only some are kept.
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 8)
    monkeypatch.setattr(head, "CPU_SLICE", 40)
    monkeypatch.setattr(head, "CPU_KEPT_BYTES", 30_000)
    assert_trains_exactly(support.make_model(family), checked("trees"))


@pytest.mark.parametrize(
    ("family", "shape", "path"),
    [
        ("mamba", {"state_size": 4}, "rows"),
        ("lfm2", {**support.ATTENTION, "layer_types": ["conv", "full_attention"]}, "rows"),
        ("bloom", {"n_head": 4}, "rows"),
        (
            "roberta",
            {**support.ATTENTION, "is_decoder": True, "pad_token_id": 200, "vocab_size": 201},
            "logits",
        ),
    ],
)
def test_other_models_fall_back_and_still_match_the_oracle(family, shape, path):
    assert_trains_exactly(support.make_model(family, **shape), checked(path))


@pytest.mark.parametrize(("family", "shape"), [("phi3", LONG_ROPE), ("llama", DYNAMIC_ROPE)])
def test_positions_that_depend_on_the_batch_fall_back_only_beyond_their_limit(family, shape):
    model = support.make_model(family, **shape)
    checked("trees", longest=64)(copy.deepcopy(model))
    checked("rows", longest=65)(model)


def test_a_window_that_attention_is_not_told_of_is_found_without_a_long_pair():
    model = support.make_model("mistral", sliding_window=50)

    class Silent:
        def __getattr__(self, name):
            return None if name == "sliding_window" else getattr(model.config, name)

    for layer in model.model.layers:
        layer.self_attn.config = Silent()
    assert "sliding window" in choose_path(PackedModel(model), "cpu", 60)


def test_a_model_that_counts_its_own_positions_is_found_although_rounding_hides_the_error():
    model = support.make_model(initializer_range=0.03).bfloat16()
    rotary = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: rotary(x, torch.arange(x.shape[1])[None])
    assert "ignores the positions" in choose_path(PackedModel(model), "cpu", 60)


def test_experts_whose_rounding_follows_the_routing_are_not_taken_for_a_leak():
    model = support.make_model("mixtral").bfloat16()
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_hook(
            lambda module, inputs, output: output * (1 + 2**-7 * int(inputs[1].sum() % 3))
        )
    checked("trees")(model)


def test_a_model_that_reads_ahead_is_refused_by_name():
    model = PackedModel(support.make_model("bert", **support.ATTENTION))
    with pytest.raises(UserError, match=r"BertLMHeadModel.*not causal"):
        choose_path(model, "cpu", 60)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_first_loss_is_ln_2_although_the_model_has_dropout(family, dtype):
    model = checked("trees")(support.make_model(family).to(dtype).train())
    examples = support.with_reference(model, support.make_rows())
    metrics, _ = support.fast_step(model, examples, BMC, LossConfig(beta=1))
    assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_the_update_is_the_same_however_the_batch_is_split():
    reference = support.make_model()
    model = PackedModel(support.disturbed(reference))
    examples = support.with_reference(PackedModel(reference), support.make_rows())
    metrics, gradients = support.fast_step(model, examples, BMC, LossConfig())
    for ranks, budget in [(1, 50), (2, 70), (9, 1000)]:
        split_metrics, split_gradients = support.fast_step(model, examples, BMC, LossConfig(), ranks, budget)
        assert split_metrics == pytest.approx(metrics, rel=1e-5, abs=1e-6)
        support.assert_same_gradients(split_gradients, gradients)


def test_lora_matches_the_oracle():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    reference = get_peft_model(support.make_model(), lora)
    assert_trains_exactly(reference, checked("trees"))


def test_autocast_stays_near_float32():
    model = PackedModel(support.make_model())
    examples = support.with_reference(model, support.make_rows())
    with torch.autocast("cpu", torch.bfloat16):
        assert choose_path(model, "cpu", 60) is None
        metrics, _ = support.fast_step(model, examples, BMC, LossConfig())
    assert 0 < abs(metrics["loss"] - math.log(2)) < 0.02


def test_flops_count_the_products_that_a_step_makes(monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    model = PackedModel(support.make_model(hidden_size=256, intermediate_size=512))
    examples = support.with_reference(model, support.make_rows())
    # The counter cannot see inside the attention operator.
    attended, bmm = [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda a, b: attended.append(2 * a.numel() * b.shape[2]) or bmm(a, b))
    with FlopCounterMode(display=False) as counter:
        support.fast_step(model, examples, BMC, LossConfig())
    assert 0.95 < model.flops(pack(examples)) / (counter.get_total_flops() + sum(attended)) <= 1


def test_recomputed_layers_give_the_same_gradients():
    def prepare(model):
        packed = PackedModel(model)
        layer = packed.layers[1]
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        return packed

    assert_trains_exactly(support.make_model(), prepare)


def test_a_gated_value_is_freed_once_it_has_been_used():
    model, storages = PackedModel(support.make_model()), []
    model.layers[0].mlp.down_proj.register_forward_pre_hook(
        lambda module, inputs: storages.append(StorageWeakRef(inputs[0].untyped_storage()))
    )
    log_probs = model(pack([Example.from_row(row) for row in support.make_rows()]))
    assert log_probs.requires_grad and storages[0].expired()


def test_a_gate_is_made_again_only_once_and_then_freed(monkeypatch):
    model, made, silu = PackedModel(support.make_model()), [], torch.nn.functional.silu
    log_probs = model(pack([Example.from_row(row) for row in support.make_rows()]))

    def counted(values):
        assert all(storage.expired() for storage in made)
        gate = silu(values)
        made.append(StorageWeakRef(gate.untyped_storage()))
        return gate

    monkeypatch.setattr(torch.nn.functional, "silu", counted)
    log_probs.sum().backward()
    assert len(made) == len(model.layers)


def test_the_fastest_matmul_keeps_float32_accuracy():
    before = torch.backends.mkldnn.matmul.fp32_precision
    try:
        cpu.use_fastest_matmul()
        for rows, inner, columns in [(1000, 576, 192), (37, 1536, 576), (384, 64, 301)]:
            a, b = torch.randn(2, rows, inner), torch.randn(2, inner, columns)
            for product in (a @ b, a @ b[0]):
                exact = a[0].double() @ b[0].double()
                assert (product[0] - exact).norm() < 1e-6 * exact.norm()
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before
