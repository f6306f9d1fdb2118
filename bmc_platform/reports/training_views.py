"""What the report shows of training: curves, held-out rewards, and rewards token by token."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bmc_platform.reports import charts
from bmc_platform.reports.runs import Output
from bmc_platform.training.methods import LossConfig, parse_method

Models = Mapping[str, Sequence[Output]]  # a model's name: its runs, one for each seed

CURVES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm, before clipping",
    "val_kl": "KL on held-out winners, lower bound",
    "margin": "Reward margin",
    "logp_chosen": "Log-probability of winners",
    "logp_rejected": "Log-probability of losers",
}
SFT_CURVES = {"loss": "SFT loss", "grad_norm": "SFT gradient norm, before clipping"}
SIDES = {"chosen": "Winner", "rejected": "Loser"}
POSITIONS = ("first", "later", "all")
HEAT_MAP_PAIRS = 3
HEAT_MAP_TOKENS = 600


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def curves(models: Models, titles: Mapping[str, str]) -> list[dict[str, Any]]:
    """One chart for each metric that was logged. A line is the mean over a model's seeds."""
    series: dict[str, dict[str, list[charts.Point]]] = {metric: {} for metric in titles}
    for name, outputs in models.items():
        steps = [step for output in outputs for step in output.lines("metrics.jsonl")]
        for metric in titles:
            values: dict[int, list[float]] = {}
            for step in steps:
                if step.get(metric) is not None:
                    values.setdefault(step["step"], []).append(step[metric])
            series[metric][name] = [charts.Point(x, sum(ys) / len(ys)) for x, ys in sorted(values.items())]
    drawn = (charts.line_chart(title, "step", series[metric]) for metric, title in titles.items())
    return [chart for chart in drawn if chart]


def held_out(models: Models) -> list[dict[str, Any]]:
    rows = []
    for name, outputs in models.items():
        row = {
            key: mean(o.summary.get(f"val_{key}") for o in outputs) for key in ("margin", "accuracy", "kl")
        }
        if row["margin"] is not None:
            first = outputs[0]
            beta = _beta(first) if parse_method(first.summary["method"]).needs_reference else None
            rows.append(row | {"name": name, "pairs": first.summary["held_out"], "beta": beta})
    return rows


def _beta(output: Output) -> float:
    return output.settings.get("beta") or LossConfig.beta


def span_confidence(models: Models) -> list[dict[str, Any]]:
    """Mean −log π of the first token of each diff span, of its later tokens, and of all tokens."""
    rows = []
    for name, outputs in models.items():
        if pairs := [pair for output in outputs for pair in output.lines("tokens.jsonl")]:
            sides = {label: _surprise([pair[side] for pair in pairs]) for side, label in SIDES.items()}
            longest = max(value or 0 for means in sides.values() for value in means.values())
            counted = {"pairs": len(pairs) // len(outputs), "held_out": pairs[0]["held_out"]}
            rows.append({"name": name, "sides": sides, "longest": longest} | counted)
    return rows


def _surprise(responses: Iterable[dict[str, Any]]) -> dict[str, float | None]:
    surprises: dict[str, list[float]] = {position: [] for position in POSITIONS}
    for response in responses:
        diff = response["diff"]
        for logp, differs, follows_diff in zip(response["logp"], diff, [0, *diff], strict=False):
            surprises["all"].append(-logp)
            if differs:
                surprises["later" if follows_diff else "first"].append(-logp)
    return {position: mean(values) for position, values in surprises.items()}


def heat_maps(models: Models) -> list[dict[str, Any]]:
    """β log(π/π_ref) for each token of a few prompts' pairs, under every model that scored them."""
    by_prompt: dict[str, dict[str, dict[str, Any]]] = {}
    for name, (output, *_) in models.items():
        for pair in output.lines("tokens.jsonl"):
            if pair["chosen"]["ref_logp"] is not None:
                by_prompt.setdefault(pair["prompt"], {}).setdefault(name, pair)
    maps: list[dict[str, Any]] = []
    unseen = set(models)
    # Prompts that many models share come first. Models of other splits or data then get one of their own.
    for prompt, pairs in sorted(by_prompt.items(), key=lambda item: -len(item[1])):
        if len(maps) < HEAT_MAP_PAIRS or unseen & pairs.keys():
            unseen -= pairs.keys()
            rows = {name: _heat_row(pair, _beta(models[name][0])) for name, pair in pairs.items()}
            maps.append({"prompt": prompt, "rows": rows})
    return maps


def _heat_row(pair: dict[str, Any], beta: float) -> dict[str, Any]:
    sides = {label: _rewarded(pair[side], beta) for side, label in SIDES.items()}
    sizes = [abs(token["reward"]) for side in sides.values() for token in side["tokens"]]
    # One outlier must not wash out the rest.
    full = statistics.quantiles(sizes, n=50, method="inclusive")[-1]
    full = full if full and math.isfinite(full) else 1.0
    return {"sides": sides, "beta": beta, "full": full, "held_out": pair["held_out"]}


def _rewarded(response: dict[str, Any], beta: float) -> dict[str, Any]:
    columns = zip(response["tokens"], response["diff"], response["logp"], response["ref_logp"], strict=True)
    tokens = [
        {"text": text, "diff": diff, "reward": beta * (logp - ref)} for text, diff, logp, ref in columns
    ]
    return {
        "tokens": tokens[:HEAT_MAP_TOKENS],
        "hidden": max(0, len(tokens) - HEAT_MAP_TOKENS),
        "total": sum(token["reward"] for token in tokens),
    }
