"""Temporary folders that last as long as their owner."""

import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from retinue.system.world import this_process


def scratch_folder(owner: object, *, lasting: bool = False) -> tuple[Path, Callable[[], object]]:
    """Gives a new folder and a call that removes it early. A forked child leaves its parent's alone.

    A `lasting` one is locked, since systemd clears other temporary folders of files that are ten days old.
    """
    folder = Path(tempfile.mkdtemp(prefix="retinue-"))
    if (lock := os.open(folder, os.O_RDONLY) if lasting else None) is not None:
        fcntl.flock(lock, fcntl.LOCK_SH)
    return folder, weakref.finalize(owner, _remove, folder, lock, this_process())


def _remove(folder: Path, lock: int | None, process: int) -> None:
    if process == this_process():
        shutil.rmtree(folder, ignore_errors=True)
        if lock is not None:
            os.close(lock)
