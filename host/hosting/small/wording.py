"""What a small model reads. Such a model turns on single words, so run `make eval` after a change."""

from collections.abc import Sequence

PARENT = (
    "You lead agents. You cannot see the project's files, but they can. Call the agent tool once for each "
    "job. An agent knows only its prompt, so write a full sentence with what to do, and the file's path if "
    'the user gave one. Each agent gets one file: for a.txt and b.txt, write two calls, "Read a.txt and '
    'report ..." and "Read b.txt and report ...". Copy a job in quotes word for word. Never make up a path '
    "or a value. Then answer the user in one short sentence."
)
CHILD = (
    "You do one job on a project's files, with tools. If the job names a file, first call read_file with "
    "that path. When the job is done, report the result in one short sentence."
)
NO_MATCH = "No match. If the job names a file, call read_file on it."
SEARCH = 'To find the right file, call grep with the path "." and one word from the job.'
NOT_A_CALL = "Call a tool for this. Begin with <tool_call>."
FILE_TEXT = "{} holds:\n{}"
ANSWER = "Your parent answers: {}\nNow call a tool to do the job."
QUESTION = "{} asks: {}\nCall send_message to answer it."
WORKING = "{} is working. No report yet. Without any tool call, say OK."
STILL_WORKING = "{} is still working."

BACKGROUND = "background_agent"
_AGENT = "Give an agent one job. It reads, searches and changes files."

# Each tool's description, and the only arguments that it is offered with.
TOOLS: dict[str, tuple[str, tuple[str, ...]]] = {
    "agent": (_AGENT, ("prompt",)),
    BACKGROUND: ("Start an agent in the background, only if the user says so.", ("prompt",)),
    "send_message": ("Answer an agent's question, or ask it more.", ("to", "message")),
    "task": (_AGENT, ("prompt",)),
    "task_answer": ("Answer an agent's question.", ("agent-id", "answer")),
    "task_wait": ("Get an agent's report.", ("agent-id",)),
    "read_file": ("Read a file, or list a folder.", ("path",)),
    "grep": ('Search for text. The path "." is the whole project.', ("path", "pattern")),
    "write_file": ("Create a file.", ("path", "content")),
    "edit_file": ("Replace text in a file.", ("path", "old_string", "new_string")),
    "bash": ("Run a shell command.", ("command",)),
    "ask_parent": ("Ask your parent, only if the job says to.", ("question",)),
}


def job(text: str) -> str:
    return f"{text}\nUse your tools for this. To see a file, call read_file. Begin with <tool_call>."


def report(agent_id: str, text: str) -> str:
    return f"Report from {agent_id}: {text}"


def after_reports(count: int) -> str:
    """Without it, a parent takes a report for a new request and hands it to another agent."""
    what = "the result" if count == 1 else f"the answer from all {count} reports"
    return f"\nIf nothing is left to do, tell the user {what} now, without any tool call."


def giving_up(reports: Sequence[str]) -> str:
    lines = ["I stopped without an answer of my own, because my agents were getting no further."]
    return "\n".join([*lines, *(f"An agent reported: {report}" for report in reports)])
