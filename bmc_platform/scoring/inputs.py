"""Benchmarks as settings name them: built in, or a user's own file."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from bmc_platform import progress, storage
from bmc_platform.data import reading
from bmc_platform.data.columns import Columns
from bmc_platform.data.formats import file_rows
from bmc_platform.data.records import BadRow, Message, Tally
from bmc_platform.data.settings import SourceSettings
from bmc_platform.data.sources import data_files
from bmc_platform.errors import UserError
from bmc_platform.scoring.options import options_of, with_options
from bmc_platform.stage import Summary
from evals import benchmarks, names
from evals.items import Benchmark, Item
from evals.sources import Sources

LONGEST_GOLD_WORDS = 25  # a longer text is a model answer, which no response would repeat


def sources(data_dir: str | None) -> Sources:
    return Sources(storage.home() / "benchmarks", data_dir and storage.absolute(data_dir))


def load(name: str, data_dir: str | None, columns: dict[str, str]) -> tuple[Benchmark, Summary]:
    """The benchmark, and what to say in its result about rows that were set aside."""
    if not names.is_question_file(name):
        return benchmarks.load(name, sources(data_dir)), {}
    tally, items = Tally(), []
    for question in reading.read_questions(SourceSettings.parse({"data": name, "columns": columns}), tally):
        solution = question.solution.strip()
        gold = question.answer or (None if "\n" in solution else solution)
        if gold is None or len(gold.split()) > LONGEST_GOLD_WORDS:
            tally.set_aside(question.row, "no_final_answer")
        elif item := _item(question.row, question.prompt, tally, gold):
            items.append(item)
    if 2 * len(items) < tally.rows:
        raise UserError(
            f"Only {len(items)} of the {tally.rows} rows of {name} have a question with a short answer. "
            "Name its column with --columns answer=COLUMN. For open prompts, use `bmc versus`."
        )
    rows = chain.from_iterable(file_rows(uri, Columns(columns).is_column) for uri in data_files(name))
    options = {index: options_of(row) for index, row in enumerate(rows) if isinstance(row, dict)}
    items = with_options(items, options, name)
    return benchmarks.of_questions(names.label(name), items, tally.rows), _set_aside(name, tally)


def response_rows(uri: str) -> Iterator[dict[str, Any]]:
    """A broken row is refused, not set aside: a score of the rest would pass for the whole file's."""
    for file in data_files(uri):
        for row in file_rows(file, lambda name: name.lower() in ("index", "response")):
            if isinstance(row, BadRow):
                raise UserError(f"Cannot read the responses: {row}. Correct or remove that row.")
            yield row


def load_prompts(settings: SourceSettings) -> tuple[Benchmark, Summary]:
    """The prompts of any data set, for two models to answer."""
    tally = Tally()
    items = [
        item for row, prompt in reading.read_requests(settings, tally) if (item := _item(row, prompt, tally))
    ]
    if not items:
        raise UserError(f"{settings.data} has no prompt that ends on a user's turn. Check its --columns.")
    return benchmarks.of_prompts("versus", items), _set_aside(settings.data, tally)


def _item(row: int, prompt: list[Message], tally: Tally, gold: str = "") -> Item | None:
    if (
        any(turn["role"] == "tool" or turn.get("tool_calls") for turn in prompt)
        or prompt[-1]["role"] != "user"
    ):
        tally.set_aside(row, "needs_tools")
        return None
    earlier = tuple({"role": turn["role"], "content": turn["content"]} for turn in prompt[:-1])
    return Item(row - 1, prompt[-1]["content"], gold, earlier=earlier)


def _set_aside(name: str, tally: Tally) -> Summary:
    counts = tally.summary()
    if not counts["dropped"]:
        return {}
    reasons = ", ".join(f"{count} {reason}" for reason, count in counts["dropped"].items())
    progress.say(f"Rows of {name} set aside: {reasons}.")
    return {"dropped": counts["dropped"], "dropped_rows": counts["dropped_rows"]}
