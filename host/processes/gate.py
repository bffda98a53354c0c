"""Starts a program behind a seccomp filter, which hands each of its writes by name to the gatekeeper."""

import ctypes
import errno
import json
import os
import struct
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from retinue.processes import gatekeeper
from retinue.processes.caller import c_call
from retinue.processes.helper import Helper
from retinue.processes.terms import Terms

_WRITING, _NEW_USERS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0x10000000
# By machine: the kernel's name for it, the numbers of seccomp and ioctl, and the calls that matter only with
# certain flags (openat, open, clone and unshare), each with the place of those among its arguments.
_MACHINES = {
    "x86_64": (
        0xC000003E,
        317,
        16,
        {257: (2, _WRITING), 2: (1, _WRITING), 56: (0, _NEW_USERS), 272: (0, _NEW_USERS)},
    ),
    "aarch64": (0xC00000B7, 277, 29, {56: (2, _WRITING), 220: (0, _NEW_USERS), 97: (0, _NEW_USERS)}),
}
_CLONE3 = 435  # a filter cannot see its flags, and programs fall back on clone
_NEWEST_CALL = 469  # nobody knows what a later one can make
_MAKING_SUBVOLUME = (0x50009401, 0x5000940E, 0x50009417, 0x50009418)  # requests of btrfs
_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _HAND_OVER, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_NO_NEW_PRIVILEGES, _WITH_LISTENER, _UNINTERRUPTED = 38, 8, 32


def start_behind_gate(terms: Terms, start: Callable[[], subprocess.Popen[bytes]]) -> subprocess.Popen[bytes]:
    """A filter binds the thread that sets it and what that starts, so this takes a thread for the purpose."""
    with ThreadPoolExecutor(1) as thread:
        listener = thread.submit(_set_filter).result()
        try:
            _gatekeeper_of(os.geteuid()).send(lambda: json.dumps(terms), listener)
        finally:
            os.close(listener)
        return thread.submit(start).result()


@cache
def _gatekeeper_of(user: int) -> Helper:
    """A daemon that has given up root must not have its commands served by root."""
    return Helper(gatekeeper.__name__)


def _set_filter() -> int:
    if (machine := os.uname().machine) not in _MACHINES:
        raise OSError(errno.ENOSYS, f"The sandbox does not know the system calls of {machine}")
    steps = [struct.pack("HBBI", *step) for step in _filter(machine)]
    code = ctypes.create_string_buffer(b"".join(steps))
    program, seccomp = struct.pack("HP", len(steps), ctypes.addressof(code)), _MACHINES[machine][1]
    c_call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    with suppress(
        OSError
    ):  # since Linux 5.19, a signal need not make a call that was carried out start again
        return c_call("syscall", seccomp, 1, _WITH_LISTENER | _UNINTERRUPTED, program)
    return c_call("syscall", seccomp, 1, _WITH_LISTENER, program)


def _filter(machine: str) -> Iterator[tuple[int, int, int, int]]:
    """Each step has an operation, how many steps to skip if it holds and if not, and a value."""
    name, _, ioctl, flags_at = _MACHINES[machine]
    allow, hand_over, fail = ((_RETURN, 0, 0, verdict) for verdict in (_ALLOW, _HAND_OVER, _FAIL))
    yield from [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, name), fail]  # a 32-bit program has other numbers
    yield from [(_LOAD, 0, 0, 0), (_IF_ABOVE, 0, 1, _NEWEST_CALL), fail, (_IF_EQUAL, 0, 1, _CLONE3), fail]
    for number, (place, flags) in flags_at.items():
        yield from [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, 16 + 8 * place)]
        yield from [(_IF_ANY_BIT, 0, 1, flags), hand_over, allow]
    for number in gatekeeper.CALLS:
        yield from [(_IF_EQUAL, 0, 1, number), hand_over]
    yield from [(_IF_EQUAL, 1, 0, ioctl), allow, (_LOAD, 0, 0, 24)]
    for request in _MAKING_SUBVOLUME:
        yield from [(_IF_EQUAL, 0, 1, request), fail]
    yield allow
