"""Which column holds which field: by its usual names, or by the user's mapping."""

import re
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from bmc_platform.data.messages import are_written_messages, decoded, is_missing, text_of, written_messages
from bmc_platform.data.records import BadRow
from bmc_platform.errors import UserError, nearest

NAMES = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "user_prompt", "inputs"),
    "input": ("input", "context"),
    "messages": ("messages", "conversations", "conversation", "dialogue", "dialog", "chat"),
    "chosen": (
        *("chosen", "chosen_response", "response_chosen", "chosen_answer", "chosen_output", "preferred"),
        *("preferred_output", "preferred_response", "accepted", "accept", "winner", "response_j"),
    ),
    "rejected": (
        *("rejected", "rejected_response", "response_rejected", "rejected_answer", "rejected_output"),
        *("dispreferred", "non_preferred_output", "non_preferred_response", "reject", "loser", "response_k"),
    ),
    "response": ("response", "output", "completion", "solution", "assistant", "target", "targets"),
    "answer": ("answer", "final_answer", "gold_answer"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
KNOWN = {name for names in NAMES.values() for name in names}


@lru_cache(1024)
def plain_name(name: str) -> str:
    """`Chosen Response`, `chosenResponse` and `chosen-response` are all `chosen_response`."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name.strip())).casefold()


class Columns:
    """Looks fields up row by row, since a row far into a file may be the first with a system prompt."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self.mapping = {"response" if field == "solution" else field: path for field, path in mapping.items()}
        paths = self.mapping.values()
        self.taken = {plain_name(part) for path in paths for part in (path, *path.split("+"))}
        self.roots = {name.partition(".")[0] for name in self.taken}
        self.written: set[str] = set()  # the fields that this file stores as messages in text
        self._keys: tuple[str, ...] = ()
        self._found: dict[str, list[str]] = {}

    def is_column(self, name: str) -> bool:
        return any(plain_name(name) in names for names in (KNOWN, self.taken, self.roots))

    def candidates(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """For each field that is not mapped, the columns that could hold it, the likeliest first."""
        if (keys := tuple(keys)) != self._keys:
            free = [(plain_name(key), key) for key in keys if plain_name(key) not in self.taken]
            found = {
                field: [key for name in names for plain, key in free if plain == name]
                for field, names in NAMES.items()
                if field not in self.mapping
            }
            if "prompt" in self.mapping:  # then it is the whole prompt
                found["input"] = found["messages"] = []
            elif not found["prompt"]:
                found["prompt"], found["input"] = found.get("input", [])[:1], found.get("input", [])[1:]
            self._keys, self._found = keys, {field: keys for field, keys in found.items() if keys}
        return self._found

    def sources(self, keys: Iterable[str]) -> dict[str, str]:
        """Where each field comes from. An empty mapping switches a field off."""
        found = {field: keys[0] for field, keys in self.candidates(keys).items()}
        return found | {field: path for field, path in self.mapping.items() if path}

    def fields(self, row: dict[str, Any]) -> dict[str, Any]:
        """The fields that this row has a value for."""
        if "prompt" not in self.mapping and (media := [key for key in MEDIA if row.get(key)]):
            raise BadRow("not_text", f"its prompt goes with the column '{media[0]}'")
        values = {
            field: next((row[key] for key in keys if not is_missing(row[key])), None)
            for field, keys in self.candidates(row).items()
        }
        # A finished `prompt` often stands beside the `input` that it was built from.
        prompt, extra = values.get("prompt"), values.get("input")
        are_texts = isinstance(prompt, str) and isinstance(extra, str)
        if are_texts and str(extra) in str(prompt) and plain_name(self._found["prompt"][0]) == "prompt":
            del values["input"]
        values |= {field: look_up(row, path) for field, path in self.mapping.items() if path}
        for field in self.written:
            if are_written_messages(text := values.get(field)):
                values[field] = written_messages(str(text), field)
        return {field: value for field, value in values.items() if not is_missing(value)}


def look_up(value: Any, path: str) -> Any:
    """The value at a dotted path, or None. `a+b` joins the texts at two paths."""
    if (direct := _child(value, path)) is not None:
        return direct
    if "+" in path:
        parts = [look_up(value, part.strip()) for part in path.split("+")]
        return None if None in parts else "\n\n".join(filter(None, map(_flattened, parts)))
    # A key may hold dots itself, so each dot is tried as the first step down.
    for dot in re.finditer(r"\.", path):
        if (child := _child(value, path[: dot.start()])) is not None:
            decode = written_messages if are_written_messages(child) else decoded
            return look_up(decode(child, path[: dot.start()]), path[dot.end() :])
    return None


def _child(value: Any, key: str) -> Any:
    if isinstance(value, list) and re.fullmatch(r"-?\d+", key):
        return value[int(key)] if -len(value) <= int(key) < len(value) else None
    if not isinstance(value, dict):
        return None
    if key in value:
        return value[key]
    return next((item for name, item in value.items() if plain_name(str(name)) == plain_name(key)), None)


def _flattened(value: Any) -> str:
    return "\n".join(map(_flattened, value)) if isinstance(value, list) else text_of(value, "joined column")


def paths_in(rows: list[dict[str, Any]]) -> list[str]:
    """The columns of some rows, with the keys of those that hold an object."""
    paths: dict[str, None] = {}
    for row in rows:
        for key, value in row.items():
            nested = [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else []
            paths |= dict.fromkeys(nested or [key])
    return list(paths)


def mapping_error(problem: str, rows: list[dict[str, Any]], mapping: Mapping[str, str]) -> UserError:
    found = paths_in(rows)
    names = [name[:60] if name.isprintable() else repr(name[:60]) for name in found[:60]]
    listed = ", ".join(names) + (", ..." if len(found) > 60 else "")
    flags = " ".join(f"--columns {shlex.quote(f'{field}={path}')}" for field, path in mapping.items())
    return UserError(f"{problem} The columns found are: {listed}. Say which is which: {flags}")


def check_mapping(columns: Columns, rows: list[dict[str, Any]], uri: str) -> None:
    def reaches(row: dict[str, Any], path: str) -> bool:
        try:
            return path in row or look_up(row, path) is not None
        except BadRow:
            return False

    for field, path in columns.mapping.items():
        if path and not any(reaches(row, path) for row in rows):
            problem = f"{uri} has no column '{path}'. {nearest(path, paths_in(rows)[:60])}"
            raise mapping_error(problem, rows, {field: "COLUMN"})
