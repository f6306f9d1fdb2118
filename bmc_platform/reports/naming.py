"""Which runs are the same model but for the seed, and what to call them."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from bmc_platform import storage
from bmc_platform.bridging.settings import BridgeSettings
from bmc_platform.reports.runs import SCORED, Output
from bmc_platform.settings import Runtime
from bmc_platform.training.settings import TrainSettings

# Swept over in an evaluation, these make columns and not models.
PROTOCOL_AXES = ("benchmark", "judge", "limit", "max_tokens", "fewshot")
NOT_RECIPE = {"seed"}.union(*(kind.marked(Runtime) for kind in (TrainSettings, BridgeSettings)))


def model_axes(output: Output) -> dict[str, Any]:
    return {name: value for name, value in output.axes.items() if name not in ("seed", *PROTOCOL_AXES)}


def seeds(output: Output) -> tuple[int, ...]:
    if "seed" in output.axes:
        return (output.axes["seed"],)
    return tuple(source.settings["seed"] for source in output.lineage() if "seed" in source.settings)


def identity(output: Output) -> str:
    """Equal for runs that trained or scored one model, or the same recipe with another seed."""
    maker = output.maker() if output.kind in SCORED else output
    if "seed" in output.axes:
        # The job says what is alike: a sweep may have picked other settings for each seed.
        source: Any = [output.job, (maker or output).stage]
    elif maker:
        source = _recipe(maker)
    else:
        given = output.settings | output.manifest.inputs
        source = [given.get(setting) for setting in ("model", "endpoint", "responses")]
    template = output.settings.get("template") if output.kind in SCORED else None
    return json.dumps([source, template, model_axes(output)], sort_keys=True)


def _recipe(output: Output) -> dict[str, Any]:
    sources = {setting: _recipe(source) for setting, source in output.needs.items()}
    everything = output.settings | output.manifest.inputs | sources
    return {setting: value for setting, value in everything.items() if setting not in NOT_RECIPE}


def by_model(outputs: Sequence[Output]) -> dict[str, list[Output]]:
    """Training runs under their names, with those that differ only in seed together."""
    groups: dict[str, list[Output]] = {}
    for output in outputs:
        groups.setdefault(identity(output), []).append(output)
    return dict(zip(names(list(groups.values())), groups.values(), strict=True))


def axis_text(value: Any) -> str:
    if isinstance(value, list):
        return "/".join(map(axis_text, value))
    return storage.name(value) if isinstance(value, str) and value.startswith("/") else str(value)


def with_axes(head: str, axes: Mapping[str, Any]) -> str:
    """Such as `dpo-bmc delta=2.5`."""
    return " ".join(
        [head, *(f"{name}={axis_text(value)}" for name, value in axes.items() if name != "method")]
    )


def names(groups: Sequence[Sequence[Output]]) -> list[str]:
    """For each group of like runs, the plainest name that no other group has."""
    choices = [_choices(group) for group in groups]
    chosen = [options[0] for options in choices]
    for level in range(1, max(map(len, choices), default=0)):
        uses = Counter(chosen)
        chosen = [
            options[min(level, len(options) - 1)] if uses[name] > 1 else name
            for name, options in zip(chosen, choices, strict=True)
        ]
    return chosen


def method(output: Output) -> str:
    """The name of a job's model, without the sweep's other values."""
    maker = output.maker() if output.kind in SCORED else output
    if maker is None:
        return _model_name(output)
    if maker.kind == "train":
        return str(maker.axes.get("method") or maker.summary["method"])
    return maker.stage or maker.name


def _choices(group: Sequence[Output]) -> list[str]:
    """Names from the plainest to the one that is certain to be unique."""
    first = group[0]
    makers = [(output.maker() if output.kind in SCORED else None) or output for output in group]
    if first.job:
        plain = with_axes(method(first), model_axes(first))
        return [plain, f"{makers[0].stage}: {plain}", f"{storage.name(first.job)}: {plain}", first.uri]
    own = _shared_name(makers) if first.maker() or first.kind not in SCORED else _model_name(first)
    return [own, _shared_name(group), "/".join(first.uri.split("/")[-2:]), first.uri]


def _model_name(output: Output) -> str:
    model = output.settings.get("model")
    return short_name(model) if model else output.stage or output.name


def opponent(versus: Output) -> str:
    maker = versus.needs.get("baseline")
    return maker.name if maker else short_name(versus.settings["baseline"])


def short_name(model: str) -> str:
    is_path = model.startswith("/") or not storage.is_local(model)
    return storage.name(model.removesuffix("/model") if is_path else model.partition("@")[0])


def _shared_name(outputs: Sequence[Output]) -> str:
    """`dpo` for dpo-seed1 and dpo-seed2."""
    folders = sorted({output.name for output in outputs})
    if len(folders) == 1:
        return folders[0]
    stem = os.path.commonprefix(folders)  # noqa: RUF071 (names, not paths)
    stem = stem.rstrip("0123456789=").removesuffix("seed").rstrip("-_.[, ")
    return stem or folders[0]
