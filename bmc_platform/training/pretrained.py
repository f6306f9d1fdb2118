"""A model as its folder stores it, with the weights mapped from disk and not yet read."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM

from bmc_platform import models
from bmc_platform.errors import UserError
from bmc_platform.training.config import Blueprint

STORED_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def open_model(reference: str) -> Any:
    """Loaded in their stored type, tensors stay views of the files. A node's workers then share the pages
    that they touch, and the kernel can drop them again."""
    transformers.logging.disable_progress_bar()
    folder = models.fetch(reference)
    try:
        model, loading = AutoModelForCausalLM.from_pretrained(
            folder, dtype=_stored_type(folder), trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load {reference} as a causal language model: {cause} "
            "Give a complete folder of an architecture that transformers has."
        ) from None
    if missing := sorted(loading["missing_keys"]):
        raise UserError(
            f"{reference} has no weights for {', '.join(missing[:3])}, which would start at random. "
            "Give a complete causal language model."
        )
    return model


def _stored_type(folder: Path) -> torch.dtype | str:
    """That of the largest tensor. config.json often names another, to which loading would round them all."""
    sizes = []
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            parts = map(file.get_slice, file.keys())
            sizes += [(math.prod(part.get_shape()), part.get_dtype()) for part in parts]
    return STORED_TYPES.get(max(sizes)[1], "auto") if sizes else "auto"


def restore_constants(model: Any) -> None:
    """Recompute in float32 the buffers built in the stored type, such as Gemma's embedding scale."""
    if all(buffer.dtype not in (torch.bfloat16, torch.float16) for buffer in model.buffers()):
        return
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        exact = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=torch.float32)
    for name, buffer in exact.named_non_persistent_buffers():
        model.get_buffer(name).data = buffer


def add_adapters(model: Any, blueprint: Blueprint) -> Any:
    """Put LoRA adapters into `model` and freeze the rest. Gives peft's wrapper, which can save and merge."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=blueprint.lora_rank,
        lora_alpha=blueprint.lora_alpha,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(
            f"peft cannot add adapters to {type(model).__name__}. Leave out --lora-rank. It says: {error}"
        ) from None
