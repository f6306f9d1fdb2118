"""`bmc pairs`: losers that the model writes itself, from a question or from the start of a winner."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from bmc_platform.bridging import asking
from bmc_platform.bridging.settings import PairsSettings
from bmc_platform.bridging.sheet import Outcome, Sheet, Steps
from bmc_platform.bridging.statuses import ACCEPTED, ALREADY_RIGHT, NOT_TEXT
from bmc_platform.data.diff import WORD
from bmc_platform.data.reading import read_pairs, read_questions
from bmc_platform.data.records import Pair, Question, Tally
from bmc_platform.generation.requests import (
    REASONING_END,
    Completion,
    Request,
    rough_tokens,
    without_reasoning,
)
from bmc_platform.stage import StageContext, Summary
from evals.answers import is_correct

LEAST_TOKENS = 1024  # a model's own answer can be far longer than the gold solution


def run(settings: PairsSettings, context: StageContext) -> Summary:
    tally = Tally()
    with closing(Sheet(_steps(settings, tally), settings.seed)) as sheet:
        asked = asking.ask(sheet, partial(_judge, settings), settings.model, settings, context, copies=False)
        rows = _own_rows(sheet, tally) if settings.loser == "own" else _continued_rows(sheet)
        written = asking.write_rows(context.out, rows, tally)
    return {**tally.summary(), "written": written, **asked}


def estimate(settings: PairsSettings) -> Summary:
    tally = Tally()
    return asking.estimate(_steps(settings, tally), tally, settings)


def start_of(text: str, share: float) -> str:
    """The first share of the words. It ends before a space, where a token ends too."""
    words = WORD.findall(text.rstrip())
    return "".join(words[: int(share * len(words))])


def _steps(settings: PairsSettings, tally: Tally) -> Steps:
    def answer(question: Question) -> Request:
        return Request(
            question.row, question.prompt, rough_tokens(question.solution), least_tokens=LEAST_TOKENS
        )

    def continuation(pair: Pair) -> Request | Outcome:
        if pair.chosen[0].keys() != {"role", "content"}:
            return Outcome(NOT_TEXT)
        winner = pair.chosen[0]["content"]
        prefix = start_of(winner, settings.prefix_share)
        return Request(pair.row, pair.prompt, rough_tokens(winner), pair.tools, prefix, LEAST_TOKENS)

    if settings.loser == "own":
        return ((question, answer(question)) for question in read_questions(settings, tally))
    pairs = (pair.original() for pair in read_pairs(settings, tally))
    return ((pair, continuation(pair)) for pair in pairs)


def _judge(settings: PairsSettings, source: Question | Pair, reply: Completion) -> Outcome:
    winner = source.solution if isinstance(source, Question) else source.chosen[0]["content"]
    if reply.cut_off:
        return Outcome("cut_off", asking.quoted(reply.text))
    # Against a winner with no reasoning, a loser's would only teach the model not to reason.
    text = without_reasoning(reply.text, keep=len(REASONING_END.findall(winner)))
    text = text if text == reply.text else text.lstrip()
    if not text.strip():
        return Outcome("empty")
    if text.split() == winner.split():
        return Outcome(ALREADY_RIGHT)
    must_be_wrong = isinstance(source, Question) and not settings.keep_correct
    if must_be_wrong and source.answer and is_correct(text, source.answer, source.prompt[-1]["content"]):
        return Outcome(ALREADY_RIGHT)
    return Outcome(ACCEPTED, made=text)


def _own_rows(sheet: Sheet, tally: Tally) -> Iterator[dict[str, Any]]:
    for question, outcome in sheet.in_order():
        if outcome.status == ACCEPTED:
            chosen, rejected = _reply(question.solution), _reply(outcome.made)
            yield Pair(question.row, question.prompt, chosen, rejected, answer=question.answer).stored()
        else:
            tally.set_aside(question.row, outcome.status, outcome.detail)


def _continued_rows(sheet: Sheet) -> Iterator[dict[str, Any]]:
    """A row with no usable continuation keeps its loser, so that every method trains on the same rows."""
    for pair, outcome in sheet.in_order():
        rejected = _reply(outcome.made) if outcome.status == ACCEPTED else pair.rejected
        plain = Pair(pair.row, pair.prompt, pair.chosen, rejected, pair.tools, pair.answer, continued=True)
        yield asking.stored(
            replace(plain, original_chosen=pair.chosen, original_rejected=pair.rejected), outcome
        )


def _reply(text: str) -> list[dict[str, Any]]:
    return [{"role": "assistant", "content": text}]
