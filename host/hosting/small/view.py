"""A conversation reworded for a small model. The transcript keeps the full text.

Each turn is reworded on its own, so the prefix that an engine has cached stays valid.
"""

import html
from collections.abc import Container, Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from retinue.agent_loop.replies import MALFORMED
from retinue.hosting.small import wording
from retinue.protocol import Message, Origin, ToolCall
from retinue.protocol.chat import arguments_of
from retinue.workspace.wording import NO_MATCHES


def shorten(
    messages: Sequence[Message], their_tools: Container[str], *, has_jobs: bool, has_agent_tool: bool
) -> tuple[Message, ...]:
    """Rewords the messages. With `has_jobs`, each prompt is put as a job, as a question gets "I cannot".

    Without `has_agent_tool`, news of children already names the tools on offer.
    """
    calls: dict[str | None, ToolCall] = {}
    shown = []
    may_search = True  # told more than once, the model goes back and forth between reading and searching
    for message in _without_failed_guesses(messages):
        text, origin = message.content, message.origin
        if message.tool_calls:
            calls = {call.id: call for call in message.tool_calls if call.name not in their_tools}
            # Beside a call, the model makes an answer up. Shown that, it adds a call to every answer.
            text = ""
        elif origin == MALFORMED:
            continue  # shown its mistake, the model makes the same one again
        elif origin and origin.kind == "not-a-call":
            text = wording.NOT_A_CALL  # offered the choice of an answer in words, the model makes one up
        elif origin and origin.agent_id and has_agent_tool:
            text = _news(message, origin, origin.agent_id)
        elif call := calls.get(message.tool_call_id):
            text = _result(call, message)
            if may_search and call.name == "read_file" and not _shows_a_file(message):
                text, may_search = f"{text} {wording.SEARCH}", False
            may_search &= call.name != "grep"
        elif message.role == "user" and has_jobs and not origin:
            text = wording.job(text)
        shown.append(replace(message, content=text, envelope=(0, 0)))
    return tuple(_with_advice(shown) if has_agent_tool else shown)


def _with_advice(messages: Sequence[Message]) -> Iterator[Message]:
    """Adds advice after the last of the reports that arrive together. After each, it hides the rest."""
    for _, neighbours in groupby(messages, lambda message: message.role == "assistant"):
        together = list(neighbours)
        reports = [each for each in together if each.origin and each.origin.kind == "subagent"]
        for message in together:
            if reports and message is reports[-1]:
                message = replace(message, content=message.content + wording.after_reports(len(reports)))
            yield message


def _without_failed_guesses(messages: Sequence[Message]) -> Iterator[Message]:
    """Hides failed calls made beside a question. Shown those, the model ignores the answer."""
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
        path = arguments_of(call).get("path", ".")
        return wording.FILE_TEXT.format(path, "\n".join(map(_without_number, text.split("\n"))))
    if call.name == "grep" and text == NO_MATCHES:
        return wording.NO_MATCH
    if call.name == "ask_parent" and not result.is_error:
        return wording.ANSWER.format(text)
    return text


def _shows_a_file(result: Message) -> bool:
    """Whether the lines are numbered, as a file's are. An error's and a folder's listing's are not."""
    return not result.is_error and _without_number(result.content) != result.content


def _without_number(line: str) -> str:
    number, tab, rest = line.partition("\t")
    return rest if tab and number.lstrip(" ").isdecimal() else line


def _news(message: Message, origin: Origin, agent_id: str) -> str:
    if origin.kind == "working":
        return wording.WORKING.format(agent_id)
    if origin.kind == "subagent":
        answer = message.body if message.role == "tool" else html.unescape(message.body)
        return wording.report(agent_id, "\n".join([answer.strip(), *origin.remarks]))
    if origin.questions and not message.excerpt:
        return "\n".join(wording.QUESTION.format(*each) for each in origin.questions)
    if origin.kind == "interim" and not message.excerpt:
        return wording.STILL_WORKING.format(agent_id)
    return message.content
