"""What the readers give, and the count of what they set aside. Rows are numbered from 1."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from bmc_platform.errors import UserError

Message = dict[str, Any]  # role, content, and where present tool_calls, reasoning_content, name
Tools = list[dict[str, Any]] | None
Span = dict[str, Any]  # start, end (characters of the response) and weight in [0, 1]

# Stored pair files carry their version in each row.
FORMAT_KEY, PAIR_FORMAT = "bmc_format", 1

REASONS = {
    "broken_line": "the line cannot be parsed",
    "missing_field": "a field is absent or null",
    "malformed": "a field is neither text nor a conversation",
    "not_text": "the row holds an image, audio or invalid Unicode",
    "empty_prompt": "the prompt is empty",
    "empty_response": "a response is empty",
    "identical": "the two responses are the same",
    "differ_before_last_turn": "the two conversations differ before their last turn",
    "spells_delimiter": "the text spells one of the template's delimiters",
    "template_mismatch": "the template cannot render the row",
    "too_long": "the prompt and a response pass the length limit",
}
CURES = {
    "missing_field": "If the field has another name, map it with --columns FIELD=YOUR_COLUMN.",
    "malformed": "Point at the text inside it with --columns FIELD=YOUR_COLUMN.KEY.",
    "not_text": "To train on the text alone, name the prompt with --columns prompt=YOUR_COLUMN.",
    "spells_delimiter": "Give the plain text, with no template applied to it.",
    "template_mismatch": "Choose another template with --template.",
    "too_long": "Raise --max-length, or pass --truncate.",
}
# Rows that are left out on request, with nothing wrong in them.
IN_BENCHMARK, SPLIT_COLUMN, OTHER_SPLIT = "in_benchmark", "split_column", "other_split"


class BadRow(UserError):
    """A row that cannot be used. Whoever reads many rows sets it aside and goes on."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return self.detail or REASONS[self.reason]


Row = dict[str, Any] | BadRow


@dataclass(frozen=True)
class Pair:
    """`chosen` and `rejected` each hold one assistant message."""

    row: int
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: Tools = None
    answer: str | None = None  # the gold answer
    original_chosen: list[Message] | None = None
    original_rejected: list[Message] | None = None
    status: str | None = None
    continued: bool = False
    chosen_spans: list[Span] | None = None
    rejected_spans: list[Span] | None = None

    @property
    def is_bridged(self) -> bool:
        return self.original_chosen is not None and not self.continued

    def original(self) -> "Pair":
        """The pair as it was before bridging."""
        if self.original_chosen is None or self.original_rejected is None:
            return self
        plain = Pair(self.row, self.prompt, self.original_chosen, self.original_rejected)
        return replace(plain, tools=self.tools, answer=self.answer)

    def stored(self) -> dict[str, Any]:
        """The pair as one row of a stored file."""
        present = {name: value for name, value in vars(self).items() if value is not None}
        if not self.continued:
            del present["continued"]
        return present | {FORMAT_KEY: PAIR_FORMAT}


@dataclass(frozen=True)
class Question:
    row: int
    prompt: list[Message]
    solution: str
    answer: str | None = None  # None when the solution marks no final answer


@dataclass(frozen=True)
class Conversation:
    """Ends on an assistant message."""

    row: int
    messages: list[Message]
    tools: Tools = None


@dataclass
class Tally:
    rows: int = 0
    shape: str = ""
    unread_columns: list[str] = field(default_factory=list)
    dropped_rows: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    examples: dict[str, str] = field(default_factory=dict)  # the first explained case of each reason

    def set_aside(self, row: int, reason: str, detail: str = "") -> None:
        self.dropped_rows[reason].append(row)
        if detail:
            self.examples.setdefault(reason, f"row {row}: {detail}")

    def summary(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "shape": self.shape,
            "dropped": {reason: len(rows) for reason, rows in self.dropped_rows.items()},
            "dropped_rows": {reason: sorted(rows) for reason, rows in self.dropped_rows.items()},
            "dropped_examples": dict(self.examples),
        }

    def require_mostly_good(self, data: str) -> None:
        """So many bad rows mean that the file was misunderstood, and the rest cannot be trusted."""
        benchmark, split = (len(self.dropped_rows.get(reason, ())) for reason in (IN_BENCHMARK, SPLIT_COLUMN))
        considered = self.rows - benchmark - split
        if not considered:
            why = "every row is excluded as a benchmark question" if benchmark else "it has no rows"
            why += f" of that split ({self.examples[SPLIT_COLUMN]})" if split and not benchmark else ""
            raise UserError(f"Nothing to read in {data}: {why}.")
        bad = Counter({reason: len(rows) for reason, rows in self.dropped_rows.items() if reason in REASONS})
        if 2 * bad.total() <= considered:
            return
        causes = "; ".join(
            f"in {count}, {REASONS[reason]} "
            f"({self.examples.get(reason) or f'row {min(self.dropped_rows[reason])}'})"
            for reason, count in bad.most_common()
        )
        cure = CURES.get(bad.most_common(1)[0][0], "Correct the file, or check its --columns.")
        raise UserError(f"Most rows of {data} are unusable, {bad.total()} of {considered}: {causes}. {cure}")
