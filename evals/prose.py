"""The number that a response gives as its result, where it is in no box."""

import re
from fractions import Fraction

from evals.extraction import LABELLED, STATED, sentences, split_at_last, statements
from evals.numerals import Numeral, as_numeral, numerals, tidy, with_digits

NUMBERING = re.compile(r"^[#* ]{0,9}(?:Step \d{1,2}\b[.:]?|\d{1,2}[.)](?= \S))", re.M)
CONCLUSION = re.compile(r"^\W{0,9}(?:Therefore|So|Thus|Hence)\b", re.M)
OPENS = re.compile(r"(?i)(?:about|approximately|\\[dt]?frac|\W){0,20}\d")
REASON = re.compile(r" \(|,? (?:because|since)\b")
AFTERTHOUGHT = re.compile(
    r"\n\n\W{0,9}(?:Note|Check|Verif\w+|(?:To|We can|Let's) (?:check|verify)|Let me know)\b"
    r"(?:.|\n(?!\n))*\s*\Z"
)
LEADS_TO_RESULT = re.compile(
    r"[=≈]|, (?:so|giving|leaving|which (?:is(?! about)|makes|means))\b|\bfor a total\b"
)
LEADING_CLAUSE = re.compile(r"(?i)(?:\w+, )?(?:in|on|at|by|since|if|after|because|with|as|when)\b.*?, ")
# What joins two numbers of which neither is the answer: a choice, a list, a range or a ratio.
JOINED = re.compile(r"[$*]{0,3}(?:,? or |, ?| and |[-:]| hours? (?:and )?)[$*]{0,3}")
EITHER = re.compile(r"\d[$*%]{0,3},? or [$*]{0,3}\d|\bbetween \$?\d[\d.,]* and \$?\d")
OPERATOR = re.compile(r" ?[+*×] ?\$?\d| \+ [a-z]\b")


def concluding_sentence(response: str, question: str) -> tuple[str, bool] | None:
    """The sentence that gives a numeric result, and whether it starts with that result."""
    response = NUMBERING.sub("", response)
    marked, later = split_at_last(response, STATED, LABELLED)
    marked = marked if re.search(r"\d", marked) else with_digits(marked)
    if numbered := [sentence for sentence in sentences(marked) if re.search(r"\d", sentence)]:
        # After a bare "Answer:" a number may only be a sentence's subject: "45 bags hold 1035 pounds".
        is_subject = len(re.findall(r"[a-z]{2,}", numbered[0])) > 3 and not STATED.search(response)
        claim = REASON.split(numbered[0])[0]
        if OPENS.match(claim) and "=" not in claim and not is_subject:
            return numbered[0], True
        # Otherwise the marker may be only a heading, with the working below it.
        later = AFTERTHOUGHT.sub("", f"\n{later}"[-5000:])
        if "=" not in later and not CONCLUSION.search(later):
            return numbered[0] if OPENS.match(claim) else numbered[-1], False
    return _unmarked_conclusion(response, question)


def _unmarked_conclusion(response: str, question: str) -> tuple[str, bool] | None:
    response = response.strip()[-5000:]
    if (aside := AFTERTHOUGHT.search(response)) and not CONCLUSION.search(aside[0]):
        before = response[: aside.start()]
        if "=" in before or len(sentences(before)) == 1:  # otherwise the working has yet to come
            response = before
    parts = statements(response, question)
    if parts and _breaks_off(parts[-1]):
        return None
    for sentence in reversed(parts):
        if not re.search(r"\d", sentence):
            sentence = with_digits(sentence)
            is_answer = CONCLUSION.match(sentence) or as_numeral(sentence) or len(parts) == 1
            if not (is_answer and re.search(r"\d", sentence)):
                continue
        if not CONCLUSION.match(sentence) and _answers_first(response):
            return parts[0], False
        return sentence, False
    return None


def _breaks_off(sentence: str) -> bool:
    """Whether the response ends within a calculation, or within a conclusion that has no number yet."""
    if sentence.endswith((" =", " +", " -", " *", " /", " ×")):
        return sentence.count("(") <= sentence.count(")")  # one in brackets only backs up what was said
    return bool(
        CONCLUSION.match(sentence) and sentence[-1].isalpha() and not re.search(r"\d", with_digits(sentence))
    )


def _answers_first(response: str) -> bool:
    """Whether the response gives its result in a paragraph of its own, and then explains."""
    first, gap, rest = response.partition("\n\n")
    explains = re.match(r"\W{0,9}(?:Explanation|Here(?:'s| is) (?:how|why))|[-•] [^=*]*\Z", rest)
    return bool(gap and (as_numeral(first[:99]) or (explains and re.fullmatch(r"[^*\n]*\*\*\$?\d.*", first))))


