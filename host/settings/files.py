"""One `settings.json`, read into what it restricts and what it grants."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from retinue.catalog.files import read_text
from retinue.catalog.keys import canonical
from retinue.settings.hook_entries import CommandHook, read_hooks
from retinue.settings.permissions import mode_rules, readable_grants, readable_restrictions
from retinue.tools.rules import Rules

_RESTRICTING_KEYS = frozenset(
    {"sandbox", "ignorepatterns", "disallowedtools", "allowedmcpservers", "deniedmcpservers"}
    | {"allowmanagedhooksonly", "allowmanagedpermissionrulesonly"}
)


class SettingsError(ValueError):
    """Settings cannot be used. The message names the file and the cause."""


class _Permissions(msgspec.Struct, frozen=True):
    allow: list[str] = []
    deny: list[str] = []
    ask: list[str] = []
    defaultmode: str = "default"


class SettingsFile(NamedTuple):
    path: Path
    project: Path
    restrictions: Rules
    allow: list[str]
    hooks: list[CommandHook]
    disables_hooks: bool
    disabled_servers: list[str]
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
        return _interpret(path, _by_canonical_key(document), root, project)
    except ValueError as error:
        raise SettingsError(f"{path}: {error}") from None


def _interpret(path: Path, document: dict[str, Any], root: Path, project: Path) -> SettingsFile:
    section = _by_canonical_key(_part(document, "permissions", dict[str, Any]) or {})
    given = _part({"permissions": section}, "permissions", _Permissions)
    strangers = [key for key in section if key not in _Permissions.__struct_fields__]
    strangers += [key for key, value in document.items() if key in _RESTRICTING_KEYS and value]
    warnings = [f"{key} is not supported, and has no effect" for key in strangers]

    def restrictions(key: str, listed: list[str]) -> list[str]:
        misplaced = _part(document, key, list[str]) or []  # it was meant to bind, wherever it stands
        return readable_restrictions(listed + misplaced, warnings.append)

    rules = Rules(
        deny=restrictions("deny", given.deny), ask=restrictions("ask", given.ask), root=root, project=project
    )
    accepted = ["Edit", "Write"] if canonical(given.defaultmode) == "acceptedits" else []
    if canonical(given.defaultmode) in ("bypasspermissions", "auto"):
        warnings.append(f"defaultMode {given.defaultmode} is not supported, so calls still ask")
    return SettingsFile(
        path,
        project,
        rules.narrowed(mode_rules(given.defaultmode, warnings.append)),
        readable_grants(given.allow, warnings.append) + accepted,
        read_hooks(document.get("hooks"), project, warnings.append),
        bool(_part(document, "disableallhooks", bool)),
        _part(document, "disabledmcpjsonservers", list[str]) or [],
        [f"{path}: {warning}." for warning in warnings],
    )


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
        if count > 1 and canonical(key) not in ("//", "comment", "$comment"):
            raise ValueError(f"the key {key!r} is written twice")
    return dict(pairs)
