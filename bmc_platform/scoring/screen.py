"""`bmc screen`: the numbers of the training rows whose prompt is in a benchmark."""

from collections import Counter

from bmc_platform import progress, storage
from bmc_platform.data import reading
from bmc_platform.data.records import IN_BENCHMARK, Tally
from bmc_platform.data.settings import SourceSettings
from bmc_platform.errors import UserError
from bmc_platform.scoring import inputs
from bmc_platform.scoring.settings import ScreenSettings
from bmc_platform.stage import StageContext, Summary
from evals import benchmarks, names
from evals.contamination import QuestionIndex
from evals.errors import InputError
from evals.items import Item

EXAMPLES = 3


def run(settings: ScreenSettings, context: StageContext) -> Summary:
    unchecked = list(filter(names.is_harness_task, settings.benchmark))
    checked = [name for name in settings.benchmark if name not in unchecked]
    index = QuestionIndex()
    for name in checked:
        index.add(names.label(name), _questions(name, settings))

    tally, rows, examples = Tally(), [], list[Summary]()
    counts = Counter(dict.fromkeys(map(names.label, checked), 0))
    for row, texts in reading.read_prompts(settings, tally):
        context.check_stop()
        if found := sorted(set().union(*map(index.benchmarks_in, texts))):
            rows.append(row)
            counts.update(found)
            if len(examples) < EXAMPLES:
                examples.append({"row": row, "benchmark": found[0], "prompt": texts[-1][:200]})

    share = len(rows) / tally.rows
    if share > settings.max_share:
        where = ", ".join(f"{count:,} in {name}" for name, count in counts.items() if count)
        raise UserError(
            f"{len(rows):,} of the {tally.rows:,} rows of {settings.data} ({share:.1%}) are benchmark "
            f"questions ({where}; the first is row {rows[0]}), and max_share allows "
            f"{settings.max_share:.1%}. Train on other data or score another benchmark, or raise max_share "
            "to set these rows aside and go on."
        )
    if unchecked:
        progress.say(f"The training data is not checked against {', '.join(unchecked)}.")
    excluded_before = tally.dropped_rows.get(IN_BENCHMARK, [])
    storage.write_text(context.out, "".join(f"{row}\n" for row in sorted(rows + excluded_before)))
    return {
        "rows": tally.rows,
        "in_benchmark": len(rows),
        "share": share,
        "by_benchmark": dict(counts),
        "unchecked": unchecked,
        "unread": tally.summary()["dropped"],
        "examples": examples,
    }


def _questions(name: str, settings: ScreenSettings) -> list[Item]:
    if names.is_question_file(name):
        source = SourceSettings.parse({"data": name, "columns": settings.benchmark_columns})
        return [Item(row - 1, texts[-1]) for row, texts in reading.read_prompts(source, Tally())]
    try:
        return benchmarks.load(name, inputs.sources(settings.data_dir)).items
    except InputError as error:
        raise UserError(str(error)) from None
