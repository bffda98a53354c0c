"""The workspace tools as a model sees them. Their docstrings are their descriptions."""

import os
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from pathlib import Path
from threading import Event
from typing import Annotated, Any, TypeVar

from msgspec import UNSET, Meta, UnsetType

from retinue.processes.blocking import stoppable
from retinue.protocol import Attachment
from retinue.protocol.records import FileSeen
from retinue.runs.calls import current_order
from retinue.runs.core import current_core
from retinue.tools import Tools
from retinue.tools.sandbox import Sandbox, Shell
from retinue.workspace import reading, searching, shell, writing
from retinue.workspace.credentials import hiding_credentials
from retinue.workspace.paths import Bounds
from retinue.workspace.private import with_companions
from retinue.workspace.repository import run_by_git

T = TypeVar("T")
File = Annotated[str, Meta(description="The file's path, from the workspace's root.")]
Folder = Annotated[str, Meta(description="The folder's path, from the workspace's root.")]
Skip = Annotated[int, Meta(ge=0, description="How many result lines to skip, to get a later page.")]


class Workspace(Tools):
    """Provides file and shell tools. The file tools are confined to `root`, and `bash` to a sandbox.

    `readable` names further folders, which need not exist yet, for `read_file` and `grep`. Outside those,
    no file tool shows or touches an absolute path for which `hidden` is true, or a link to it.
    `pass_env` names the variables that commands get although they look like secrets.
    """

    _keyless = True

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        read_only: bool = False,
        readable: Iterable[str | os.PathLike[str]] = (),
        hidden: Callable[[Path], bool] | None = None,
        sandbox: Sandbox | Shell | bool = True,
        pass_env: Iterable[str] = (),
    ) -> None:
        self.root = Path(os.path.realpath(root))
        if not self.root.is_dir():
            raise ValueError(f"The workspace's root, {os.fspath(root)}, is not a folder.")
        folders = [readable] if isinstance(readable, str | os.PathLike) else readable
        if not isinstance(sandbox, Shell):
            sandbox = protecting(Shell.given(sandbox, pass_env), self.root)
        self.shell = sandbox
        if not sandbox.waived:
            hidden = hiding_credentials(hidden, str(self.root))
        tools = _Tools(
            Bounds(self.root, tuple(os.path.abspath(folder) for folder in folders), hidden), sandbox
        )
        functions: list[Callable[..., Any]] = [tools.read_file, tools.list_files, tools.glob, tools.grep]
        safe = [function.__name__ for function in functions]
        if not read_only:
            functions += [tools.write_file, tools.edit_file, tools.bash]
        super().__init__(*functions, safe_to_repeat=safe)


def protecting(terms: Shell, root: Path, scripts: Iterable[Path] = ()) -> Shell:
    """Adds `scripts` and the repository's hooks to what is protected, both here and in a worktree's copy."""
    paths = [*map(str, scripts), *run_by_git(root)]
    copies = (os.path.relpath(path, root) for path in paths if Path(path).is_relative_to(root))
    return terms._replace(protected=tuple(each for each in (*paths, *copies) if each not in (str(root), ".")))


def _is_for_code() -> bool:
    return current_order() is not None


