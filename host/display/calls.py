"""A call as it is shown to the person who must approve it. Nothing is left out, so it can be judged."""

import difflib
import json
from collections.abc import Iterator
from typing import Any

from retinue.protocol.text import json_object

_MOST_COMPARISONS = 1_000_000


def readable(tool: str, arguments: str) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Gives each argument's name and text, and for an edit each stretch of the diff with its sign."""
    if (fields := json_object(arguments)) is None:
        return [("", arguments)], []
    change: list[tuple[str, str]] = []
    if tool == "edit_file" and all(isinstance(fields.get(key), str) for key in ("old_string", "new_string")):
        change = list(_diff(fields.pop("old_string").split("\n"), fields.pop("new_string").split("\n")))
    pairs = [
        (key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for key, value in fields.items()
    ]
    return pairs or [("", "(no arguments)")], change


def _diff(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    steps: list[Any] = [("replace", 0, len(old), 0, len(new))]
    if len(old) * len(new) <= _MOST_COMPARISONS:
        steps = difflib.SequenceMatcher(None, old, new).get_opcodes()
    for step, old_from, old_to, new_from, new_to in steps:
        before, after = old[old_from:old_to], new[new_from:new_to]
        for sign, lines in [(" ", before)] if step == "equal" else [("-", before), ("+", after)]:
            if lines:
                yield sign, "\n".join(lines)
