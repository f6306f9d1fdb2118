"""Responses that the user already has, matched to a benchmark's items."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from evals.asking import MOST_FAILED, Entry
from evals.benchmarks import CHECKERS
from evals.errors import InputError
from evals.items import Benchmark

CURE = 'Each row must be like {"index": 0, "response": "..."}.'
QUESTION_COLUMNS = ("prompt", "question", "instruction", "problem")
ITEMS_TRIED_SHIFTED = 40


def match(
    benchmark: Benchmark, rows: Iterable[Mapping[str, Any]], file: str, limit: int | None
) -> tuple[Benchmark, list[Entry]]:
    """The part of a whole benchmark that the rows answer, in the benchmark's order."""
    found = _by_index(benchmark, rows, file)
    _refuse_counting_from_one(benchmark, found, file)
    items = [item for item in benchmark.items[:limit] if item.index in found]
    if not items:
        raise InputError(f"{file} has no response to any item{' within the limit' if limit else ''}. {CURE}")
    entries = [found[item.index] for item in items]
    if (nulls := sum("error" in entry for entry in entries)) > MOST_FAILED * len(entries):
        raise InputError(f"{nulls} of the {len(entries)} responses in {file} are null. Generate them first.")
    return replace(benchmark, items=items), entries


def _by_index(benchmark: Benchmark, rows: Iterable[Mapping[str, Any]], file: str) -> dict[int, Entry]:
    prompts = {item.index: item.prompt for item in benchmark.items}
    positions = {prompt: index for index, prompt in prompts.items()}
    last = max([*prompts, *benchmark.set_aside])
    found: dict[int, Entry] = {}
    for number, given in enumerate(rows, start=1):
        where = f"Row {number} of {file}"
        row = {name.strip().lower(): value for name, value in given.items()}
        index, entry = _read(row, where)
        if not 0 <= index <= last:
            raise InputError(
                f"{where}: index {index} is no item of {benchmark.name} (0 to {last}). "
                "Give each item's position, counting from 0."
            )
        if index in found:
            raise InputError(f"{where}: index {index} comes twice. Keep one response for each item.")
        for text in (row.get(name) for name in QUESTION_COLUMNS):
            if isinstance(text, str) and text in positions and text != prompts.get(index, text):
                raise InputError(
                    f"{where} has index {index}, but its question is item {positions[text]} of "
                    f"{benchmark.name}. Give each item's position in the benchmark's file, counting from 0."
                )
        found[index] = entry
    return found


def _read(row: Mapping[str, Any], where: str) -> tuple[int, Entry]:
    if missing := [name for name in ("index", "response") if name not in row]:
        raise InputError(f"{where} has no '{missing[0]}', only {', '.join(list(row)[:10])[:200]}. {CURE}")
    # Spreadsheets keep 3 as text, and pandas may make it 3.0.
    if not (index := re.fullmatch(r"(-?\d{1,12})(?:\.0+)?", str(row["index"]).strip())):
        raise InputError(f"{where} needs a whole number as its index. {CURE}")
    response = row["response"]
    if isinstance(response, list) and len(response) == 1:
        response = response[0]
    if response is None or response != response:  # pandas writes a gap as NaN
        return int(index[1]), {"error": "The file has no response."}
    if not isinstance(response, str | int | float):
        raise InputError(f"{where} needs one text as its response. {CURE}")
    cut_off = {"true": True, "false": False}.get(str(row.get("cut_off")).lower())
    return int(index[1]), {"response": str(response).encode(errors="replace").decode(), "cut_off": cut_off}


def _refuse_counting_from_one(benchmark: Benchmark, found: Mapping[int, Entry], file: str) -> None:
    """A part of a benchmark that is numbered from 1 has no index out of range, and would score near 0."""
    if min(found, default=0) != 1 or benchmark.scorer not in CHECKERS:
        return
    check = CHECKERS[benchmark.scorer]
    as_given, shifted = (
        sum(
            check(found.get(item.index + shift, {}).get("response", ""), item.gold, item.prompt).correct
            for item in benchmark.items[:ITEMS_TRIED_SHIFTED]
        )
        for shift in (0, 1)
    )
    if shifted > 2 * as_given + 2:
        raise InputError(
            f"{file} counts from 1: each response answers the item before its index. Count from 0."
        )
