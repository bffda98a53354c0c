"""Processes that end with this one, on Linux, even when it is killed.

The kernel's own parent-death signal would reach no grandchild, so one watchdog process does it.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator

from loguru import logger

from retinue.workspace import watchdog


class _Watchdog:
    """It is started on first use, and again if someone has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pipe: int | None = None
        self._ties: dict[str, str] = {}

    def add(self, tie: str, session: int | None = None) -> None:
        with self._lock:
            self._ties[tie] = f"+{tie} {session or ''}\n"
            self._tell(self._ties[tie])

    def remove(self, tie: str) -> None:
        with self._lock:
            if self._ties.pop(tie, None):
                self._tell(f"-{tie}\n")

    def _tell(self, line: str) -> None:
        if sys.platform != "linux":
            return
        if self._pipe is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._pipe, line.encode())
                return
            self._hang_up()
        if self._ties:
            try:
                self._start()
            except (OSError, subprocess.SubprocessError) as error:
                self._hang_up()
                logger.warning("Commands would outlive this process if it were killed: {}", error)

    def _start(self) -> None:
        its_end, self._pipe = os.pipe()
        try:
            subprocess.run(
                [sys.executable, "-I", "-S", watchdog.__file__],
                stdin=its_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
                check=True,
                timeout=10,
            )
        finally:
            os.close(its_end)
        for line in self._ties.values():
            os.write(self._pipe, line.encode())

    def _hang_up(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            os.close(pipe)

    def forget_parent(self) -> None:
        """A forked child that kept the pipe would hide its parent's death."""
        self._hang_up()
        self._lock, self._ties = threading.Lock(), {}


_WATCHDOG = _Watchdog()
os.register_at_fork(after_in_child=_WATCHDOG.forget_parent)


class Tie:
    """A process started with `environment` among its variables is tied, and so are its descendants."""

    def __init__(self) -> None:
        self.name = f"RETINUE_TIE_{secrets.token_hex(8)}"
        self.environment = {self.name: "1"}

    def include_session(self, leader: int) -> None:
        """For a process that may clear its own environment."""
        _WATCHDOG.add(self.name, leader)


@contextlib.contextmanager
def ends_with_us() -> Iterator[Tie]:
    """If this process dies inside the block, the tied processes are ended. Leaving it ends nothing."""
    tie = Tie()
    _WATCHDOG.add(tie.name)
    try:
        yield tie
    finally:
        _WATCHDOG.remove(tie.name)
