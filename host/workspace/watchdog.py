"""A program that ends what its parent had started, once the parent has gone. It is for Linux.

Each line of its input is `+TIE`, `+TIE SESSION` or `-TIE`, and the input closes when the parent dies. The
processes of a tie have the environment variable `TIE`, or are in `SESSION`, or in a session that one leads.
It runs without site-packages, to start quickly and stay small.
"""

import contextlib
import os
import signal
import sys
import time

_GRACE_SECONDS = 1.0


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:  # it has ended, or is another user's
        return b""


def _alive(ties: set[bytes], sessions: set[int]) -> set[int]:
    marked, session_of = set(), {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        fields = _read(pid, "stat").rpartition(b")")[2].split()
        if fields and fields[0] != b"Z":
            session_of[pid] = int(fields[3])
            if any(entry.partition(b"=")[0] in ties for entry in _read(pid, "environ").split(b"\0")):
                marked.add(pid)
    sessions |= {pid for pid in marked if session_of[pid] == pid}
    return marked | {pid for pid, session in session_of.items() if session in sessions}


def _end(ties: set[bytes], sessions: set[int]) -> None:
    """SIGTERM comes first so that programs such as git can remove their lock files."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        signalled: set[int] = set()
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            if not (alive := _alive(ties, sessions)):
                return
            for pid in alive - signalled:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            signalled |= alive
            time.sleep(0.02)


def main() -> None:
    if os.fork():  # so that the parent has no child to wait for
        os._exit(0)
    ties: dict[bytes, list[int]] = {}
    for line in sys.stdin.buffer:
        tie, *sessions = line[1:].split()
        if line.startswith(b"+"):
            ties[tie] = [int(session) for session in sessions]
        else:
            ties.pop(tie, None)
    if ties:
        _end(set(ties), {session for sessions in ties.values() for session in sessions})


if __name__ == "__main__":
    main()
