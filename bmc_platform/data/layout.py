"""What a file's first rows say about the whole: its kind, its shape, and whether it is ambiguous."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from bmc_platform.data.columns import KNOWN, NAMES, Columns, check_mapping, mapping_error, plain_name
from bmc_platform.data.messages import are_written_messages, is_missing, is_transcript
from bmc_platform.data.records import FORMAT_KEY, BadRow
from bmc_platform.errors import UserError

Kind = Literal["pairs", "conversations", "prompts"]
Rows = list[dict[str, Any]]

READ_FIELDS: dict[Kind, tuple[str, ...]] = {
    "pairs": ("prompt", "input", "messages", "chosen", "rejected", "system", "history", "tools"),
    "conversations": ("prompt", "input", "messages", "response", "system", "history", "tools"),
    "prompts": (),
}
LABEL = re.compile(r"((model|response|output|completion)[ _-]?)?[ab0-2]", re.IGNORECASE)
BOOKKEEPING = re.compile(r"(^|_)(id|idx|index|source|split|score|rating|model|category|lang|language)s?($|_)")


@dataclass(frozen=True)
class Layout:
    shape: str
    # Plain texts that begin with their prompt, which a column gives or which must be cut from them.
    repeats_prompt: bool = False
    hides_prompt: bool = False
    # `rejected_response` beside an ordinary demonstration, which is then the winner.
    response_is_chosen: bool = False
    unread: tuple[str, ...] = ()


def kind_of(rows: Rows, columns: Columns, uri: str) -> Kind:
    """Pairs or demonstrations, for a command that takes either."""
    sources = columns.sources(_keys(rows))
    if columns.mapping.keys() & {"response", "messages"} and "rejected" not in columns.mapping:
        return "conversations"
    if sources.keys() & {"chosen", "rejected"}:
        return "pairs"
    if not (sources.keys() & {"messages", "response", "answer"} or _transcript_column(rows)):
        return "pairs"  # the likelier intent, so the message shows that mapping
    response = plain_name(sources.get("response", ""))
    rivals = [key for key in _text_columns(rows) if response in plain_name(key).split("_")]
    if len(rivals) > 1 and "messages" not in sources:
        problem = (
            f"{uri} could hold pairs or demonstrations, since it has {' and '.join(rivals)}. "
            f"For demonstrations, pass --columns response={sources['response']}."
        )
        raise mapping_error(problem, rows, {"chosen": "COLUMN", "rejected": "COLUMN"})
    return "conversations"


def find_layout(rows: Rows, columns: Columns, kind: Kind, uri: str) -> Layout:
    check_mapping(columns, rows, uri)
    if transcripts := _transcript_column(rows):
        columns.mapping.setdefault("messages", transcripts)
    sources = columns.sources(_keys(rows))
    columns.written = _written_fields(_fields(rows, columns))
    samples = _fields(rows, columns)
    only_pairs = sources.keys() & {"chosen", "rejected", "response", "messages"} == {"chosen", "rejected"}
    reads_pairs = kind == "pairs" or (kind == "conversations" and only_pairs)
    layout = _pair_layout(rows, samples, columns, uri) if reads_pairs else Layout("")
    if kind != "pairs":
        has_response = kind == "prompts" or sources.keys() & {"response", "answer"}
        if not (sources.keys() & {"messages", "chosen"} or ("prompt" in sources and has_response)):
            wanted = {field: sources.get(field, "COLUMN") for field in ("prompt", "response")}
            problem = f"{uri} has no conversation, and no prompt with a response, under a name that is known."
            raise mapping_error(problem, rows, wanted)
    if kind == "conversations" and not columns.mapping.keys() & {"response", "messages"}:
        _refuse_unpaired_preferences(rows, sources, uri)
    for field in READ_FIELDS[kind]:
        _refuse_rivals(field, rows, columns, uri)
    read = {field: sources[field] for field in _read_fields(sources, kind, layout) if field in sources}
    paths = {plain_name(part) for path in read.values() for part in (path, *path.split("+"))}
    used = paths | {path.partition(".")[0] for path in paths}
    unread = () if FORMAT_KEY in rows[0] else tuple(key for key in _keys(rows) if plain_name(key) not in used)
    return replace(layout, shape=_describe(samples, read, layout), unread=unread)


def _written_fields(samples: Rows) -> set[str]:
    """One response that reads like messages is text. A column of them holds conversations."""
    return {
        field
        for field in ("prompt", "messages", "chosen", "rejected", "response", "history")
        if 2 * sum(are_written_messages(sample.get(field)) for sample in samples)
        > sum(bool(sample.get(field)) for sample in samples)
    }


def _pair_layout(rows: Rows, samples: Rows, columns: Columns, uri: str) -> Layout:
    sources = columns.sources(_keys(rows))
    wanted = {field: sources.get(field, "COLUMN") for field in ("prompt", "chosen", "rejected")}
    beside_demonstration = plain_name(sources.get("rejected", "")) == "rejected_response"
    if beside_demonstration and "chosen" not in sources and sources.keys() & {"response", "messages"}:
        return Layout("", response_is_chosen=True)
    if missing := [field for field in ("chosen", "rejected") if field not in sources]:
        raise mapping_error(f"{uri} has no column for {' or '.join(missing)}.", rows, wanted)
    unexplained = [key for key in _text_columns(rows) if key not in sources.values()]
    if "chosen" not in columns.mapping:
        _refuse_labels(rows, samples, unexplained, wanted, uri)
    texts = [
        sample
        for sample in samples
        if all(isinstance(sample.get(side), str) for side in ("chosen", "rejected"))
        and not is_transcript(sample["chosen"])
    ]
    if 2 * len(texts) <= len(samples):
        return Layout("")
    if sources.keys() & {"prompt", "messages"}:
        return Layout("", repeats_prompt=sum(map(repeats_prompt, texts)) >= 0.9 * len(texts))
    start_alike = sum(text["chosen"].split()[:2] == text["rejected"].split()[:2] for text in texts)
    if "prompt" not in columns.mapping and (unexplained or start_alike < 0.9 * len(texts)):
        problem = (
            f"{uri} has no column for the prompt. If both responses begin with it, pass --columns prompt=."
        )
        raise mapping_error(problem, rows, wanted)
    return Layout("", hides_prompt=True)


def repeats_prompt(fields: dict[str, Any]) -> bool:
    """Both responses go on from the prompt after a space. "Hello" and "Hello!" only look alike."""
    prompt = fields.get("prompt")
    return isinstance(prompt, str) and all(
        isinstance(text := fields.get(side), str)
        and text.startswith(prompt)
        and any(map(str.isspace, text[max(len(prompt) - 1, 0) : len(prompt) + 1]))
        for side in ("chosen", "rejected")
    )


def _refuse_labels(rows: Rows, samples: Rows, others: list[str], wanted: dict[str, str], uri: str) -> None:
    """`chosen` may only say which of two other columns, or of a list, is the better response."""
    winners = [str(sample["chosen"]) for sample in samples if "chosen" in sample]
    options = sum(len(value) if isinstance(value := rows[0].get(key), list) else 1 for key in others)
    if options > 1 and winners and all(map(LABEL.fullmatch, winners)):
        problem = (
            f"In {uri}, '{wanted['chosen']}' holds labels such as {winners[0]!r}, which may only point to "
            "a response in another column. If so, put the texts themselves in two columns."
        )
        raise mapping_error(problem, rows, wanted)


def _refuse_unpaired_preferences(rows: Rows, sources: dict[str, str], uri: str) -> None:
    """Such a file looks like demonstrations, but its responses that are labelled false are bad ones."""
    field = "messages" if "messages" in sources else "response"
    if field in sources and any(row.get(key) is False for row in rows for key in ("label", "kto_tag")):
        raise UserError(
            f"{uri} labels some responses as undesirable, so it holds neither pairs nor demonstrations. "
            f"Keep only the good rows, or pass --columns {field}={sources[field]} to use them all."
        )


def _refuse_rivals(field: str, rows: Rows, columns: Columns, uri: str) -> None:
    """Two columns for one field are harmless only while the one that is read contains the other."""
    keys = columns.candidates(_keys(rows)).get(field, [])
    if field in ("chosen", "rejected"):  # beside the usual name, the others are copies or labels
        keys = [key for key in keys if plain_name(key) == NAMES[field][0]] or keys
    for row in rows:
        present = [key for key in keys if not is_missing(row.get(key)) and row[key] != ""]
        texts = [json.dumps(row[key], default=str).strip('"') for key in present]
        if any(text not in texts[0] for text in texts[1:]):
            problem = f"In {uri}, the {field} could be {' or '.join(map(repr, present))}."
            raise mapping_error(problem, rows, {field: present[0]})


def _read_fields(sources: dict[str, str], kind: Kind, layout: Layout) -> list[str]:
    fields = [*READ_FIELDS[kind]] or ["prompt", "messages"]
    if kind == "conversations" and not sources.keys() & {"response", "messages"}:
        fields.append("chosen" if "chosen" in sources else "answer")
    return [*fields, "response"] if layout.response_is_chosen else fields


def _describe(samples: Rows, sources: dict[str, str], layout: Layout) -> str:
    values = [value for sample in samples[:20] for field in sources if (value := sample.get(field))]
    turns = [value[0] if isinstance(value, list) else value for value in values]
    if any(isinstance(turn, dict) and "from" in turn for turn in turns):
        style = "ShareGPT"
    elif any(isinstance(turn, dict) and "role" in turn for turn in turns):
        style = "role/content messages"
    elif any(map(is_transcript, values)):
        style = "Human/Assistant transcripts"
    else:
        style = "Alpaca" if plain_name(sources.get("prompt", "")) == "instruction" else "strings"
    if layout.repeats_prompt or layout.hides_prompt:
        style += " that begin with their prompt"
    read = [field if path == field else f"{field}={path}" for field, path in sources.items()]
    return f"{style} ({', '.join(read)})"


def _keys(rows: Rows) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _fields(rows: Rows, columns: Columns) -> Rows:
    samples = []
    for row in rows:
        try:
            samples.append(columns.fields(row))
        except BadRow:
            continue  # counted when the row is read
    return samples


def _text_columns(rows: Rows) -> list[str]:
    """The columns that could hold a prompt or a response."""
    keys = _keys([{key: 0 for key, value in row.items() if isinstance(value, str | list)} for row in rows])
    return [key for key in keys if not BOOKKEEPING.search(plain_name(key))]


def _transcript_column(rows: Rows) -> str | None:
    """A lone `text` column is a conversation only if it says who speaks."""
    keys = _text_columns(rows)
    keys = [key for key in keys if plain_name(key) not in NAMES["system"]]
    if (
        len(keys) == 1
        and plain_name(keys[0]) not in KNOWN
        and any(is_transcript(row.get(keys[0])) for row in rows)
    ):
        return keys[0]
    return None
