"""The sandbox on macOS: a profile for `sandbox-exec`. It has not been tested on a Mac."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from string import ascii_letters

from retinue.processes.terms import HIDDEN
from retinue.tools.protected import NAMES, OF_GIT
from retinue.tools.rules_paths import escaped
from retinue.workspace.sandbox.fence import Fence

_WILDCARDS = {"**/": "(.*/)?", "*": "[^/]*", "?": "[^/]"}
_BASE = """(version 1)
(deny default)
(allow process-exec process-fork file-read* sysctl-read ipc-posix-shm ipc-posix-sem
  pseudo-tty user-preference-read)
(allow signal process-info* (target same-sandbox))
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow file-write-data file-ioctl (literal "/dev/null") (literal "/dev/zero")
  (literal "/dev/dtracehelper") (subpath "/dev/fd"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.bsd.dirhelper")
  (global-name "com.apple.system.opendirectoryd.membership") (global-name "com.apple.system.logger"))"""
_NETWORK = """(allow system-socket)
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip))
(allow mach-lookup (global-name "com.apple.trustd.agent")
  (global-name "com.apple.SystemConfiguration.configd"))"""


def arguments(fence: Fence, scratch: Path, variables: dict[str, str]) -> list[str]:
    """Gives the words between the launcher and the command. Paths are parameters, never profile text."""
    variables["TMPDIR"] = os.path.realpath(scratch)
    rules = _each("(allow file-read* file-write* (subpath {}))", [*fence.writable, variables["TMPDIR"]])
    for path, level in fence.guarded().items():
        operations = "file-read-data file-write*" if level == HIDDEN else "file-write*"
        rules.append((f"(deny {operations} (subpath {{}}))", path))
    rules.sort(key=lambda rule: rule[1])  # the last rule that fits decides, which must be the deepest
    names = [f"{escaped(fence.root)}/**/{name}" for name in (*NAMES, *(f".git/{name}" for name in OF_GIT))]
    if repository := fence.repository:
        names += [
            f"{escaped(str(top))}/{name}" for top in (repository.own, repository.shared) for name in OF_GIT
        ]
    rules += _each("(deny file-write* (regex {}))", map(_as_regex, (*names, *fence.frozen)))
    rules += _each("(deny file-write-unlink (literal {}))", fence.on_the_way)
    lines = [rule.format(f'(param "P{number}")') for number, (rule, _) in enumerate(rules)]
    parameters = [word for number, (_, path) in enumerate(rules) for word in ("-D", f"P{number}={path}")]
    return ["-p", "\n".join([_BASE, *lines, _NETWORK if fence.network else ""]), *parameters]


def _each(rule: str, paths: Iterable[str]) -> list[tuple[str, str]]:
    return [(rule, path) for path in paths]


def _as_regex(pattern: str) -> str:
    """Translates a glob pattern into the plain syntax that a profile takes, for any letter case."""

    def translated(part: re.Match[str]) -> str:
        if part[0] in _WILDCARDS or (part[0][0] == "[" and len(part[0]) > 1):
            return _WILDCARDS.get(part[0]) or part[0].replace("[!", "[^")
        letter = part[0][-1]
        return f"[{letter.lower()}{letter.upper()}]" if letter in ascii_letters else re.escape(letter)

    return "^" + re.sub(r"(?s)\*\*/|\[[^]]+\]|\\?.", translated, pattern) + "(/|$)"
