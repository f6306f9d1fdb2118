"""What the hardware decides: the compute type, the size of a micro-batch, and what is recomputed."""

import math
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from bmc_platform.training import head
from bmc_platform.training.forward import PackedModel

GIB = 2**30
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

# Beyond these, a larger micro-batch takes more memory and is no faster.
AMPLE_TOKENS = {"cpu": 1536, "cuda": 16384}
AMPLE_TOKENS_PER_CORE = 384
# Below these, matrix products run so far under their peak that recomputing is the smaller loss.
SCANT_TOKENS = {"cpu": 256, "cuda": 2048}
# The rest is left for communication buffers and fragmentation.
USABLE_SHARE = 0.75
# How many vectors of the model's width, and of its feed-forward width, a layer keeps for each token.
KEPT_WIDTHS = {"cpu": (8, 2), "cuda": (14, 4)}
KEPT_WIDTHS_COMPILED = {"cpu": (6, 2), "cuda": (8, 3)}

# The makers' dense bfloat16 figures in TFLOP/s. The first name found in the device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "A10G": 70,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
}


def choose_precision(device: torch.device) -> str:
    """bfloat16 where the hardware multiplies it natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()
    return "bf16" if native else "fp32"


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for model, tflops in PEAK_TFLOPS.items() if model in name), None)


def free_memory(device: torch.device, neighbours: int) -> int:
    """Bytes that this worker can still use. `neighbours` workers, itself included, share the node's RAM."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        available = min(available, int(limit))
    return available // neighbours


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024) / GIB


@dataclass(frozen=True)
class Footprint:
    """What training a model takes on one worker, in bytes."""

    state: int  # its shard of the weights, gradients and optimiser state, and the layers gathered for use
    logits: int
    layers: int
    layer_per_token: int  # what one layer keeps for the backward pass
    input_per_token: int  # what a recomputed layer keeps

    def per_token(self, recomputed: int) -> int:
        # One recomputed layer is alive at a time, beside the gradients that flow through it.
        return (self.layers - recomputed + 2) * self.layer_per_token + recomputed * self.input_per_token


def footprint(packed: PackedModel, device: torch.device, precision: str, workers: int) -> Footprint:
    model, layers = packed.language_model, packed.layers
    size = DTYPES[precision].itemsize
    # A trained weight has a float32 value, a gradient and two moments.
    state = sum(weight.numel() * (16 if weight.requires_grad else size) for weight in model.parameters())

    def in_use(module: torch.nn.Module) -> int:
        """A trained weight comes with its gradient, and with a float32 copy of that to add up."""
        return sum(w.numel() * (2 * size + 4 if w.requires_grad else size) for w in module.parameters())

    # Whole at one time: the embeddings, the running layer and the next one.
    in_layers = [in_use(layer) for layer in layers] or [0]
    gathered = in_use(model) - sum(in_layers) + 2 * max(in_layers)

    config = model.config.get_text_config()
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * getattr(config, "moe_intermediate_size", inner)
    for_hidden, for_inner = (KEPT_WIDTHS_COMPILED if packed.fusion.on else KEPT_WIDTHS)[device.type]
    return Footprint(
        state=state // workers + gathered,
        logits=head.kept_bytes(device),
        layers=config.num_hidden_layers,
        layer_per_token=(for_hidden * hidden + for_inner * inner) * size,
        input_per_token=hidden * size,
    )


def fit_activations(
    needs: Footprint, free: int, device_type: str, longest: int, budget: int | None, recompute: bool | None
) -> tuple[int, int]:
    """The token budget of a micro-batch, and the number of layers to recompute: as few as will fit.

    An example is never split, so the longest one must fit whatever the budget.
    """
    room = (free - needs.state - needs.logits) * USABLE_SHARE
    tokens = max(longest, budget or SCANT_TOKENS[device_type])
    if recompute is None:
        fitting = (count for count in range(needs.layers) if tokens * needs.per_token(count) <= room)
        recomputed = next(fitting, needs.layers)
    else:
        recomputed = needs.layers if recompute else 0
    most = math.floor(room / needs.per_token(recomputed))
    ample = AMPLE_TOKENS[device_type]
    if device_type == "cpu":
        ample = min(ample, AMPLE_TOKENS_PER_CORE * max(2, torch.get_num_threads()))
    return budget or max(SCANT_TOKENS[device_type], min(ample, most)), recomputed
