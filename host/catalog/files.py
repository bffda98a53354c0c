"""Reading files and folders that may be anything: huge, endless, circular or not text."""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from retinue.system.shortage import raise_if_shortage

MAX_FILE_BYTES = 1024 * 1024
MAX_FOLDER_DEPTH = 32
MAX_FOLDER_ENTRIES = 100_000

StrPath = str | os.PathLike[str]
OnProblem = Callable[[Path, str], None]
MayRead = Callable[[Path], bool]


class CatalogError(ValueError):
    """An agent file, a skill or project memory cannot be used. The message says why."""


def read_text(path: Path) -> str:
    try:
        # Asked before opening, because opening a FIFO waits for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise CatalogError("not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CatalogError(_reason(error)) from error
    if len(data) > MAX_FILE_BYTES:
        raise CatalogError("larger than the limit of 1 MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise CatalogError(f"not UTF-8 (at byte {error.start}); save it as UTF-8") from error


def read_named(path: Path) -> str:
    """Reads like `read_text`, but puts the file's name in the error."""
    try:
        return read_text(path)
    except CatalogError as error:
        raise CatalogError(f"{printable_path(path)}: {error}") from error


def absolute(path: StrPath) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def entry_named(folder: Path, name: str) -> Path | None:
    """Finds `name` in `folder`, in that letter case or else in any. It never gives a path outside it."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise CatalogError(f"{folder}: {_reason(error)}") from error
    if name in names:
        return folder / name
    return next((folder / other for other in sorted(names) if other.lower() == name.lower()), None)


def markdown_files(root: Path, on_problem: OnProblem) -> Iterator[Path]:
    """Lists a folder's own `*.md` in order, then its sub-folders'. If `root` is a file, it gives that."""
    try:
        if not stat.S_ISDIR(root.stat().st_mode):
            yield root
            return
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        on_problem(root, _reason(error))
        return

    seen: set[Path] = set()
    entries_left = MAX_FOLDER_ENTRIES
    pending: list[tuple[Path, tuple[Path, ...]]] = [(root, ())]
    while pending:
        folder, above = pending.pop()
        real = real_path(folder)
        if any(ancestor.is_relative_to(real) for ancestor in above):
            on_problem(folder, "symlink loop: it leads back to a folder that holds it")
        elif len(above) > MAX_FOLDER_DEPTH:
            on_problem(folder, f"folders are nested deeper than the limit of {MAX_FOLDER_DEPTH}")
        elif real not in seen:
            seen.add(real)
            files, folders, count = list_folder(folder, on_problem)
            entries_left -= count
            if entries_left < 0:
                on_problem(root, f"holds more than {MAX_FOLDER_ENTRIES:,} entries; the rest were not read")
                return
            yield from files
            pending.extend((child, (*above, real)) for child in reversed(folders))


def list_folder(folder: Path, on_problem: OnProblem) -> tuple[list[Path], list[Path], int]:
    """Gives its Markdown files, its folders, and how many entries it has."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted((e for e in listing if not e.name.startswith(".")), key=lambda e: e.name)
    except OSError as error:
        on_problem(folder, _reason(error))
        return [], [], 0
    files, folders = [], []
    for entry in entries:
        try:
            if entry.is_dir():
                folders.append(folder / entry.name)
            elif entry.name.lower().endswith(".md"):
                files.append(folder / entry.name)
        except OSError as error:
            on_problem(folder / entry.name, _reason(error))
    return files, folders, len(entries)


def _reason(error: OSError) -> str:
    raise_if_shortage(error)  # the file is not at fault, so it must not be left out
    return "symlink loop" if error.errno == errno.ELOOP else f"cannot be read: {error.strerror or error}"


def printable_path(path: Path | str) -> str:
    """Makes text of a path, whose name may hold bytes that JSON and terminals refuse."""
    return os.fsencode(path).decode(errors="replace")
