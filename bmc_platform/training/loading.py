"""From a model reference to a checked model on this worker's device, sharded one layer at a time."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from bmc_platform.errors import UserError
from bmc_platform.training import hardware, pretrained, ranks, selfcheck
from bmc_platform.training.config import Report, Run
from bmc_platform.training.dataset import Dataset
from bmc_platform.training.forward import PackedModel

# Compiling takes up to a minute, which one core or one GPU wins back over this much arithmetic.
FLOPS_WORTH_COMPILING = {"cpu": 4e13, "cuda": 1e17}
COMPILED_PRECISION = {"cpu": "fp32", "cuda": "bf16"}


@dataclass(frozen=True)
class Compute:
    """Where and how this worker computes."""

    device: torch.device
    precision: str
    neighbours: int = 1  # the workers on this node, this one included


@dataclass(frozen=True)
class Loaded:
    model: PackedModel
    device: torch.device
    token_budget: int
    recomputed_layers: int
    compiled: bool  # at start-up
    # The float32 master weights, by their names in the transformers model: shards, under FSDP.
    trained: dict[str, nn.Parameter]

    def release_gathered(self) -> None:
        """FSDP keeps what a forward pass gathered until a backward pass, and would go on using it."""
        for module in self.model.modules():
            if reshard := getattr(module, "reshard", None):
                reshard()


def load_policy(run: Run, data: Dataset, compute: Compute, report: Report) -> Loaded:
    model = _open(run.blueprint.base, data)
    if run.blueprint.lora_rank:
        torch.manual_seed(run.schedule.seed)
        pretrained.add_adapters(model, run.blueprint)
    return _ready(model, run, data, compute, report)


def load_frozen(reference: str, run: Run, data: Dataset, compute: Compute, report: Report) -> Loaded:
    return _ready(_open(reference, data).requires_grad_(False), run, data, compute, report)


def _open(reference: str, data: Dataset) -> Any:
    model = pretrained.open_model(reference)
    pretrained.restore_constants(model)
    if data.largest_id >= (known := len(model.get_input_embeddings().weight)):
        raise UserError(
            f"The data has token id {data.largest_id}, and {reference} has embeddings for {known} tokens. "
            "Resize its embeddings, or use the tokenizer and template that it was trained with."
        )
    return model


def _ready(language_model: Any, run: Run, data: Dataset, compute: Compute, report: Report) -> Loaded:
    model = PackedModel(language_model)
    compile = _should_compile(language_model, run, data, compute)
    needs = hardware.footprint(model, compute.device, compute.precision, ranks.world_size())
    free = _free_memory(needs.state, run, compute)
    _place(model, compute)
    trained = {name: weight for name, weight in language_model.named_parameters() if weight.requires_grad}
    if fallback := selfcheck.choose_path(model, compute.device, data.longest_sequence):
        report("note", fallback)
    if compile:
        report("note", "Compiling the layers, which can take a minute.")
        if failure := selfcheck.compile_layers(model, compute.device):
            if run.compile:
                raise UserError(f"Cannot compile the layers ({failure}). Leave out --compile.")
            report("note", f"Going on without compiling ({failure}).")
        else:
            needs = hardware.footprint(model, compute.device, compute.precision, ranks.world_size())
    budget, recomputed = hardware.fit_activations(
        needs, free, compute.device.type, int(data.sizes.max()), run.token_budget, run.recompute
    )
    for layer in model.layers[:recomputed]:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    loaded = Loaded(model, compute.device, budget, recomputed, model.fusion.on, trained)
    loaded.release_gathered()
    return loaded


def _should_compile(model: Any, run: Run, data: Dataset, compute: Compute) -> bool:
    device = compute.device.type
    if compute.precision != COMPILED_PRECISION[device]:
        if run.compile:
            raise UserError("Compiling needs bf16 on GPUs, and fp32 on CPUs. Leave out --compile.")
        return False
    tokens = run.schedule.steps * run.schedule.batch_size * data.sizes.mean() / ranks.world_size()
    processors = torch.get_num_threads() if device == "cpu" else 1
    worthwhile = bool(6 * model.num_parameters() * tokens > FLOPS_WORTH_COMPILING[device] * processors)
    return worthwhile if run.compile is None else run.compile


def _free_memory(state: int, run: Run, compute: Compute) -> int:
    """Before any weight is placed. Refuses a model whose `state` cannot fit."""
    # Every worker must cut a batch in the same way, so the one with the least memory decides.
    free = min(ranks.from_all(hardware.free_memory(compute.device, compute.neighbours)))
    if state > free:
        cure = "more workers" if run.blueprint.lora_rank else "more workers, or LoRA (--lora-rank 16)"
        raise UserError(
            f"Out of memory: on each of {ranks.world_size()} workers, weights and optimiser state would take "
            f"{state / hardware.GIB:.1f} GiB, and {free / hardware.GIB:.1f} GiB is free. Use {cure}."
        )
    return free


def _place(model: PackedModel, compute: Compute) -> None:
    """Only one layer at a time is ever whole outside the mapped files."""
    dtype = hardware.DTYPES[compute.precision]
    for buffer in model.buffers():
        buffer.data = buffer.to(compute.device)
    in_layers = {weight for layer in model.layers for weight in layer.parameters()}
    units = [(layer, list(layer.parameters())) for layer in model.layers]
    units.append((model, [weight for weight in model.parameters() if weight not in in_layers]))
    shard = _sharder(compute) if dist.is_initialized() else lambda unit: None
    for unit, weights in units:
        for weight in weights:
            stored_as = torch.float32 if weight.requires_grad else dtype
            weight.data = weight.data.to(compute.device, stored_as, copy=True)
        shard(unit)


def _sharder(compute: Compute) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    return partial(
        fully_shard,
        mesh=init_device_mesh(compute.device.type, (ranks.world_size(),)),
        # The inputs include the reference's log-probabilities, which must stay in float32.
        mp_policy=MixedPrecisionPolicy(
            hardware.DTYPES[compute.precision], reduce_dtype=torch.float32, cast_forward_inputs=False
        ),
    )
