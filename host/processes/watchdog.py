"""A program that ends what its parent had started, once the parent has gone. It is for Linux.

Each message lists all the ties, as `TIE=SESSION`. The processes of a tie have the environment variable `TIE`,
or are in `SESSION`, or in a session that one of them leads.
"""

import os
import signal
import socket
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from retinue.processes.helper import receive

GRACE_SECONDS = 1.0


def end(find_alive: Callable[[], set[int]]) -> None:
    """Ends processes, and groups by negative ids. SIGTERM comes first, so git can remove its locks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        signalled: set[int] = set()
        deadline, pause = time.monotonic() + GRACE_SECONDS, 0.0005
        while time.monotonic() < deadline:
            if not (alive := find_alive()):
                return
            for id in alive - signalled:
                with suppress(OSError):
                    os.kill(id, number)
            signalled |= alive
            time.sleep(pause := min(2 * pause, 0.02))


def groups_in(sessions: Collection[int]) -> set[int]:
    """Gives the negated ids of these sessions' groups. Zombies do not count: in a container they linger."""
    members = (pid for pid, session in _processes() if session in sessions)
    facts = (_read(pid, "stat").rpartition(b")")[2].split() for pid in members)
    return {-int(each[2]) for each in facts if each and each[0] != b"Z" and int(each[2]) > 1}


def _processes() -> Iterator[tuple[int, int]]:
    """Lists each process's id and session."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            yield pid, os.getsid(pid)
        except OSError:  # it has ended
            continue


def _read(pid: int, name: str) -> bytes:
    with (
        suppress(FileNotFoundError, ProcessLookupError, PermissionError),
        open(f"/proc/{pid}/{name}", "rb") as file,
    ):
        return file.read()
    return b""  # it has ended, or is another user's


def _tied(ties: set[bytes], sessions: set[int]) -> set[int]:
    marked = {
        pid: session
        for pid, session in _processes()
        if any(entry.partition(b"=")[0] in ties for entry in _read(pid, "environ").split(b"\0"))
    }
    sessions |= {pid for pid, session in marked.items() if session == pid}
    return {pid for pid, session in marked.items() if session not in sessions} | groups_in(sessions)


def main(parent: socket.socket) -> None:
    latest = b""
    while message := receive(parent):
        latest = message[0]
    if ties := dict(each.split(b"=") for each in latest.split()):
        sessions = {int(session) for session in ties.values() if session}
        end(lambda: _tied(set(ties), sessions))
