"""Multiple-choice questions whose options stand in columns of their own, as in MMLU and ARC."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bmc_platform.data.columns import plain_name
from bmc_platform.errors import UserError
from evals.choices import LETTERS, leading_option, lettered_options, options_in, plain
from evals.items import Item

LIST_COLUMNS = ("choices", "options")
ONE_OPTION = re.compile(r"(?:(?:option|choice)_?)?([a-j])")


def options_of(row: dict[str, Any]) -> list[str]:
    cells = {plain_name(name): value for name, value in row.items()}
    listed = next((cells[name] for name in LIST_COLUMNS if cells.get(name)), None)
    if isinstance(listed, str):
        listed = _list_in_cell(listed)
    if isinstance(listed, dict):
        listed = listed.get("text") or list(listed.values())
    if listed is None:
        lettered = {found[1]: value for name, value in cells.items() if (found := ONE_OPTION.fullmatch(name))}
        listed = [lettered[letter] for letter in sorted(lettered) if lettered[letter] not in (None, "")]
        listed = listed if {"a", "b"} <= lettered.keys() else []
    are_texts = isinstance(listed, list) and all(isinstance(option, str | int | float) for option in listed)
    if not are_texts or len(listed) < 2:
        return []
    texts = [" ".join(str(option).split()) for option in listed]
    return list(own.values()) if len(own := lettered_options("\n".join(texts))) == len(texts) else texts


def _list_in_cell(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # As pandas prints a list or an array, or else as people type one.
    quoted = re.findall(r"'([^']*)'|\"([^\"]*)\"", text) if text.startswith("[") else []
    separator = next((mark for mark in "\n|;" if mark in text), ",")
    return [single or double for single, double in quoted] or text.split(separator)


def with_options(items: list[Item], options: dict[int, list[str]], file: str) -> list[Item]:
    """Each question with its options listed under it, unless it lists them itself."""
    offered = [(item, options[item.index]) for item in items if options.get(item.index)]
    are_named = [_is_named(item.gold, listed) for item, listed in offered]
    if not all(are_named) and all(_is_place(item.gold, len(listed) + 1) for item, listed in offered):
        from_zero = all(_is_place(item.gold, len(listed)) for item, listed in offered)
        if not (from_zero and any(item.gold == "0" for item, _ in offered)):
            raise UserError(
                f"The answers in {file} are the options' numbers, and do not plainly count from 0. "
                "Give each answer as the option's letter or text."
            )
        offered = [(replace(item, gold=chr(ord("A") + int(item.gold))), listed) for item, listed in offered]
    elif 2 * sum(are_named) <= len(offered):  # columns called a and b may be a sum's operands
        return items
    listings = {item.index: _listing(item, listed, file) for item, listed in offered}
    return [listings.get(item.index, item) for item in items]


def _is_named(gold: str, options: list[str]) -> bool:
    return plain(gold) in LETTERS[: len(options)].lower() or leading_option(gold, options) is not None


def _is_place(gold: str, places: int) -> bool:
    return gold in map(str, range(places))


def _listing(item: Item, options: list[str], file: str) -> Item:
    if lettered_options(item.prompt) or options_in(item.prompt):
        return item
    if len(options) > len(LETTERS):
        raise UserError(
            f"Row {item.index + 1} of {file} has more than {len(LETTERS)} options. List them in the question."
        )
    lines = (f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))
    return replace(item, prompt="\n".join([item.prompt, *lines]))
