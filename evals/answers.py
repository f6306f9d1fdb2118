"""Whether a response gives the gold answer. Safe on any thread, and bounded in time."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from evals import extraction, symbolic
from evals.extraction import LABELLED, STATED, after_last, boxed, sentences
from evals.numerals import UNIT, Numeral, as_numeral, tidy

OPTIONS_HEADING = "\nOptions:\n"
YES_NO = ("yes", "no")
LETTERS = tuple("ABCDEFGHIJ")
# What no single number can stand for: a root, a power, a constant, a tuple, a product with a variable.
ALGEBRA = re.compile(
    r"\\(?:sqrt|pi|infty|pm|begin|log|sin|cos|tan)|[√π^]|\d[a-fijnx-z]\b|[(\[]-?\d+, ?-?\d+[)\]]"
)
DATE_OR_TIME = re.compile(r"\d+([-/.])\d+\1\d+|\d:\d\d")


@dataclass(frozen=True)
class Verdict:
    extracted: str | None  # None where the response gives no answer that can be read
    correct: bool


UNPARSED = Verdict(None, False)


def is_correct(response: str, gold: str, question: str = "") -> bool:
    return check(response, gold, question).correct


def check(response: str, gold: str, question: str = "") -> Verdict:
    """Judge by the kind of the gold answer: an option, a number, an expression or text."""
    response = response.rpartition("</think>")[2]
    gold = gold.strip()
    options = options_in(question)
    if _plain(gold) in map(_plain, options):
        return _check_choice(response, gold, options)
    if number := as_numeral(gold):
        return _check_number(response, gold, number, question)
    if _is_expression(gold):
        return _check_expression(response, gold)
    for closed_set in (YES_NO, ("true", "false")):
        if _plain(gold) in closed_set:
            return _check_choice(response, gold, closed_set)
    if (letter := _unwrapped(gold).strip("()")) in LETTERS:
        return _check_letter(response, letter)
    return _check_text(response, gold)


def check_stated_option(response: str, gold: str, question: str) -> Verdict:
    """The QA protocol: the text after the last "The answer is" must be the gold option."""
    stated = after_last(response.rpartition("</think>")[2], STATED)
    if stated is None:
        return UNPARSED
    answer = _leading_option(boxed(stated) or stated, options_in(question) or [gold]) or stated
    return Verdict(answer, _plain(answer) == _plain(gold))


def options_in(question: str) -> list[str]:
    _, heading, listed = question.rpartition(OPTIONS_HEADING)
    return [line for line in listed.split("\n") if line.strip()] if heading else []


def _check_number(response: str, gold: str, number: Numeral, question: str) -> Verdict:
    if box := boxed(response):
        value = as_numeral(box.rpartition("=")[2]) or as_numeral(re.sub(r"(?: [a-z]{3,})+$", "", box))
        return Verdict(box, value.equals(number) if value else symbolic.compare(gold, box)[1])
    if not (conclusion := extraction.concluding_sentence(response)):
        return UNPARSED
    sentence, opens = conclusion
    if ALGEBRA.search(UNIT.sub("", tidy(sentence)).rpartition("=")[2]):
        return _check_sentence(sentence, gold)
    if opens and "=" not in sentence.partition(" (")[0]:
        value = extraction.opening_numeral(sentence)
    else:
        value = extraction.resulting_numeral(sentence, response, question)
    return Verdict(value.text, value.equals(number)) if value else UNPARSED


def _check_expression(response: str, gold: str) -> Verdict:
    if box := boxed(response):
        return Verdict(box, symbolic.compare(gold, box)[1])
    parts = sentences(after_last(response, STATED, LABELLED) or "")[:1] or sentences(response)[-3:]
    return _check_sentence("\n".join(parts), gold) if parts else UNPARSED


def _check_sentence(text: str, gold: str) -> Verdict:
    bare = text.strip("*. ")
    is_bare = not _has_words(bare) and not re.search(r"\$|\\[(\[]|\n", bare.replace(r"\$", ""))
    return Verdict(*symbolic.compare(gold, bare if is_bare else text, in_prose=not is_bare))


def _check_choice(response: str, gold: str, options: Sequence[str]) -> Verdict:
    marked = boxed(response) or after_last(response, STATED, LABELLED)
    parts = sentences(response)
    for text in [marked] if marked else [*reversed(parts[-2:]), *parts[:1]]:
        mentioned = _mentioned(text, options)
        if option := _leading_option(text, options) or (mentioned[0] if len(mentioned) == 1 else None):
            return Verdict(option, _plain(option) == _plain(gold))
    return Verdict(marked, False)


def _check_letter(response: str, letter: str) -> Verdict:
    text = _unwrapped(boxed(response) or after_last(response, STATED, LABELLED) or response.strip()[:99])
    # In "A square is..." the letter is an article.
    found = re.match(r"[\s*$(]*(?:[Oo]ption )?([A-J])(?:[.:,)*$\n]|\s*$| [-(]| because)(?!\)? or\b)", text)
    return Verdict(found[1], found[1] == letter) if found else UNPARSED


def _check_text(response: str, gold: str) -> Verdict:
    if stated := boxed(response) or after_last(response, STATED):
        spellings = [gold, *(f"{article} {gold}" for article in ("a", "an", "the"))]
        spellings.append(re.sub(r"(?i)^(?:an?|the) ", "", gold))
        return Verdict(stated, _leading_option(stated, spellings) is not None)
    parts = sentences(after_last(response, LABELLED) or response)
    for sentence in parts[-1:] + parts[:1]:
        if _mentioned(sentence, [gold]):
            return Verdict(sentence, True)
    return Verdict(parts[-1], False) if parts else UNPARSED


def _leading_option(text: str, options: Sequence[str]) -> str | None:
    """The option that the text is, or that it gives before going on to explain."""
    by_text = {_plain(option): option for option in options}
    breaks = [found.start() for found in re.finditer(r"[.,;:!](?!\d)| \(| because\b| - ", text)]
    for end in [len(text), *reversed(breaks[:20])]:
        if option := by_text.get(_plain(text[:end])):
            following = _plain(re.sub(r"^, (?:or |and )?", "", text[end:]).partition(",")[0])
            hedged = text[end:].startswith(",") and by_text.get(following, option) != option
            return None if hedged else option
    return None


def _mentioned(text: str, options: Sequence[str]) -> list[str]:
    """The options that the text names as whole words, and neither denies nor offers as one of two."""
    text, named = _plain(text), []
    for option in sorted(set(options), key=lambda option: (-len(option), option)):
        words = re.escape(_plain(option))
        if _plain(option) == "no":
            words += r"(?! \w)"  # "no money" is no answer
        # ASCII word boundaries, because Chinese and Japanese put no spaces around a word.
        whole = rf"(?<!\w){words}(?!\w)"
        if words and re.search(rf"(?<!\bnot )(?<!n't )(?<!\bor ){whole}(?! or )", text, re.ASCII):
            named.append(option)
        text = re.sub(whole, "|", text, flags=re.ASCII) if words else text  # "red car" is not also "car"
    return named


def _is_expression(gold: str) -> bool:
    if _has_words(gold) or DATE_OR_TIME.search(gold):
        return False
    return bool(re.search(r"[\d\\^=]|\w ?[-+*/] ?\w", UNIT.sub("", gold)))


def _has_words(text: str) -> bool:
    outside_commands = re.sub(
        r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|sqrt|sin|cos|tan|log", " ", UNIT.sub("", text)
    )
    return bool(
        re.search(r"[A-Za-z]{3}|[A-Z]{2}|\b(?:is|so|to|of)\b|[\u0400-\u1fff\u2e80-\ud7ff]", outside_commands)
    )


def _unwrapped(text: str) -> str:
    return re.sub(r"\\(?:text\w*|mathrm|mbox)\{([^{}]*)\}", r"\1", text).replace("\\ ", " ")


def _plain(text: str) -> str:
    """Text without its case, emphasis, quotes and final stop."""
    text = unicodedata.normalize("NFKC", _unwrapped(text)).casefold().replace("’", "'").replace("**", "")
    text = re.sub(r"(?<=\d) ?([ap])\.? ?m\b\.?", r" \1m", text)  # 3:15 P. M. is 3:15pm
    return " ".join(text.split()).lstrip("\"'“‘`*$: ").rstrip("\"'”`*$.!。 ")
