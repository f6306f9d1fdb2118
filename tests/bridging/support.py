"""Running a stage as a command, or on recorded answers, which needs neither Ray nor a model."""

import json
from contextlib import closing

from bmc_platform.generation.journal import Journal
from bmc_platform.generation.requests import Completion
from bmc_platform.stage import StageContext
from tests.bridging.server import MODEL
from tests.support import tiny


def context_in(folder, place=None):
    out, work, cache = (str(folder / name) for name in ("out.jsonl", "work", "cache"))
    return StageContext("stage", "key", out, work, cache, place, lambda *_: None)


def replayed(run, settings, folder, answers):
    """The stage's summary and rows, when the answers to rows 1, 2, ... were all saved by an earlier run."""
    context = context_in(folder)
    with closing(Journal(context.work)) as journal:
        journal.add(
            Completion(row, answer) if isinstance(answer, str) else answer
            for row, answer in enumerate(answers, 1)
        )
    return run(settings, context), tiny.read_jsonl(context.out)


def text(row, side):
    return row[side][0]["content"]


def number_of(call):
    """`tiny.sample_pairs` opens each sum with its position."""
    return int(call.parts["prompt"].split()[2]) + 1


def command(data, url, out, *more):
    return ("bridge", "--data", data, "--editor", MODEL, "--endpoint", url, "--out", out, *more)


def saved_rows(folder):
    parts = folder.glob("**/answers/*.json")
    return {saved["row"] for part in parts for saved in json.loads(part.read_text())["completions"]}
