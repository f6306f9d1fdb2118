"""Reading a job's YAML, within limits, and with no key silently replacing another."""

import re
from typing import Any, ClassVar

import yaml

from bmc_platform.errors import UserError

MOST_CHARACTERS = 200_000
MOST_VALUES = 50_000
DEEPEST = 12

# YAML 1.2's plain values. PyYAML's own read 010 as 8, `no` as false and 1e-6 as text.
_PLAIN = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(rf"({form})\Z")) for tag, form in _PLAIN.items()]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > DEEPEST:
            raise yaml.YAMLError(f"it is nested more than {DEEPEST} deep")
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and id(node) not in self._sizes:
            raise yaml.YAMLError("an alias refers to itself")
        if not is_alias:
            self._check(node)
        return node

    def _check(self, node: Any) -> None:
        inside = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            inside = [part for pair in node.value for part in pair]
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'")
                seen.add(str(key.value))
        # Counted with aliases expanded, since a few lines of them can stand for billions of values.
        self._sizes[id(node)] = 1 + sum(self._sizes[id(part)] for part in inside)
        if self._sizes[id(node)] > MOST_VALUES:
            raise yaml.YAMLError(f"it holds more than {MOST_VALUES:,} values")


def parse(text: str, source: str) -> Any:
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{source} is too long for a job: the limit is {MOST_CHARACTERS:,} characters.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = (
            ' Inside [] or {}, write "${name}" in quotes.'
            if "${" in text and "flow" in str(error.context)
            else ""
        )
        raise UserError(f"{source} is not valid YAML: {line}{error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"Cannot read {source}: {error}.") from None
