"""The model card: what a model was trained from, on what, and how. It names no folder of the user's."""

import json
from collections.abc import Mapping
from typing import Any

from bmc_platform import models
from bmc_platform.training.config import Blueprint, Metrics

PAPER = "https://arxiv.org/abs/2408.07471"
RESULTS = ("loss", "margin", "accuracy", "val_loss", "val_margin", "val_accuracy", "val_kl")


def model_card(blueprint: Blueprint, history: list[Metrics], is_adapter: bool) -> str:
    facts = blueprint.facts
    method = facts.get("method", "training")
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    if models.is_hub_id(blueprint.base):
        header["base_model"] = blueprint.base.partition("@")[0]
    last = history[-1]
    results = {
        "steps": last["step"],
        **{name: float(f"{last[name]:.4g}") for name in RESULTS if name in last},
    }
    kind = "A LoRA adapter" if is_adapter else "A language model"
    lines = [
        "---",
        *(f"{name}: {json.dumps(value)}" for name, value in {**header, "tags": ["bmc", method]}.items()),
        "---",
        f"# {kind} trained with {method.upper()}",
        "",
        f"Made with bmc-platform, which implements [BMC]({PAPER}) and other preference methods. "
        "Use it with the chat template in this folder. The licences of its base model and its data apply.",
        *_section("Data", facts.get("data", {})),
        *_section("Settings", facts.get("settings", {})),
        *_section("At the last step", results),
    ]
    return "\n".join(lines) + "\n"


def _section(title: str, values: Mapping[str, Any]) -> list[str]:
    """Indented code, in which no file name can become markup."""
    lines = (f"    {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())
    return ["", f"## {title}", "", *lines]
