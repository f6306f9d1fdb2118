"""Users' text in a judge's prompt."""

import re


def fill(template: str, **values: str) -> str:
    """Replace each {name} in one pass, so that braces in a value stay text."""
    return re.sub(r"\{(\w+)\}", lambda slot: values.get(slot[1], slot[0]), template)
