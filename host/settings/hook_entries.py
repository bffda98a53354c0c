"""The `hooks` of a settings file or an agent file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from retinue.tools.rules import Rules

EVENTS = ("PreToolUse", "PostToolUse", "PostToolUseFailure", "SubagentStart", "SubagentStop")
_NAMES = re.compile(r"[\w|, -]+")


class _Entry(msgspec.Struct, frozen=True):
    type: str = "command"
    command: str = ""
    args: list[str] | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0, le=10**6)] = 600
    condition: str = msgspec.field(default="", name="if")


class _Group(msgspec.Struct, frozen=True):
    hooks: list[_Entry]
    matcher: str | None = None


class CommandHook(NamedTuple):
    """With `args` the command runs without a shell. `calls` denies the calls that the hook is for."""

    event: str
    matcher: str
    command: str
    args: list[str] | None
    timeout: float
    condition: str
    calls: Rules | None
    project: Path
    plugin: Path | None

    def matches(self, *names: str) -> bool:
        if self.matcher in ("", "*"):
            return True
        if _NAMES.fullmatch(self.matcher):
            listed = {name.strip().lower() for name in re.split("[|,]", self.matcher)}
            return any(name.lower() in listed for name in names)
        return any(re.search(self.matcher, name) for name in names)

    def __str__(self) -> str:
        about = " ".join(filter(None, (self.event, self.matcher, self.condition)))
        return f"runs on {about}: {' '.join([self.command, *(self.args or ())])}"


def read_hooks(
    written: Any, project: Path, warn: Callable[[str], object], plugin: Path | None = None, stop: str = "Stop"
) -> list[CommandHook]:
    """`stop` is the event that `Stop` stands for."""
    known = {event.lower(): event for event in EVENTS} | {"stop": stop}
    hooks = []
    try:
        for name, groups in msgspec.convert(written or {}, dict[str, Any]).items():
            if (event := known.get(name.lower())) not in EVENTS:
                warn(f"{name} hooks are not supported, and do not run")
                continue
            for group in msgspec.convert(groups, list[_Group], strict=False):
                matcher = group.matcher or ""
                re.compile(matcher if matcher != "*" else "")
                for entry in group.hooks:
                    if entry.type.strip().lower() != "command":
                        warn(f"a {name} hook of the type {entry.type!r} is not supported, and does not run")
                    elif not entry.command.strip():
                        raise ValueError(f"a {name} hook has no command")
                    else:
                        hooks.append(_hook(str(event), matcher, entry, project, plugin))
    except re.error as error:
        raise ValueError(f"hooks: the matcher {error.pattern!r} is no regular expression: {error}") from None
    except ValueError as error:
        raise ValueError(f"hooks: {error}") from None
    return hooks


def _hook(event: str, matcher: str, entry: _Entry, project: Path, plugin: Path | None) -> CommandHook:
    calls = Rules(deny=entry.condition, default="allow") if entry.condition else None
    return CommandHook(
        event, matcher, entry.command, entry.args, entry.timeout, entry.condition, calls, project, plugin
    )
