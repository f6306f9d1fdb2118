"""`bmc bridge`: edit one response of each pair until little but what matters tells the two apart."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from bmc_platform.bridging import asking, gates, instructions, replies
from bmc_platform.bridging.instructions import Instruction
from bmc_platform.bridging.settings import BridgeSettings
from bmc_platform.bridging.sheet import Outcome, Sheet, Steps
from bmc_platform.bridging.statuses import ACCEPTED, NO_CHANGE, NOT_TEXT
from bmc_platform.data.diff import marked_words
from bmc_platform.data.reading import read_pairs
from bmc_platform.data.records import Pair, Tally
from bmc_platform.generation.requests import Completion, Request, rough_tokens
from bmc_platform.stage import StageContext, Summary

ACCEPTED_SAMPLES = 5
LONGEST_SAMPLE = 3000  # characters: a summary is stored with every run, and read in a terminal


def run(settings: BridgeSettings, context: StageContext) -> Summary:
    tally, by_task = Tally(), instructions.for_editing(settings)
    with closing(Sheet(_steps(settings, by_task, tally), settings.seed)) as sheet:
        sheet.select(settings.proportion)
        judge = partial(_judge, settings, by_task)
        asked = asking.ask(sheet, judge, settings.editor, settings, context, copies=True)
        record = _Record(settings, tally)
        written = asking.write_rows(context.out, record.rows(sheet), tally)
    return {
        **tally.summary(),
        "written": written,
        **asked,
        "edit_distance_before": record.distances["before"] / written,
        "edit_distance_after": record.distances["after"] / written,
        "samples": [*record.accepted, *record.refused.values()],
    }


def estimate(settings: BridgeSettings) -> Summary:
    tally = Tally()
    steps = _steps(settings, instructions.for_editing(settings), tally)
    return asking.estimate(steps, tally, settings, settings.proportion)


def _steps(settings: BridgeSettings, by_task: dict[str, Instruction], tally: Tally) -> Steps:
    def step(pair: Pair) -> Request | Outcome:
        if not asking.is_text(pair):
            return Outcome(NOT_TEXT)
        messages = by_task[instructions.task_of(pair, settings)].messages(pair)
        expected = max(map(rough_tokens, _draft_and_other(pair, settings)))
        return Request(pair.row, messages, expected)

    pairs = (pair.original() for pair in read_pairs(settings, tally))
    return ((pair, step(pair)) for pair in pairs)


def _draft_and_other(pair: Pair, settings: BridgeSettings) -> tuple[str, str]:
    chosen, rejected = pair.chosen[0]["content"], pair.rejected[0]["content"]
    return (rejected, chosen) if settings.improves else (chosen, rejected)


def _judge(
    settings: BridgeSettings, by_task: dict[str, Instruction], pair: Pair, reply: Completion
) -> Outcome:
    draft, other = _draft_and_other(pair, settings)
    text = replies.edit_in(reply.text, draft)
    if not reply.cut_off and replies.says_no_change(text, draft, other):
        # A winner that the editor would not make worse is still a winner, so its pair stays.
        return Outcome(NO_CHANGE if settings.improves else "unchanged", asking.quoted(text))
    edit = gates.Edit(
        text,
        draft,
        other,
        prompt=instructions.conversation_text(pair),
        instruction=by_task[instructions.task_of(pair, settings)].fixed_text,
        cut_off=reply.cut_off,
        answer=pair.answer,
        improves=settings.improves,
    )
    gate = gates.refusing_gate(edit, settings.skip_gates)
    if gate == "gold_answer":
        gate = "wrong_answer" if settings.improves else "still_right"
    return Outcome(gate, asking.quoted(reply.text), text) if gate else Outcome(ACCEPTED, made=text)


class _Record:
    """Turns outcomes into the output's rows, and notes distances and samples on the way."""

    def __init__(self, settings: BridgeSettings, tally: Tally) -> None:
        self._settings, self._tally = settings, tally
        self.distances: dict[str, float] = {"before": 0.0, "after": 0.0}
        self.accepted: list[dict[str, Any]] = []
        self.refused: dict[str, dict[str, Any]] = {}  # the first of each status

    def rows(self, sheet: Sheet) -> Iterator[dict[str, Any]]:
        for pair, outcome in sheet.in_order():
            if outcome.status == NO_CHANGE:
                self._tally.set_aside(pair.row, NO_CHANGE)
                continue
            draft, other = _draft_and_other(pair, self._settings)
            before = after = gates.distance(draft, other)
            bridged = Pair(pair.row, pair.prompt, pair.chosen, pair.rejected, pair.tools, pair.answer)
            if outcome.status == ACCEPTED:
                after = gates.distance(draft, outcome.made)
                if self._settings.improves:
                    bridged = replace(bridged, chosen=[pair.rejected[0] | {"content": outcome.made}])
                else:
                    bridged = replace(bridged, rejected=[pair.chosen[0] | {"content": outcome.made}])
            self.distances["before"] += before
            self.distances["after"] += after
            self._sample(pair, outcome, draft)
            yield asking.stored(
                replace(bridged, original_chosen=pair.chosen, original_rejected=pair.rejected), outcome
            )

    def _sample(self, pair: Pair, outcome: Outcome, draft: str) -> None:
        accepted = outcome.status == ACCEPTED
        wanted = len(self.accepted) < ACCEPTED_SAMPLES if accepted else outcome.status not in self.refused
        if not (wanted and outcome.made):
            return
        sample = {
            "row": pair.row,
            "prompt": pair.prompt[-1]["content"][:LONGEST_SAMPLE],
            "status": outcome.status,
            "diff": marked_words(draft[:LONGEST_SAMPLE], outcome.made[:LONGEST_SAMPLE]),
        }
        if accepted:
            self.accepted.append(sample)
        else:
            self.refused[outcome.status] = sample
