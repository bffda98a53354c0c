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
    """A last part with a `*` opens the files that it matches, and not their folder."""
    folder, pattern = os.path.split(place)
    return "*" in pattern and str(path.parent) == folder and fnmatch.fnmatchcase(path.name, pattern)


class Bounds(NamedTuple):
    """`root` has no symlink in it. Every path given back is resolved in the same way."""

    root: Path
    readable: tuple[str, ...]
    hidden: Callable[[Path], bool] | None = None

    def for_reading(self, path: str) -> Path:
        real = self._resolve(path)
        if not self.may_read(real):
            raise ToolError(wording.outside(path, str(self.root)))
        self._refuse_hidden(path, real, reading=True)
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

    def for_listing(self, path: str) -> Path:
        real = self._resolve(path)
        if not real.is_relative_to(self.root):
            raise ToolError(wording.outside(path, str(self.root)))
        self._refuse_hidden(path, real, reading=False)
        return real

    def for_writing(self, path: str) -> Path:
        real = self.for_listing(path)
        if any(part.casefold() == ".git" for part in real.relative_to(self.root).parts):
            raise ToolError(wording.inside_git(path))
        return real

    def shown(self, path: str) -> str:
        return path.removeprefix(os.path.join(self.root, ""))

    def _opened(self, path: Path) -> bool:
        # Resolved at each use, since these folders may not have existed before.
        return any(
            path.is_relative_to(place) or _is_named_by(place, path)
            for folder in self.readable
            for place in (folder, os.path.realpath(folder))
        )

    def _refuse_hidden(self, path: str, real: Path, *, reading: bool) -> None:
        named = Path(os.path.normpath(self.root / path))
        if any(self.hides(each, reading=reading) for each in {named, real}):
            raise ToolError(wording.hidden(path))

    def _resolve(self, path: str) -> Path:
        if len(path) > limits.PATH_CHARACTERS or "\0" in path:
            raise ToolError(wording.BAD_PATH)
        real = os.path.realpath(self.root / path)
        # At a symlink loop realpath gives up, and may hand back the rest of the path unresolved.
        if os.path.realpath(real) != real:
            raise ToolError(wording.outside(path, str(self.root)))
        return Path(real)


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns the system's refusal into an error result about the path as the model wrote it."""
    try:
        yield
    except OSError as error:
        raise ToolError(wording.os_refusal(path, error)) from error


def require_regular(status: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(wording.is_folder(path))
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(wording.not_regular(path))


@contextmanager
def open_text_file(real: Path, path: str) -> Iterator[BinaryIO]:
    with open_file(real, path) as file:
        if b"\0" in file.read(_SNIFFED_BYTES):
            raise ToolError(wording.binary(path))
        file.seek(0)
        yield file


def open_file(real: Path, path: str) -> BinaryIO:
    """Refuses whatever is not a regular file, and cannot block on a pipe."""
    require_regular(real.stat(), path)
    return open(os.open(real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
