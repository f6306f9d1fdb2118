"""The final answer that a gold solution states."""

import re

from bmc_platform.data.messages import text_of

FINAL_ANSWER = re.compile(
    r"(?:^####(?!#)(?=.*+\s*+\Z)|[Tt]he (?:final )?answer is:?)[ \t]*(?=[^\s:])", re.MULTILINE
)


def final_answer(solution: str) -> str | None:
    """What follows a closing `####` or the last "The answer is", or else stands in the last \\boxed{}."""
    if marks := list(FINAL_ANSWER.finditer(solution)):
        answer = solution[marks[-1].end() :].partition("\n")[0].strip().removesuffix(".")
        return _boxed(answer) or answer or None
    return _boxed(solution)


def _boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:index]
    return None


def gold_answer(value: object) -> str | None:
    """The answer in an `answer` column, which may hold the whole solution."""
    if not isinstance(value, str | int | float):
        return None
    text = text_of(str(value), "answer").strip()
    # Several lines with no marked answer are a solution, not an answer.
    return final_answer(text) or (text if text and "\n" not in text else None)
