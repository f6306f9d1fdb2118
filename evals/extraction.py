"""Where in a response its final answer stands."""

import re

from evals.numerals import Numeral, numerals, tidy

LONGEST_ANSWER = 1000  # characters
STATED = re.compile(
    r"\b(?:the|my|our|final)\s(?:(?:final|correct|best|right)\s)?answer\sis\b[*: ]{0,9}", re.I
)
LABELLED = re.compile(r"\banswer\*{0,2}:[* ]{0,9}|#### ?(?=[-$]{0,2}\d[\d,./]{0,99}%? ?$)", re.I | re.M)
BOX = re.compile(r"\\(?:boxed|fbox) ?(?:\{|(?<= )([^\s${]{1,99}))")
BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()]|\band\b|\bor\b){1,20}")
SENTENCE_END = re.compile(r"(?<=[.!?。])(?<![AP]\.M\.)(?<!Mr\.)(?<!Ms\.)(?<!Dr\.)(?<!Mrs\.)\s+(?=[A-Z*#])|\n")
SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"


def boxed(response: str) -> str | None:
    """The content of the last box, or of the last run of boxes such as \\boxed{1} and \\boxed{2}."""
    contents: list[str] = []
    next_start = 0
    for opening in reversed(list(BOX.finditer(response))[-20:]):
        end = opening.end() if opening[1] else _closing_brace(response, opening.end())
        if end is None:
            continue
        if contents and not BETWEEN_BOXES.fullmatch(response[end:next_start]):
            break
        contents.insert(0, (opening[1] or response[opening.end() : end - 1]).strip())
        next_start = opening.start()
    return ", ".join(dict.fromkeys(filter(None, contents))) or None


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for token in re.finditer(r"\\.|[{}]", text[start : start + LONGEST_ANSWER]):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return start + token.end()
    return None


def after_last(response: str, *markers: re.Pattern[str]) -> str | None:
    """The line that follows the last of these markers."""
    ends = [match.end() for marker in markers for match in marker.finditer(response)]
    if not ends:
        return None
    rest = response[max(ends) :].strip()[:LONGEST_ANSWER]
    display = re.match(r"(?:\$\$|\\\[)(.+?)(?:\$\$|\\\])", rest, re.S)
    return (f"${display[1].strip()}$" if display else rest.partition("\n")[0].strip()) or None


def sentences(text: str) -> list[str]:
    return [sentence.strip()[-LONGEST_ANSWER:] for sentence in SENTENCE_END.split(text) if sentence.strip()]


def with_digits(text: str) -> str:
    """ "Three apples" as "3 apples"."""
    words = SMALL_NUMBERS.split()
    pattern = rf"(?<![\w-])({'|'.join(words)})(?![\w-])"
    return re.sub(pattern, lambda word: str(words.index(word[0])), text.lower())


def concluding_numeral(sentence: str, question: str, *, stated: bool) -> Numeral | None:
    """The number that a sentence gives as its result, as against its working and its context."""
    sentence = tidy(sentence)
    found = numerals(sentence)
    if not found:
        return None
    first, rest = found[0], sentence[found[0].end :]
    opens = not re.search(r"\w", re.sub(r"(?i)about|approximately", "", sentence[: first.start]))
    if stated and opens and "=" not in rest.partition("(")[0]:
        hedged = len(found) > 1 and re.fullmatch(r",? or \$?|, ", sentence[first.end : found[1].start])
        return None if hedged and not first.equals(found[1]) else first
    given = {numeral.value for numeral in numerals(tidy(question))}
    asides = [aside.span() for aside in re.finditer(r"(?<!\\)\([^()]*\)", sentence)]
    bold = [stress.span() for stress in re.finditer(r"\*\*.+?\*\*", sentence)]
    equals = max(sentence.rfind("="), sentence.rfind("≈"))
    # Each test narrows the choice, unless it would leave nothing.
    for keep in (
        lambda numeral: not any(start < numeral.start < end for start, end in asides),
        lambda numeral: any(start < numeral.start < end for start, end in bold),
        lambda numeral: numeral.start > equals,
        lambda numeral: numeral.value not in given,
    ):
        found = list(filter(keep, found)) or found
    return found[-1]
