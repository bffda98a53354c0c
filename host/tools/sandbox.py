"""The terms on which `bash` runs commands."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from retinue.processes.launcher import launcher
from retinue.protocol.limits import check_switches


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """Widens the sandbox: commands may use the `network`, and write in the `writable` folders too."""

    network: bool = False
    writable: Sequence[str | os.PathLike[str]] = ()

    def __post_init__(self) -> None:
        check_switches(network=self.network)
        given = [self.writable] if isinstance(self.writable, str | os.PathLike) else self.writable
        object.__setattr__(self, "writable", tuple(os.path.abspath(os.path.expanduser(p)) for p in given))


class Shell(NamedTuple):
    """All that decides how a command runs. The rules and the `bash` tool read the same value."""

    sandbox: Sandbox | None = Sandbox()
    waived: bool = False  # the user has chosen to do without a sandbox, and not just a settings file
    required: bool = False  # settings count on one
    auto_allow: bool = False  # every command that stays inside runs unasked
    may_leave: bool = True
    excluded: tuple[str, ...] = ()  # patterns of the commands that run outside
    hidden: tuple[str, ...] = ()  # Retinue's own files, wherever they are
    protected: tuple[str, ...] = ()  # further files that something will run later
    passed: tuple[str, ...] = ()  # the variables that a command gets although they look like secrets
    variables: Mapping[str, str] = MappingProxyType({})

    @classmethod
    def given(cls, sandbox: Sandbox | bool, pass_env: Iterable[str]) -> "Shell":
        """Makes one from the options of a `Host` or a `Workspace`."""
        if not isinstance(sandbox, Sandbox | bool):
            raise TypeError(f"sandbox must be True, False or a Sandbox, not {sandbox!r}.")
        names = (pass_env,) if isinstance(pass_env, str) else tuple(pass_env)
        if not all(isinstance(name, str) and name and "=" not in name for name in names):
            raise ValueError("pass_env takes the names of variables, without values.")
        return cls(Sandbox() if sandbox is True else sandbox or None, waived=not sandbox, passed=names)

    @property
    def is_sandboxed(self) -> bool:
        return self.sandbox is not None and bool(launcher())
