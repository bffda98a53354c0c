"""A call as a person is shown it, who is to approve it. Nothing is left out: that could not be judged."""

import difflib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.cells import chop_cells
from rich.console import Console

from retinue.display import text

_MARGIN = "  │ "
_STYLES = {"-": "red", "+": "green", " ": ""}
_MOST_COMPARISONS = 1_000_000


class Part(NamedTuple):
    lines: list[str]
    style: str = ""


def fields_of(arguments: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def readable(tool: str, arguments: str) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Each argument's name and text, and for an edit each stretch of lines after its sign in a diff."""
    if (fields := fields_of(arguments)) is None:
        return [("", arguments)], []
    change: list[tuple[str, str]] = []
    if tool == "edit_file" and all(isinstance(fields.get(key), str) for key in ("old_string", "new_string")):
        change = list(_diff(fields.pop("old_string").split("\n"), fields.pop("new_string").split("\n")))
    pairs = [
        (key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for key, value in fields.items()
    ]
    return pairs or [("", "(no arguments)")], change


def parts_of(tool: str, arguments: str) -> list[Part]:
    pairs, change = readable(tool, arguments)
    return [
        *(Part(quoted(f"{key}: {value}" if key else value, "    ")) for key, value in pairs),
        *(Part(quoted(lines, f"{sign} ", f"{sign} "), _STYLES[sign]) for sign, lines in change),
    ]


def _diff(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    steps: list[Any] = [("replace", 0, len(old), 0, len(new))]
    if len(old) * len(new) <= _MOST_COMPARISONS:
        steps = difflib.SequenceMatcher(None, old, new).get_opcodes()
    for step, old_from, old_to, new_from, new_to in steps:
        before, after = old[old_from:old_to], new[new_from:new_to]
        for sign, lines in [(" ", before)] if step == "equal" else [("-", before), ("+", after)]:
            if lines:
                yield sign, "\n".join(lines)


def quoted(words: str, indent: str = "", first_indent: str = "") -> list[str]:
    """The margin keeps these lines from posing as ours, so they are wrapped here and not by the terminal."""
    width = max(Console(stderr=True).width - len(_MARGIN + indent) - 1, 10)
    lines = text.revealed(words).expandtabs(4).split("\n")
    first, *rest = (row for line in lines for row in chop_cells(line, width) or [""])
    return [_MARGIN + first_indent + first, *(_MARGIN + indent + row for row in rest)]
