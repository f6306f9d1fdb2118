"""A transformers model, loaded for generation: many sequences in one pass where that is exact."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from bmc_platform.errors import UserError
from bmc_platform.generation import engine_attention
from bmc_platform.generation.engine_attention import BLOCK, SHORT, Batch, Piece

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
Shape = tuple[int, int, int]  # of a cache: layers, key-value heads and their width
logger = logging.getLogger(__name__)


def load(folder: Path, device: str | None, precision: str | None) -> Any:
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    fast_bf16 = place.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = DTYPES[precision or ("bf16" if fast_bf16 else "fp32")]
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise UserError(f"The checkpoint lacks {missing[0]}, so it is not a whole language model.")
    return model.to(place).eval().requires_grad_(False)


def forward_together(model: Any, batch: Batch) -> list[Tensor]:
    """The logits that each piece asks for, from one pass."""
    ids: list[int] = []
    wanted: list[int] = []
    for piece in batch.pieces:
        ids += piece.ids
        wanted += range(len(ids) - piece.logits, len(ids))
    logits = model(
        input_ids=torch.tensor([ids], device=model.device),
        position_ids=batch.position_N[None],
        logits_to_keep=torch.tensor(wanted or [0], device=model.device),
        use_cache=False,
        paged_batch=batch,
    ).logits[0, : len(wanted)]
    return list(logits.cpu().float().split([piece.logits for piece in batch.pieces]))


def forward_alone(model: Any, piece: Piece, state: dict[str, Any]) -> Tensor:
    """The model's own pass with its own cache, which `state` carries from one call to the next."""
    ids = torch.tensor([piece.ids], device=model.device)
    output = model(input_ids=ids, use_cache=True, logits_to_keep=piece.logits, **state)
    state.update({name: output[name] for name in ("past_key_values", "cache_params") if name in output})
    return output.logits[0, -piece.logits :].cpu().float()


def enable_batching(model: Any) -> Shape | None:
    """Switch the model to paged attention and give its cache's shape, or leave it as it is and log why."""
    own_attention = model.config._attn_implementation
    try:
        shape = _try_batching(model)
    except Exception as error:  # an architecture can break an assumption of ours in any way
        model.set_attn_implementation(own_attention)
        logger.warning("The model at %s runs one sequence at a time: %s.", model.name_or_path, error)
        return None
    _prepack_weights(model)
    return shape


@torch.inference_mode()
def _try_batching(model: Any) -> Shape:
    config = model.config.get_text_config()
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has {', '.join(sorted(kinds))} layers")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise NotImplementedError("its position encoding follows the longest sequence of a batch")
    if not model.is_backend_compatible():
        raise NotImplementedError("it does not use transformers' attention interface")

    texts = torch.randint(config.vocab_size, (2, SHORT + 3), generator=torch.Generator().manual_seed(0))
    own = model(input_ids=texts.to(model.device), use_cache=True)
    expected, layers = own.logits[:, -2:].cpu().float(), config.num_hidden_layers
    heads = {part.shape[1::2] for layer in own.past_key_values.layers for part in (layer.keys, layer.values)}
    if len(heads) > 1:
        raise NotImplementedError("its keys and values are not all of one shape")
    groups, width = heads.pop()
    cache = torch.empty(layers, 2, len(texts), BLOCK, groups, width, dtype=model.dtype, device=model.device)
    model.set_attn_implementation(engine_attention.NAME)
    for start, end in ((0, SHORT + 1), (SHORT + 1, None)):
        pieces = [Piece(text[start:end], start, [row], 2) for row, text in enumerate(texts.tolist())]
        logits = torch.stack(forward_together(model, Batch(pieces, cache.__getitem__, 1, model.device)))
    if (logits - expected).norm() > (1e-3 if model.dtype == torch.float32 else 0.15) * expected.norm():
        raise NotImplementedError("its logits change when sequences share a pass")
    return layers, groups, width


def affordable_tokens(model: Any, shape: Shape) -> int:
    # Main memory is shared with other workers, and is only taken as blocks are first written.
    on_gpu = model.device.type == "cuda"
    room = torch.cuda.mem_get_info(model.device)[0] // 2 if on_gpu else psutil.virtual_memory().available // 3
    numbers = min(room // model.dtype.itemsize, 2**35)  # attention indexes rows of them in 32 bits
    return numbers // (2 * math.prod(shape))


def _prepack_weights(model: Any) -> None:
    """Lay each matrix out for oneDNN once. The default BLAS does it again in every product."""
    if model.device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return
    if model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, 64)
            module.weight = torch.nn.Parameter(packed, requires_grad=False)
            module.forward = partial(_linear, weight=packed, bias=module.bias)  # type: ignore[method-assign]


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
