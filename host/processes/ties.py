"""Processes that end with this one, on Linux, even when it is killed.

The kernel's own parent-death signal would reach no grandchild, so one watchdog process does it.
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from loguru import logger

from retinue.processes import watchdog
from retinue.processes.helper import Helper

_WATCHDOG = Helper(watchdog.__name__)
_SESSIONS: dict[str, str] = {}  # by the name of each tie
os.register_at_fork(after_in_child=_SESSIONS.clear)


class Tie:
    """A process started with `environment` among its variables is tied, and so are its descendants."""

    def __init__(self) -> None:
        self.name = f"RETINUE_TIE_{secrets.token_hex(8)}"
        self.environment = {self.name: "1"}

    def include_session(self, leader: int) -> None:
        """Ties a process that may clear its own environment."""
        _SESSIONS[self.name] = str(leader)
        _tell_watchdog()


@contextmanager
def ends_with_us() -> Iterator[Tie]:
    """If this process dies inside the block, the tied processes are ended. Leaving it ends nothing."""
    tie = Tie()
    _SESSIONS[tie.name] = ""
    _tell_watchdog()
    try:
        yield tie
    finally:
        if _SESSIONS.pop(tie.name, None) is not None:
            _tell_watchdog()


def _tell_watchdog() -> None:
    if sys.platform == "linux":
        try:
            _WATCHDOG.send(lambda: " ".join(map("=".join, _SESSIONS.copy().items())))
        except (OSError, subprocess.SubprocessError) as error:
            logger.warning("Commands would outlive this process if it were killed: {}", error)
