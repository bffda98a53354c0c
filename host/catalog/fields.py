"""The keys of frontmatter, and its values as people write them."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias

# Every scalar stays text, so `yes` and `1.10` are what their author wrote.
Data: TypeAlias = "str | list[Data] | dict[str, Data]"
Field: TypeAlias = tuple[str, Data]

PROSE = frozenset({"name", "description"})
ONE_WORD = frozenset({"model", "isolation", "maxturns", "background"})
RESTRICTIONS = frozenset({"tools", "allowedtools", "disallowedtools"})
USED = PROSE | ONE_WORD | RESTRICTIONS | {"skills", "briefing"}
SETUP = frozenset({"permissionmode", "permission", "hooks", "mcpservers", "effort", "memory"})

# Common enough that a line starting with one in lower case is a field, not more description.
COMMON = SETUP | {
    *("author", "capabilities", "category", "color", "colour", "emoji", "icon", "initialprompt", "license"),
    *("metadata", "mode", "permissions", "priority", "tags", "temperature", "type", "version"),
}

_BULLET = re.compile(r"^[ \t]*+[-*+\u2022][ \t]++(?=\S)", re.MULTILINE)
_WRAPPING = " \t\u00a0[]\"'`\u2018\u2019\u201c\u201d"
_SEPARATORS = ",;\n\uff0c\u3001"


class Fields:
    """The values of one file, by canonical key. A key may be written several times."""

    def __init__(self, written: Iterable[Field]) -> None:
        self.as_written: dict[str, Data] = {}
        self._values: dict[str, list[Data]] = {}
        for key, value in written:
            self.as_written.setdefault(key, value)
            self._values.setdefault(canonical(key), []).append(value)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def all(self, key: str) -> list[Data]:
        """Gives a key's values that are not blank. In a name or a description, `null` is just a word."""
        return [value for value in self._values.get(key, ()) if key in PROSE or not is_blank(value)]

    def text(self, key: str) -> str:
        texts = (each.strip() if isinstance(each, str) else ", ".join(items(each)) for each in self.all(key))
        return next(filter(None, texts), "")


def canonical(key: str) -> str:
    """Spells a key in one way, so that `maxTurns`, `max_turns` and `Max-Turns` are the same."""
    return key.lower().replace("-", "").replace("_", "").replace(" ", "")


def is_blank(value: Data) -> bool:
    return isinstance(value, str) and value.strip().lower() in ("", "~", "null")


def items(value: Data) -> list[str]:
    """Reads `a, b`, `[a, b]`, `- a`, or one to a line."""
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
