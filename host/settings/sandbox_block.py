"""The `sandbox` block of a settings file, in Claude Code's form."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from retinue.processes.launcher import launcher
from retinue.tools.sandbox import Sandbox, Shell


class _Files(msgspec.Struct, frozen=True, rename="camel"):
    allow_write: list[str] = []
    deny_write: list[str] = []
    deny_read: list[str] = []


class _Network(msgspec.Struct, frozen=True, rename="camel"):
    allowed_domains: list[str] = []
    denied_domains: list[str] = []


class _Written(msgspec.Struct, frozen=True, rename="camel"):
    enabled: bool | None = None
    auto_allow: bool | None = msgspec.field(default=None, name="autoAllowBashIfSandboxed")
    allow_unsandboxed_commands: bool = True
    fail_if_unavailable: bool = False
    excluded_commands: list[str] = []
    filesystem: _Files = _Files()
    network: _Network = _Network()


class Block(NamedTuple):
    """One file's block. `denials` are deny rules, which bind the file tools too."""

    written: _Written = _Written()
    writable: tuple[str, ...] = ()
    denials: tuple[str, ...] = ()

    def wishes(self) -> Iterator[str]:
        """Lists all in it that needs trust, in words for a person."""
        written = self.written
        if written.enabled is False:
            yield "turns the sandbox off"
        if written.auto_allow or (written.enabled and written.auto_allow is None):
            yield "allows every command that runs in the sandbox"
        if "*" in written.network.allowed_domains:
            yield "opens the network to commands"
        yield from (f"runs outside the sandbox: {command}" for command in written.excluded_commands)
        yield from (f"lets commands write to {path}" for path in self.writable)


def read_block(given: Any, project: Path, warn: Callable[[str], object]) -> Block:
    try:
        written = msgspec.convert({"enabled": given} if isinstance(given, bool) else given or {}, _Written)
    except msgspec.ValidationError as error:
        raise ValueError(f"sandbox: {error}") from None
    for key in _unknown_keys(given if isinstance(given, dict) else {}, msgspec.to_builtins(written)):
        warn(f"sandbox.{key} is not supported, and has no effect")
    allowed, denied = written.network.allowed_domains, written.network.denied_domains
    if allowed and ("*" not in allowed or denied):
        warn('the sandbox cannot tell domains apart, so it has no network unless allowedDomains is ["*"]')

    def absolute(path: str) -> str:
        return os.path.normpath(project / os.path.expanduser(path)).replace("//", "/")

    def rule(tool: str, path: str) -> str:
        return f"{tool}(/{absolute(path)})" if path.startswith(("/", "~")) else f"{tool}(/{path})"

    files = written.filesystem
    denials = [*(rule("Read", p) for p in files.deny_read), *(rule("Edit", p) for p in files.deny_write)]
    writable = (absolute(path.removesuffix("/**")) for path in files.allow_write)
    return Block(written, tuple(writable), tuple(denials))


def under_blocks(given: Shell, every: Sequence[Block], counted: Sequence[Block]) -> Shell:
    """Applies the settings' sandbox blocks to `given`.

    What any block restricts binds. Only the `counted` ones can allow more, and there a later one wins.
    """
    if given.sandbox is None:
        return given
    binding, trusted = [block.written for block in every], [block.written for block in counted]
    if any(each.fail_if_unavailable for each in binding) and not launcher():
        raise ValueError(
            "The settings have sandbox.failIfUnavailable, and no sandbox can be made here. "
            "Install bubblewrap, or pass --no-sandbox or sandbox=False."
        )
    enabled = next((each.enabled for each in reversed(trusted) if each.enabled is not None), None)
    is_open = any("*" in each.network.allowed_domains for each in trusted)
    sandbox = Sandbox(
        network=given.sandbox.network
        or (is_open and not any(each.network.denied_domains for each in binding)),
        writable=[*given.sandbox.writable, *(path for block in counted for path in block.writable)],
    )
    excluded = (command for each in trusted for command in each.excluded_commands)
    return given._replace(
        sandbox=None if enabled is False else sandbox,
        required=enabled is not False and any(each.enabled for each in binding),
        auto_allow=(enabled or any(each.auto_allow for each in trusted))
        and not any(each.auto_allow is False for each in binding),
        may_leave=all(each.allow_unsandboxed_commands for each in binding),
        excluded=tuple(command if "*" in command else f"{command}:*" for command in excluded),
    )


def _unknown_keys(given: dict[str, Any], known: dict[str, Any]) -> Iterator[str]:
    for key, value in given.items():
        if key not in known:
            yield key
        elif isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _unknown_keys(value, known[key]))
