"""`bmc eval`: a model, or its saved responses, on benchmarks."""

from collections.abc import Iterator
from contextlib import ExitStack

from bmc_platform import progress, storage
from bmc_platform.errors import UserError
from bmc_platform.scoring import inputs
from bmc_platform.scoring.asking import (
    asker_for,
    model_for,
    platform_errors,
    require_template,
    store,
    template_of,
    write_rows,
)
from bmc_platform.scoring.settings import EvalSettings
from bmc_platform.stage import StageContext, Summary
from evals import evaluation, generating, names, pairwise, saved
from evals.asking import Asker, Entry, Model
from evals.evaluation import Judging
from evals.items import Benchmark
from evals.results import Result


def run(settings: EvalSettings, context: StageContext) -> Summary:
    asker = asker_for(context)
    results: dict[str, Summary] = {}
    with platform_errors(), ExitStack() as models:
        for result in _results(settings, context, asker, models):
            if settings.model:
                result.summary["protocol"]["template"] = template_of(settings)
            results[result.name] = store(result, context)
            if len(settings.benchmark) > 1 and result.summary["score"] is not None:
                progress.say(f"{result.name}: {result.summary['score']:.2f} on {result.summary['n']:,} items")
    return {
        "model": settings.model or settings.responses,
        "endpoint": settings.endpoint,
        "unanswered": len(asker.unanswered),
        "results": {label: results[label] for label in map(names.label, settings.benchmark)},
    }


def _results(
    settings: EvalSettings, context: StageContext, asker: Asker, models: ExitStack
) -> Iterator[Result]:
    """First all that can be found wrong, then the model's work, then the judge's."""
    benchmarks, set_aside, answers = _read_inputs(settings)
    judgings = {each.name: _judging(settings, each) for each in benchmarks if each.scorer in names.JUDGED}
    if settings.model and benchmarks:
        require_template(settings.model, settings.endpoint, settings.template)
    if settings.judge:
        require_template(settings.judge, settings.judge_endpoint)
    model = models.enter_context(
        model_for(
            settings,
            context,
            settings.model or "",
            settings.endpoint,
            settings.api_key_env,
            settings.template,
        )
    )
    judge = models.enter_context(
        model_for(
            settings, context, settings.judge or "", settings.judge_endpoint, settings.judge_api_key_env
        )
    )
    harness_results = _harness_results(settings, asker, model)
    for judging in judgings.values():
        judging.try_judge(asker, judge)

    seed = settings.seed if settings.model else None
    if settings.model:
        judge.close()  # the two need not fit the cluster together
    for benchmark in benchmarks:
        if settings.model:
            answers[benchmark.name] = generating.generate(asker, model, benchmark, settings.seed)
        if benchmark.name not in judgings:
            result = evaluation.check(asker, benchmark, answers[benchmark.name], seed)
            result.summary.update(set_aside[benchmark.name])
            yield result
    yield from harness_results
    model.close()

    judged = [benchmark for benchmark in benchmarks if benchmark.name in judgings]
    for benchmark in judged if settings.model else []:
        # If the judge turns out useless, another can take these with --responses.
        given = zip(benchmark.items, answers[benchmark.name], strict=True)
        rows = [
            {"index": item.index, "response": answer.get("response"), "cut_off": answer.get("cut_off")}
            for item, answer in given
        ]
        write_rows(storage.join(context.out, benchmark.name, "responses.jsonl"), rows)
    for benchmark in judged:
        yield evaluation.judge(
            asker, judge, judgings[benchmark.name], benchmark, answers[benchmark.name], seed
        )


def _read_inputs(
    settings: EvalSettings,
) -> tuple[list[Benchmark], dict[str, Summary], dict[str, list[Entry]]]:
    """The benchmarks, and by name their set-aside rows and any saved responses."""
    benchmarks, set_aside, answers = [], {}, {}
    for name in settings.benchmark:
        if names.is_harness_task(name):
            continue
        benchmark, set_aside[names.label(name)] = inputs.load(name, settings.data_dir, settings.columns)
        if settings.responses:
            rows = inputs.response_rows(settings.responses)
            benchmark, answers[benchmark.name] = saved.match(
                benchmark, rows, settings.responses, settings.limit
            )
        benchmarks.append(benchmark.adjusted(settings.limit, settings.max_tokens))
    return benchmarks, set_aside, answers


def _content(uri: str) -> bytes:
    try:
        with storage.reader(uri) as file:
            return file.read()
    except OSError as error:
        raise UserError(f"Cannot read {uri} ({error}). Give a file.") from None


def _judging(settings: EvalSettings, benchmark: Benchmark) -> Judging:
    prompt = None
    if settings.judge_prompt == names.OWN_PROMPT:
        prompt = pairwise.OWN_PROMPT
    elif settings.judge_prompt:
        prompt = pairwise.read_prompt(_content(settings.judge_prompt), settings.judge_prompt)
    sources = inputs.sources(settings.data_dir)
    return evaluation.judging_for(
        benchmark, sources, seed=settings.seed, max_tokens=settings.judge_max_tokens, prompt=prompt
    )


def _harness_results(settings: EvalSettings, asker: Asker, model: Model) -> Iterator[Result]:
    if not any(map(names.is_harness_task, settings.benchmark)):
        return iter(())
    from bmc_platform.scoring import harness  # slow to import

    return harness.results(settings, asker, model)
