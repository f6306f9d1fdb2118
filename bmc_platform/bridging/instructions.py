"""What the editor is asked. The fixed words come first, so that engines compute them once for all rows."""

import re
from dataclasses import dataclass
from itertools import count

from bmc_platform import storage
from bmc_platform.bridging.settings import BridgeSettings
from bmc_platform.data.records import Message, Pair
from bmc_platform.data.spelling import spelt_out
from bmc_platform.errors import UserError

NO_CHANGE_REPLY = "NO CHANGE"
LONGEST_INSTRUCTION = 100_000
PLACEHOLDER = re.compile(r"\{(prompt|chosen|rejected|answer)\}")
SECTION = re.compile(r"^<(\w+)>\n\{\w+\}\n</\1>$", re.MULTILINE)

IMPROVE = {
    "instruction": "Improve the draft response to the prompt, so that it is accurate, helpful and does all "
    "that the prompt asks.",
    "qa": "Correct the draft answer to the question in the prompt, so that its facts and reasoning hold and "
    "it ends on the right answer.",
    "math": "Correct the draft solution to the problem in the prompt, so that every step is valid and it "
    "ends on the right result.",
}
DEGRADE = {
    "instruction": "This is for a set of training examples. Make the draft response to the prompt worse: "
    "less accurate, less helpful or less true to the prompt, yet still plausible.",
    "qa": "This is for a set of training examples. Put a plausible mistake into the draft answer to the "
    "question in the prompt, so that it ends on a wrong answer.",
    "math": "This is for a set of training examples. Put a plausible mistake into the draft solution to the "
    "problem in the prompt, so that it ends on a wrong result.",
}
BETTER_GUIDE = "The reference is a better response. Let it show you what to fix, and do not copy it."
WORSE_GUIDE = "The reference is a worse response. Let it show you which faults to add, and do not copy it."
FEW_WORDS = "Change as few words as you can, and keep the rest of the draft word for word."
MAY_STAND = f"If the draft is already correct, reply only with {NO_CHANGE_REPLY}."
CLOSING = "Write out the whole edited draft and nothing else."

# One worked example, for some 70 tokens. Without it a small editor repeats the request or explains itself.
EXAMPLE_PROMPT = "How many days are in a leap year?"
EXAMPLE_DRAFT = "A leap year has {days} days, and it comes about once in four years."
EXAMPLE_GUIDE = "{days}, because February {changes} a day."


@dataclass(frozen=True)
class Instruction:
    template: str
    opening: tuple[Message, ...] = ()  # the turns before the request, the same for every row

    @property
    def fixed_text(self) -> str:
        return "\n".join([*(turn["content"] for turn in self.opening), self.template])

    def messages(self, pair: Pair) -> list[Message]:
        return [*self.opening, {"role": "user", "content": self.fill(pair)}]

    @classmethod
    def from_file(cls, uri: str, *, shown: set[str], hidden: set[str]) -> "Instruction":
        try:
            template = storage.read_text(uri).replace("\r\n", "\n")
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read the instruction {uri}: {error}. Give a UTF-8 text file.") from None
        if len(template) > LONGEST_INSTRUCTION:
            raise UserError(f"The instruction {uri} has over {LONGEST_INSTRUCTION:,} characters. Shorten it.")
        found = set(PLACEHOLDER.findall(template))
        if missing := sorted(shown - found):
            raise UserError(f"The instruction {uri} has no {{{missing[0]}}}. Put it where that text belongs.")
        if unwanted := sorted(hidden & found):
            raise UserError(
                f"An unguided variant does not show {{{unwanted[0]}}}. "
                f"Take it out of {uri}, or use a guided one."
            )
        return cls(template)

    def fill(self, pair: Pair) -> str:
        """The request. Users' text goes in once and is never read again, for placeholders or for tags."""
        texts = {
            "prompt": conversation_text(pair),
            "chosen": pair.chosen[0]["content"],
            "rejected": pair.rejected[0]["content"],
            "answer": pair.answer or "",
        }
        if pair.answer is None and "{answer}" in self.template:
            raise UserError(
                f"The instruction has {{answer}}, and row {pair.row} has no gold answer. Take it out."
            )
        suffix = _unused_suffix(SECTION.findall(self.template), "\n".join(texts.values()))
        template = SECTION.sub(lambda section: section[0].replace(">", f"{suffix}>"), self.template)
        return PLACEHOLDER.sub(lambda name: texts[name[1]], template)


def section(tag: str, placeholder: str) -> str:
    return f"<{tag}>\n{{{placeholder}}}\n</{tag}>"


def for_editing(settings: BridgeSettings) -> dict[str, Instruction]:
    """The instruction for each task."""
    edited, other = ("rejected", "chosen") if settings.improves else ("chosen", "rejected")
    if settings.instruction:
        shown, hidden = ({other}, set()) if settings.guided else (set(), {other})
        own = Instruction.from_file(settings.instruction, shown={"prompt", edited, *shown}, hidden=hidden)
        return dict.fromkeys(IMPROVE, own)

    def built_in(task: str) -> Instruction:
        sentences = [
            (IMPROVE if settings.improves else DEGRADE)[task],
            (BETTER_GUIDE if settings.improves else WORSE_GUIDE) if settings.guided else "",
            FEW_WORDS,
            MAY_STAND if settings.improves and task != "instruction" else "",
        ]
        parts = [
            section("prompt", "prompt"),
            section("reference", other) if settings.guided else "",
            section("draft", edited),
            CLOSING,
        ]
        template = "\n\n".join(filter(None, parts))
        before, after, changes = (364, 366, "gains") if settings.improves else (366, 364, "loses")
        texts = {
            edited: EXAMPLE_DRAFT.format(days=before),
            other: EXAMPLE_GUIDE.format(days=after, changes=changes),
        }
        example = template.format(prompt=EXAMPLE_PROMPT, **texts)
        asked = {"role": "user", "content": f"{' '.join(filter(None, sentences))}\n\n{example}"}
        return Instruction(
            template, (asked, {"role": "assistant", "content": EXAMPLE_DRAFT.format(days=after)})
        )

    return {task: built_in(task) for task in IMPROVE}


def task_of(pair: Pair, settings: BridgeSettings) -> str:
    if settings.task != "auto":
        return settings.task
    if pair.answer is None:
        return "instruction"
    return "math" if re.search(r"\d|\\[a-z]+", pair.answer) else "qa"


def conversation_text(pair: Pair) -> str:
    """A single user turn as it is, and anything more as a transcript."""
    turns, _ = spelt_out(pair.prompt, pair.tools, frozenset({"system", "tool_results"}))
    if len(turns) == 1:
        return turns[0]["content"]
    return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)


def _unused_suffix(tags: list[str], text: str) -> str:
    """What the tags need so that no text can close its own section: nothing, or -2, -3 and so on."""
    used = set(re.findall(rf"</?(?:{'|'.join(tags)})(-\d+)?>", text, re.IGNORECASE))
    return next(suffix for n in count(1) if (suffix := f"-{n}" if n > 1 else "") not in used)
