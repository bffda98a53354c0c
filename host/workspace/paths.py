"""Which paths the tools may touch."""

import fnmatch
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from retinue.tools import ToolError
from retinue.tools.rules import IN_FORCE
from retinue.workspace import limits, wording
from retinue.workspace.repository import has_credentials

_SNIFFED_BYTES = 8192


def _is_named_by(place: str, path: Path) -> bool:
    """Whether `place` ends in a pattern that fits the file. That opens the file, not its folder."""
    folder, pattern = os.path.split(place)
    return "*" in pattern and str(path.parent) == folder and fnmatch.fnmatchcase(path.name, pattern)


class Bounds(NamedTuple):
    """Checks the tools' paths. `root` has no symlink in it, and nor has any path that is given back."""

    root: Path
    readable: tuple[str, ...]
    hidden: Callable[[Path], bool] | None = None

    def for_reading(self, path: str) -> Path:
        return self._checked(path, reading=True)

    def for_listing(self, path: str) -> Path:
        return self._checked(path, reading=False)

    def for_writing(self, path: str) -> Path:
        real = self.for_listing(path)
        if any(part.casefold() == ".git" for part in real.relative_to(self.root).parts):
            raise wording.refusal(wording.INSIDE_GIT, path)
        return real

    def hides(self, path: Path, *, reading: bool = False) -> bool:
        if any(rules.denies_path(path, self.root) for rules in IN_FORCE.get()):
            return True
        if path.name == "config" and path.parent.name == ".git" and has_credentials(path):
            return True
        return bool(self.hidden and self.hidden(path)) and not (reading and self._opened(path))

    def shows(self, entry: os.DirEntry[str], *, reading: bool = False) -> bool:
        """Whether a listing may have it, or with `reading` a search of text, which asks nobody."""
        guards = IN_FORCE.get()
        if not (guards or self.hidden):
            return True
        paths = [Path(entry), Path(os.path.realpath(entry))] if entry.is_symlink() else [Path(entry)]
        if reading and any(rules.asks_path(path, self.root) for rules in guards for path in paths):
            return False
        return not any(self.hides(path, reading=reading) for path in paths)

    def may_read(self, real: Path) -> bool:
        return real.is_relative_to(self.root) or self._opened(real)

    def shown(self, path: str) -> str:
        return path.removeprefix(os.path.join(self.root, ""))

    def _opened(self, path: Path) -> bool:
        # Resolved at each use, since these folders may not have existed before.
        return any(
            path.is_relative_to(place) or _is_named_by(place, path)
            for folder in self.readable
            for place in (folder, os.path.realpath(folder))
        )

    def _checked(self, path: str, *, reading: bool) -> Path:
        if len(path) > limits.PATH_CHARACTERS or "\0" in path:
            raise ToolError(wording.BAD_PATH)
        real = Path(os.path.realpath(self.root / path))
        is_inside = self.may_read(real) if reading else real.is_relative_to(self.root)
        # At a symlink loop realpath gives up, and may hand back the rest of the path unresolved.
        if not is_inside or os.path.realpath(real) != str(real):
            raise wording.refusal(wording.OUTSIDE, path, wording.named(str(self.root)))
        if any(
            self.hides(each, reading=reading) for each in {Path(os.path.normpath(self.root / path)), real}
        ):
            raise wording.refusal(wording.HIDDEN, path)
        return real


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns the system's refusal into an error result about the path as the model wrote it."""
    try:
        yield
    except OSError as error:
        raise wording.refusal(wording.SYSTEM_REFUSED, path, error.strerror or error) from error


def require_regular(status: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise wording.refusal(wording.IS_FOLDER, path)
    if not stat.S_ISREG(status.st_mode):
        raise wording.refusal(wording.NOT_REGULAR, path)


@contextmanager
def open_text_file(real: Path, path: str) -> Iterator[BinaryIO]:
    with open_file(real, path) as file:
        if b"\0" in file.read(_SNIFFED_BYTES):
            raise wording.refusal(wording.BINARY, path)
        file.seek(0)
        yield file


def open_file(real: Path, path: str) -> BinaryIO:
    """Opens a regular file for reading, and refuses anything else. It cannot block on a pipe."""
    require_regular(real.stat(), path)
    return open(os.open(real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
