"""What the workspace tools say to a model. Their descriptions are the docstrings in workspace.py."""

from retinue.protocol.text import excerpt, one_line
from retinue.tools.wording import NO_SANDBOX
from retinue.workspace import limits

EMPTY_FILE = "[The file is empty.]"
EMPTY_FOLDER = "[The folder is empty.]"
NO_FILES = "[No files match. What git ignores is skipped unless the path names it.]"
NO_MATCHES = "[No matches. Binary files are skipped, and so is what git ignores unless the path names it.]"
NO_OUTPUT = "[No output.]"
BAD_PATH = f"A path has at most {limits.PATH_CHARACTERS} characters, and no NUL."
GLOB_TOO_LARGE = (
    f"A glob has at most {limits.GLOB_CHARACTERS} characters and {limits.GLOB_ALTERNATIVES} alternatives."
)
EMPTY_OLD_STRING = "old_string is empty. Give the text to replace, or use write_file for a new file."
SAME_STRINGS = "old_string and new_string are the same, so there is nothing to change."
SEARCH_TIMED_OUT = (
    "[The search ran out of time, so this is incomplete. Give a narrower path or a simpler pattern.]"
)
READ_TIMED_OUT = "The file is too large to reach that place in time. Use another tool to cut it down."
STAND_IN = "# The sandbox hides this file."
SANDBOX_FILES = (
    "It lets a command write only in the working folder and $TMPDIR, and never to denied or protected "
    "files, such as .git/config and .claude/. Denied files and credentials cannot be read."
)
SANDBOX_NETWORK = "It has no network, and reaches no server that was started outside this call."
NOT_LET_OUT = "Permission denied: nobody has approved running this outside the sandbox, so it did not run."
UNCONFINED = (
    "No sandbox can be made here, so commands run with all your rights. "
    "On Linux one needs bubblewrap, and a kernel of version 5.14 or later."
)
NEEDS_SANDBOX = f"Permission denied: the command did not run. Do not try it again. {NO_SANDBOX}"


def _named(path: str) -> str:
    return f"'{one_line(path, 200)}'"


def outside(path: str, root: str) -> str:
    return f"{_named(path)} is outside the workspace. Use a path inside {_named(root)}."


def hidden(path: str) -> str:
    return (
        f"Permission denied: {_named(path)} is kept from the file tools. "
        "Do not try to reach it another way. Go on without it, or report what you could not do."
    )


def os_refusal(path: str, error: OSError) -> str:
    return f"{_named(path)}: {error.strerror or error}."


def is_folder(path: str) -> str:
    return f"{_named(path)} is a folder, not a file. Use list_files to see what it holds."


def not_regular(path: str) -> str:
    return f"{_named(path)} is a pipe, socket or device, not a regular file."


def binary(path: str) -> str:
    return f"{_named(path)} is binary, not UTF-8 text."


def inside_git(path: str) -> str:
    return f"{_named(path)} is part of .git, which cannot be written with this tool."


def not_seen(path: str) -> str:
    return f"{_named(path)} exists and you have not read it, so it was not replaced. Use read_file first."


def changed_since(path: str) -> str:
    return f"{_named(path)} has changed since you read it, so it was not replaced. Read it again first."


def read_only_file(path: str) -> str:
    return f"{_named(path)} is read-only, so it was not changed."


def too_large_to_edit(path: str) -> str:
    return f"{_named(path)} is over {limits.EDITED_FILE_BYTES >> 20} MiB, too large to edit."


def no_such_text(path: str) -> str:
    return (
        f"old_string is not in {_named(path)}, so nothing changed. "
        "Read the file again and copy the text exactly, without the line numbers."
    )


def ambiguous_text(path: str, count: int) -> str:
    return (
        f"old_string is in {_named(path)} {count} times, so nothing changed. "
        "Include more of the text around it, or set replace_all."
    )


def wrote(path: str, size: int) -> str:
    return f"Wrote {size} bytes to {_named(path)}."


def edited(path: str, count: int) -> str:
    return f"Replaced {count} occurrence{'' if count == 1 else 's'} in {_named(path)}."


def past_last_line(offset: int, lines: int) -> str:
    return f"There is no line {offset}: the file's last line is {lines}."


def past_last_column(line: int, column: int) -> str:
    return f"Line {line} ends before column {column}."


def more_lines(offset: int) -> str:
    return f"[The file goes on. Call again with offset={offset}.]"


def more_of_line(offset: int, column: int) -> str:
    return f"[The line goes on. Call again with offset={offset}, column={column}.]"


def more_entries(offset: int) -> str:
    return f"[There are more. Call again with offset={offset}, or narrow the search.]"


def past_last_entry(offset: int) -> str:
    return f"[There is nothing from offset {offset} on.]"


def cut_line(text: str, column: int) -> str:
    return f"{text} [part of a long line, from column {column}]"


def not_searched(names: list[str]) -> str:
    size = limits.SEARCHED_FILE_BYTES >> 20
    listed = excerpt(", ".join(names), 300)
    return f"[Not searched, being unreadable or over {size} MiB ({len(names)}): {listed}]"


def search_failed(cause: str) -> str:
    return f"The search failed: {one_line(cause, 300)}"


def bad_regex(cause: str) -> str:
    return f"The pattern is not a valid Python regular expression: {one_line(cause, 300)}."


def output_left_out(size: int) -> str:
    return f"\n[{size} bytes left out. To see them all, send the output to a file and read that.]\n"


def stopped_by_sandbox(causes: list[str], *, may_leave: bool) -> str:
    remedy = (
        "If the task needs that, call again with outside_sandbox=true, which asks the user."
        if may_leave
        else "The settings let no command leave it, so report what you could not do."
    )
    return f"[This ran in a sandbox, which may have stopped it. {' '.join(causes)} {remedy}]"


def hidden_from_commands(paths: list[str]) -> str:
    listed = excerpt(", ".join(map(_named, paths)), 200) or "a file"
    return f"It hides {listed}, whose real contents you cannot see."


def history_unreadable(cause: str) -> str:
    return f"The command did not run, since git's history could not be searched for denied files: {cause}"


def too_many_folders(top: str) -> str:
    return (
        f"The command did not run: {_named(top)} has over {limits.SURVEYED_FOLDERS} folders, too many to "
        "search for what the sandbox must guard. Report that the root, or a path with ** in a rule, "
        "must be narrower."
    )


def command_timed_out(seconds: float) -> str:
    return f"[Stopped at the timeout of {seconds:g} s. Give a longer timeout, or run less at once.]"


def command_failed(code: int) -> str:
    return f"[Exit code {code}.]" if code > 0 else f"[Ended by signal {-code}.]"