def opening_numeral(sentence: str) -> Numeral | None:
    """The first number, unless it is only a part of what is offered."""
    sentence = tidy(sentence)
    first, second, *_ = [*numerals(sentence), None, None]
    if first and OPERATOR.match(sentence, first.end):
        return None
    if first and second and JOINED.fullmatch(sentence[first.end : second.start]):
        return first if second.equals(first) else None
    return first


def resulting_numeral(sentence: str, response: str, question: str) -> Numeral | None:
    """The number that a sentence gives as its result, as against its working and its context."""
    sentence = tidy(sentence)
    # What is denied, or is still being added up, is never the result.
    found = [
        numeral
        for numeral in numerals(sentence)
        if not re.search(r"\bnot [$*]*$|(?:^|is )(?:less|more) than [$*]*$", sentence[: numeral.start][-20:])
        and not OPERATOR.match(sentence, numeral.end)
    ]
    if len(found) > 2 and re.fullmatch(r"[\d\s,.]*", sentence):  # the model is only counting
        return None
    asides = [aside.span() for aside in re.finditer(r"(?<!\\)\([^()]*\)", sentence)]
    bold = [stress.span() for stress in re.finditer(r"\*\*.+?\*\*", sentence)]
    link = max((found.start() for found in LEADS_TO_RESULT.finditer(sentence)), default=-1)
    main_clause = clause.end() if (clause := LEADING_CLAUSE.match(sentence)) else 0
    last_calculated = _last_result(response)
    given = {numeral.value for numeral in numerals(tidy(question))}
    asks_for_a_count = re.search(r"(?i)\bhow many (?!(?:more )?(?:dollar|euro))[^.?]{0,300}\?\s*$", question)
    # Each test narrows the choice, unless it would leave nothing.
    for keep in (
        lambda numeral: not re.match(r"(?:st|nd|rd|th)\b", sentence[numeral.end :]),
        lambda numeral: not any(start < numeral.start < end for start, end in asides),
        lambda numeral: any(start < numeral.start < end for start, end in bold),
        lambda numeral: numeral.start > link,
        lambda numeral: numeral.start >= main_clause,
        # "The 27 books" refers back to something known.
        lambda numeral: not sentence[: numeral.start].rstrip("$ ").endswith((" the", " the remaining")),
        lambda numeral: not (asks_for_a_count and _is_money(numeral, sentence)),
        lambda numeral: numeral.value == last_calculated,
        lambda numeral: numeral.value not in given,
        lambda numeral: re.match(r"(?: \w+)? (?:in total|in all|altogether)\b", sentence[numeral.end :]),
        lambda numeral: _is_what_was_asked(numeral, sentence, question),
        lambda numeral: sentence[: numeral.start].rstrip("$ ").endswith((" is", " equals")),
        # "In 2 weeks" and "at $3" are circumstances.
        lambda numeral: (
            not re.search(r"\b(?:in|after|for|at|over) \$?\d{1,3}$", sentence[: numeral.end][-12:])
        ),
    ):
        found = list(filter(keep, found)) or found
    return None if not found or _is_hedged(found[0], sentence) else found[0]


def _is_what_was_asked(numeral: Numeral, sentence: str, question: str) -> bool:
    if counted := re.findall(r"(?i)\bhow many (?:more )?(\w+?)s?\b", question):
        return sentence[numeral.end :].lower().startswith(f" {counted[-1].lower()}")
    if re.search(r"(?i)\bhow much\b|\bcost\b|\bprice\b", question):
        return _is_money(numeral, sentence)
    return bool(re.search(r"(?i)\bwhen\b|\byear\b", question) and re.fullmatch(r"[12]\d{3}", numeral.text))


def _is_money(numeral: Numeral, sentence: str) -> bool:
    return sentence.endswith(tuple("$€£¥"), 0, numeral.start) or sentence.startswith(
        (" dollar", " euro"), numeral.end
    )


def _is_hedged(numeral: Numeral, sentence: str) -> bool:
    offered = [
        other
        for hedge in EITHER.finditer(sentence)
        for other in numerals(sentence)
        if other.start < hedge.end() and hedge.start() < other.end
    ]
    listed = bool(offered) and re.fullmatch(r"[\d$, ]*", sentence[numeral.end : offered[0].start])
    return bool(listed and numeral.start <= offered[-1].start) and not all(map(numeral.equals, offered))


def _last_result(response: str) -> Fraction | None:
    """What the last calculation came to, if it was finished."""
    _, equals, side = response.rpartition("=")
    found = numerals(tidy(side[:99].partition("\n")[0].partition(". ")[0])) if equals else []
    return found[0].value if len(found) == 1 else None
