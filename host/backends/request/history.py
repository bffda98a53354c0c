"""Any stored conversation, reshaped so that a strict provider accepts it.

A message is changed only on account of those before it, so a growing conversation keeps the prefix
that a provider has cached. Calls and results are not paired up here: the loop stores them in pairs.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from retinue.backends import wording
from retinue.backends.base import well_formed
from retinue.protocol import Attachment, Message, ToolCall
from retinue.protocol.text import json_object

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_NAME = 128


def kept_data(message: Message, provider: str) -> Any:
    """Gives what `provider` asked to have sent back with this message, if anything."""
    data = message.provider_data
    return json.loads(data.json) if data is not None and data.provider == provider else None


def unseen(message: Message, is_hidden: Callable[[Attachment], bool] = lambda _: True) -> Message:
    """Puts words in the place of the attachments that the model cannot take, by default all."""
    if not message.attachments:
        return message
    notes = [
        wording.cannot_see(each.name, each.media_type) for each in message.attachments if is_hidden(each)
    ]
    kept = tuple(each for each in message.attachments if not is_hidden(each))
    return replace(_with_lines(message, notes), attachments=kept)


def results_unattached(messages: Iterable[Message]) -> Iterator[Message]:
    """Moves results' attachments to a user's message, for protocols whose results are only text."""
    for is_result, neighbours in itertools.groupby(messages, lambda message: message.role == "tool"):
        moved: list[Attachment] = []
        for message in neighbours:
            if is_result and message.attachments:
                moved += message.attachments
                message = replace(_labelled(message), attachments=())
            yield message
        if moved:
            yield Message("user", wording.ATTACHED_TO_RESULTS, attachments=tuple(moved))


def tidy(
    messages: Iterable[Message],
    valid_id: re.Pattern[str],
    has_more: Callable[[Message], object] | None = None,
) -> list[Message]:
    """Leaves at most one system message, first. Then the user speaks first and last, and nobody twice.

    The text of a message names its attachments, so that the model can speak of them. A blank reply is left
    out, unless it `has_more` than its text.
    """
    ids = _CallIds(valid_id)
    turns: list[list[Message]] = []
    for message in messages:
        if message.attachments:
            message = _labelled(message) if message.role in ("user", "tool") else unseen(message)
        blank = not message.content or message.content.isspace()
        previous = turns[-1][-1] if turns else None
        opening = previous is None or previous.role == "system"
        if message.role == "tool":
            content = wording.EMPTY_RESULT if blank else message.content
            turns.append([replace(message, content=content, tool_call_id=ids.of_result(message))])
            continue
        if blank and not (message.tool_calls or (has_more and has_more(message))):
            if message.role != "user":
                continue
            message = replace(message, content=wording.EMPTY_MESSAGE)
        if message.role == "system" and not opening:
            message = replace(message, role="user")
        if message.tool_calls:
            calls = tuple(_tidy_call(call, ids.of_call(call)) for call in message.tool_calls)
            message = replace(message, tool_calls=calls)
        if message.role == "assistant" and opening:
            turns.append([Message("user", wording.EMPTY_MESSAGE)])
        if previous is not None and previous.role == message.role and not previous.tool_calls:
            turns[-1].append(message)
        else:
            turns.append([message])
    if not turns or turns[-1][-1].role in ("system", "assistant"):
        turns.append([Message("user", wording.CONTINUE)])
    return [turn[0] if len(turn) == 1 else _merged(turn) for turn in turns]


def _labelled(message: Message) -> Message:
    return _with_lines(message, [wording.attached(each.name) for each in message.attachments])


def _with_lines(message: Message, lines: list[str]) -> Message:
    return replace(message, content="\n".join(filter(None, (message.content, *lines))))


def _merged(turn: list[Message]) -> Message:
    content = "\n\n".join(message.content for message in turn if message.content)
    attachments = tuple(each for message in turn for each in message.attachments)
    return replace(turn[-1], content=content, attachments=attachments)


def _tidy_call(call: ToolCall, call_id: str) -> ToolCall:
    arguments = well_formed(call.arguments).strip() or "{}"
    if json_object(arguments) is None:
        # The model still sees what it wrote, beside the error that it got for it.
        arguments = json.dumps({wording.INVALID_ARGUMENTS_KEY: arguments}, ensure_ascii=False)
    name = _NOT_IN_A_NAME.sub("_", call.name[:_LONGEST_NAME]) or wording.UNNAMED_TOOL
    return ToolCall(call_id, name, arguments)


class _CallIds:
    """Replaces ids that are invalid or used before, in a call and in its result alike."""

    def __init__(self, valid: re.Pattern[str]) -> None:
        self._valid = valid
        self._used: set[str] = set()
        self._unanswered: dict[str, list[str]] = {}
        self._made = 0

    def of_call(self, call: ToolCall) -> str:
        sent = call.id
        while sent in self._used or not self._valid.fullmatch(sent):
            self._made += 1
            sent = f"call{self._made:05}"
        self._used.add(sent)
        self._unanswered.setdefault(call.id, []).append(sent)
        return sent

    def of_result(self, result: Message) -> str | None:
        given = result.tool_call_id or ""
        sent, *others = self._unanswered.pop(given, [given])
        if others:
            self._unanswered[given] = others
        return sent or None
