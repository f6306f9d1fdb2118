"""Every kind of stage, by import path: listing them must not load torch or Ray."""

import threading
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

# Stages start on several threads, and large packages do not survive being imported by two at once.
IMPORTING = threading.RLock()


def load(path: str) -> Any:
    """The object at `module:name` inside this package."""
    with IMPORTING:
        return resolve_name(f"bmc_platform.{path}")


@dataclass(frozen=True)
class Kind:
    help: str
    settings: str
    run: str
    describe: str
    suffix: str = ""  # of the file that it writes; a folder has none
    estimate: str | None = None  # what a dry run can say beyond the settings being right
    version: int = 1  # part of the key: raise it when the same settings would give another result


STAGES = {
    "pairs": Kind(
        "Build pairs from questions, with the model's own answer as the loser",
        "bridging.settings:PairsSettings",
        "bridging.pairs:run",
        "bridging.summary:describe_pairs",
        suffix=".jsonl",
        estimate="bridging.pairs:estimate",
    ),
    "bridge": Kind(
        "Edit each loser into a closely matched winner",
        "bridging.settings:BridgeSettings",
        "bridging.stage:run",
        "bridging.summary:describe_bridge",
        suffix=".jsonl",
        estimate="bridging.stage:estimate",
    ),
    "weigh": Kind(
        "Have a model weight the words of each pair, for dpo-ew",
        "bridging.settings:WeighSettings",
        "bridging.weigh:run",
        "bridging.summary:describe_weigh",
        suffix=".jsonl",
        estimate="bridging.weigh:estimate",
    ),
    "screen": Kind(
        "Find the training rows whose prompt is in a benchmark",
        "scoring.settings:ScreenSettings",
        "scoring.screen:run",
        "scoring.summary:describe_screen",
        suffix=".txt",
    ),
    "sft": Kind(
        "Train on demonstrations",
        "training.settings:SftSettings",
        "training.stage:run_sft",
        "training.summary:describe",
    ),
    "train": Kind(
        "Train on pairs with DPO-BMC or a rival method",
        "training.settings:TrainSettings",
        "training.stage:run_train",
        "training.summary:describe",
    ),
    "export": Kind(
        "Turn a checkpoint into a Hugging Face folder",
        "training.settings:ExportSettings",
        "training.stage:run_export",
        "training.summary:describe_export",
    ),
    "eval": Kind(
        "Score a model on benchmarks",
        "scoring.settings:EvalSettings",
        "scoring.stage:run",
        "scoring.summary:describe",
    ),
    "versus": Kind(
        "Judge two models head to head on your own prompts",
        "scoring.settings:VersusSettings",
        "scoring.versus:run",
        "scoring.summary:describe",
    ),
}
