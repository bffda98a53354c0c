"""The keys of an agent file's frontmatter."""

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


def canonical(key: str) -> str:
    """`maxTurns`, `max_turns` and `Max-Turns` are one key."""
    return key.lower().replace("-", "").replace("_", "").replace(" ", "")
