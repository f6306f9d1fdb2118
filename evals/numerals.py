"""Numbers as people and models write them: $1,200.50, 3/4, 1 1/2, \\frac{3}{4}, 25%."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from evals.extraction import unwrapped

# Digits are bounded, so that no text can make the arithmetic slow.
NUMERAL = re.compile(
    r"""(?P<minus>(?<![\w)%])[-−](?:[$€£¥]|(?=[\d.\\]))|(?<=[$€£¥])[-−])?
    (?<![\d^_])(?<![A-Za-z])
    (?: (?:(?P<whole>\d{1,30})\ (?=\d+/\d))?(?P<top>\d{1,60})/(?P<bottom>\d{1,60})(?![.,]\d)
      | (?P<tex_whole>\d{1,30})?\ ?\\[dt]?frac\{(?P<tex_top>\d{1,60})\}\{(?P<tex_bottom>\d{1,60})\}
      | (?P<decimal>(?:(?:\d{1,3}(?:,\d{3}){1,20}|\d{1,99})(?:\.\d{1,99})?|(?<!\.)\.\d{1,99})
                    (?:e[-+]?\d{1,2})?)
    )(?!\d)
    (?P<percent>\ ?(?:%|per\ ?cent\b))?
    (?:\ (?P<scale>thousand|million|billion)\b)?""",
    re.VERBOSE | re.ASCII,
)
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
WORDS = r"\\(?:text|mbox|mathrm)\{[^{}\d]*\}"
UNIT = re.compile(rf"\^\{{{WORDS}\}}|{WORDS}(?:\^\{{?\d\}}?)?|\^\{{?\\circ\}}?|°")

# Words that change the number beside them, and single letters that are more likely variables than units.
NO_UNIT = re.compile(
    r"(?i)\b(?:not|than|least|most|or|pi|sqrt|root|squared|sin|cos|tan|log|ln|[a-fi-knp-z]{1,2})\b"
)
ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
SPELT = {word: value for value, word in enumerate(f"{ONES} sixteen seventeen eighteen nineteen".split())}
SPELT |= {word: 20 + 10 * place for place, word in enumerate(TENS.split())}
SPELT |= {f"{ten}-{one}": SPELT[ten] + SPELT[one] for ten in TENS.split() for one in ONES.split()[1:10]}
RESPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"[０-９]|[⁰¹²³⁴-⁹]+|[¼-¾⅐-⅞]", lambda found: _decomposed(found[0])),
    (r"(?<![\w)])(?:[–‑]|negative )(?=\$?\d)", "-"),
    (r"(?<=\d)[–‑](?=\d)", "-"),
    (r"√(\d+|[a-z]|\([^()]{1,99}\))", r"\\sqrt{\1}"),
    (r"(?<=\d)(?:[\u202f\u2009\xa0]|\\ )(?=\d{3}\b)|(?<=\d) (?=000\b|\d{3}[.*]*$)", ","),
    (r"(?<![\w}])_{1,2}(\$?\d[\d,.]{0,99})_{1,2}(?![\w{])", r"**\1**"),
    (r"(?<=\$)(\d[\d.]{0,9})[kK](?=[.,*]| [a-z]{2}|$)", r"\1 thousand"),
    (r"\b(USD|EUR|GBP|Rs)(?=\d)", r"\1 "),
]


@dataclass(frozen=True)
class Numeral:
    text: str
    value: Fraction
    start: int
    end: int
    scale: Fraction = Fraction(1)  # 1/100 for a percentage

    def equals(self, gold: "Numeral") -> bool:
        """25% may answer 25 or 0.25, but 25 never answers 0.25."""
        readings = [(self.value * self.scale, gold.value * gold.scale)]
        if 1 in (self.scale, gold.scale):
            readings.append((self.value, gold.value))
        # Four decimals allow for a rounded fraction; the relative bound keeps tiny numbers apart.
        return any(
            abs(ours - right) <= min(Fraction(5, 10**5), abs(right) / 1000) for ours, right in readings
        )


def in_ascii(text: str) -> str:
    """Typographic digits, fractions, powers, signs and thousands, as the patterns here know them."""
    for pattern, replacement in RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def _decomposed(sign: str) -> str:
    digits = unicodedata.normalize("NFKC", sign)
    if "⁄" in digits:
        return " " + digits.replace("⁄", "/")
    return digits if sign.isdecimal() else f"^{{{digits}}}"


def with_digits(text: str) -> str:
    """Numbers below a hundred that are spelt out, as digits."""
    if re.search(r"(?i)\bhundred\b", text):
        return text
    return re.sub(r"[A-Za-z]+(?:-[A-Za-z]+)*", lambda word: str(SPELT.get(word[0].lower(), word[0])), text)


def tidy(text: str) -> str:
    """Undo the ways in which LaTeX writes currency, percentages, thousands and signs."""
    text = re.sub(r",\\!\s?|\{,\}|(?<=\d)\\,(?=\d{3})", ",", text)
    text = re.sub(r"(\bis|\bwas|=) [-−] (?=\d)", r"\1 -", text)
    return re.sub(r"\\([$%])", r"\1", text)


def numerals(text: str) -> list[Numeral]:
    """Every number in tidy text, in order."""
    found = []
    for match in NUMERAL.finditer(text):
        if match["decimal"]:
            value = Fraction(match["decimal"].replace(",", ""))
        elif bottom := int(match["bottom"] or match["tex_bottom"]):
            whole = int(match["whole"] or match["tex_whole"] or 0)
            value = whole + Fraction(int(match["top"] or match["tex_top"]), bottom)
        else:
            continue
        scale = Fraction(1, 100) if match["percent"] else Fraction(SCALES.get(match["scale"], 1))
        found.append(Numeral(match[0].strip(), -value if match["minus"] else value, *match.span(), scale))
    return found


def as_numeral(text: str) -> Numeral | None:
    """The number, if the text is one number and at most its decoration."""
    text = re.sub(r"\\(?:text|textbf|mathbf)\{([^{}]*\d[^{}]*)\}", r"\1", tidy(text))
    text = UNIT.sub("", text)
    found = numerals(text)
    if len(found) != 1:
        return None
    rest = text[: found[0].start] + text[found[0].end :]
    return found[0] if re.fullmatch(r"(?:[\s$€£¥*.+]|\\[ ,;!()\[\]])*", rest) else None


def as_quantity(text: str) -> Numeral | None:
    """The number, if the text is one number among words or units: \\text{She earns 18 dollars}, 18 km/h."""
    if number := as_numeral(text):
        return number
    words = re.sub(r"(?<=[a-z])\^\{?[23]\}?|~|\\[,;]", " ", unwrapped(tidy(text)))
    found = numerals(words)
    if len(found) != 1 or words[found[0].end :][:1].isalpha() or words[: found[0].start].endswith("/"):
        return None
    rest = re.sub(r"\b(?:a|is|in|at|ft|kg)\b", " ", f"{words[: found[0].start]} {words[found[0].end :]}")
    is_words = re.fullmatch(r"[A-Za-z\s$€£.:']*", re.sub(r"(?<=[a-z])/", " ", rest))
    return found[0] if is_words and not NO_UNIT.search(rest) else None
