"""A benchmark's items and protocol.

The QA and math protocols are the lm-eval task files in `tasks/`. They are read here directly, because
importing lm-eval and indexing its tasks takes longer than many an evaluation.
"""

from pathlib import Path
from typing import Any

import yaml

from evals import answers
from evals.errors import InputError
from evals.items import Benchmark, Item
from evals.readers import READERS
from evals.sources import Sources, is_official

TASKS = Path(__file__).with_name("tasks")
CHECKERS = {"final_answer": answers.check, "stated_option": answers.check_stated_option}
JUDGED_TEMPERATURES = {"alpacaeval2": 0.9, "arenahard": 0.0}
JUDGED_TOKENS = 2048
OWN_FILE_TOKENS = 1024


def load(name: str, sources: Sources) -> Benchmark:
    official = True

    def read(file: str) -> bytes:
        nonlocal official
        content = sources.read(file)
        official &= is_official(file, content)
        return content

    try:
        items = list(READERS[name](read))
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, OSError) as error:
        raise InputError(
            f"The files of {name} in {sources.data_dir or sources.cache} cannot be read "
            f"({type(error).__name__}: {error}). Replace them with the published ones."
        ) from None
    if not items:
        raise InputError(
            f"The file of {name} in {sources.data_dir} is empty. Replace it with the published one."
        )
    if name in JUDGED_TEMPERATURES:
        return Benchmark(
            name, items, len(items), name, JUDGED_TOKENS, JUDGED_TEMPERATURES[name], official=official
        )
    task = _task(f"{name}.yaml")
    decoding = task["generation_kwargs"]
    return Benchmark(
        name,
        items,
        total=len(items),
        scorer=task["metadata"]["scorer"],
        max_tokens=decoding["max_gen_toks"],
        temperature=decoding["temperature"],
        stop=tuple(decoding["until"]),
        opening=task.get("gen_prefix"),
        official=official,
    )


def of_questions(name: str, items: list[Item], rows: int) -> Benchmark:
    """A user's own questions and answers."""
    set_aside = tuple(set(range(rows)) - {item.index for item in items})
    return Benchmark(name, items, len(items), "final_answer", OWN_FILE_TOKENS, set_aside=set_aside)


def of_prompts(name: str, items: list[Item]) -> Benchmark:
    """A user's own prompts, for two models to answer."""
    return Benchmark(name, items, len(items), "versus", JUDGED_TOKENS)


def _task(file: str) -> dict[str, Any]:
    task = yaml.safe_load((TASKS / file).read_text().replace("!function ", ""))
    return _task(task["include"]) | task if "include" in task else task
