"""The sandbox on macOS: a profile for `sandbox-exec`. It has not been tested on a Mac."""

import os
from collections.abc import Iterable
from pathlib import Path

from retinue.workspace.sandbox.fence import Fence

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
    """They go between the launcher and the command. Paths are parameters, and never profile text."""
    variables["TMPDIR"] = os.path.realpath(scratch)
    rules = [
        *_each("(allow file-read* file-write* (subpath {}))", [*fence.writable, variables["TMPDIR"]]),
        *_each("(deny file-write* (subpath {}))", fence.read_only),
        *_each("(deny file-read-data file-write* (subpath {}))", fence.hidden),
    ]
    rules.sort(key=lambda rule: rule[1])  # the last rule that fits decides, which must be the deepest
    rules += _each("(deny file-write-unlink (literal {}))", fence.pinned | fence.writable)
    lines = [rule.format(f'(param "P{number}")') for number, (rule, _) in enumerate(rules)]
    parameters = [word for number, (_, path) in enumerate(rules) for word in ("-D", f"P{number}={path}")]
    return ["-p", "\n".join([_BASE, *lines, _NETWORK if fence.network else ""]), *parameters]


def _each(rule: str, paths: Iterable[str]) -> list[tuple[str, str]]:
    return [(rule, path) for path in paths]
