"""One `settings.json`, read into what it restricts and what it grants."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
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
_FOR_CLAUDE_CODE = ("ANTHROPIC_", "CLAUDE_CODE_")


class SettingsError(ValueError):
    """Settings cannot be used. The message names the file and the cause."""


class _Permissions(msgspec.Struct, frozen=True, rename=canonical):
    allow: list[str] = []
    deny: list[str] = []
    ask: list[str] = []
    default_mode: str = ""


class Keys(msgspec.Struct, frozen=True, rename=canonical):
    """The keys that are honoured. `deny` and `ask` are out of place here, but were meant to bind."""

    permissions: _Permissions = _Permissions()
    deny: list[str] = []
    ask: list[str] = []
    hooks: Any = None
    sandbox: Any = None
    env: dict[str, str | int | float | bool] = {}
    model: str = ""
    enabled_plugins: dict[str, Any] = {}
    disable_all_hooks: bool = False
    disabled_mcpjson_servers: list[str] = []


class SettingsFile(NamedTuple):
    path: Path
    project: Path
    keys: Keys
    restrictions: Rules
    allow: list[str]
    hooks: list[CommandHook]
    sandbox: Block
    variables: dict[str, str]

    @property
    def mode(self) -> str:
        return canonical(self.keys.permissions.default_mode)


@contextmanager
def reading(path: Path | str, warn: Warn) -> Iterator[Warn]:
    """Puts the file's name before each warning, and before the error, which becomes a `SettingsError`."""
    try:
        yield lambda warning: warn(f"{path}: {warning}.")
    except RecursionError:
        raise SettingsError(f"{path}: it is nested too deeply") from None
    except ValueError as error:
        cause = f"not valid JSON: {error}" if isinstance(error, json.JSONDecodeError) else error
        raise SettingsError(f"{path}: {cause}") from None


def read_object(path: Path) -> dict[str, Any]:
    """Reads a JSON object, which is empty if there is no such file."""
    text = read_text(path) if os.path.lexists(path) else ""
    document = json.loads(text, object_pairs_hook=_without_repeats) if text.strip() else {}
    return msgspec.convert(document, dict[str, Any])


def read_file(path: Path, root: Path, project: Path, warn: Warn) -> SettingsFile:
    with reading(path, warn) as warn_of_file:
        return _interpret(path, _read_keys(read_object(path), warn_of_file), root, project, warn_of_file)


def _read_keys(written: dict[str, Any], warn: Warn) -> Keys:
    document = _by_canonical_key(written)
    strangers = _strangers(written, Keys)
    if isinstance(section := document.get("permissions"), dict):
        document["permissions"] = _by_canonical_key(section)
        strangers += [f"permissions.{key}" for key in _strangers(section, _Permissions)]
    if strangers:
        warn(f"these are not supported, and have no effect: {', '.join(strangers)}")
    return msgspec.convert(document, Keys)


def _interpret(path: Path, keys: Keys, root: Path, project: Path, warn: Warn) -> SettingsFile:
    given, sandbox = keys.permissions, read_block(keys.sandbox, project, warn)
    deny = readable_restrictions([*given.deny, *sandbox.denials, *keys.deny], warn)
    ask = readable_restrictions([*given.ask, *keys.ask], warn)
    if canonical(given.default_mode) in ("bypasspermissions", "auto"):
        warn(f"defaultMode {given.default_mode} is not supported, so calls still ask")
    rules = Rules(deny=deny, ask=ask, root=root, project=project).narrowed(
        mode_rules(given.default_mode, warn)
    )
    allow, hooks = readable_grants(given.allow, warn), read_hooks(keys.hooks, project, warn)
    return SettingsFile(path, project, keys, rules, allow, hooks, sandbox, _variables(keys.env, warn))


def _variables(written: dict[str, Any], warn: Warn) -> dict[str, str]:
    """Gives the variables for commands. Those that steer Claude Code may hold its key, so are left out."""
    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in written.items()}
    for name, value in values.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env: {name!r} cannot be set")
    if ignored := [name for name in values if name.startswith(_FOR_CLAUDE_CODE)]:
        warn(f"these in env are for Claude Code itself, and have no effect: {', '.join(ignored)}")
    return {name: value for name, value in values.items() if name not in ignored}


def _strangers(section: dict[str, Any], known: type[msgspec.Struct]) -> list[str]:
    return [key for key in section if canonical(key) not in (*known.__struct_encode_fields__, *_COMMENTS)]


def _by_canonical_key(section: dict[str, Any]) -> dict[str, Any]:
    return _without_repeats([(canonical(key), value) for key, value in section.items() if value is not None])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key. JSON keeps the last of two, which would drop the first one's rules."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1 and canonical(key) not in _COMMENTS:
            raise ValueError(f"the key {key!r} is written twice")
    return dict(pairs)
