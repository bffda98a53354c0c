"""What the workspace tools say to a model. Their descriptions are the docstrings in workspace.py."""

from retinue.protocol.text import excerpt, one_line
from retinue.tools import ToolError
from retinue.tools.wording import NO_SANDBOX
from retinue.workspace import limits


def named(path: str) -> str:
    return f"'{one_line(path, 200)}'"


def refusal(template: str, path: str, *more: object) -> ToolError:
    """Makes the error for a template whose first blank is a path."""
    return ToolError(template.format(named(path), *more))


# About a path
BAD_PATH = f"A path has at most {limits.PATH_CHARACTERS} characters, and no NUL."
OUTSIDE = "{} is outside the workspace. Use a path inside {}."
HIDDEN = (
    "Permission denied: {} is kept from the file tools. "
    "Do not try to reach it another way. Go on without it, or report what you could not do."
)
SYSTEM_REFUSED = "{}: {}."
IS_FOLDER = "{} is a folder, not a file. Use list_files to see what it holds."
NOT_REGULAR = "{} is a pipe, socket or device, not a regular file."
BINARY = "{} is binary, not UTF-8 text."

# Writing
INSIDE_GIT = "{} is part of .git, which cannot be written with this tool."
NOT_SEEN = "{} exists and you have not read it, so it was not replaced. Use read_file first."
CHANGED_SINCE = "{} has changed since you read it, so it was not replaced. Read it again first."
NOT_UTF8 = (
    "{} has bytes that are not UTF-8, which you saw as \ufffd. This would lose them, so it was not replaced. "
    "Use edit_file on the text between them."
)
TOO_LARGE_TO_EDIT = "{} is over {} MiB, too large to edit."
EMPTY_OLD_STRING = "old_string is empty. Give the text to replace, or use write_file for a new file."
SAME_STRINGS = "old_string and new_string are the same, so there is nothing to change."
NO_SUCH_TEXT = (
    "old_string is not in {}, so nothing changed. "
    "Read the file again and copy the text exactly, without the line numbers."
)
AMBIGUOUS_TEXT = (
    "old_string is in {} {} times, so nothing changed. "
    "Include more of the text around it, or set replace_all."
)
WROTE = "Wrote {} bytes to {}."
WROTE_AS_BEFORE = f"{WROTE} It keeps its line endings, and its byte order mark if it had one."
EDITED = "Replaced {} occurrence{} in {}."

# Reading
EMPTY_FILE = "[The file is empty.]"
PAST_LAST_LINE = "There is no line {}: the file's last line is {}."
PAST_LAST_COLUMN = "Line {} ends before column {}."
MORE_LINES = "[The file goes on. Call again with offset={}.]"
MORE_OF_LINE = "[The line goes on. Call again with offset={}, column={}.]"
READ_TIMED_OUT = "The file is too large to reach that place in time. Use another tool to cut it down."
TOO_MUCH_FOR_CODE = "The result has over {:,} {}, which is more than one call can give. Ask for less."

# Searching
EMPTY_FOLDER = "[The folder is empty.]"
NO_FILES = "[No files match. What git ignores is skipped unless the path names it.]"
NO_MATCHES = "[No matches. Binary files are skipped, and so is what git ignores unless the path names it.]"
MORE_ENTRIES = "[There are more. Call again with offset={}, or narrow the search.]"
PAST_LAST_ENTRY = "[There is nothing from offset {} on.]"
CUT_LINE = "{} [part of a long line, from column {}]"
NOT_SEARCHED = "[Not searched, being unreadable or over {} MiB ({}): {}]"
SEARCH_FAILED = "The search failed: {}"
BAD_REGEX = "The pattern is not a valid Python regular expression: {}."
GLOB_TOO_LARGE = (
    f"A glob has at most {limits.GLOB_CHARACTERS} characters and {limits.GLOB_ALTERNATIVES} alternatives."
)
SEARCH_TIMED_OUT = (
    "[The search ran out of time, so this is incomplete. Give a narrower path or a simpler pattern.]"
)

# Commands
NO_OUTPUT = "[No output.]"
OUTPUT_LEFT_OUT = "\n[{} bytes left out. To see them all, send the output to a file and read that.]\n"
TOO_MUCH_OUTPUT = "The command ran, but printed over {} MiB, which is more than one call can give."
STAND_IN = "# The sandbox hides this file."
SANDBOX_FILES = (
    "It lets a command write only in the working folder and $TMPDIR, and never to denied or protected "
    "files, such as .git/config and .claude/. Denied files and credentials cannot be read."
)
SANDBOX_NETWORK = "It has no network, and reaches no server that was started outside this call."
NOT_LET_OUT = "Permission denied: nobody has approved running this outside the sandbox, so it did not run."
NEEDS_SANDBOX = f"Permission denied: the command did not run. Do not try it again. {NO_SANDBOX}"
UNCONFINED = (
    "No sandbox can be made here, so commands run with all your rights. "
    "On Linux one needs bubblewrap, and a kernel of version 5.9 or later."
)
HISTORY_UNREADABLE = "The command did not run, since git's history could not be searched for denied files: {}"
TOO_MANY_FOLDERS = (
    "The command did not run: {} has over {} folders, too many to search for what the sandbox must guard. "
    "Report that the root, or a path with ** in a rule, must be narrower."
)


def command_failed(code: int | None, timeout: float) -> str:
    if code is None:
        return f"[Stopped at the timeout of {timeout:g} s. Give a longer timeout, or run less at once.]"
    return f"[Exit code {code}.]" if code > 0 else f"[Ended by signal {-code}.]"


def hidden_from_commands(paths: list[str]) -> str:
    listed = excerpt(", ".join(map(named, paths)), 200) or "a file"
    return f"It hides {listed}, whose real contents you cannot see."


def stopped_by_sandbox(causes: list[str], *, may_leave: bool) -> str:
    remedy = (
        "If the task needs that, call again with outside_sandbox=true, which asks the user."
        if may_leave
        else "The settings let no command leave it, so report what you could not do."
    )
    return f"[This ran in a sandbox, which may have stopped it. {' '.join(causes)} {remedy}]"
