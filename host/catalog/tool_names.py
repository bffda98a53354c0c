"""Tool lists. A doubtful entry grants nothing in `tools`, and denies all it may mean in `disallowedTools`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import NamedTuple

from retinue.catalog.fields import Data, flag, items, split_outside_parentheses
from retinue.catalog.files import CatalogError
from retinue.protocol.names import ASK_PARENT, DELEGATING, STARTING
from retinue.tools.rules_syntax import CLAUDE_CODE_NAMES

MAX_ENTRIES = 5_000

_DELEGATION = set(DELEGATING) - {ASK_PARENT}
_OURS = {*CLAUDE_CODE_NAMES.values(), *DELEGATING, "multi_edit"}
_ANY_CASE = {name: name for name in sorted(_OURS)} | {k.lower(): v for k, v in CLAUDE_CODE_NAMES.items()}

_MCP = re.compile(r"mcp__[\w.*-]+")
_WORD = re.compile(r"[\w*][\w.*-]*")
_ARGUMENTS = re.compile(r"(?<=[\w*])\([^()]*\)")
_RULE = re.compile(r"(?P<tool>\w+)\(\s*+(?P<argument>.+)\)")
# No word of a sentence looks like `NotebookEdit`, `run_tests` or `Bash(git:*)`.
_IDENTIFIER = re.compile(r"[A-Z][a-z]+[A-Z]\w*|[^\W_]+_[\w*-]+|\w+\(.*\)")
_NEGATION = re.compile(
    r"(?<![\w-])(?:except|excluding|but|no|not|never|without|minus)(?![\w-])", re.IGNORECASE
)


class ToolLists(NamedTuple):
    allowed: tuple[str, ...] | None
    denied: tuple[str, ...]
    unknown: tuple[str, ...]
    unknown_denials: tuple[str, ...]
    # Entries with arguments, such as `Bash(git diff:*)`. Above, each grants nothing or denies its whole tool.
    only: tuple[str, ...]
    never: tuple[str, ...]
    denied_whole: tuple[str, ...]


def our_name(written: str) -> str | None:
    if written in _OURS or _MCP.fullmatch(written):
        return written
    return _ANY_CASE.get(written.lower())


def tool_of(rule: str) -> str | None:
    """Gives our name for the tool in an entry with arguments, such as `Bash(git diff:*)`."""
    parts = _RULE.fullmatch(rule)
    if parts is None:
        return None
    # `Bash(a) and Edit(b)` is not one rule.
    depths = [0, *accumulate((char == "(") - (char == ")") for char in parts["argument"])]
    return our_name(parts["tool"]) if min(depths) == depths[-1] == 0 else None


def looks_like_a_list(text: str) -> bool:
    return text.lstrip().startswith("[") or any(our_name(word) for word in _WORD.findall(text))


def entries(value: Data) -> list[str]:
    """Splits a tool list into its entries, and leaves each as it was written."""
    found: list[str] = []
    for item in items(value):
        words = [word for word in split_outside_parentheses(item, " \t\u00a0") if word]
        words = [word.strip("\"'`") for word in words] if len(words) > 1 else words
        is_names = all(our_name(word) or _IDENTIFIER.fullmatch(word) for word in words)
        found += words if is_names else [item]
    if len(found) > MAX_ENTRIES:
        raise CatalogError(f"a tool list has more than the limit of {MAX_ENTRIES:,} entries")
    return found


def read_lists(grants: Sequence[Data], denials: Sequence[Data], bind: Mapping[str, str]) -> ToolLists:
    """Reads an agent's tool lists. A key that was written several times has several values, and all bind.

    `bind` gives, for a name in a file, a further tool that the name grants and denies.
    """
    bound = {our_name(name) or name.lower(): tool for name, tool in bind.items()}

    def with_bound(names: list[str], others: list[str]) -> list[str]:
        return names + [bound[name] for name in (*names, *map(str.lower, others)) if name in bound]

    granted: list[str] | None = None
    unknown: list[str] = []
    refusals = [entry for value in denials for entry in entries(value)]
    for value in grants:
        names, strangers, excluded = _read_grant(value)
        unknown += strangers
        refusals += excluded
        if names is not None:
            names = [*with_bound(names, strangers), *filter(tool_of, strangers)]
            granted = names if granted is None else [*filter(set(names).__contains__, granted)]
    allowed = None if granted is None else _unique(name for name in granted if not tool_of(name))
    whole = {None, *(allowed or ())}
    only = [rule for rule in granted or () if tool_of(rule) not in whole]

    denied: list[str] = []
    denied_whole: list[str] = []
    unknown_denials: list[str] = []
    never: list[str] = []
    for entry in _unique(refusals):
        names, strangers = _read_denial(entry)
        denied += with_bound(names, strangers)
        unknown_denials += strangers
        unknown += strangers if names else [entry]
        if tool := tool_of(entry):
            never.append(entry)
            denied_whole += [bound[tool]] if tool in bound else []  # its arguments are not the rule's
        else:
            denied_whole += with_bound(names, strangers) + strangers
    return ToolLists(
        allowed,
        _unique(denied),
        _unique(entry for entry in unknown if not tool_of(entry) and entry.lower() not in bound),
        _unique(unknown_denials),
        _unique(only),
        _unique(never),
        _unique(denied_whole),
    )


def _read_grant(value: Data) -> tuple[list[str] | None, list[str], list[str]]:
    """Gives the tools granted (None for all), the unknown entries, and the entries that take a tool away."""
    excluded: list[str] = []
    if isinstance(value, dict) and value and None not in map(flag, value.values()):
        excluded = [name for name, switch in value.items() if not flag(switch)]
        value = [name for name, switch in value.items() if flag(switch)] or "*"
    written = ["*" if entry.lower() == "all" else entry for entry in entries(value)]
    unknown: list[str] = []
    for index, entry in enumerate(written):
        # The commas of "all except Write, Edit" must not grant Edit.
        if not our_name(entry) and _NEGATION.search(entry.partition("(")[0]):
            unknown = [", ".join(written[index:])]
            excluded += [word for word in _WORD.findall(unknown[0]) if "*" in written and our_name(word)]
            written = written[:index]
            break
    excluded += [entry[1:] for entry in written if entry.startswith(("!", "-")) and our_name(entry[1:])]
    unknown = [entry for entry in written if entry != "*" and not our_name(entry)] + unknown
    names = [name for entry in written if (name := our_name(entry))]
    return None if "*" in written else names, unknown, excluded


def _read_denial(entry: str) -> tuple[list[str], list[str]]:
    """Gives the known tools that an entry denies, and its other words."""
    if entry == "*":
        return ["*"], []
    names: list[str] = []
    strangers: list[str] = []
    for written in _WORD.findall(_ARGUMENTS.sub(" ", entry)):
        word = written.rstrip(".")
        if name := our_name(word):
            names.append(name)
        elif word.strip("*"):
            strangers.append(word)
            if "*" in word:
                names += [ours for spelling, ours in _ANY_CASE.items() if _matches(word.lower(), spelling)]
    return names, strangers


def permits(tool: str, allowed: Sequence[str] | None, denied: Sequence[str]) -> bool:
    if any(_covers(entry.lower(), tool.lower()) for entry in denied):
        return False
    return allowed is None or any(_covers(entry, tool) for entry in allowed)


def _covers(entry: str, tool: str) -> bool:
    if entry in STARTING:
        return tool in _DELEGATION
    if entry == "edit_file":
        return tool in ("edit_file", "multi_edit")
    is_server = entry.startswith("mcp__") and entry.count("__") == 1
    return _matches(entry, tool) or (is_server and _matches(f"{entry}__*", tool))


def _matches(pattern: str, name: str) -> bool:
    if "*" not in pattern:
        return pattern == name
    # The length check spares compiling a pattern that is too long to match.
    return len(pattern) - pattern.count("*") <= len(name) and fnmatchcase(name, pattern)


def _unique(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
