"""Lists as people write them: `a, b`, `[a, b]`, `- a`, or one to a line."""

import re
from collections.abc import Iterator

from retinue.catalog.keys import Data

_BULLET = re.compile(r"^[ \t]*+[-*+\u2022][ \t]++(?=\S)", re.MULTILINE)
_WRAPPING = " \t\u00a0[]\"'`\u2018\u2019\u201c\u201d"
_SEPARATORS = ",;\n\uff0c\u3001"


def is_blank(value: Data) -> bool:
    return isinstance(value, str) and value.strip().lower() in ("", "~", "null")


def items(value: Data) -> list[str]:
    if isinstance(value, list):
        return [item for member in value for item in items(member)]
    if isinstance(value, dict):  # `- Bash(git: *)` is a mapping to YAML.
        return [f"{key}: {', '.join(items(member))}" for key, member in value.items()]
    parts = split_outside_parentheses(_BULLET.sub("", value), _SEPARATORS)
    return [item for part in parts if (item := part.strip(_WRAPPING))]


def split_outside_parentheses(text: str, separators: str) -> Iterator[str]:
    depth = start = 0
    for mark in re.finditer(f"[(){separators}]", text):
        if mark[0] == "(":
            depth += 1
        elif mark[0] == ")":
            depth = max(depth - 1, 0)
        elif depth == 0:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def flag(value: Data) -> bool | None:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word in ("true", "yes", "on", "1"):
        return True
    return False if word in ("false", "no", "off", "0") else None
