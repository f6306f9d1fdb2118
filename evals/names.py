"""What a benchmark may be called. Light enough for validating settings."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

CHECKED = ("ecqa", "qasc", "openbookqa", "strategyqa", "gsm8k", "math", "math5000", "mawps", "tabmwp")
JUDGED = ("alpacaeval2", "arenahard")
BUILT_IN = CHECKED + JUDGED
# Asks for lm-eval's own task where one of ours has the same name.
HARNESS_PREFIX = "lm-eval:"
# Asks for this project's judge prompt in place of Arena-Hard's.
OWN_PROMPT = "own"


def is_file(benchmark: str) -> bool:
    return "/" in benchmark or "." in benchmark


def is_harness_task(benchmark: str) -> bool:
    """One of lm-eval's tasks, or a task file of the user's."""
    return benchmark.endswith(".yaml") if is_file(benchmark) else benchmark not in BUILT_IN


def is_question_file(benchmark: str) -> bool:
    return is_file(benchmark) and not is_harness_task(benchmark)


def label(benchmark: str) -> str:
    """The name under which a benchmark's results are kept."""
    if is_file(benchmark):
        return PurePosixPath(benchmark.removesuffix(".gz")).stem.strip(".") or "questions"
    return benchmark.replace(":", "-")


@cache
def harness_has(task: str) -> bool:
    """Whether lm-eval's task files use this name. Reading them as text is far quicker than its index."""
    spec = find_spec("lm_eval")
    if spec is None or spec.origin is None or not task:
        return False
    name = re.escape(task).encode()
    declared = re.compile(rb"^\s*(?:\W?(?:task|group|tag)\W?:|-(?: task:)?)\s*\W?%s\W?\s*$" % name, re.M)
    files = [file for file in (Path(spec.origin).parent / "tasks").rglob("*yaml") if file.is_file()]
    files.sort(key=lambda file: task not in file.name)
    return any(task.encode() in (text := file.read_bytes()) and declared.search(text) for file in files)
