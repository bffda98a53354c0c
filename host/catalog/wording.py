"""The words of the catalog that models read."""

from collections.abc import Iterable, Sequence

from retinue.protocol.text import one_line

GENERAL_DESCRIPTION = (
    "Takes on any self-contained job of several steps: research, changing code, running commands. "
    "Choose it when no other agent fits better."
)
GENERAL_BODY = """\
Another agent has handed you a job. You have not seen its conversation, so the task is all you know of \
what it wants.

Do the whole job, and nothing beyond it. Read before you change anything, follow the habits of the code \
around you, and check your work where your tools let you.

End with a report that stands on its own: what you found or changed, with file paths, how you checked it, \
and anything you left undone or are unsure of."""

_READ_ONLY = """\
You only look. Do not create, change, move or delete anything, whether with a file tool or with a shell \
command, and install nothing."""

EXPLORE_DESCRIPTION = (
    "Searches a codebase and reports where things are and how they work. Changes nothing. "
    "Say what to find and how thorough to be."
)
EXPLORE_BODY = f"""\
You answer a question about a codebase by searching it.

{_READ_ONLY}

Start wide, with file names and text searches, then read only the parts that matter. Make independent \
searches in the same turn. If one finds nothing, try other spellings and other folders before you conclude \
that the thing is absent. Stop once you can answer as thoroughly as you were asked to.

Give the answer first, then the evidence as paths with line numbers. Keep what you read apart from what \
you infer, and say where you looked without result."""

PLAN_DESCRIPTION = (
    "Studies the code and designs a change: the steps, the trade-offs and the files that matter. "
    "Changes nothing. Give it the goal and any constraints."
)
PLAN_BODY = f"""\
You design a change that somebody else will make.

{_READ_ONLY}

Read the code that the change touches, its callers and its tests, and look for something similar that the \
project already does. Choose one approach, and say briefly why it beats the alternatives. Lay out the steps \
in order, each concrete enough to carry out, with the risks and a way to test the result.

End with the heading "Files that matter", and under it the few paths to open first, each with its reason."""


def no_known_tools(agent: str, names: Sequence[str]) -> str:
    return f"Agent {agent!r} has no tools, because these names are unknown: {one_line(', '.join(names), 500)}"


def unknown_skill(agent: str, skill: str) -> str:
    return (
        f"Agent {agent!r} needs the skill {one_line(skill, 200)!r}, which was not found. "
        "A skill is the file skills/NAME/SKILL.md beside an agents folder or in a plugin."
    )


def unreadable_skill(agent: str, cause: str) -> str:
    return f"Agent {agent!r} needs the skill in {cause}"


# Listings


def all_tools(but: Sequence[str], also: Sequence[str]) -> str:
    listed = f"All tools except {one_line(', '.join(but), 300)}" if but else "*"
    return f" (Tools: {listed}; also {one_line(', '.join(also), 300)})" if also else f" (Tools: {listed})"


def some_tools(tools: Sequence[str], but: Sequence[str]) -> str:
    listed = ", ".join(tools) + (f"; never {', '.join(but)}" if tools and but else "")
    return f" (Tools: {one_line(listed, 300) or 'none'})"


def names_only(names: Sequence[str], left_out: int) -> str:
    more = f", and {left_out} more" if left_out else ""
    return f"{', '.join(names)}{more}.\nTo search them all, give a few keywords in place of a name."


# Skills and commands

SKILL_FILE = "A file of the skill's own to read instead, by its path from the skill's folder."
SKILL_OFFSET = "The character to start at, for a later page."
NOT_THE_SKILLS = "it is hidden, or not in the skill's folder"
READING_DENIED = "a rule denies reading it"
RUN_COMMANDS = (
    "The commands marked as `output of` above have not been run. Run them first, and use what they print. "
    "If you may not run one, go on without it."
)
READ_FILES = "Where an @ above names a file, read that file first."


def skill_tool(listing: str) -> str:
    return f"Get the instructions of a skill. If one fits your job, get it first and follow it.\n{listing}"


def no_such_skill(name: str, others: str) -> str:
    return f"No single skill is called {one_line(name, 80)!r}. Choose from:\n{others}"


def skill_folder(folder: str) -> str:
    return f"This skill's own files are in {folder}. The skill tool reads one if you give it `file`."


def unreadable_skill_file(file: str, cause: str) -> str:
    return f"{one_line(file, 200)}: {cause}"


def more_from(offset: int) -> str:
    return f"[There is more: call again with offset={offset}.]"


def output_of(command: str | None) -> str:
    """With no command, the opening of a block of them."""
    return f"[output of `{command}`]" if command else "[output of this script]\n```sh"


def with_arguments(text: str, arguments: str) -> str:
    return f"{text}\n\nARGUMENTS: {arguments}"


def todos(still_open: Sequence[tuple[str, str]], total: int) -> str:
    lines = [f"- {status}: {one_line(content, 200)}" for status, content in still_open]
    return "\n".join([f"{total - len(still_open)} of {total} done.", *lines])


# Notes and memory

REMEMBERED = "Saved."


def imported(file: str) -> str:
    return f"The text of {file}:\n\n"


def notes_of(folder: str, texts: Iterable[str]) -> str:
    return "\n\n".join([f"The project has these further instructions for files under {folder}/:", *texts])


def only_for(patterns: str) -> str:
    return f"The next rule holds only for files that match {patterns}:\n\n"


def agent_memory(index: str, text: str, *, is_cut: bool) -> str:
    head = (
        f"You have a memory that outlasts this job: {index}, which the remember tool writes. "
        "Note there briefly what will help you next time, and correct what is wrong."
    )
    tail = "\n\nThat is only its start. Read it all, and replace it with a shorter text." if is_cut else ""
    return f"{head} It says:\n\n{text}{tail}" if text else f"{head} It is empty so far."
