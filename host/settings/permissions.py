"""Rules from settings and agent files, which are often written for tools that Retinue does not have."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from retinue.catalog.agent import Setup
from retinue.catalog.fields import canonical
from retinue.protocol.names import ASK_PARENT, ASK_USER, READ_OVERFLOW
from retinue.tools.rules import Rules, Verdict
from retinue.tools.rules_syntax import read_rule, split_rules

Warn = Callable[[str], object]

_MODE_LIMITS = {
    "plan": Rules(deny="Edit,Write,Bash", default="allow"),
    "dontask": Rules(default="allow", prompts=False),
}
_OTHER_MODES = ("", "default", "manual", "acceptedits", "auto", "bypasspermissions")
# What a bare name restricts in Claude Code, beyond its own tool.
_ALSO = {"Edit": ["Write"], "Read": ["Grep"]}
_PARAMETER = re.compile(r"\w+\((?:model|isolation|run_in_background|timeout|dangerouslyDisableSandbox):")
_OPENCODE_TOOLS = {
    "edit": ["Edit", "Write"],
    "list": ["LS"],
    "question": [ASK_USER],
    "task": ["Agent"],
}
_Block = Verdict | dict[str, Verdict | dict[str, Verdict]]


def readable_grants(entries: Iterable[str], warn: Warn) -> list[str]:
    rules = [rule for entry in entries for rule in split_rules(entry)]
    for rule in rules:
        if not read_rule(rule):
            warn(f"the rule {rule!r} cannot be read, so it allows nothing")
    return list(filter(read_rule, rules))


def readable_restrictions(entries: Iterable[str], warn: Warn) -> list[str]:
    """Reads deny or ask rules. One whose argument cannot be read restricts its whole tool."""
    rules = []
    for rule in (rule for entry in entries for rule in split_rules(entry) if rule):
        tool = rule.partition("(")[0]
        if _PARAMETER.match(rule):
            warn(f"the rule {rule!r} names a parameter, which is not supported, so it has no effect")
        elif read_rule(rule, restricts=True):
            rules += [rule, *_ALSO.get(rule.capitalize(), ())]
        elif rule.endswith(")") and read_rule(tool, restricts=True):
            warn(f"the argument of {rule!r} cannot be read, so the rule covers all of {tool}")
            rules.append(tool)
        else:
            raise ValueError(f"{rule!r} is not a rule such as 'Bash(rm:*)' or 'Read(./.env)'")
    return rules


def mode_rules(mode: str, warn: Warn) -> Rules | None:
    """Gives the limit that a permission mode sets. No mode allows more than the rules do."""
    if canonical(mode) not in (*_MODE_LIMITS, *_OTHER_MODES):
        warn(f"the permission mode {mode!r} is unknown, and has no effect")
    return _MODE_LIMITS.get(canonical(mode))


def agent_limit(setup: Setup, root: Path, project: Path, warn: Warn) -> Rules | None:
    """Gives the rules that an agent's file holds it to, for `Rules.narrowed`."""
    mode = mode_rules(setup.permission_mode or "", warn)
    if not (setup.only or setup.never or setup.permission):
        return mode
    only = readable_grants(setup.only, warn)
    limited = {tool for rule in map(read_rule, only) if rule for tool in rule.tools}
    # A tool whose every entry is unreadable must not be left without a limit.
    named = (read_rule(entry.partition("(")[0]) for entry in setup.only if entry not in only)
    deny = [rule.written for rule in named if rule and limited.isdisjoint(rule.tools)]
    deny += readable_restrictions(setup.never, warn)
    listed = Rules(deny=deny, only=only, default="allow", root=root, project=project)
    block = _opencode_rules(setup.permission, root, warn) if setup.permission else None
    return listed.narrowed(mode).narrowed(block)


def _opencode_rules(written: object, root: Path, warn: Warn) -> Rules:
    """Reads opencode's `permission` block.

    In opencode the last pattern that fits wins. Here the strictest does, and `*` is the fallback.
    """
    try:
        block: _Block = msgspec.convert(written, _Block)
    except msgspec.ValidationError as error:
        raise ValueError(f"permission takes allow, ask or deny for each tool or pattern: {error}") from None
    tools: dict[str, Verdict | dict[str, Verdict]] = {"*": block} if isinstance(block, str) else dict(block)
    default = tools.pop("*", "allow")
    if isinstance(default, dict):
        raise ValueError('permission takes allow, ask or deny for "*", not patterns')
    lists: dict[Verdict, list[str]] = {"allow": [ASK_PARENT, READ_OVERFLOW], "ask": [], "deny": []}
    only: list[str] = []
    for key, value in tools.items():
        patterns: dict[str, Verdict] = {"*": value} if isinstance(value, str) else dict(value)
        fallback = patterns.pop("*", default)
        for tool in _OPENCODE_TOOLS.get(key.lower(), [key]):
            rules = {f"{tool}({pattern})": verdict for pattern, verdict in patterns.items()}
            exceptions = [rule for rule, verdict in rules.items() if verdict != "deny" and read_rule(rule)]
            if fallback == "deny" and exceptions:
                only += exceptions
            else:
                lists[fallback].append(tool)
            for rule, verdict in rules.items():
                lists[verdict].append(rule)
    return Rules(
        readable_grants(lists["allow"], warn),
        readable_restrictions(lists["deny"], warn),
        readable_restrictions(lists["ask"], warn),
        default,
        only=only,
        root=root,
    )
