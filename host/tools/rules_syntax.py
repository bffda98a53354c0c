"""How a rule is written: `Tool`, `a*b` or `Tool(argument)`, under Claude Code's names or ours."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from retinue.protocol.names import AGENT, ASK_USER, READING, SEND_MESSAGE, STARTING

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
    "Task": AGENT,
    "Agent": AGENT,
    "SendMessage": SEND_MESSAGE,
    "AskUserQuestion": ASK_USER,
    "ExitPlanMode": "exit_plan_mode",
}
EDITING = ("edit_file", "write_file")

_ANY_CASE = {name.lower(): ours for name, ours in CLAUDE_CODE_NAMES.items()} | {
    ours: ours for ours in CLAUDE_CODE_NAMES.values()
}
_WITH_ARGUMENTS = frozenset({*READING, *EDITING, *STARTING, "bash", "web_fetch", "skill"})
_RULE = re.compile(r"([^\s,()]+)(?:\((.*)\))?", re.DOTALL)
# A grant does not reach into servers that it does not name.
_GRANTABLE = re.compile(r"[^*]*\*?|mcp__[^*]+__.*")
_DOMAIN = re.compile(r"domain:\s*((?:[\w*-]{1,63}\.)*[\w*-]{1,63}\.?|\[[\da-fA-F:]{2,39}\])")


class Rule(NamedTuple):
    """A parsed rule. `tools` are names and patterns, and a path starts from `root` or `project`."""

    written: str
    tools: tuple[str, ...]
    argument: str | None = None
    root: Path | None = None
    project: Path | None = None

    def specificity(self, tool: str) -> int:
        """Scores the rule for a tool: 0 if it is not about it, and most if it has the whole name."""
        if tool in self.tools:
            return len(tool) + 2
        fitting = (pattern for pattern in self.tools if "*" in pattern and fnmatchcase(tool, pattern))
        return max((len(pattern.replace("*", "")) + 1 for pattern in fitting), default=0)


def our_spelling(name: str) -> str:
    return _ANY_CASE.get(name.lower(), name)


def split_rules(text: str) -> list[str]:
    """Splits at the commas outside parentheses. One that has a backslash before it does not count."""
    parts, start, depth = [], 0, 0
    for mark in re.finditer(r"\\[\\()]|[(),]", text):
        depth += {"(": 1, ")": -1}.get(mark[0], 0)
        if mark[0] == "," and depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()]


def read_rules(option: str, given: Iterable[str]) -> list[Rule]:
    rules = []
    for text in [given] if isinstance(given, str) else given:
        for written in split_rules(text) if isinstance(text, str) else [text]:
            # A rule that can match nothing would silently leave open what it was meant to close.
            if not isinstance(written, str) or not (rule := read_rule(written, option in ("deny", "ask"))):
                raise ValueError(
                    f"{option} takes rules such as 'bash', 'mcp__*', 'Bash(git diff:*)', 'Edit(src/**)', "
                    f"'WebFetch(domain:example.com)' and 'Agent(reviewer)', not {written!r}."
                )
            rules.append(rule)
    return rules


def read_rule(written: str, restricts: bool = False) -> Rule | None:
    if not (match := _RULE.fullmatch(written)) or not (restricts or _GRANTABLE.fullmatch(match[1])):
        return None
    name, argument = match[1], match[2] and match[2].strip()
    ours = our_spelling(name)
    if argument is None or argument == "*":
        tools = [name, *(STARTING if ours == AGENT and name not in STARTING else [ours])]
        if name.startswith("mcp__") and name.count("__") == 1 and not name.endswith("*"):
            tools.append(f"{name}__*")
        if restricts and argument:  # every path is no less than some
            tools += _family(ours, restricts) if ours in (*READING, *EDITING) else ()
        if restricts and "*" in name:
            tools += [tool for theirs, tool in CLAUDE_CODE_NAMES.items() if fnmatchcase(theirs, name)]
        return Rule(written, tuple(tools))
    if not argument or ours not in _WITH_ARGUMENTS:
        return None
    if ours == "bash" and restricts:
        argument = " ".join(argument.split())  # commands are compared with one space between words
    if ours == "web_fetch":
        if not (domain := _DOMAIN.fullmatch(argument)):
            return None
        argument = domain[1].strip("[].").lower().encode("idna").decode()
    return Rule(written, _family(ours, restricts), argument)


def _family(tool: str, restricts: bool) -> tuple[str, ...]:
    """Gives the tools that a rule with an argument is about."""
    if tool == "read_file":
        return READING + EDITING if restricts else READING  # an edit can tell what a file holds
    if tool == "edit_file" or (tool == "write_file" and restricts):
        return EDITING
    return STARTING if tool in STARTING else (tool,)
