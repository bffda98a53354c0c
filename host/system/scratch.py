"""Temporary folders that last as long as their owner."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from retinue.system.world import this_process


def scratch_folder(owner: object) -> tuple[Path, Callable[[], object]]:
    """Gives a new folder and a call that removes it early. A forked child leaves its parent's alone."""
    folder = Path(tempfile.mkdtemp(prefix="retinue-"))
    return folder, weakref.finalize(owner, _remove, folder, this_process())


def _remove(folder: Path, process: int) -> None:
    if process == this_process():
        shutil.rmtree(folder, ignore_errors=True)
