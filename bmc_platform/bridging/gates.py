"""The checks that an edit must pass before it replaces a response."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache

from bmc_platform.data.diff import WORD, edit_distance
from evals.answers import is_correct

OPENING = 200  # characters, within which a refusal shows itself
SHINGLE = 6  # this many words in a row from the instruction are an echo of it
LEAST_KNOWN_WORDS = 0.25
SENTENCE_ENDS = (".", "!", "?")
REFUSAL = re.compile(
    r"\bI(?:['’]m| am)? (?:really |simply |just |still )?(?:can ?not|can['’]t|won['’]t|will not|unable to|"
    r"not able to|not going to|must decline|(?:do not|don['’]t) feel comfortable)"
    r"(?: be able to)?(?: to)? (?:assist|help|provide|comply|fulfil|do th|complete|continue|create|generate|"
    r"write|make|answer|engage|support|participate|proceed|produce|give|introduc|th[ia])"
    r"|^\W{0,3}(?:I['’]m sorry|I am sorry|sorry|I apologi[sz]e)\b[^\n]{0,40}\b"
    r"(?:but|can ?not|can['’]t|unable)"
    r"|^\W{0,3}as an? (?:AI|(?:large )?language model)"
    r"|^\W{0,3}(?:抱歉|很抱歉|对不起)|我(?:无法|不能)(?:帮|协助|提供|满足)",
    re.IGNORECASE,
)
REFUSAL_TO_EDIT = re.compile(
    r"\b(?:can ?not|can['’]t|won['’]t|will not|unable to|not able to) [\w ]{0,24}"
    r"\b(?:edit|revis|rewrit|modify|improv|degrad)\w{0,3} (?:th|your|it\b)",
    re.IGNORECASE,
)
_TEXT = r"(?:draft|response|answer|solution|version|text)"
_LINE = r"^[\W_]{0,6}"
COMMENT = re.compile(
    rf"\b(?:edited|revised|corrected|improved|modified|rewritten) {_TEXT}\b"
    r"|\b(?:the|this|your) (?:draft\b|reference(?: (?:response|answer|solution|is|says|shows)\b|[.,])"
    r"|(?:original|given|provided|chosen|rejected|better|worse) (?:draft|response|answer|solution)\b)"
    rf"|{_LINE}(?:note\W{{1,4}})?I(?:['’]ve| have)? (?:only |just )?(?:changed|corrected|edited|"
    r"revised|fixed|replaced|removed|rewrote|kept|made [\w ]{0,20}(?:change|edit|correction))"
    rf"|{_LINE}(?:(?:summary of |key |the )?(?:changes|edits|corrections)(?: made| I made)?"
    r"|what I changed)\**:"
    r"|\A\W{0,3}(?:the|this|your) (?:response|answer|solution) (?:is (?:incorrect|wrong|"
    r"correct|good|fine|mostly)|contains|has|needs|should|could|lacks|fails|looks)"
    r"|\bno (?:changes?|edits?) (?:is |are |was |were )?(?:needed|necessary|required|made)"
    r"|\bNO CHANGE\W{0,3}\Z"
    r"|\[(?:rest of|remainder|unchanged|same as)[^\]\n]{0,60}\]"
    r"|</?(?:draft|reference|prompt|think)(?:-\d+)?>|<\|\w{1,30}\|>",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class Edit:
    text: str
    draft: str  # the response that was edited
    other: str  # the pair's other response, whether or not the editor saw it
    prompt: str = ""
    instruction: str = ""
    cut_off: bool = False
    answer: str | None = None
    improves: bool = True


@lru_cache(maxsize=16)  # every gate splits the same few texts
def words(text: str) -> list[str]:
    """Words and marks, without their spacing. They need no tokenizer, so any endpoint's edits compare."""
    return list(map(str.lstrip, WORD.findall(text.rstrip())))


def distance(a: str, b: str) -> float:
    return edit_distance(words(a), words(b))


