"""From a benchmark's responses to its result."""

from dataclasses import replace
from statistics import fmean

from evals import pairwise
from evals.alpacaeval import AlpacaJudging
from evals.asking import Asker, Entry, Model, check_failures
from evals.errors import InputError
from evals.items import Benchmark
from evals.pairwise import JudgePrompt, PairwiseJudging
from evals.results import Result, checked_row, summarise
from evals.sources import Sources

Judging = AlpacaJudging | PairwiseJudging

STRONG_VERDICT_IN_ARENA = 3


def judging_for(
    benchmark: Benchmark, sources: Sources, *, seed: int, max_tokens: int, prompt: JudgePrompt | None = None
) -> Judging:
    """Gather all that judging needs, so that nothing turns out to be missing after generation."""
    if benchmark.scorer == "alpacaeval2":
        if len(benchmark.items) < benchmark.total or not benchmark.official:
            return AlpacaJudging(seed, None, "it needs all of the published items.")
        try:
            return AlpacaJudging(seed, sources.read_or_download("alpacaeval2/df_gamed.csv"))
        except InputError as error:
            return AlpacaJudging(seed, None, str(error))
    if prompt is None:
        name = "arenahard/judge_config.yaml"
        try:
            content = sources.read_or_download(name)
        except InputError as error:
            raise InputError(
                f"{error} Or give it as --judge-prompt, or use ours with --judge-prompt own."
            ) from None
        prompt = pairwise.read_prompt(content, name)
    return PairwiseJudging(prompt, max_tokens, STRONG_VERDICT_IN_ARENA)


def check(asker: Asker, benchmark: Benchmark, answers: list[Entry], seed: int | None) -> Result:
    rows = []
    for item, answer in zip(benchmark.items, answers, strict=True):
        asker.check_stop()
        rows.append(checked_row(benchmark, item, answer))
    return Result(benchmark.name, rows, summarise(benchmark, answers, rows, seed))


def judge(
    asker: Asker, model: Model, judging: Judging, benchmark: Benchmark, answers: list[Entry], seed: int | None
) -> Result:
    rows, counts, protocol = judging.judge(asker, model, benchmark, answers)
    failed = sum(row["score"] is None for row in rows)
    check_failures(benchmark.name, failed, len(rows), "That counts both answers and judgments.")
    summary = summarise(benchmark, answers, rows, seed) | counts
    summary["judge"] = model.name
    summary["protocol"] |= protocol
    return Result(benchmark.name, rows, summary)


def head_to_head(
    asker: Asker,
    model: Model,
    judging: PairwiseJudging,
    benchmark: Benchmark,
    answers: list[Entry],
    baseline: list[Entry],
    seed: int,
) -> Result:
    """`model` judges `answers` against `baseline`. A prompt counts only if both were answered."""
    pairs = list(zip(benchmark.items, answers, baseline, strict=True))
    items = [replace(item, baseline=theirs.get("response")) for item, _, theirs in pairs]
    answers = [ours | {"error": theirs["error"]} if "error" in theirs else ours for _, ours, theirs in pairs]
    result = judge(asker, model, judging, replace(benchmark, items=items), answers, seed)
    verdicts = [row["verdict"] for row in result.rows]
    letters = [[game.get("verdict") or "A=B" for game in row.get("games", [])] for row in result.rows]
    extra = {
        "wins": verdicts.count("win"),
        "ties": verdicts.count("tie"),
        "losses": verdicts.count("loss"),
        # The same letter won both games, so the judge followed the position and not the answer.
        "decided_by_position": sum(
            bool(games) and "A=B" not in games and games[0][0] == games[1][0] for games in letters
        ),
        "baseline_mean_length": fmean(len(item.baseline) for item in items if item.baseline is not None),
        "baseline_cut_off": sum(bool(theirs.get("cut_off")) for theirs in baseline),
    }
    return replace(result, summary=result.summary | extra)
