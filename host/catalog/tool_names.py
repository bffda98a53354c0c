"""Tool lists. A doubtful entry grants nothing in `tools`, and denies all it may mean in `disallowedTools`."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from retinue.catalog import lists
from retinue.catalog.files import CatalogError
from retinue.catalog.keys import Data

MAX_ENTRIES = 5_000

CLAUDE_CODE_NAMES = {
    "Read": "read_file",
    "Write": "write_file",
    "Edit": "edit_file",
    "MultiEdit": "edit_file",
    "Bash": "bash",
    "Glob": "glob",
    "Grep": "grep",
    "LS": "list_files",
    "WebFetch": "web_fetch",
    "WebSearch": "web_search",
    "TodoWrite": "todo_write",
    "Skill": "skill",
    "Task": "agent",
    "Agent": "agent",
    "SendMessage": "send_message",
    "AskUserQuestion": "ask_user",
    "ExitPlanMode": "exit_plan_mode",
}
_SPAWNING = frozenset({"agent", "task"})
_DELEGATION = _SPAWNING | {"task_wait", "task_stop", "task_answer", "send_message"}
_OURS = {*CLAUDE_CODE_NAMES.values(), *_DELEGATION, "multi_edit", "ask_parent"}
_ANY_CASE = {name: name for name in sorted(_OURS)} | {k.lower(): v for k, v in CLAUDE_CODE_NAMES.items()}

_MCP = re.compile(r"mcp__[\w.*-]+")
_WORD = re.compile(r"[\w*][\w.*-]*")
_ARGUMENTS = re.compile(r"(?<=[\w*])\([^()]*\)")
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


def our_name(written: str) -> str | None:
    if written in _OURS or _MCP.fullmatch(written):
        return written
    return _ANY_CASE.get(written.lower())


def looks_like_a_list(text: str) -> bool:
    return text.lstrip().startswith("[") or any(our_name(word) for word in _WORD.findall(text))


def entries(value: Data) -> list[str]:
    """The entries of a tool list as they are written."""
    found: list[str] = []
    for item in lists.items(value):
        words = [word for word in lists.split_outside_parentheses(item, " \t\u00a0") if word]
        words = [word.strip("\"'`") for word in words] if len(words) > 1 else words
        is_names = all(our_name(word) or _IDENTIFIER.fullmatch(word) for word in words)
        found += words if is_names else [item]
    if len(found) > MAX_ENTRIES:
        raise CatalogError(f"a tool list has more than the limit of {MAX_ENTRIES:,} entries")
    return found


def read_lists(grants: Sequence[Data], denials: Sequence[Data]) -> ToolLists:
    """Each sequence has one value for each time that its key is written. All of them bind."""
    allowed: list[str] | None = None
    unknown: list[str] = []
    refusals = [entry for value in denials if not lists.is_blank(value) for entry in entries(value)]
    for value in grants:
        names, strangers, excluded = _read_grant(value)
        unknown += strangers
        refusals += excluded
        if names is not None:
            allowed = names if allowed is None else [*filter(set(names).__contains__, allowed)]

    denied: list[str] = []
    unknown_denials: list[str] = []
    for entry in _unique(refusals):
        names, strangers = _read_denial(entry)
        denied += names
        unknown_denials += strangers
        unknown += strangers if names else [entry]
    return ToolLists(
        None if allowed is None else _unique(allowed),
        _unique(denied),
        _unique(unknown),
        _unique(unknown_denials),
    )


def _read_grant(value: Data) -> tuple[list[str] | None, list[str], list[str]]:
    """The tools granted (None for all), the unknown entries, and the entries that take a tool away."""
    if lists.is_blank(value):
        return None, [], []
    excluded: list[str] = []
    if isinstance(value, dict) and value and None not in map(lists.flag, value.values()):
        excluded = [name for name, switch in value.items() if not lists.flag(switch)]
        value = [name for name, switch in value.items() if lists.flag(switch)] or "*"
    written = entries(value)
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
    """The known tools that an entry denies, and its other words."""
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
    if entry in _SPAWNING:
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