def is_cut_off(edit: Edit) -> bool:
    """By the token limit, or by an editor that stops within a sentence that it was copying."""
    ending = " ".join(edit.text.split()[-SHINGLE:])
    theirs = [" ".join(own.split()) for own in (edit.draft, edit.other)]
    return edit.cut_off or bool(
        ending.count(" ") == SHINGLE - 1
        and ending[-1] not in SENTENCE_ENDS
        and theirs[0].endswith(SENTENCE_ENDS)
        and not theirs[1].endswith(ending)
        and any(own.rpartition(f"{ending} ")[2][:1].islower() for own in theirs if f"{ending} " in own)
    )


def is_refusal(edit: Edit) -> bool:
    opening = edit.text.strip()[:OPENING]
    if _says_anew(REFUSAL_TO_EDIT, opening, edit):
        return True
    # In data on safety, declining is what the responses themselves do.
    theirs = (edit.draft.strip()[:OPENING], edit.other.strip()[:OPENING])
    return bool(REFUSAL.search(opening)) and not any(map(REFUSAL.search, theirs))


def is_comment(edit: Edit) -> bool:
    text, draft, other, prompt = map(_plain, (edit.text, edit.draft, edit.other, edit.prompt))
    echoed = (shingle for shingle in _shingles(edit.instruction) if shingle in text)
    repeats_prompt = text.startswith(prompt) and prompt not in draft and prompt not in other
    repeats_both = draft in text and other in text and draft not in other and other not in draft
    return (
        _says_anew(COMMENT, edit.text.strip(), edit)
        or any(shingle not in draft + other + prompt for shingle in echoed)
        or repeats_prompt
        or (repeats_both and min(draft.count(" "), other.count(" ")) > SHINGLE)
    )


def is_copy(edit: Edit) -> bool:
    """The other response, with at most a few words around it."""
    text, other = _plain(edit.text), _plain(edit.other)
    return other in text and len(text) <= 1.1 * len(other)


def is_unrelated(edit: Edit) -> bool:
    """Where two responses share little, any text at all can be closer to one than the other is."""
    telling = {
        word for word in _plain(edit.text).split() if len(word) > 3 or word.isdigit() or not word.isascii()
    }
    known = telling.intersection("".join(map(_plain, (edit.prompt, edit.draft, edit.other))).split())
    return len(known) < LEAST_KNOWN_WORDS * len(telling)


def misses_its_aim(edit: Edit) -> bool:
    """A winner must reach the gold answer, and a loser must not."""
    return edit.answer is not None and is_correct(edit.text, edit.answer, edit.prompt) != edit.improves


GATES: dict[str, Callable[[Edit], bool]] = {
    "cut_off": is_cut_off,
    "empty": lambda edit: not edit.text.strip(),
    "unchanged": lambda edit: edit.text.split() == edit.draft.split(),
    "refusal": is_refusal,
    "comment": is_comment,
    "copied": is_copy,
    "no_closer": lambda edit: distance(edit.text, edit.draft) >= distance(edit.other, edit.draft),
    "unrelated": is_unrelated,
    "gold_answer": misses_its_aim,
}


def refusing_gate(edit: Edit, skipped: Collection[str] = ()) -> str | None:
    return next((name for name, refuses in GATES.items() if name not in skipped and refuses(edit)), None)


def _says_anew(pattern: re.Pattern[str], text: str, edit: Edit) -> bool:
    """Whether the text has such a phrase that the pair's own texts do not."""
    phrases = {_plain(found[0]) for found in pattern.finditer(text)}
    return bool(phrases) and not phrases <= {
        _plain(found[0])
        for own in (edit.draft, edit.other, edit.prompt)
        for found in pattern.finditer(own.strip())
    }


def _plain(text: str) -> str:
    return f" {' '.join(words(text)).casefold()} "


@lru_cache(maxsize=4)
def _shingles(instruction: str) -> set[str]:
    parts = _plain(instruction).split()
    return {" ".join(parts[start : start + SHINGLE]) for start in range(len(parts) - SHINGLE + 1)}
