"""Command-line flags, derived from settings."""

import argparse
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from bmc_platform.errors import UserError, nearest
from bmc_platform.settings import Positional, Settings, flag


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def bare_type(annotation: Any) -> Any:
    """The annotation without its markers and its `| None`."""
    if get_origin(annotation) is Annotated:
        return bare_type(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return bare_type(next(member for member in get_args(annotation) if member is not NoneType))
    return annotation


def meaning(field: FieldInfo) -> str:
    kind = bare_type(field.annotation)
    if get_origin(kind) in (list, tuple):
        kind = bare_type(get_args(kind)[0])
    choices = f" One of: {', '.join(map(str, get_args(kind)))}." if get_origin(kind) is Literal else ""
    return f"{field.description}{choices}"


def default_text(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, list | tuple | dict):
        return ", ".join(map(str, default))
    return "" if default is None else str(default).lower() if isinstance(default, bool) else str(default)


def parse(command: str, about: str, groups: Sequence[type[Settings]], words: Sequence[str]) -> list[Any]:
    """One settings object for each of `groups`, from the words after the command's name."""
    parser = Parser(prog=f"bmc {command}", description=f"{about}.", allow_abbrev=False)
    fields = {name: field for group in groups for name, field in group.named_fields().items()}
    # Required settings lead the help.
    for name in sorted(fields, key=lambda name: not fields[name].is_required()):
        _add(parser, name, fields[name])
    parsed, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        word = next((word for word in unknown if word.startswith("-")), None)
        if word is None:
            raise UserError(f"Unexpected argument '{unknown[0]}'. See `bmc {command} --help`.")
        word = word.partition("=")[0]
        known = [flag(name) for name, field in fields.items() if not _is_positional(field)]
        raise UserError(f"Unknown flag {word}. {nearest(word, known)}")
    given = {
        name: _value(name, fields[name], value)
        for name, value in vars(parsed).items()
        if value not in (None, [])
    }
    return [
        group.parse(
            {name: value for name, value in given.items() if name in group.named_fields()}, as_flags=True
        )
        for group in groups
    ]


def _is_positional(field: FieldInfo) -> bool:
    return any(isinstance(marker, Positional) for marker in field.metadata)


def _add(parser: Parser, name: str, field: FieldInfo) -> None:
    kind = bare_type(field.annotation)
    container = get_origin(kind)
    default = default_text(field)
    note = f" ({default if field.is_required() else f'default: {default}'})" if default else ""
    text = f"{meaning(field)}{note}".replace("%", "%%")
    if _is_positional(field):
        many = container in (list, tuple)
        count = ("+" if field.is_required() else "*") if many else None if field.is_required() else "?"
        parser.add_argument(name, nargs=count, default=[], metavar=name.upper(), help=text)
    elif kind is bool:
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
    elif container is dict:
        parser.add_argument(flag(name), action="extend", nargs="+", metavar="KEY=VALUE", help=text)
    else:
        parser.add_argument(flag(name), action="append" if container in (list, tuple) else "store", help=text)


def _value(name: str, field: FieldInfo, value: Any) -> Any:
    if not isinstance(value, list) or _is_positional(field):
        return value
    if get_origin(bare_type(field.annotation)) is not dict:
        return [item for word in value for item in word.split(",") if item]
    if bad := [word for word in value if "=" not in word]:
        raise UserError(f"Bad value for {flag(name)}: write '{bad[0]}' as KEY=VALUE.")
    return dict(word.split("=", 1) for word in value)
