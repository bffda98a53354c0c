"""A program that makes, opens for writing, moves and removes files on behalf of sandboxed commands.

A mount can guard only a file that exists. So the kernel stops each such system call and hands it over (see
gate.py), and this program refuses it or carries it out. To check a path and let the call go on would not do,
since the command could change the path in between. One thread serves all commands, so none can move a folder
between another's check and its write. If this program dies, those calls fail.
"""

import ctypes
import errno
import fcntl
import json
import os
import re
import select
import socket
import stat
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from retinue.processes.caller import HERE, Caller, Place, c_call
from retinue.processes.helper import receive
from retinue.processes.terms import FREE, HIDDEN, PROTECTED, Terms, is_within

_REMOVE_FOLDER, _FOLLOW, _EMPTY_PATH, _NO_FOLLOW, _EXCHANGE = 0x200, 0x400, 0x1000, 0x100, 2
_MOUNT_ROOT = 0x2000  # among the attributes that statx gives
_RECEIVE, _SET_FLAGS = 0xC0502100, 0x40082104
_MAY_TRACE, _MAY_OVERRIDE = 1 << 19, 1 << 1  # CAP_SYS_PTRACE and CAP_DAC_OVERRIDE

# What `git init` and `git clone` write at protected paths. None of it names a program.
_OF_NEW_REPOSITORY = re.compile(r"(.*/\.git)/(config|hooks|hooks/[^/]+\.sample)")
_PLAIN_GIT_CONFIG = re.compile(
    rb'(\[\w+( "[\w./-]+")?\]\n|\t(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks'
    rb"|precomposeunicode|objectformat|refstorage|name|email|url|fetch|remote|merge) = [^\n\\]*\n)*"
)


