"""Whether a response gives the gold answer. Safe on any thread, and bounded in time."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from evals import choices, prose, symbolic
from evals.choices import leading_option, mentioned, options_in, plain
from evals.extraction import LABELLED, STATED, after_last, boxed, final_part, sentences, statements, unwrapped
from evals.numerals import UNIT, Numeral, as_numeral, as_quantity, in_ascii, tidy, with_digits

TRUTH = {"yes": True, "true": True, "no": False, "false": False}
# What no single number can stand for: a root, a power, a constant, a tuple, a product with a variable.
ALGEBRA = re.compile(
    r"\\(?:sqrt|pi|infty|pm|begin|log|sin|cos|tan|overline)|[√π^]"
    r"|\d[a-fijnx-z]\b(?![-+]\d)|[(\[]-?\d+, ?-?\d+[)\]]"
)
SQUARE_UNIT = re.compile(r"\b(?:[ckm]?m|ft|in|yd|mi|units?)\^\{?[23]\}?")
DATE_OR_TIME = re.compile(r"\d+([-/.])\d+\1\d+|\d:\d\d")
DECIMAL_COMMA = re.compile(r"-?\d+,\d+ ?%?")
OPTION_LINE = re.compile(r"(?m)^\W{0,5}([A-J])[.):]")
KINDS_OF_PLACE = "City|River|Ocean|Sea|Desert|Island|Mountain"
NUMBER_AND_UNIT = re.compile(r"(\S+) ([a-z]{2,}?)s?")


@dataclass(frozen=True)
class Verdict:
    extracted: str | None  # None where the response gives no answer that can be read
    correct: bool


UNPARSED = Verdict(None, False)


def is_correct(response: str, gold: str, question: str = "") -> bool:
    return check(response, gold, question).correct


def check(response: str, gold: str, question: str = "") -> Verdict:
    """Judge by the kind of the gold answer: an option, a number, an expression or text."""
    response, gold = final_part(response), gold.strip()
    lettered = choices.lettered_options(question)
    if letter := _gold_letter(gold, lettered):
        verdict = _check_letter(response, letter, lettered, question)
        # The response may have worked a number out without naming an option.
        if verdict.extracted or not as_numeral(lettered.get(letter, "")):
            return verdict
        gold = lettered[letter]
    elif plain(gold) in map(plain, options := options_in(question)):
        return _check_listed(response, gold, options, question)
    if number := as_numeral(with_digits(in_ascii(gold))):
        return _check_number(response, gold, number, question)
    # A spreadsheet in much of Europe saves 1.5 as 1,5, which may also be a list.
    if (
        DECIMAL_COMMA.fullmatch(gold)
        and (verdict := check(response, gold.replace(",", "."), question)).correct
    ):
        return verdict
    if plain(gold) in TRUTH:
        given = _check_choice(response, gold, list(TRUTH), question).extracted
        return Verdict(given, TRUTH.get(given or "") == TRUTH[plain(gold)])
    if (parts := NUMBER_AND_UNIT.fullmatch(gold)) and (number := as_numeral(parts[1])):
        return _check_quantity(response, parts[1], number, parts[2], question)
    if _is_expression(gold):
        return _check_expression(in_ascii(response), in_ascii(gold), question)
    return _check_text(response, gold, question)


def check_stated_option(response: str, gold: str, question: str) -> Verdict:
    """The QA protocol: the text after the last "The answer is" must be the gold option."""
    stated = after_last(final_part(response), STATED)
    if stated is None:
        return UNPARSED
    answer = leading_option(boxed(stated) or stated, options_in(question) or [gold]) or stated
    return Verdict(answer, plain(answer) == plain(gold))


def _check_number(response: str, gold: str, number: Numeral, question: str) -> Verdict:
    response = in_ascii(response)
    if box := boxed(response):
        value = as_quantity(box.rpartition("=")[2])
        return Verdict(box, _equal(value, number, question) if value else symbolic.compare(gold, box)[1])
    if not (conclusion := prose.concluding_sentence(response, question)):
        return UNPARSED
    sentence, opens = conclusion
    if ALGEBRA.search(SQUARE_UNIT.sub("", UNIT.sub("", tidy(sentence))).rpartition("=")[2]):
        return _check_sentence(sentence, gold)
    value = (
        prose.opening_numeral(sentence) if opens else prose.resulting_numeral(sentence, response, question)
    )
    return Verdict(value.text, _equal(value, number, question)) if value else UNPARSED


def _equal(given: Numeral, gold: Numeral, question: str) -> bool:
    """The answer "3 million" is 3 only where the question counts in millions."""
    if given.scale > 1 and given.text.rpartition(" ")[2] not in question.lower():
        given = replace(given, value=given.value * given.scale, scale=Fraction(1))
    return given.equals(gold)


def _check_quantity(response: str, gold: str, number: Numeral, unit: str, question: str) -> Verdict:
    """Against "5 km" the unit may be left out, but another unit is another answer."""
    verdict = _check_number(response, gold, number, question)
    written = re.escape(verdict.extracted or "")
    units = re.findall(rf"(?<![\d.]){written}\** ?([a-z]+?)s?\b", response.lower())
    return Verdict(verdict.extracted, verdict.correct and (not units or unit in units))


def _check_expression(response: str, gold: str, question: str) -> Verdict:
    if box := boxed(response):
        return Verdict(box, symbolic.compare(gold, box)[1])
    marked = sentences(after_last(response, STATED, LABELLED) or "")
    parts = marked[:1] or statements(response, question)[-3:]
    return _check_sentence("\n".join(parts), gold) if parts else UNPARSED


def _check_sentence(text: str, gold: str) -> Verdict:
    bare = text.strip("*. ")
    is_bare = not _has_words(bare) and not re.search(r"\$|\\[(\[]|\n", bare.replace(r"\$", ""))
    return Verdict(*symbolic.compare(gold, bare if is_bare else text, in_prose=not is_bare))


def _places(response: str, question: str) -> tuple[str | None, list[str]]:
    """What the response marks as its answer, and where to look: there, or else at its end and its start."""
    marked = boxed(response) or after_last(response, STATED, LABELLED)
    parts = statements(response, question)
    return marked, [marked] if marked else [*reversed(parts[-2:]), *parts[:1]]


def _check_choice(response: str, gold: str, options: Sequence[str], question: str) -> Verdict:
    marked, places = _places(response, question)
    for text in places:
        named = mentioned(text, options)
        if option := leading_option(text, options) or (named[0] if len(named) == 1 else None):
            return Verdict(option, plain(option) == plain(gold))
    given = choices.echoed_answer(places[0], question) if places and "yes" in options else None
    return Verdict(given or marked, given == plain(gold))


def _check_listed(response: str, gold: str, options: Sequence[str], question: str) -> Verdict:
    """The options have no letters, but "(B)" can only mean the second."""
    verdict = _check_choice(response, gold, options, question)
    if verdict.extracted is None or verdict.extracted in options:
        return verdict
    by_letter = dict(zip(choices.LETTERS, options, strict=False))
    option = by_letter.get(choices.leading_letter(verdict.extracted, by_letter) or "")
    return Verdict(option, plain(option) == plain(gold)) if option else verdict


def _gold_letter(gold: str, options: Mapping[str, str]) -> str | None:
    """Of a gold answer that is an option's letter, its text, or both."""
    if plain(gold).upper() in options:
        return plain(gold).upper()
    if option := leading_option(gold, list(options.values())):
        return choices.letter_of(option, options)
    bare = unwrapped(gold).strip("()")
    return bare if len(bare) == 1 and bare in choices.LETTERS else None


