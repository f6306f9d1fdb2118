"""A benchmark's scored items, and the figures that sum them up."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from evals import statistics
from evals.asking import Entry
from evals.benchmarks import CHECKERS
from evals.items import Benchmark, Item
from evals.journal import digest

# Raised whenever prompts or scoring change, so that old and new scores are not put in one column.
PROTOCOL_VERSION = 1

Row = dict[str, Any]


@dataclass(frozen=True)
class Result:
    name: str
    rows: list[Row]  # one for each item
    summary: dict[str, Any]


def unscored_row(item: Item, answer: Entry) -> Row:
    """An item with no score has no weight either, so it moves no mean."""
    return {
        "index": item.index,
        "prompt": item.prompt,
        "response": None,
        **{key: value for key, value in answer.items() if key not in ("opening", "context")},
        "extracted": None,
        "verdict": "failed",
        "score": None,
        "weight": 0,
    }


def checked_row(benchmark: Benchmark, item: Item, answer: Entry) -> Row:
    row = unscored_row(item, answer) | {"gold": item.gold}
    if "error" in answer:
        return row
    verdict = CHECKERS[benchmark.scorer](answer["response"], item.gold, item.prompt)
    word = "correct" if verdict.correct else "unparsed" if verdict.extracted is None else "wrong"
    return row | {
        "extracted": verdict.extracted,
        "verdict": word,
        "score": float(verdict.correct),
        "weight": 1,
    }


def outcome(score: float) -> str:
    return "win" if score > 0.5 else "loss" if score < 0.5 else "tie"


def figures(rows: list[Row], *, in_tokens: bool = False) -> dict[str, Any]:
    scored = [row for row in rows if row["score"] is not None]
    scores, weights = [row["score"] for row in scored], [row["weight"] for row in scored]
    answered = [row for row in rows if isinstance(row["response"], str)]
    tokens = [row.get("tokens") for row in answered]
    mean_tokens = fmean(count or 0 for count in tokens) if tokens and None not in tokens else None
    in_tokens = in_tokens and mean_tokens is not None
    known_ends = [row["cut_off"] for row in answered if row.get("cut_off") is not None]
    return {
        "score": statistics.mean(scores, weights) if scored else None,
        "n": len(scored),
        "interval": list(statistics.interval(scores, weights)) if scored else None,
        "mean_length": mean_tokens if in_tokens else fmean([len(row["response"]) for row in answered] or [0]),
        "length_unit": "tokens" if in_tokens else "characters",
        "mean_tokens": mean_tokens,
        "cut_off": sum(map(bool, known_ends)) if known_ends else None,
        "unparsed": sum(row["verdict"] == "unparsed" for row in rows),
        "failed": sum(row["verdict"] == "failed" for row in rows),
    }


def summarise(
    benchmark: Benchmark, answers: list[Entry], rows: list[Row], seed: int | None
) -> dict[str, Any]:
    """`seed` is None for saved responses, whose decoding is unknown."""
    protocol: dict[str, Any] = {
        "version": PROTOCOL_VERSION,
        "scorer": benchmark.scorer,
        "data_sha256": digest([[item.index, item.messages, item.gold] for item in benchmark.items]),
        "official_data": benchmark.official,
    }
    if seed is None:
        protocol["responses"] = "saved"
    else:
        protocol |= {
            "shots": 0,
            "temperature": benchmark.temperature,
            "max_tokens": benchmark.max_tokens,
            "stop": list(benchmark.stop),
            "seed": seed,
        }
        if benchmark.opening:
            ways = sorted({answer["opening"] for answer in answers if "error" not in answer})
            protocol |= {"opening": benchmark.opening, "opening_by": " and ".join(ways)}
    return figures(rows, in_tokens=benchmark.scorer == "arenahard") | {
        "metric": "accuracy" if benchmark.scorer in CHECKERS else "win rate",
        "context": next((answer["context"] for answer in answers if "context" in answer), None),
        "total": benchmark.total,
        "limit": len(rows) if len(rows) < benchmark.total else None,
        "judge": None,
        "protocol": protocol,
    }
