"""Find benchmark questions in training prompts, whatever their case, spacing, punctuation and wrapping."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from evals.choices import OPTIONS_HEADING
from evals.items import Item

# A question this long counts wherever it stands in a prompt. A shorter one must be the whole question.
ANCHOR_WORDS = 8
# Operators are words, so that 2 + 3 is not 2 - 3. So is each Chinese or Japanese character.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+|[-+*/^=<>]")


def _words(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _spaced(words: list[str]) -> str:
    return f" {' '.join(words)} "


def _without_options(prompt: str) -> str:
    return prompt.partition(OPTIONS_HEADING)[0]


class QuestionIndex:
    """A look-up takes time in proportion to the prompt's length, however many questions there are."""

    def __init__(self) -> None:
        self._whole: dict[str, set[str]] = defaultdict(set)
        self._anchored: dict[tuple[str, ...], list[tuple[str, list[str]]]] = defaultdict(list)

    def add(self, benchmark: str, items: Iterable[Item]) -> None:
        for item in items:
            question = _words(_without_options(item.prompt))
            if question:
                self._whole[_spaced(question)].add(benchmark)
            passages = [_words(passage) for passage in item.passages] or [question]
            if len(longest := max(passages, key=len)) >= ANCHOR_WORDS:
                middle = (len(longest) - ANCHOR_WORDS) // 2  # openings and endings are often shared
                anchor = tuple(longest[middle : middle + ANCHOR_WORDS])
                self._anchored[anchor].append((benchmark, [_spaced(words) for words in passages]))

    def benchmarks_in(self, prompt: str) -> set[str]:
        words = _words(prompt)
        question = _words(_without_options(prompt)) if OPTIONS_HEADING in prompt else words
        found = set(self._whole.get(_spaced(question), ()))
        text = _spaced(words)
        for anchor in self._anchored.keys() & zip(
            *(words[start:] for start in range(ANCHOR_WORDS)), strict=False
        ):
            found |= {
                name for name, passages in self._anchored[anchor] if all(part in text for part in passages)
            }
        return found
