"""The `hooks` of a settings file or an agent file."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from retinue.settings.permissions import Warn
from retinue.tools.rules import Rules

_UNMATCHED = ("UserPromptSubmit", "Stop")  # Claude Code ignores their matchers
EVENTS = (
    *("PreToolUse", "PostToolUse", "PostToolUseFailure"),
    *("SessionStart", "SubagentStart", "SubagentStop", *_UNMATCHED),
)
_NAMES = re.compile(r"[\w|, -]+")


class _Entry(msgspec.Struct, frozen=True):
    type: str = "command"
    command: str = ""
    args: list[str] | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0, le=10**6)] = 600
    condition: str = msgspec.field(default="", name="if")


class _Group(msgspec.Struct, frozen=True):
    hooks: list[dict[str, Any]]
    matcher: str | None = None


class CommandHook(NamedTuple):
    """One hook. With `args` it runs without a shell. It is only for the calls that `calls` denies.

    `absent` says why the hook cannot be run, if it cannot. The calls that it would have seen then ask.
    """

    event: str
    matcher: str
    command: str
    args: list[str] | None
    timeout: float
    condition: str
    calls: Rules | None
    project: Path
    plugin: Path | None
    absent: str = ""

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
    written: Any, project: Path, warn: Warn, plugin: Path | None = None, stop: str = "Stop"
) -> list[CommandHook]:
    """Reads a `hooks` block. `stop` is the event that `Stop` stands for in it."""
    known = {event.lower(): event for event in EVENTS} | {"stop": stop}
    hooks = []
    try:
        for name, groups in msgspec.convert(written or {}, dict[str, Any]).items():
            if (event := known.get(name.lower())) not in EVENTS:
                warn(f"{name} hooks are not supported, and do not run")
                continue
            for group in msgspec.convert(groups, list[_Group], strict=False):
                matcher = "" if name.lower() in map(str.lower, _UNMATCHED) else group.matcher or ""
                re.compile(matcher if matcher != "*" else "")
                for entry in group.hooks:
                    hook = _hook(str(event), matcher, entry, project, plugin, warn)
                    if event == "PreToolUse" or not hook.absent:
                        hooks.append(hook)
    except re.error as error:
        raise ValueError(f"hooks: the matcher {error.pattern!r} is no regular expression: {error}") from None
    except ValueError as error:
        raise ValueError(f"hooks: {error}") from None
    return hooks


def _hook(
    event: str, matcher: str, written: dict[str, Any], project: Path, plugin: Path | None, warn: Warn
) -> CommandHook:
    entry, absent = msgspec.convert(written, _Entry, strict=False), ""
    if entry.type.strip().lower() != "command":
        absent = f"its type {entry.type!r} is not supported"
        warn(f"a {event} hook does not run: {absent}")
    elif not entry.command.strip():
        raise ValueError(f"a {event} hook has no command")
    elif strangers := [key for key in written if key not in _Entry.__struct_encode_fields__]:
        warn(f"in a {event} hook these are not supported, and have no effect: {', '.join(strangers)}")
    condition = entry.condition
    calls = Rules(deny=condition, default="allow") if condition else None
    return CommandHook(
        event, matcher, entry.command, entry.args, entry.timeout, condition, calls, project, plugin, absent
    )
