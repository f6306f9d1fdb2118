"""Which option, or which words, a response names."""

import re
import string
import unicodedata
from collections.abc import Mapping, Sequence

from evals.extraction import unwrapped

OPTIONS_HEADING = "\nOptions:\n"
LETTERS = string.ascii_uppercase[:10]
OPTION_LABEL = re.compile(r"(?<!\S)\(?([A-Ja-j])[.):]\s")
# What may stand before an option without changing it.
PREAMBLE = re.compile(
    r"^(?:[-•] |(?:most )?(?:likely|probably) )?(?:(?:option )?\(?[a-j\d]\**[.):][* ]+)?(?:(?:an?|the) )?"
)
EXPLANATION = re.compile(r"[.,;:!](?!\d)| \(|(?<!such) (?:because|since|as|which)\b| [-–] |—")
LEADING_LETTER = re.compile(
    r"""[\s*$(\["'`]*(?i:option |choice )?[*(]*"""
    r"""(?:([A-J])(?:[.:,)\]*$"'`\n]|\s*$| [-–(]| [A-Z\d]"""
    r"""| (?:because|since|as|is(?! wrong| incorrect| not))\b)"""
    r"""|([a-j])(?:\)|\.?\s*$))"""
)
ANOTHER_LETTER = re.compile(r"[)*\s]*(?:,|or|and|/)?[\s*(]*(?<![\w.])(?<!\. )[A-J](?:[.,)*]|$| or\b)")
NAMED_LETTER = re.compile(
    r"(?:\b(?:[Oo]ption|[Cc]hoice|is|it's|choose|pick) \(?|\*\*\(?|\()([A-J])(?:[.,)*:]|$)"
)
YES_NO_QUESTION = re.compile(
    r"\b(?:Does|Do|Did|Is|Are|Was|Were|Can|Will) (?:this |the )?(\w+) ([^?\n]{1,300})\?"
)


def options_in(question: str) -> list[str]:
    """The options of our own prompts, which list them last and without letters."""
    _, heading, listed = question.rpartition(OPTIONS_HEADING)
    return [line for line in listed.split("\n") if line.strip()] if heading else []


def lettered_options(question: str) -> dict[str, str]:
    """The options that a question lists as A, B, C, on lines of their own or on one."""
    labels: list[re.Match[str]] = []
    for label in OPTION_LABEL.finditer(question):
        if label[1] in "Aa":
            labels = [label]
        elif labels and ord(label[1]) == ord(labels[-1][1]) + 1:
            labels.append(label)
    ends = [label.start() for label in labels[1:]] + [len(question)]
    return {
        label[1].upper(): question[label.end() : end].strip().partition("\n")[0].rstrip(",; ")
        for label, end in zip(labels, ends, strict=False)
        if len(labels) > 1
    }


def leading_letter(text: str, options: Mapping[str, str]) -> str | None:
    """The option that the text starts with, by its words or its letter. In "A square" A is an article."""
    text = unwrapped(text)
    found = LEADING_LETTER.match(text)
    letter = (found[1] or found[2]).upper() if found else None
    if found and letter in (options or LETTERS):
        return None if ANOTHER_LETTER.match(text, found.end(1 if found[1] else 2)) else letter
    return letter_of(leading_option(text, list(options.values())), options)


def named_letter(text: str, options: Mapping[str, str]) -> str | None:
    """The one option that a sentence names."""
    named = {letter for letter in NAMED_LETTER.findall(text) if letter in (options or LETTERS)}
    stressed = " | ".join(re.findall(r"\*\*(.+?)\*\*", text))
    words = mentioned(stressed, list(options.values())) or mentioned(text, list(options.values()))
    named = named or {letter for letter, option in options.items() if option in words}
    return named.pop() if len(named) == 1 and not re.search(r"\bor [*(]*[A-J]\b", text) else None


def letter_of(option: str | None, options: Mapping[str, str]) -> str | None:
    return next((letter for letter, text in options.items() if text == option), None)


def leading_option(text: str, options: Sequence[str]) -> str | None:
    """The option that the text is, or that it gives before going on to explain."""
    by_text = {plain(option): option for option in options}
    breaks = [found.start() for found in EXPLANATION.finditer(text)]
    for end in [len(text), *reversed(breaks[:20])]:
        given = plain(text[:end])
        if option := by_text.get(given) or by_text.get(plain(PREAMBLE.sub("", given))):
            following = plain(re.sub(r"^, (?:or |and )?", "", text[end:]).partition(",")[0])
            hedged = text[end:].startswith(",") and by_text.get(following, option) != option
            return None if hedged else option
    return None


def mentioned(text: str, options: Sequence[str]) -> list[str]:
    """The options that the text names as whole words, and neither denies nor offers as one of two."""
    text, named = plain(text), []
    for option in sorted(set(options), key=lambda option: (-len(option), option)):
        if not (words := re.escape(plain(option))):
            continue
        if words == "no":
            words += r"(?! (?!(?:it|he|she|they|there)\b)\w)"  # "no money" is no answer
        whole = rf"(?<!\w)(?<!\d[.,]){words}(?!\w|[.,]\d)"
        before = r"(?<!\bnot )(?<!n't )(?<!\bor )(?<!\bthan )"
        after = "" if plain(option) == "no" else r"(?! or | (?:is|are|was)(?: not|n't)\b)"
        # ASCII word boundaries, because Chinese and Japanese put no spaces around a word.
        if re.search(before + whole + after, text, re.ASCII):
            named.append(option)
        text = re.sub(whole, "|", text, flags=re.ASCII)  # "red car" is not also "car"
    return named


def echoed_answer(sentence: str, question: str) -> str | None:
    """To "Does she have enough money for it?", the sentence "Ava does not have enough money" says no."""
    if not (asked := YES_NO_QUESTION.findall(question)):
        return None
    subject, predicate = map(plain, asked[-1])
    subject = r"\w+" if subject in ("he", "she", "they", "it") else subject
    echo = re.search(
        rf"\b{subject} (?:does|do|did|is|are|was|were|can|will)( not|n't)? (\S+ .+)", plain(sentence)
    )
    if not echo:
        return None
    # The sentence may stop short of the question, or leave out its purpose: "enough [to buy it]".
    head, purpose, _ = predicate.partition(" to ")
    drops_purpose = purpose and " " in head and echo[2].startswith(head) and " to " not in echo[2]
    if not (drops_purpose or f"{predicate} ".startswith(f"{echo[2]} ")):
        return None
    return "no" if echo[1] else "yes"


def plain(text: str) -> str:
    """Text without its case, accents, emphasis, quotes and final stop."""
    text = unicodedata.normalize("NFKD", unwrapped(text)).casefold().replace("’", "'").replace("**", "")
    text = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", text)
    text = re.sub(r"\b(?:[a-z]\.){2,}", lambda letters: letters[0].replace(".", ""), text)  # U.S.A.
    text = re.sub(r"(?<=\d) ?([ap])\.? ?m\b\.?", r" \1m", text)  # 3:15 P. M. is 3:15pm
    text = " ".join(text.split()).lstrip("\"'“‘`*_$: ").rstrip("\"'”`*_$.!。 ✅✓✔\ufe0f")
    return text[1:-1] if re.fullmatch(r"\([^(),]*\)|\[[^\[\],]*\]", text) else text
