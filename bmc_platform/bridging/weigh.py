"""`bmc weigh`: DPO-EW's token weights, as spans of characters that a model marks in each response."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from bmc_platform.bridging import asking
from bmc_platform.bridging.instructions import Instruction, section
from bmc_platform.bridging.settings import WeighSettings
from bmc_platform.bridging.sheet import Outcome, Sheet, Steps
from bmc_platform.bridging.statuses import ACCEPTED, NOT_TEXT
from bmc_platform.data.reading import read_pairs
from bmc_platform.data.records import Pair, Span, Tally
from bmc_platform.generation.requests import Completion, Request, without_reasoning
from bmc_platform.stage import StageContext, Summary

TOP_RATING = 5
EXPECTED_TOKENS = 200
MOST_MARKS = 64
MARK = re.compile(
    r"^[^\w\n]{0,6}(?:\d{1,2}[.)] )?(BETTER|WORSE) ?([1-5])\**:\** ?(.+)$", re.MULTILINE | re.IGNORECASE
)
INSTRUCTION = "\n\n".join(
    [
        "Two responses to a prompt follow, one better and one worse. Find the short phrases that make the "
        "better one good and the worse one bad, up to eight in each. Copy each phrase exactly, and rate how "
        f"much it matters from 1 (a little) to {TOP_RATING} (it decides the matter).",
        section("prompt", "prompt"),
        section("better", "chosen"),
        section("worse", "rejected"),
        "Write one line for each phrase and nothing else, in this form:\n"
        "BETTER 4: a phrase from the better response\nWORSE 5: a phrase from the worse response",
    ]
)


def run(settings: WeighSettings, context: StageContext) -> Summary:
    tally = Tally()
    with closing(Sheet(_steps(settings, tally), settings.seed)) as sheet:
        asked = asking.ask(sheet, _judge, settings.editor, settings, context, copies=True)
        written = asking.write_rows(context.out, _rows(sheet), tally)
    return {**tally.summary(), "written": written, **asked}


def estimate(settings: WeighSettings) -> Summary:
    tally = Tally()
    return asking.estimate(_steps(settings, tally), tally, settings)


def spans_in(reply: str, chosen: str, rejected: str) -> tuple[list[Span], list[Span]]:
    """Where each quoted phrase first stands in its response. A phrase that is not there is left out."""
    spans: dict[str, list[Span]] = {"better": [], "worse": []}
    for side, rating, quote in MARK.findall(without_reasoning(reply))[:MOST_MARKS]:
        response = chosen if side.lower() == "better" else rejected
        for phrase in (quote.strip(), quote.strip().strip("\"“”'`*")):
            if place := phrase and _place(phrase, response):
                spans[side.lower()].append(
                    {"start": place[0], "end": place[1], "weight": int(rating) / TOP_RATING}
                )
                break
    return spans["better"], spans["worse"]


def _place(phrase: str, response: str) -> tuple[int, int] | None:
    """As whole words if it can be, so that `5` is not found in `15`."""
    spaced = r"\s+".join(map(re.escape, phrase.split()))
    found = spaced and (re.search(rf"(?<!\w){spaced}(?!\w)", response) or re.search(spaced, response))
    return found.span() if found else None


def _steps(settings: WeighSettings, tally: Tally) -> Steps:
    instruction = Instruction(INSTRUCTION)
    if settings.instruction:
        shown = {"prompt", "chosen", "rejected"}
        instruction = Instruction.from_file(settings.instruction, shown=shown, hidden=set())

    def step(pair: Pair) -> Request | Outcome:
        if not asking.is_text(pair):
            return Outcome(NOT_TEXT)
        return Request(pair.row, instruction.messages(pair), EXPECTED_TOKENS)

    pairs = (pair.original() for pair in read_pairs(settings, tally))
    return ((pair, step(pair)) for pair in pairs)


def _judge(pair: Pair, reply: Completion) -> Outcome:
    if reply.cut_off:
        return Outcome("cut_off", asking.quoted(reply.text))
    spans = spans_in(reply.text, pair.chosen[0]["content"], pair.rejected[0]["content"])
    return Outcome(ACCEPTED, made=spans) if any(spans) else Outcome("no_spans", asking.quoted(reply.text))


def _rows(sheet: Sheet) -> Iterator[dict[str, Any]]:
    """A row with no usable marks stays, unweighted, so that every method trains on the same rows."""
    for pair, outcome in sheet.in_order():
        chosen, rejected = outcome.made or ([], [])
        yield asking.stored(replace(pair, chosen_spans=chosen, rejected_spans=rejected), outcome)
