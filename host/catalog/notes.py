"""The standing instructions of a user and a project: note files, rules, and what they import."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from retinue.catalog import frontmatter
from retinue.catalog.files import (
    MAX_FILE_BYTES,
    CatalogError,
    MayRead,
    StrPath,
    absolute,
    entry_named,
    markdown_files,
    printable_path,
    read_text,
    real_path,
)
from retinue.catalog.places import claude_folder, project_folders
from retinue.protocol import ToolCall
from retinue.protocol.chat import arguments_of
from retinue.tools.rules_syntax import EDITING

MAX_IMPORT_HOPS = 5
MAX_FILES = 1_000
MAX_CHARACTERS = 2 * MAX_FILE_BYTES

_FENCE = re.compile(r"[ \t]*+(`{3,}+(?!.*`)|~{3,}+)")
_CODE_OR_IMPORT = re.compile(r"``.*?``|`[^`]*+`|(?<![^\s(*])@((?:\\ |[^\s`\0]){1,1024})")


class Notes(NamedTuple):
    """Each of `problems` names a file that is left out, and why."""

    text: str
    problems: tuple[str, ...]


def read_notes(root: StrPath, may_read: MayRead = lambda _: True) -> Notes:
    """Reads the user's notes, then the project's from the top of its repository down to `root`.

    `may_read` is asked about each file's real path, so that no import gets round a rule against reading it.
    """
    folders = project_folders(real_path(absolute(root)))
    reader, user = _Reader(may_read), claude_folder()
    reader.note(user, "CLAUDE.md", None)
    reader.rules(user / "rules", None)
    top = folders[-1]
    for folder in reversed(folders):
        reader.folder(folder, top)
    return Notes("\n\n".join(reader.texts), tuple(reader.problems))


def notes_below(root: Path, call: ToolCall, may_read: MayRead) -> Iterator[str]:
    """Reads the notes of each folder from `root` down to the file that a call reads or edits."""
    path = arguments_of(call).get("path") if call.name in ("read_file", *EDITING) else None
    if not isinstance(path, str):
        return
    try:
        root = real_path(root)
        file = real_path(root / path)
    except ValueError:  # the tool has refused it
        return
    for folder in reversed(file.parents):
        if root in folder.parents and os.path.isdir(folder):
            reader = _Reader(may_read)
            reader.folder(folder, project_folders(root)[-1])
            for problem in reader.problems:
                logger.warning("{}", problem)
            if reader.texts:
                place = printable_path(folder.relative_to(root))
                heading = f"The project has these further instructions for files under {place}/:"
                yield "\n\n".join([heading, *reader.texts])


class _Reader:
    """Gathers notes. In each method, a file must not lead out of `top`, which is None for the user's own."""

    def __init__(self, may_read: MayRead) -> None:
        self.texts: dict[str, None] = {}
        self.problems: dict[str, None] = {}
        self._may_read = may_read
        self._seen: set[Path] = set()
        self._characters = 0

    def folder(self, folder: Path, top: Path) -> None:
        self.note(folder, "AGENTS.md", top)
        self.note(folder, "CLAUDE.md", top)
        self.note(folder / ".claude", "CLAUDE.md", top)
        self.rules(folder / ".claude/rules", top)
        self.note(folder, "CLAUDE.local.md", top)

    def note(self, folder: Path, name: str, top: Path | None) -> None:
        try:
            if file := entry_named(folder, name):
                self._add(file, top)
        except CatalogError as error:
            self.problems[str(error)] = None

    def rules(self, folder: Path, top: Path | None) -> None:
        if os.path.lexists(folder) and self._admits(folder, real_path(folder), top):
            for file in markdown_files(folder, self._complain):
                self._add(file, top, is_rule=True)

    def _add(self, file: Path, top: Path | None, *, hops: int = 0, is_rule: bool = False) -> None:
        real = real_path(file)
        if real in self._seen or not self._admits(file, real, top):
            return
        try:
            text = self._read(real, hops)
            fields, text = frontmatter.read_optional(text) if is_rule else (None, text.strip())
        except CatalogError as error:
            self._complain(file, str(error))
            return
        if not text:
            return
        heading = ""
        if hops:
            shown = file.relative_to(top) if top and file.is_relative_to(top) else file
            heading = f"The text of {printable_path(shown)}:\n\n"
        elif fields and (paths := fields.all("paths")):
            patterns = paths[0] if isinstance(paths[0], str) else ", ".join(map(str, paths[0]))
            heading = f"The next rule holds only for files that match {patterns}:\n\n"
        self.texts[heading + text] = None
        for written in dict.fromkeys(_imports(text)):
            # What names no file is a mention, a decorator or a package.
            named = (real.parent / os.path.expanduser(path) for path in (written, written.rstrip(".,;:!?)*")))
            if imported := next(filter(os.path.isfile, named), None):
                self._add(imported, top, hops=hops + 1)

    def _read(self, real: Path, hops: int) -> str:
        if hops > MAX_IMPORT_HOPS:
            raise CatalogError(f"imports are nested deeper than the limit of {MAX_IMPORT_HOPS}")
        self._seen.add(real)
        if len(self._seen) > MAX_FILES:
            raise CatalogError(f"the notes have more than the limit of {MAX_FILES:,} files")
        if self._characters <= MAX_CHARACTERS:
            text = read_text(real)
            self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise CatalogError("the notes are larger than the limit of 2 MiB")
        return text

    def _admits(self, path: Path, real: Path, top: Path | None) -> bool:
        # A checkout's git folder is not the project's own text, and in CI it holds a token.
        if top and (not real.is_relative_to(top) or ".git" in map(str.lower, real.relative_to(top).parts)):
            self._complain(path, "it leads outside the project")
        elif not self._may_read(real):
            self._complain(path, "a rule denies reading it")
        else:
            return True
        return False

    def _complain(self, path: Path, reason: str) -> None:
        self.problems[f"{printable_path(path)}: {reason}"] = None


def _imports(text: str) -> Iterator[str]:
    """Finds each `@path` that is not in code."""
    fence = ""
    for line in text.split("\n"):
        mark = _FENCE.match(line)
        if mark and mark[1].startswith(fence):
            fence = "" if fence else mark[1]
        elif not fence and "@" in line:
            yield from (path.replace("\\ ", " ") for path in _CODE_OR_IMPORT.findall(line) if path)
