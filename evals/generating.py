"""A model's responses to a benchmark: asked for, or read from a file."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from evals.asking import MOST_FAILED, Asker, Entry, Job, Model
from evals.client import Client
from evals.errors import InputError, RequestRefused
from evals.items import Benchmark, Item

# How vLLM and our own server are told to go on from the last message.
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
# Stands in for the opening where an endpoint cannot go on from one.
OPENING_REQUEST = '\n\n{opening}End with "The answer is", then the option.'


def generate(asker: Asker, model: Model, benchmark: Benchmark, seed: int) -> list[Entry]:
    """For each item {response, cut_off, tokens, opening, context}, or {error}."""
    decoding: dict[str, Any] = {"max_tokens": benchmark.max_tokens, "temperature": benchmark.temperature}
    if benchmark.stop:
        decoding["stop"] = list(benchmark.stop)

    async def find_out_about_openings(client: Client) -> None:
        if benchmark.opening and model.continues is None:
            model.continues = await _continues(client)
            if not model.continues:
                asker.say(
                    f"The endpoint cannot go on from an opened answer, so {benchmark.name} asks in words."
                )

    async def answer(item: Item, client: Client) -> Entry:
        messages, extra, opening = item.messages, dict[str, Any](), None
        if benchmark.opening and model.continues:
            messages.append({"role": "assistant", "content": benchmark.opening})
            extra, opening = dict(CONTINUE), "continued"
        elif benchmark.opening:
            messages[-1]["content"] += OPENING_REQUEST.format(opening=benchmark.opening)
            opening = "requested"
        if benchmark.temperature:
            extra["seed"] = seed + item.index
        reply = await client.chat(messages, **decoding, **extra)
        return {
            "response": reply.text,
            "cut_off": reply.cut_off,
            "tokens": reply.completion_tokens,
            "opening": opening,
            "context": client.endpoint.context,
        }

    jobs = [
        Job([item.index, item.messages, benchmark.opening, decoding, seed], partial(answer, item))
        for item in benchmark.items
    ]
    return asker.all(model, f"{benchmark.name} answers", jobs, before=find_out_about_openings)


async def _continues(client: Client) -> bool:
    """A server may refuse the request, or ignore it. One that honours it reads a shorter prompt."""
    messages = [{"role": "user", "content": "Count to three."}, {"role": "assistant", "content": "One,"}]
    try:
        opened = await client.chat(messages, max_tokens=1, **CONTINUE)
        closed = await client.chat(messages, max_tokens=1)
    except RequestRefused:
        return False
    return 0 < (opened.prompt_tokens or 0) < (closed.prompt_tokens or 0)


def saved(
    benchmark: Benchmark, lines: Iterable[str], file: str, limit: int | None
) -> tuple[Benchmark, list[Entry]]:
    """The part of a whole benchmark that a file of responses answers, in the benchmark's order."""
    known = {item.index for item in benchmark.items}
    found: dict[int, Entry] = {}
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        index, entry = _saved_line(line, f"Line {number} of {file}")
        if index not in known or index in found:
            fault = "comes twice" if index in found else f"is no item of {benchmark.name} (0 to {max(known)})"
            raise InputError(
                f"Line {number} of {file}: index {index} {fault}. Give each item's position once."
            )
        found[index] = entry
    items = [item for item in benchmark.items[:limit] if item.index in found]
    if not items:
        raise InputError(f"{file} has no response to any item{' within the limit' if limit else ''}.")
    entries = [found[item.index] for item in items]
    if (nulls := sum("error" in entry for entry in entries)) > MOST_FAILED * len(entries):
        raise InputError(f"{nulls} of the {len(entries)} responses in {file} are null. Generate them first.")
    return replace(benchmark, items=items), entries


def _saved_line(line: str, where: str) -> tuple[int, Entry]:
    cure = 'Each line must be like {"index": 0, "response": "..."}.'
    try:
        row = json.loads(line)
        index, response = row["index"], row["response"]
    except (ValueError, RecursionError, TypeError):
        raise InputError(f"{where} is not a JSON object. {cure}") from None
    except KeyError as error:
        raise InputError(f"{where} has no {error}. {cure}") from None
    if type(index) is not int or not isinstance(response, str | None):
        raise InputError(f"{where} needs a whole number as its index and text as its response. {cure}")
    if response is None:
        return index, {"error": "The file has no response."}
    return index, {"response": response.encode(errors="replace").decode(), "cut_off": row.get("cut_off")}
