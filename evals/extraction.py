"""Where in a response its final answer stands."""

import re
from fractions import Fraction

from evals.numerals import Numeral, as_numeral, numerals, tidy

LONGEST_ANSWER = 1000  # characters
STATED = re.compile(
    r"\b(?:the|my|our|final)\s(?:(?:final|correct|best|right)\s)?answer\sis\b[*: ]{0,9}", re.I
)
LABELLED = re.compile(r"\banswer\*{0,2}:[* ]{0,9}|#### ?(?=[-$]{0,2}\d[\d,./]{0,99}%? ?$)", re.I | re.M)
BOX = re.compile(r"\\(?:boxed|fbox) ?(?:\{|(?<= )([^\s${]{1,99}))")
BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()]|\band\b|\bor\b){1,20}")
SENTENCE_END = re.compile(r"(?<=[.!?。])(?<!\b[A-Z]\.)(?<!\b[MD][rs]\.)(?<!Mrs\.)(?<!\\!)\s+(?=[A-Z*#\d])|\n")
NUMBERING = re.compile(r"^[#* ]{0,9}(?:Step \d{1,2}\b[.:]?|\d{1,2}[.)](?= \S))", re.M)
LEADS_TO_RESULT = re.compile(r"[=≈]|, (?:so|giving|leaving|which (?:is|makes|means))\b|\bfor a total\b")
LEADING_CLAUSE = re.compile(r"(?i)(?:\w+, )?(?:in|on|since|if|after|because|with|as|when)\b.*?, ")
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
    """Small numbers that are spelt out, as digits."""
    words = SMALL_NUMBERS.split()
    pattern = rf"(?i)(?<![\w-])({'|'.join(words)})(?![\w-])"
    return re.sub(pattern, lambda word: str(words.index(word[0].lower())), text, flags=re.ASCII)


def concluding_sentence(response: str) -> tuple[str, bool] | None:
    """The sentence that gives a numeric result, and whether it starts with that result."""
    response = NUMBERING.sub("", response)
    marked = after_last(response, STATED, LABELLED) or ""
    marked = marked if re.search(r"\d", marked) else with_digits(marked)
    if numbered := [sentence for sentence in sentences(marked) if re.search(r"\d", sentence)]:
        opens = re.match(r"(?i)(?:about|approximately|\\[dt]?frac|\W){0,20}\d", numbered[0])
        # After a bare "Answer:" a number may only be a sentence's subject: "45 bags hold 1035 pounds".
        is_subject = len(re.findall(r"[a-z]{2,}", numbered[0])) > 3 and not STATED.search(response)
        return (numbered[0], not is_subject) if opens else (numbered[-1], False)
    for sentence in reversed(sentences(response)):
        if re.search(r"\d", sentence):
            return sentence, False
        spelt = with_digits(sentence)
        if spelt != sentence and (re.match(r"(?:Therefore|So|Thus|Hence)\b", sentence) or as_numeral(spelt)):
            return spelt, False
    return None


def opening_numeral(sentence: str) -> Numeral | None:
    """The first number, unless a different one is offered beside it."""
    sentence = tidy(sentence)
    first, second, *_ = [*numerals(sentence), None, None]
    if first and second and re.fullmatch(r"\$?(?:,? (?:or|and)|,) \$?", sentence[first.end : second.start]):
        return first if second.equals(first) else None
    return first


def resulting_numeral(sentence: str, response: str, question: str) -> Numeral | None:
    """The number that a sentence gives as its result, as against its working and its context."""
    sentence = tidy(sentence)
    found = numerals(sentence)
    asides = [aside.span() for aside in re.finditer(r"(?<!\\)\([^()]*\)", sentence)]
    bold = [stress.span() for stress in re.finditer(r"\*\*.+?\*\*", sentence)]
    link = max((found.start() for found in LEADS_TO_RESULT.finditer(sentence)), default=-1)
    main_clause = clause.end() if (clause := LEADING_CLAUSE.match(sentence)) else 0
    last_calculated = _last_result(response)
    given = {numeral.value for numeral in numerals(tidy(question))}
    # Each test narrows the choice, unless it would leave nothing.
    for keep in (
        lambda numeral: not re.match(r"(?:st|nd|rd|th)\b", sentence[numeral.end :]),
        lambda numeral: not any(start < numeral.start < end for start, end in asides),
        lambda numeral: any(start < numeral.start < end for start, end in bold),
        lambda numeral: numeral.start > link,
        lambda numeral: numeral.start >= main_clause,
        # "The 27 books" refers back to something known.
        lambda numeral: not sentence[: numeral.start].rstrip("$ ").endswith((" the", " the remaining")),
        lambda numeral: numeral.value == last_calculated,
        lambda numeral: numeral.value not in given,
    ):
        found = list(filter(keep, found)) or found
    return found[0] if found else None


def _last_result(response: str) -> Fraction | None:
    """What the last calculation came to, if it was finished."""
    _, equals, side = response.rpartition("=")
    found = numerals(tidy(side[:99].partition("\n")[0].partition(". ")[0])) if equals else []
    return found[0].value if len(found) == 1 else None
