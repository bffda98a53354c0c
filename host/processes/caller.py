"""A process that seccomp has stopped at a system call: its memory, its view of the files, and our answer."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
from typing import NamedTuple

from retinue.processes.terms import is_within

HERE = -100  # AT_FDCWD
_SEND, _IS_WAITING, _SEND_FILE = 0xC0182101, 0x40082102, 0x40182103
_MOST_LINKS, _LONGEST_PATH = 40, 4096

_libc = ctypes.CDLL(None, use_errno=True)


def c_call(function: str, *arguments: object) -> int:
    wide = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(getattr(_libc, function)(*wide))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Place(NamedTuple):
    """A name in a folder that is held open. `mode` is zero if nothing is there.

    A file that was reached by its descriptor has no folder but `HERE`, and a name in our own /proc.
    """

    folder: int
    name: bytes
    path: str
    mode: int


class Caller:
    """One stopped process. The files that are opened for it stay open until `close`."""

    def __init__(self, listener: int, id: int, pid: int) -> None:
        self._listener, self._id, self.pid = listener, id, pid
        self._held: list[int] = []
        self._links = 0

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())

    def answer(self, error: int = 0, result: int = 0) -> None:
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, result, -error, 0))

    def hand_over(self, file: int, flags: int) -> None:
        """Makes the open file the call's result. Ours is closed first, or it could not be run at once."""
        request = bytearray(struct.pack("QIIII", self._id, 0, file, 0, flags & os.O_CLOEXEC))
        number = fcntl.ioctl(self._listener, _SEND_FILE, request)
        self.close()
        self.answer(result=number)

    def go_on(self) -> None:
        """Lets the kernel carry out the call."""
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, 0, 1))

    def hold(self, name: str | bytes, flags: int, folder: int = HERE, mode: int = 0) -> int:
        self._held.append(os.open(name, flags, mode, dir_fd=folder))
        return self._held[-1]

    def read(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        ours, theirs = struct.pack("PN", ctypes.addressof(data), size), struct.pack("qN", address, size)
        size = c_call("process_vm_readv", self.pid, ours, 1, theirs, 1, 0)
        return data.raw[:size]

    def text(self, address: int) -> str:
        text, end, _ = self.read(address, _LONGEST_PATH).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "no end")
        return os.fsdecode(text)

    def take_umask(self) -> None:
        os.umask(int(self._status("Umask")[0], 8))

    def terminal(self) -> Place:
        """Finds the device that /dev/tty stands for."""
        if not (device := int(self._about("stat").rpartition(")")[2].split()[4])):
            raise OSError(errno.ENXIO, "no terminal")
        return self.find(HERE, f"/dev/pts/{os.minor(device)}")

    def find(self, at: int, path: str, follows: bool = False) -> Place:
        """Resolves a path name by name, since the kernel would start a link's target at our own root."""
        at = ctypes.c_int(at).value
        start = "root" if path.startswith("/") else "cwd" if at == HERE else f"fd/{at}"
        folder = self.hold(f"/proc/{self.pid}/{start}", os.O_PATH)
        # If the caller has ended, its id may be another process's by now.
        fcntl.ioctl(self._listener, _IS_WAITING, struct.pack("Q", self._id))
        return self._walk(folder, path, follows)

    def _walk(self, folder: int, path: str, follows: bool) -> Place:
        *parents, name = [part for part in path.split("/") if part] or ["." if path else ""]
        for part in parents:
            folder = self._enter(folder, part)
        try:
            mode = os.lstat(name, dir_fd=folder).st_mode
        except FileNotFoundError:
            mode = 0
        if follows and stat.S_ISLNK(mode):
            return self._follow(folder, name)
        ending = "/" if path.endswith("/") and not follows else ""
        whole = os.path.normpath(os.path.join(_path_of(folder), name))
        return Place(folder, os.fsencode(name + ending), whole, mode)

    def _enter(self, folder: int, name: str) -> int:
        if name == ".." and _path_of(folder) == "/":
            return folder
        try:
            return self.hold(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, folder)
        except NotADirectoryError:
            if not stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
                raise
        place = self._follow(folder, name)
        return self.hold(place.name, os.O_PATH | os.O_DIRECTORY, place.folder)

    def _follow(self, folder: int, name: str) -> Place:
        self._links += 1
        if self._links > _MOST_LINKS:
            raise OSError(errno.ELOOP, "too many links")
        root = self.hold(f"/proc/{self.pid}/root", os.O_PATH)
        if not is_within(_path_of(folder), "/proc"):
            target = os.readlink(name, dir_fd=folder)
            return self._walk(root if target.startswith("/") else folder, target, follows=True)
        if name in ("self", "thread-self"):
            return self._walk(folder, self._status("NStgid")[1], follows=True)
        # The other links in /proc lead to open files, which may have no path.
        file = self.hold(name, os.O_PATH, folder)
        ours = f"/proc/self/fd/{file}"
        return Place(HERE, ours.encode(), os.readlink(ours), os.fstat(file).st_mode)

    def _about(self, subject: str) -> str:
        return os.read(self.hold(f"/proc/{self.pid}/{subject}", os.O_RDONLY), 2**16).decode("latin-1")

    def _status(self, key: str) -> list[str]:
        return self._about("status").partition(f"\n{key}:")[2].partition("\n")[0].split()


def _path_of(file: int) -> str:
    """Gives an open file's path, as it is in the sandbox."""
    return os.readlink(f"/proc/self/fd/{file}")