class _Command:
    """Serves one command. Each method named after a system call takes that call's raw arguments."""

    _caller: Caller  # the process that is being served

    def __init__(self, listener: int, terms: Terms) -> None:
        self._listener, self._terms = listener, terms
        self._devices = {os.stat(top).st_dev for top in terms.tops if os.path.exists(top)}
        self._has_begun = False  # until then the calls are bubblewrap's own
        self._made: set[str] = set()  # the protected files of the repositories that it has made

    def serve(self, notice: bytes) -> bool:
        """Answers a call, unless it has to wait and be served again."""
        id, pid, number, *arguments = struct.unpack("QI4xi12x6q", notice)
        handler, self._caller = CALLS[number][1], Caller(self._listener, id, pid)
        try:
            _limit_rights(self._terms.overrides_modes)
            if self._has_begun or handler is _Command.begin:
                handler(self, *arguments)
            else:
                self._caller.go_on()
        except BlockingIOError:
            return False
        except Exception as error:
            with suppress(OSError):  # the caller has ended
                self._caller.answer(getattr(error, "errno", None) or errno.EINVAL)
        finally:
            self._caller.close()
        return True

    def begin(self, *_: int) -> None:
        self._has_begun = True
        self._caller.go_on()

    def open(self, at: int, address: int, flags: int, mode: int, *_: int) -> None:
        if flags & os.O_PATH:  # it then neither makes nor writes
            self._caller.go_on()
            return
        follows = not (flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL))
        place = self._caller.find(at, re.sub(r"/\Z", "/.", self._caller.text(address)), follows)
        if place.path.endswith("/.git/config") or not self._is_of_new_repository(place):
            self._check(place, place.mode)
        if place.path == "/dev/tty":
            place = self._caller.terminal()
        if not place.mode or stat.S_ISDIR(place.mode):
            self._caller.take_umask()
        ours = flags | os.O_NONBLOCK | os.O_NOCTTY | (os.O_NOFOLLOW if place.folder != HERE else 0)
        try:
            file = self._caller.hold(place.name, ours & 0x7FFFFFFF, place.folder, mode & 0o7777)
        except OSError as error:
            if error.errno == errno.ENXIO and stat.S_ISFIFO(place.mode) and not flags & os.O_NONBLOCK:
                raise BlockingIOError from None  # the pipe has no reader yet
            raise
        os.set_blocking(file, not flags & os.O_NONBLOCK)
        self._caller.hand_over(file, flags)

    def truncate(self, address: int, length: int, *_: int) -> None:
        self._check(place := self._caller.find(HERE, self._caller.text(address), follows=True), place.mode)
        os.ftruncate(self._caller.hold(place.name, os.O_WRONLY | os.O_NONBLOCK, place.folder), length)
        self._caller.answer()

    def mkdir(self, at: int, address: int, mode: int, *_: int) -> None:
        place = self._new(at, address, stat.S_IFDIR)
        self._do("mkdirat", place.folder, place.name, mode)

    def mknod(self, at: int, address: int, mode: int, device: int, *_: int) -> None:
        place = self._new(at, address, stat.S_IFREG)
        os.mknod(place.name, mode & 0xFFFF, device, dir_fd=place.folder)
        self._caller.answer()

    def symlink(self, target: int, at: int, address: int, *_: int) -> None:
        place = self._new(at, address, stat.S_IFLNK)
        self._do("symlinkat", os.fsencode(self._caller.text(target)), place.folder, place.name)

    def link(self, old_at: int, old_address: int, at: int, address: int, flags: int, *_: int) -> None:
        path = self._caller.text(old_address)
        if flags & _EMPTY_PATH and not path:
            path, flags = f"/proc/self/fd/{old_at}", _FOLLOW
        old = self._caller.find(old_at, re.sub(r"/\Z", "/.", path), bool(flags & _FOLLOW))
        self._check(old, old.mode)  # or it could be written under its other name
        new = self._new(at, address, old.mode)
        self._do("linkat", old.folder, old.name, new.folder, new.name, _FOLLOW if old.folder == HERE else 0)

    def bind(self, _: int, address: int, size: int, *__: int) -> None:
        """Checks the path, and lets the call go on, since only the caller can bind its own socket.

        All that it could gain by a race is a guarded name for that socket.
        """
        given = self._caller.read(address, min(size & 0xFFFF, 110))
        path = os.fsdecode(given[2:].partition(b"\0")[0])
        if given[:2] == struct.pack("H", socket.AF_UNIX) and path:
            self._check(self._caller.find(HERE, path), stat.S_IFSOCK)
        self._caller.go_on()

    def unlink(self, at: int, address: int, flags: int, *_: int) -> None:
        self._check_removal(place := self._caller.find(at, self._caller.text(address)))
        self._do("unlinkat", place.folder, place.name, flags)

    def rename(self, old_at: int, old_address: int, at: int, address: int, flags: int, *_: int) -> None:
        old, new = (
            self._caller.find(old_at, self._caller.text(old_address)),
            self._caller.find(at, self._caller.text(address)),
        )
        is_config = new.path.endswith("/.git/config") and self._terms.level(new.path, old.mode)
        if is_config and stat.S_ISREG(old.mode) and not flags & 0xFF:
            self._put_git_config(old, new)
            return
        self._check_removal(old)
        self._check_removal(new)
        for source, target in [(old, new), (new, old)] if flags & _EXCHANGE else [(old, new)]:
            self._check(source, source.mode)
            self._check(target, source.mode)
            if stat.S_ISDIR(source.mode) and self._terms.top_of(source.path):
                self._check_contents(source.folder, source.name, source.path, target.path)
        self._do("renameat2", old.folder, old.name, new.folder, new.name, flags)

    def refuse(self, *_: int) -> None:
        self._caller.answer(errno.ENOSYS)

    # What is allowed

    def _check(self, place: Place, mode: int) -> None:
        is_elsewhere = place.folder != HERE and not self._terms.top_of(place.path)
        # A writable folder that someone else has moved has a path that the terms do not know.
        is_moved = is_elsewhere and os.fstat(place.folder).st_dev in self._devices
        if is_moved or self._terms.level(place.path, mode):
            raise OSError(errno.EROFS, "guarded")

    def _new(self, at: int, address: int, mode: int) -> Place:
        if (place := self._caller.find(at, self._caller.text(address))).mode:
            raise OSError(errno.EEXIST, "exists")
        if not (stat.S_ISDIR(mode) and self._is_of_new_repository(place)):
            self._check(place, mode)
        self._caller.take_umask()
        return place

    def _check_removal(self, place: Place) -> None:
        if not place.mode:
            return
        status = ctypes.create_string_buffer(256)
        c_call("statx", place.folder, place.name.rstrip(b"/"), _NO_FOLLOW, 0, status)
        if struct.unpack_from("Q", status, 8)[0] & _MOUNT_ROOT:  # the kernel minds only our own mounts
            raise OSError(errno.EBUSY, "mounted")
        is_installed = any(is_within(place.path, folder) for folder in self._terms.packages)
        may_go = is_installed and self._terms.level(place.path, place.mode) == PROTECTED
        if not (may_go or place.path in self._made):
            self._check(place, place.mode)

    def _check_contents(self, parent: int, name: bytes, old: str, new: str) -> None:
        """Refuses to move a folder unless all in it is guarded in the new place just as in the old."""
        folder = os.open(name.rstrip(b"/"), os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            for each in os.listdir(folder):
                mode = os.lstat(each, dir_fd=folder).st_mode
                level = self._terms.level(f"{old}/{each}", mode)
                if level != self._terms.level(f"{new}/{each}", mode) or (level and stat.S_ISLNK(mode)):
                    raise OSError(errno.EROFS, "guarded")
                if stat.S_ISDIR(mode) and level != HIDDEN:
                    self._check_contents(folder, os.fsencode(each), f"{old}/{each}", f"{new}/{each}")
        finally:
            os.close(folder)

    def _is_of_new_repository(self, place: Place) -> bool:
        """Whether it is a file of a repository that the command made, and may replace and remove."""
        if not place.mode and (match := _OF_NEW_REPOSITORY.fullmatch(place.path)):
            levels = [self._terms.level(path, stat.S_IFDIR) for path in (match[1], place.path)]
            if levels == [FREE, PROTECTED]:
                self._made.add(place.path)
        return place.path in self._made

    def _put_git_config(self, old: Place, new: Place) -> None:
        """Copies the file in place of moving it, since the command may still have it open for writing."""
        self._check(old, old.mode)
        self._check_removal(old)
        text = os.read(self._caller.hold(old.name, os.O_NOFOLLOW | os.O_NONBLOCK, old.folder), 2**20)
        if not (_PLAIN_GIT_CONFIG.fullmatch(text) and self._is_of_new_repository(new)):
            self._check(new, old.mode)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
        os.write(self._caller.hold(new.name, flags, new.folder, stat.S_IMODE(old.mode)), text)
        self._do("unlinkat", old.folder, old.name, 0)

    def _do(self, function: str, *arguments: object) -> None:
        c_call(function, *arguments)
        self._caller.answer()


def on_this_machine(numbers: tuple[int, int]) -> int:
    """Picks a system call's number, from those on x86-64 and on ARM64."""
    return numbers[0] if os.uname().machine == "x86_64" else numbers[1]


_CREAT = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
# A zero stands for one of the older calls, which ARM64 lacks.
_TABLE: list[tuple[str, tuple[int, int], Callable[..., None]]] = [
    ("openat", (257, 56), _Command.open),
    ("open", (2, 0), lambda command, *rest: command.open(HERE, *rest)),
    ("creat", (85, 0), lambda command, path, mode, *_: command.open(HERE, path, _CREAT, mode)),
    ("truncate", (76, 45), _Command.truncate),
    ("mkdirat", (258, 34), _Command.mkdir),
    ("mkdir", (83, 0), lambda command, *rest: command.mkdir(HERE, *rest)),
    ("mknodat", (259, 33), _Command.mknod),
    ("mknod", (133, 0), lambda command, *rest: command.mknod(HERE, *rest)),
    ("symlinkat", (266, 36), _Command.symlink),
    ("symlink", (88, 0), lambda command, target, path, *_: command.symlink(target, HERE, path)),
    ("linkat", (265, 37), _Command.link),
    ("link", (86, 0), lambda command, old, new, *_: command.link(HERE, old, HERE, new, 0)),
    ("unlinkat", (263, 35), _Command.unlink),
    ("unlink", (87, 0), lambda command, path, *_: command.unlink(HERE, path, 0)),
    ("rmdir", (84, 0), lambda command, path, *_: command.unlink(HERE, path, _REMOVE_FOLDER)),
    ("renameat2", (316, 276), _Command.rename),
    ("renameat", (264, 38), lambda command, *rest: command.rename(*rest[:4], 0)),
    ("rename", (82, 0), lambda command, old, new, *_: command.rename(HERE, old, HERE, new, 0)),
    ("bind", (49, 200), _Command.bind),
    ("prctl", (157, 167), _Command.begin),
    # In another user namespace it could mount, and so give a guarded folder another path.
    ("clone", (56, 220), _Command.refuse),
    ("unshare", (272, 97), _Command.refuse),
    ("setns", (308, 268), _Command.refuse),
    ("seccomp", (317, 277), _Command.refuse),  # if we died, it could answer its own calls
    ("io_uring_setup", (425, 425), _Command.refuse),  # which makes files without system calls
    ("openat2", (437, 437), _Command.refuse),  # programs fall back on openat
]
CALLS = {number: (name, handler) for name, numbers, handler in _TABLE if (number := on_this_machine(numbers))}


@lru_cache(maxsize=1)  # the rights stay until they are changed
def _limit_rights(overrides_modes: bool) -> None:
    """As root, keeps only what the command has, and the right to look into it."""
    header, sets = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), (ctypes.c_uint32 * 6)()
    c_call("capget", header, sets)
    sets[0], sets[3] = sets[1] & (_MAY_TRACE | (_MAY_OVERRIDE if overrides_modes else 0)), 0
    c_call("capset", header, sets)


def main(parent: socket.socket) -> None:
    """Each message from the parent has the terms of a command, and the file on which its calls arrive."""
    commands: dict[int, _Command] = {}
    waiting: list[tuple[_Command, bytes]] = []
    poll, has_parent = select.poll(), True
    poll.register(parent, select.POLLIN)
    while has_parent or commands:  # a command that is being ended may still clear up
        for file, event in poll.poll(5 if waiting else None):
            if file in commands and event & select.POLLIN:
                with suppress(OSError):  # the caller has been interrupted
                    waiting.append((commands[file], fcntl.ioctl(file, _RECEIVE, bytes(80))))
            elif file in commands:
                poll.unregister(file)
                ended = commands.pop(file)
                waiting = [each for each in waiting if each[0] is not ended]
                os.close(file)
            elif message := receive(parent):
                text, [listener] = message
                commands[listener] = _Command(listener, Terms(*json.loads(text)))
                poll.register(listener, select.POLLIN)
                with suppress(OSError):  # since Linux 6.6, the two sides can take turns on one core
                    fcntl.ioctl(listener, _SET_FLAGS, 1)
            else:
                poll.unregister(parent)
                has_parent = False
        waiting = [(command, notice) for command, notice in waiting if not command.serve(notice)]