class _Tools:
    def __init__(self, bounds: Bounds, terms: Shell) -> None:
        self._bounds, self._terms = bounds, terms
        self._seen_outside_runs: dict[str, str] = {}

    async def _seeing(self, work: Callable[[MutableMapping[str, str], Event], T]) -> T:
        """Keeps what the agent has seen in its transcript, since a write may be approved after a restart."""
        if (run := current_core()) is None:
            return await stoppable(partial(work, self._seen_outside_runs))
        known, news = run.transcript.history.seen, dict[str, str]()
        try:
            return await stoppable(partial(work, ChainMap(news, known)))
        finally:
            for path, digest in news.items() - known.items():
                run.record(FileSeen(path=path, digest=digest))

    def _search(self, offset: int) -> searching.Search:
        run = current_core()
        return searching.Search(self._bounds, [*run.lineage()][-1] if run else self, offset, _is_for_code())

    async def read_file(
        self,
        path: File,
        offset: Annotated[int, Meta(ge=0, description="The first line to read, counted from 1.")] = 1,
        limit: Annotated[int, Meta(ge=1, description="The most lines to read.")] | UnsetType = UNSET,
        column: Annotated[int, Meta(ge=0, description="Where to start in the first line, from 1.")] = 1,
    ) -> str | Attachment:
        """Read a text file, an image or a PDF.

        Each line comes after its number and a tab, which are not part of the file.
        A long file or line comes in pages, and the result says how to get the next.
        """
        span = reading.Span(max(offset, 1), max(column, 1), limit or None, _is_for_code())
        return await self._seeing(partial(reading.read, self._bounds, path, span))

    async def list_files(self, path: Folder = ".", offset: Skip = 0) -> str:
        """List what one folder holds. Folders end in a slash. To look deeper, use glob."""
        return await stoppable(partial(self._search(offset).list_folder, path))

    async def glob(
        self,
        pattern: Annotated[str, Meta(min_length=1, description="Such as **/*.py or src/*.{ts,tsx}.")],
        path: Folder = ".",
        offset: Skip = 0,
    ) -> str:
        """Find files by name. `*` stays within one folder and `**` crosses any number.

        Skips what git ignores, unless the path or the start of the pattern names it.
        """
        return await stoppable(partial(self._search(offset).find_files, pattern, path))

    async def grep(
        self,
        pattern: Annotated[str, Meta(description="A Python regular expression, matched line by line.")],
        path: Annotated[str, Meta(description="The file or folder to search.")] = ".",
        glob: Annotated[str, Meta(description="Search only these files, such as *.py or src/**/*.ts.")] = "",
        ignore_case: bool = False,
        context: Annotated[int, Meta(ge=0, le=100, description="Lines to show around each match.")] = 0,
        files_only: Annotated[bool, Meta(description="Give only the names of the files.")] = False,
        offset: Skip = 0,
    ) -> str:
        """Search the text of files. Each match comes as path:line:text.

        Skips binary files, and what git ignores unless the path names it.
        """
        query = searching.Query(pattern, ignore_case, context, files_only)
        return await stoppable(partial(self._search(offset).find_text, query, path, glob))

    async def write_file(self, path: File, content: str) -> str:
        """Create a file, with its folders, or replace one that you have read. For a change, use edit_file."""
        return await self._seeing(lambda seen, _: writing.write(self._bounds, path, content, seen))

    async def edit_file(
        self,
        path: File,
        old_string: Annotated[str, Meta(description="The exact text to replace, without line numbers.")],
        new_string: str,
        replace_all: bool = False,
    ) -> str:
        """Replace text in a file. old_string must occur exactly once, unless replace_all is set."""
        return await self._seeing(
            lambda seen, _: writing.edit(self._bounds, path, old_string, new_string, replace_all, seen)
        )

    async def bash(
        self,
        command: Annotated[str, Meta(min_length=1)],
        timeout: Annotated[float, Meta(gt=0, le=600, description="In seconds.")] = 120,
        outside_sandbox: Annotated[
            bool, Meta(description="Ask the user to run it unconfined. Only if the sandbox has stopped it.")
        ] = False,
    ) -> str:
        """Run a command with bash, and get what it printed to stdout and stderr.

        Each call starts afresh in the workspace's root, with no input. Whatever the command leaves running
        in the background is ended when it returns. Of long output you get the start and the end.
        A sandbox usually keeps it from the network and from writing elsewhere, and empties /tmp each time.
        """
        run = current_core()
        transcripts = filter(None, (each.transcript.path for each in run.lineage())) if run else ()
        terms = self._terms._replace(hidden=(*self._terms.hidden, *with_companions(transcripts)))
        asked = shell.Command(command, timeout, outside_sandbox, _is_for_code())
        return await stoppable(partial(shell.run_command, self._bounds, terms, asked))
