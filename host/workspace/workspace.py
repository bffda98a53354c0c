"""The workspace tools as a model sees them. Their docstrings are their descriptions."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.tools import Tools
from retinue.workspace import reading, searching, shell, writing
from retinue.workspace.blocking import stoppable
from retinue.workspace.paths import Bounds
from retinue.workspace.turns import share_of

File = Annotated[str, Meta(description="The file's path, from the workspace's root.")]
Folder = Annotated[str, Meta(description="The folder's path, from the workspace's root.")]
Skip = Annotated[int, Meta(ge=0, description="How many result lines to skip, to get a later page.")]


class Workspace:
    """A provider of file and shell tools. The file tools are confined to `root`; `bash` only starts there.

    `readable` names further folders, which need not exist yet, for `read_file` and `grep`. Outside those,
    no file tool shows or touches an absolute path for which `hidden` is true, or a link to it.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        read_only: bool = False,
        readable: Iterable[str | os.PathLike[str]] = (),
        hidden: Callable[[Path], bool] | None = None,
    ) -> None:
        self.root = Path(os.path.realpath(root))
        if not self.root.is_dir():
            raise ValueError(f"The workspace's root, {os.fspath(root)}, is not a folder.")
        folders = [readable] if isinstance(readable, str | os.PathLike) else readable
        tools = _Tools(Bounds(self.root, tuple(os.path.abspath(folder) for folder in folders), hidden))
        functions: list[Callable[..., Any]] = [tools.read_file, tools.list_files, tools.glob, tools.grep]
        safe = [function.__name__ for function in functions]
        if not read_only:
            functions += [tools.write_file, tools.edit_file, tools.bash]
        self._tools = Tools(*functions, safe_to_repeat=safe)

    async def tools_for_llm(self) -> list[ToolSpec]:
        return await self._tools.tools_for_llm()

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        return await self._tools.execute_tool_calls(calls)


class _Tools:
    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds

    async def read_file(
        self,
        path: File,
        offset: Annotated[int, Meta(ge=0, description="The first line to read, counted from 1.")] = 1,
        limit: Annotated[int, Meta(ge=1, description="The most lines to read.")] = 2000,
        column: Annotated[int, Meta(ge=0, description="Where to start in the first line, from 1.")] = 1,
    ) -> str:
        """Read a text file. Each line comes after its number and a tab, which are not part of the file.

        A long file or line comes in pages, and the result says how to get the next.
        """
        page = partial(reading.read_page, self._bounds, path, max(offset, 1), limit, max(column, 1))
        return await stoppable(page)

    async def list_files(self, path: Folder = ".", offset: Skip = 0) -> str:
        """List what one folder holds. Folders end in a slash. To look deeper, use glob."""
        return await stoppable(lambda _: searching.list_folder(self._bounds, path, offset))

    async def glob(
        self,
        pattern: Annotated[str, Meta(min_length=1, description="Such as **/*.py or src/*.{ts,tsx}.")],
        path: Folder = ".",
        offset: Skip = 0,
    ) -> str:
        """Find files by name. `*` stays within one folder and `**` crosses any number.

        Skips what git ignores, unless the path or the start of the pattern names it.
        """
        return await stoppable(
            partial(searching.find_files, self._bounds, pattern, path, offset, share_of(self))
        )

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
        query = searching.Query(pattern, ignore_case, context, files_only, offset)
        return await stoppable(partial(searching.find_text, self._bounds, query, path, glob, share_of(self)))

    async def write_file(self, path: File, content: str) -> str:
        """Create a file, with any folders it needs, or replace all of one. For a change, use edit_file."""
        return await stoppable(lambda _: writing.write(self._bounds, path, content))

    async def edit_file(
        self,
        path: File,
        old_string: Annotated[str, Meta(description="The exact text to replace, without line numbers.")],
        new_string: str,
        replace_all: bool = False,
    ) -> str:
        """Replace text in a file. old_string must occur exactly once, unless replace_all is set."""
        return await stoppable(
            lambda _: writing.edit(self._bounds, path, old_string, new_string, replace_all)
        )

    async def bash(
        self,
        command: Annotated[str, Meta(min_length=1)],
        timeout: Annotated[float, Meta(gt=0, le=600, description="In seconds.")] = 120,
    ) -> str:
        """Run a command with bash, and get what it printed to stdout and stderr.

        Each call starts afresh in the workspace's root, with no input. Whatever the command leaves running
        in the background is ended when it returns. Of long output you get the start and the end.
        """
        return await stoppable(partial(shell.run_command, str(self._bounds.root), command, timeout))
