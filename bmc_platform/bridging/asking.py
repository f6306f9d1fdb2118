"""Ask a model about every open row of a sheet. `bridge`, `pairs` and `weigh` differ only around this."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

from bmc_platform import progress, storage
from bmc_platform.bridging.settings import AskingSettings
from bmc_platform.bridging.sheet import Outcome, Sheet, Steps
from bmc_platform.bridging.statuses import ACCEPTED, FAILED, NOT_SELECTED
from bmc_platform.bridging.watch import Watch
from bmc_platform.data.records import Pair, Tally
from bmc_platform.data.sources import suffixes
from bmc_platform.errors import StageError, UserError
from bmc_platform.generation import pool
from bmc_platform.generation.journal import Journal
from bmc_platform.generation.requests import Completion, rough_prompt_tokens
from bmc_platform.stage import StageContext, Summary

Judge = Callable[[Any, Completion], Outcome]
QUOTED_ENDS = 80
MOST_FRUITLESS_ROUNDS = 2


def ask(
    sheet: Sheet, judge: Judge, model: str, settings: AskingSettings, context: StageContext, *, copies: bool
) -> Summary:
    """Give every open row an outcome, from saved answers first. Returns what that took."""
    _check_name(context.out)
    total = sheet.open_rows()
    watch = Watch(total, settings)
    journal = Journal(context.work)
    tokens: Counter[str] = Counter()

    def settle(completion: Completion) -> bool:
        source = sheet.open_source(completion.row)
        if source is None or completion.fault == "fatal":
            return False
        outcome = (
            Outcome(completion.fault, completion.detail) if completion.fault else judge(source, completion)
        )
        sheet.settle(completion.row, outcome)
        watch.count(completion.row, outcome)
        tokens.update(prompt=completion.prompt_tokens, completion=completion.completion_tokens)
        return True

    resumed = sum(map(settle, journal.replay()))
    if resumed:
        progress.say(f"{context.name}: {resumed:,} of {total:,} answers were saved by an earlier run.")
    watch.check()
    if resumed < total:
        generate = pool.connect(model, settings, context, copies=copies).generate
        with progress.bar(context.name, total, unit="row", done=resumed) as advance, closing(journal):
            fruitless = 0  # one round is enough, unless a worker is lost
            while left := sheet.open_rows():
                with closing(generate(sheet.requests())) as arrivals:
                    for completions in arrivals:
                        journal.add(completions)
                        settled = sum(map(settle, completions))
                        if settled or watch.counts.total() < total:  # a slow row must not look like a hang
                            advance(settled, f"{watch.counts[ACCEPTED]:,} accepted")
                        _raise_fatal(completions)
                        watch.check()
                        context.check_stop()
                fruitless = fruitless + 1 if sheet.open_rows() == left else 0
                if fruitless == MOST_FRUITLESS_ROUNDS:
                    raise StageError(
                        f"Workers keep dying before they answer, with {left:,} rows left. Give them more "
                        "memory or a lower --context-length. The answers so far are saved."
                    )
    return {
        "statuses": sheet.statuses(),
        "accepted_share": watch.counts[ACCEPTED] / watch.judged if watch.judged else None,
        "unanswered": watch.counts[FAILED],
        "resumed": resumed,
        **_bill(tokens["prompt"], tokens["completion"], settings),
    }


def estimate(steps: Steps, tally: Tally, settings: AskingSettings, share: float = 1) -> Summary:
    """The size of a job that asks about `share` of the open rows, without a tokenizer or the network."""
    statuses: Counter[str] = Counter()
    open_rows = prompt_tokens = completion_tokens = 0
    for _, step in steps:
        if isinstance(step, Outcome):
            statuses[step.status] += 1
            continue
        open_rows += 1
        prompt_tokens += rough_prompt_tokens(step)
        completion_tokens += min(step.expected_tokens, settings.max_tokens or step.expected_tokens)
    requests = round(share * open_rows)
    statuses[NOT_SELECTED] = open_rows - requests
    asked = requests / max(open_rows, 1)
    return {
        **tally.summary(),
        "requests": requests,
        "statuses": dict((+statuses).most_common()),
        **_bill(round(asked * prompt_tokens), round(asked * completion_tokens), settings),
    }


def write_rows(uri: str, rows: Iterable[dict[str, Any]], tally: Tally) -> int:
    """Write the output whole, or not at all. Returns the number of rows."""
    written = 0
    with storage.writer(uri) as file:
        for row in rows:
            file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            written += 1
        if not written:
            why = ", ".join(f"{len(numbers):,} {reason}" for reason, numbers in tally.dropped_rows.items())
            raise StageError(f"No row is left to write: {why}. Check the data and the model.")
    return written


def stored(pair: Pair, outcome: Outcome) -> dict[str, Any]:
    return replace(pair, status=outcome.status).stored() | {"status_detail": outcome.detail}


def is_text(pair: Pair) -> bool:
    return not any(reply.get("tool_calls") for reply in (*pair.chosen, *pair.rejected))


def quoted(reply: str) -> str:
    """Enough of a reply to see why it was refused."""
    short = reply if len(reply) <= 2 * QUOTED_ENDS else f"{reply[:QUOTED_ENDS]} […] {reply[-QUOTED_ENDS:]}"
    return f"The model wrote {short!r}."


def _check_name(out: str) -> None:
    """Readers go by a file's ending, so under another format's the result would be unreadable."""
    kind, compression = suffixes(out)
    if compression or kind not in ("", "json", "jsonl", "ndjson"):
        raise UserError(f"The output is plain JSON lines, so it cannot be {out}. End --out in .jsonl.")


def _raise_fatal(completions: list[Completion]) -> None:
    for completion in completions:
        if completion.fault == "fatal":
            raise UserError(
                f"{completion.detail} The answers so far are saved, and the same command goes on."
            )


def _bill(prompt_tokens: int, completion_tokens: int, settings: AskingSettings) -> Summary:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "cost": settings.cost(prompt_tokens, completion_tokens),
    }
