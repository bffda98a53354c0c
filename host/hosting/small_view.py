"""A conversation reworded for a small model. The transcript keeps the full text.

Each turn is reworded on its own, so the prefix that an engine has cached stays valid.
"""

import html
import re
from collections.abc import Container, Iterator, Sequence

from msgspec.structs import replace

from retinue.agent_loop.wording import NOT_A_CALL
from retinue.backends.model_text import json_object
from retinue.hosting import small_wording as wording
from retinue.protocol import Message, ToolCall
from retinue.workspace.wording import NO_MATCHES

_LINE_NUMBER = re.compile(r"(?m)^ *\d+\t")
_USAGE = re.compile(r"\n<usage>[^<]*</usage>\Z")
_AGENT_ID = re.compile(r"\nagentId: (\S+) \(send_message continues it\)")
_WORKING = re.compile(r"STATUS: started\nagent-id: (\S+)|(\S+) has your answer and goes on\. Its result will")
_INTERIM = re.compile(r"STATUS: interim\n(\S+) ")
_ASKS = re.compile(r"\n\n(\S+) asks:\n(.*?)\n\nCall task_answer with agent-id", re.DOTALL)
_ASKS_LATER = re.compile(
    r"Your agent (\S+) asks, and waits for your answer:\s*(.*?)\s*Call task_answer with [^\n]*", re.DOTALL
)
_REMINDER = re.compile(r"with a question still open:\s*- (\S+): ([^\n]*)")
_NOTIFICATION = re.compile(
    r"<task-notification>\n<task-id>([^<]*)</task-id>.*?<result>([^<]*)</result>\n<usage>[^<]*</usage>\n"
    r"(.*?)</task-notification>",
    re.DOTALL,
)


def shorten(
    messages: Sequence[Message], their_tools: Container[str], *, has_jobs: bool
) -> tuple[Message, ...]:
    """With `has_jobs`, each prompt is a job on files: put as a question, such a model says that it cannot."""
    calls: dict[str | None, ToolCall] = {}
    shown = []
    for message in _without_failed_guesses(messages):
        if message.tool_calls:
            calls = {call.id: call for call in message.tool_calls if call.name not in their_tools}
            # Beside a call it makes an answer up. Shown that, it goes on adding a call to every answer.
            message = replace(message, content="")
        elif message.role == "tool" and message.tool_call_id in calls:
            message = replace(message, content=_result(calls[message.tool_call_id], message))
        elif message.role == "user" and message.origin:
            message = replace(message, content=_news(message.content))
        elif message.role == "user" and has_jobs:
            message = replace(message, content=wording.job(message.content))
        shown.append(message)
    return tuple(shown)


def _without_failed_guesses(messages: Sequence[Message]) -> Iterator[Message]:
    """It guesses a call beside its question. Shown that the guess failed, it ignores the answer."""
    failed: set[str | None] = set()
    for index, message in enumerate(messages):
        if calls := message.tool_calls:
            failed = set()
            if questions := {call.id for call in calls if call.name == "ask_parent"}:
                results = messages[index + 1 : index + 1 + len(calls)]
                failed = {result.tool_call_id for result in results if result.is_error} - questions
            yield replace(message, tool_calls=tuple(call for call in calls if call.id not in failed))
        elif message.tool_call_id not in failed:
            yield message


def _result(call: ToolCall, result: Message) -> str:
    text = result.content
    if call.name == "read_file" and not result.is_error:
        path = (json_object(call.arguments) or {}).get("path", ".")
        return wording.file_text(path, _LINE_NUMBER.sub("", text))
    if call.name == "grep" and text == NO_MATCHES:
        return wording.NO_MATCH
    if call.name == "ask_parent" and not result.is_error:
        return wording.answer(text)
    if call.name not in ("agent", wording.BACKGROUND, "send_message"):
        return text
    if found := _WORKING.match(text):
        return wording.working(found[1] or found[2])
    if found := _INTERIM.match(text):
        asked = [wording.question(*each) for each in _ASKS.findall(text)]
        return "\n".join(asked) or wording.still_working(found[1])
    text = _USAGE.sub("", text)
    if ids := list(_AGENT_ID.finditer(text)):
        return wording.report(ids[-1][1], (text[: ids[-1].start()] + text[ids[-1].end() :]).strip())
    return text.strip()


def _news(text: str) -> str:
    if text == NOT_A_CALL:
        return wording.NOT_A_CALL  # Offered the choice of an answer in words, it makes one up.
    if found := _ASKS_LATER.search(text) or _REMINDER.search(text):
        return wording.question(found[1], html.unescape(found[2]))
    return _NOTIFICATION.sub(
        lambda found: wording.late_report(found[1], html.unescape(found[2]).strip() + found[3]), text
    )
