"""Trained weights as a standard Hugging Face folder: DIR/model/, and with LoRA also DIR/adapter/."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig

from bmc_platform import models, storage
from bmc_platform.training import card, hardware, pretrained, ranks, saving
from bmc_platform.training.config import Blueprint, Metrics

GENERATION_CONFIG = "generation_config.json"
LARGEST_FILE = "5GB"


@torch.no_grad()
def gather(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The whole tensors, in the first worker's RAM. Every worker calls this."""
    gathered = {}
    for name, weight in weights.items():
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        if ranks.rank() == 0:
            gathered[name] = whole.detach().cpu()
    return gathered


def write(
    out: str,
    weights: Mapping[str, torch.Tensor],
    blueprint: Blueprint,
    tokenizer: str,
    history: list[Metrics],
    precision: str,
) -> None:
    # A fresh copy of the base has none of training's wrappers, and its tied weights are still tied.
    model = pretrained.open_model(blueprint.base)
    generation = json.loads(model.generation_config.to_json_string())
    stops = generation.get("eos_token_id", [])
    stops = [*blueprint.stop_ids, *([stops] if isinstance(stops, int) else stops)]
    generation |= {"eos_token_id": list(dict.fromkeys(stops)) or None, "_from_model_config": False}
    # Many published models have sampling settings that transformers loads and then refuses to save.
    model.generation_config = GenerationConfig()

    def add_texts(folder: Path, is_adapter: bool) -> None:
        with storage.local_view(tokenizer) as source:
            shutil.copytree(source, folder, dirs_exist_ok=True)
        (folder / GENERATION_CONFIG).write_text(json.dumps(generation, indent=2) + "\n")
        (folder / "README.md").write_text(card.model_card(blueprint, history, is_adapter), encoding="utf-8")

    # Added to bfloat16 weights, an adapter's small update would be rounded away.
    adapted = pretrained.add_adapters(model.float(), blueprint) if blueprint.lora_rank else None
    for name, weight in weights.items():
        model.get_parameter(name).data = weight
    if adapted:
        with saving.folder(storage.join(out, "adapter")) as folder:
            _save_adapter(adapted, blueprint.base, folder)
            add_texts(folder, is_adapter=True)
        model = adapted.merge_and_unload()
    with saving.folder(storage.join(out, "model")) as folder:
        model.to(hardware.DTYPES[precision]).save_pretrained(folder, max_shard_size=LARGEST_FILE)
        add_texts(folder, is_adapter=False)


def _save_adapter(adapted: Any, base: str, folder: Path) -> None:
    config = adapted.peft_config["default"]
    if models.is_hub_id(base):
        config.base_model_name_or_path, _, revision = base.partition("@")
        config.revision = revision or None
    else:
        config.base_model_name_or_path = models.folder_uri(base)
    # The embeddings are frozen, and to find that out peft would ask the hub.
    adapted.save_pretrained(folder, save_embedding_layers=False)
