"""Numbers as people and models write them: $1,200.50, 3/4, 1 1/2, \\frac{3}{4}, 25%."""

import re
from dataclasses import dataclass
from fractions import Fraction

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
