"""One `settings.json`, read into what it restricts and what it grants."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from retinue.catalog.fields import canonical
from retinue.catalog.files import read_text
from retinue.settings.hook_entries import CommandHook, read_hooks
from retinue.settings.permissions import Warn, mode_rules, readable_grants, readable_restrictions
from retinue.settings.sandbox_block import Block, read_block
from retinue.tools.rules import Rules

_COMMENTS = ("//", "comment", "$comment", "$schema")
_HONOURED = (
    *("permissions", "deny", "ask", "hooks", "sandbox", "env", "model", "enabledplugins"),
    *("disableallhooks", "disabledmcpjsonservers", *_COMMENTS),
)
_FOR_CLAUDE_CODE = ("ANTHROPIC_", "CLAUDE_CODE_")


class SettingsError(ValueError):
    """Settings cannot be used. The message names the file and the cause."""


class _Permissions(msgspec.Struct, frozen=True):
    allow: list[str] = []
    deny: list[str] = []
    ask: list[str] = []
    defaultmode: str = ""


class SettingsFile(NamedTuple):
    path: Path
    project: Path
    restrictions: Rules
    allow: list[str]
    hooks: list[CommandHook]
    disables_hooks: bool
    disabled_servers: list[str]
    mode: str
    sandbox: Block
    variables: dict[str, str]
    model: str
    plugins: dict[str, bool]
    warnings: list[str]


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        text = read_text(path) if os.path.lexists(path) else ""
        document = json.loads(text, object_pairs_hook=_without_repeats) if text.strip() else {}
        return msgspec.convert(document, dict[str, Any])
    except RecursionError:
        raise SettingsError(f"{path}: it is nested too deeply") from None
    except ValueError as error:
        cause = f"not valid JSON: {error}" if isinstance(error, json.JSONDecodeError) else error
        raise SettingsError(f"{path}: {cause}") from None


def read_file(path: Path, root: Path, project: Path) -> SettingsFile:
    document = read_object(path)
    try:
        return _interpret(path, document, root, project)
    except ValueError as error:
        raise SettingsError(f"{path}: {error}") from None


def _interpret(path: Path, written: dict[str, Any], root: Path, project: Path) -> SettingsFile:
    document = _by_canonical_key(written)
    section = _part(document, "permissions", dict[str, Any]) or {}
    given = _part({"permissions": _by_canonical_key(section)}, "permissions", _Permissions)
    known = (*_Permissions.__struct_fields__, *_COMMENTS)
    strangers = [f"permissions.{key}" for key in section if canonical(key) not in known]
    strangers += [key for key in written if canonical(key) not in _HONOURED]
    warnings = [f"these are not supported, and have no effect: {', '.join(strangers)}"] if strangers else []
    sandbox = read_block(document.get("sandbox"), project, warnings.append)

    def restrictions(key: str, listed: list[str]) -> list[str]:
        misplaced = _part(document, key, list[str]) or []  # it was meant to bind, wherever it stands
        return readable_restrictions(listed + misplaced, warnings.append)

    deny, ask = restrictions("deny", [*given.deny, *sandbox.denials]), restrictions("ask", given.ask)
    rules = Rules(deny=deny, ask=ask, root=root, project=project)
    if canonical(given.defaultmode) in ("bypasspermissions", "auto"):
        warnings.append(f"defaultMode {given.defaultmode} is not supported, so calls still ask")
    plugins = _part(document, "enabledplugins", dict[str, Any]) or {}
    return SettingsFile(
        path,
        project,
        rules.narrowed(mode_rules(given.defaultmode or "default", warnings.append)),
        readable_grants(given.allow, warnings.append),
        read_hooks(document.get("hooks"), project, warnings.append),
        bool(_part(document, "disableallhooks", bool)),
        _part(document, "disabledmcpjsonservers", list[str]) or [],
        canonical(given.defaultmode),
        sandbox,
        _variables(_part(document, "env", dict[str, str | int | float | bool]) or {}, warnings.append),
        (_part(document, "model", str) or "").strip(),
        {name: bool(value) for name, value in plugins.items()},
        [f"{path}: {warning}." for warning in warnings],
    )


def _variables(written: dict[str, Any], warn: Warn) -> dict[str, str]:
    """Those that steer Claude Code and its model may hold its key, and are not handed to commands."""
    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in written.items()}
    for name, value in values.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env: {name!r} cannot be set")
    if ignored := [name for name in values if name.startswith(_FOR_CLAUDE_CODE)]:
        warn(f"these in env are for Claude Code itself, and have no effect: {', '.join(ignored)}")
    return {name: value for name, value in values.items() if name not in ignored}


def _part(document: dict[str, Any], key: str, kind: Any) -> Any:
    try:
        return msgspec.convert(document.get(key), kind | None)
    except msgspec.ValidationError as error:
        raise ValueError(f"{key}: {error}") from None


def _by_canonical_key(section: dict[str, Any]) -> dict[str, Any]:
    return _without_repeats([(canonical(key), value) for key, value in section.items() if value is not None])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON keeps the last of two keys, which would drop the first one's rules."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1 and canonical(key) not in _COMMENTS:
            raise ValueError(f"the key {key!r} is written twice")
    return dict(pairs)
