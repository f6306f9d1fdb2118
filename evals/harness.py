"""Any of lm-eval's own tasks, or a user's task file. Importing this module is slow."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import lm_eval
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.tasks import TaskManager

from evals import names
from evals.errors import InputError
from evals.harness_model import EndpointLM
from evals.journal import digest
from evals.results import PROTOCOL_VERSION, Result, Row, figures
from evals.statistics import Z_95


@dataclass(frozen=True)
class HarnessTask:
    label: str
    name: str
    loaded: Any  # lm-eval's tasks and groups


def load(benchmarks: list[str], *, fewshot: int | None, max_tokens: int | None) -> list[HarnessTask]:
    """Fetch each task's data, before any model starts."""
    manager = TaskManager(include_defaults=not all(map(names.is_file, benchmarks)))
    prepared = []
    for benchmark in benchmarks:
        name = benchmark.removeprefix(names.HARNESS_PREFIX)
        try:
            loaded = manager.load([name])
        except Exception as error:  # a task runs its own loading code, which may raise anything
            raise InputError(
                f"lm-eval could not load '{name}' ({type(error).__name__}: {str(error)[:300]}). "
                "Check the name, and that its data set can be downloaded."
            ) from None
        for task in loaded["tasks"].values():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                raise InputError(
                    f"'{name}' runs generated code or needs images. Use lm_eval with `bmc serve`."
                )
            own = task.get_config("num_fewshot")
            if fewshot and own == 0:
                raise InputError(f"'{name}' is defined with no examples in its prompt. Leave out --fewshot.")
            task.set_config("num_fewshot", (own or 0) if fewshot is None else fewshot)
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            if max_tokens and task.get_config("output_type") == "generate_until":
                task.set_config("generation_kwargs", {"max_gen_toks": max_tokens}, update=True)
        prepared.append(HarnessTask(names.label(benchmark), name, loaded))
    return prepared


def run(task: HarnessTask, lm: EndpointLM, *, limit: int | None, chat: bool) -> Result:
    outcome = lm_eval.evaluate(
        lm,
        task.loaded,
        limit=limit,
        bootstrap_iters=1000,
        apply_chat_template=chat,
        fewshot_as_multiturn=chat,
    )
    metrics = {
        name: {key: float(value) for key, value in values.items() if "," in key and isinstance(value, Real)}
        for name, values in outcome["results"].items()
    }
    rows: list[Row] = []
    for name, samples in sorted(outcome["samples"].items()):
        # The first metric under the first filter is the task's headline.
        headline = [sample for sample in samples if sample["filter"] == samples[0]["filter"]]
        rows += [_row(len(rows) + number, name, sample) for number, sample in enumerate(headline)]
    first_task, first_samples = min(outcome["samples"].items())
    key = f"{first_samples[0]['metrics'][0]},{first_samples[0]['filter']}"
    summary = figures(rows)
    reported = metrics.get(task.name, {}) if len(outcome["samples"]) > 1 else metrics[first_task]
    if summary["n"] < len(rows):  # perplexity or BLEU, which is no share of the items
        score, error = reported.get(key), reported.get(key.replace(",", "_stderr,"))
        around = None if score is None or error is None else [score - Z_95 * error, score + Z_95 * error]
        summary |= {"score": score, "interval": around, "n": len(rows)}
    elif key in reported and abs(shift := 100 * reported[key] - summary["score"]) > 1e-9:
        # A group may weigh its tasks equally, and a metric such as F1 need not be a mean.
        summary |= {"score": summary["score"] + shift, "interval": None}
    total = sum(counts["original"] for counts in outcome["n-samples"].values())
    summary |= {
        "metric": key.removesuffix(",none"),
        "cut_off": sum(entry["cut_off"] for entry in lm.generated),
        "truncated_prompts": lm.truncated,
        "context": lm.context,
        "total": total,
        "limit": len(rows) if len(rows) < total else None,
        "judge": None,
        "metrics": metrics,
        "protocol": {
            "version": PROTOCOL_VERSION,
            "scorer": f"lm-eval {lm_eval.__version__}",
            "data_sha256": digest([row["doc_hash"] for row in rows]),
            "shots": max(outcome["n-shot"].values()),
            "chat": chat,
            "max_tokens": max(lm.token_limits, default=None),
        },
    }
    return Result(task.label, rows, summary)


def _row(index: int, task: str, sample: dict[str, Any]) -> Row:
    value = sample[sample["metrics"][0]]
    score = float(value) if isinstance(value, Real) and 0 <= float(value) <= 1 else None
    response, extracted = sample["resps"][0][0], sample["filtered_resps"][0]
    if isinstance(response, tuple):  # likelihoods: the response is the likeliest continuation
        likelihoods = [logprob for logprob, _ in sample["filtered_resps"]]
        extracted = likelihoods.index(max(likelihoods))
        response = sample["arguments"][extracted][1]
    return {
        "index": index,
        "task": task,
        "doc_hash": sample["doc_hash"],
        "prompt": sample["arguments"][0][0],
        "response": response if isinstance(response, str) else None,
        "extracted": str(extracted),
        "gold": str(sample["target"]),
        "verdict": "unparsed"
        if extracted == "[invalid]"
        else {1: "correct", 0: "wrong"}.get(value if score is not None else -1, "scored"),
        "score": score,
        "weight": int(score is not None),
    }
