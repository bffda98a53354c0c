"""Starts bubblewrap behind a seccomp filter, which hands each write by name to the gatekeeper."""

import ctypes
import errno
import json
import os
import struct
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from retinue.processes import gatekeeper
from retinue.processes.caller import c_call
from retinue.processes.gatekeeper import on_this_machine
from retinue.processes.helper import Helper, file_in_memory
from retinue.processes.terms import Terms

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SECCOMP, _IOCTL = on_this_machine((317, 277)), on_this_machine((16, 29))
_CLONE3 = 435  # a filter cannot see its flags, and programs fall back on clone
_NEWEST_CALL = 469  # nobody knows what a later one can make
_MAKING_SUBVOLUME = (0x50009401, 0x5000940E, 0x50009417, 0x50009418)  # requests of btrfs
_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _HAND_OVER, _FAIL = (
    (_RETURN, 0, 0, each) for each in (0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS)
)
_NO_NEW_PRIVILEGES, _SET_FILTER, _WITH_LISTENER, _UNINTERRUPTED, _NEW_USERS = 38, 22, 8, 32, 0x10000000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The calls that are handed over only if one of their arguments passes a test.
_CONDITIONS = {
    "openat": (2, _IF_ANY_BIT, _WRITING),
    "open": (1, _IF_ANY_BIT, _WRITING),
    "clone": (0, _IF_ANY_BIT, _NEW_USERS),
    "unshare": (0, _IF_ANY_BIT, _NEW_USERS),
    "seccomp": (1, _IF_ANY_BIT, _WITH_LISTENER),
    "prctl": (0, _IF_EQUAL, _SET_FILTER),
}


def start_behind_gate(
    terms: Terms, words: Sequence[str], start: Callable[..., subprocess.Popen[bytes]]
) -> subprocess.Popen[bytes]:
    """Starts it from a thread of its own, since a filter binds the thread that sets it and what that starts.

    Bubblewrap gets a second filter, which allows all. When it sets that, we know that its set-up is over.
    """
    with ThreadPoolExecutor(1) as thread, file_in_memory() as second:
        second.write(struct.pack("HBBI", *_ALLOW))
        second.seek(0)
        listener = thread.submit(_set_filter).result()
        try:
            _gatekeeper_of(os.geteuid()).send(lambda: json.dumps(terms), listener)
        finally:
            os.close(listener)
        words = [words[0], "--seccomp", str(second.fileno()), *words[1:]]
        return thread.submit(start, words, pass_fds=[second.fileno()]).result()


@cache
def _gatekeeper_of(user: int) -> Helper:
    """Gives each user a gatekeeper, so that root does not serve a daemon that has given up root."""
    return Helper(gatekeeper.__name__)


def _set_filter() -> int:
    if (machine := os.uname().machine) not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"The sandbox does not know the system calls of {machine}")
    steps = [struct.pack("HBBI", *step) for step in _filter(_ARCHITECTURES[machine])]
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    c_call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    with suppress(OSError):  # since Linux 5.19, a signal need not restart a call that has been carried out
        return c_call("syscall", _SECCOMP, 1, _WITH_LISTENER | _UNINTERRUPTED, program)
    return c_call("syscall", _SECCOMP, 1, _WITH_LISTENER, program)


def _filter(architecture: int) -> Iterator[tuple[int, int, int, int]]:
    """Lists the filter's steps: an operation, how many steps to skip if it holds and if not, and a value."""
    yield from [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), _FAIL]  # 32-bit calls have other numbers
    yield from [(_LOAD, 0, 0, 0), (_IF_ABOVE, 0, 1, _NEWEST_CALL), _FAIL, (_IF_EQUAL, 0, 1, _CLONE3), _FAIL]
    for number, (name, _) in gatekeeper.CALLS.items():
        steps = [_HAND_OVER]
        if name in _CONDITIONS:
            place, test, value = _CONDITIONS[name]
            steps = [(_LOAD, 0, 0, 16 + 8 * place), (test, 0, 1, value), _HAND_OVER, _ALLOW]
        yield from [(_IF_EQUAL, 0, len(steps), number), *steps]
    yield from [(_IF_EQUAL, 1, 0, _IOCTL), _ALLOW, (_LOAD, 0, 0, 24)]
    for request in _MAKING_SUBVOLUME:
        yield from [(_IF_EQUAL, 0, 1, request), _FAIL]
    yield _ALLOW
