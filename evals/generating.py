"""A model's responses to a benchmark."""

from functools import partial
from typing import Any

from evals.asking import Asker, Entry, Job, Model
from evals.client import Client
from evals.errors import RequestRefused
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
