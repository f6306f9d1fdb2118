"""Where in a response its final answer stands."""

import re

LONGEST_ANSWER = 1000  # characters
STATED = re.compile(
    r"(?<!hope\s)\b(?:the|my|our|final)\s(?:(?:final|correct|best|right|most\s\w{1,12})\s)?"
    r"answer\s(?:to\s(?:the|this|your)\s(?:question|problem)\s)?(?:is|(?:would|should|must)\sbe)\b[*: ]{0,9}",
    re.I,
)
LABELLED = re.compile(
    r"""\banswer[*"']{0,2}(?::|\ =|\ -\ )[*\ ]{0,9}
    | ^[#*\ ]{0,9}(?:final\ )?answer[*\ ]{0,9}$
    | <answer>
    | \b(?:correct|best|right)\ (?:option|choice)(?:\ is\b|:)[*:\ ]{0,9}
    | 答案[是为]?[：:]?
    | \#{4}\ ?(?=[-$\\]{0,3}\d[\d,./]{0,99}%?(?:\ [a-z]{1,20})?\ ?$)""",
    re.I | re.M | re.VERBOSE,
)
BOX = re.compile(r"\\(?:boxed|fbox) ?(?:\{|(?<= )([^\s${]{1,99}))")
BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()]|\band\b|\bor\b){1,20}")
SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[MD][rs]\.)(?<!Mrs\.)(?<!\\!)\s+(?=[A-Z*#\d])|\n|(?<=[。？！])"
)
REASONING_START = re.compile(r"(?i)\s*(?:<(?:think|thinking|reasoning)>|\[think\]|<\|channel\|>analysis)")
REASONING_END = re.compile(r"(?i)</(?:think|thinking|reasoning)>|\[/think\]|<\|channel\|>final<\|message\|>")
END_OF_ANSWER = re.compile(r"</answer>|</s>|<\|\w{1,20}\|>|<end_of_turn>")
NEXT_QUESTION = re.compile(r"\n[#* ]{0,9}(?:Q|Question|Problem)(?: \d{1,3})?\*{0,2}:")


def final_part(response: str) -> str:
    """The response without its reasoning block, and without any question that it goes on to invent."""
    response = REASONING_END.split(response)[-1]
    if REASONING_START.match(response):  # it was cut off while still thinking
        return ""
    if NEXT_QUESTION.search(response):
        answered = [found.end() for marker in (STATED, LABELLED, BOX) if (found := marker.search(response))]
        if answered and (invented := NEXT_QUESTION.search(response, min(answered))):
            response = response[: invented.start()]
    return END_OF_ANSWER.sub("\n", response)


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
    return split_at_last(response, *markers)[0] or None


def split_at_last(response: str, *markers: re.Pattern[str]) -> tuple[str, str]:
    """The line that follows the last of these markers, and the text after that line."""
    ends = [match.end() for marker in markers for match in marker.finditer(response)]
    rest = response[max(ends) :].strip() if ends else ""
    if display := re.match(r"(?:\$\$|\\\[)(.+?)(?:\$\$|\\\])", rest[:LONGEST_ANSWER], re.S):
        return f"${display[1].strip()}$", rest[display.end() :]
    line, _, later = rest.partition("\n")
    return line[:LONGEST_ANSWER].strip(), later


def sentences(text: str) -> list[str]:
    return [sentence.strip()[-LONGEST_ANSWER:] for sentence in SENTENCE_END.split(text) if sentence.strip()]


def statements(response: str, question: str) -> list[str]:
    """The sentences that could give an answer: they neither ask something nor restate the question."""
    # What follows the question mark may be the options, and to repeat one of those is to answer.
    restated = {sentence for sentence in sentences(question.rpartition("?")[0]) if sentence.endswith(".")}
    return [
        sentence
        for sentence in sentences(response)
        if not sentence.rstrip("* ").endswith(("?", "？")) and sentence not in restated
    ]


def unwrapped(text: str) -> str:
    """Text without the LaTeX commands that only set its font."""
    return re.sub(r"\\(?:text\w*|math[rb][mf]|mbox)\{([^{}]*)\}", r"\1", text).replace("\\ ", " ")