def _check_letter(response: str, letter: str, options: Mapping[str, str], question: str) -> Verdict:
    marked, places = _places(response, question)
    if not marked and len(set(OPTION_LINE.findall(response))) > 1:
        # To go through the options line by line is to choose none of them.
        places = [text for text in places if not OPTION_LINE.match(text)]
    elif not marked and places and choices.leading_letter(places[-1], options):
        # It opened with its choice, and the other options come up only in the explanation.
        places = [*filter(prose.CONCLUSION.match, places), places[-1]]
    for text in places:
        if given := choices.leading_letter(text, options) or choices.named_letter(text, options):
            return Verdict(given, given == letter)
    return UNPARSED


def _check_text(response: str, gold: str, question: str) -> Verdict:
    name = re.sub(r"(?i)^(?:an?|the) ", "", gold)
    if stated := boxed(response) or after_last(response, STATED):
        claim = choices.EXPLANATION.split(stated)[0]
        return Verdict(stated, bool(leading_option(stated, [gold, name])) or _names(claim, name))
    parts = statements(after_last(response, LABELLED) or response, question)
    if len(parts) > 1 and parts[0].endswith("!") and not _names(parts[0], name):  # "Great question!"
        del parts[0]
    for sentence in parts[-1:] + parts[:1]:
        if _names(sentence, name):
            return Verdict(sentence, True)
    return Verdict(parts[-1], False) if parts else UNPARSED


def _names(text: str, name: str) -> bool:
    """William Shakespeare is Shakespeare, but Paris Hilton is not Paris, nor New York York."""
    escaped = re.escape(name)
    longer = rf"\b(?:New|North|South|East|West) (?i:{escaped})|(?i:{escaped}) (?!{KINDS_OF_PLACE})[A-Z][a-z]"
    return bool(mentioned(re.sub(longer, "", text), [name]))


def _is_expression(gold: str) -> bool:
    if _has_words(gold) or DATE_OR_TIME.search(gold):
        return False
    return bool(re.search(r"[\d\\^=π]|\w ?[-+*/] ?\w", UNIT.sub("", gold)))


def _has_words(text: str) -> bool:
    outside_commands = re.sub(
        r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|sqrt|sin|cos|tan|log", " ", UNIT.sub("", text)
    )
    words = r"[A-Za-z]{3}|[A-Z][A-Z\d]|\b(?i:is|so|to|of)\b|[\u0400-\u1fff\u2e80-\ud7ff]"
    return bool(re.search(words, outside_commands))
