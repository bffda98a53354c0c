"""Any stored conversation, reshaped so that a strict provider accepts it.

A message is changed only on account of those before it, so a growing conversation keeps the prefix
that a provider has cached. Calls and results are not paired up here: the loop stores them in pairs.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from retinue.backends import wording
from retinue.backends.model_text import json_object, well_formed
from retinue.protocol import Message, ToolCall

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_NAME = 128


def kept_data(message: Message, provider: str) -> Any:
    """What `provider` asked to have sent back with this message, if anything."""
    data = message.provider_data
    return json.loads(data.json) if data is not None and data.provider == provider else None


def tidy(messages: Iterable[Message], valid_id: re.Pattern[str]) -> list[Message]:
    """At most one system message, first. Then the user speaks first and last, and nobody twice running."""
    tidier = Tidier(valid_id)
    tidier.extend(messages)
    return tidier.rest()


class Tidier:
    """`tidy`, for a conversation that grows."""

    def __init__(self, valid_id: re.Pattern[str]) -> None:
        self._ids = _CallIds(valid_id)
        self._turns: list[list[Message]] = []

    def extend(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._add(message)

    def take_settled(self) -> list[Message]:
        """The turns up to the model's last but one. Later ones may still be merged, or marked for a cache."""
        spoken = [place for place, turn in enumerate(self._turns) if turn[-1].role == "assistant"]
        count = spoken[-2] + 1 if len(spoken) > 1 else 0
        settled, self._turns = self._turns[:count], self._turns[count:]
        return [_merged(turn) for turn in settled]

    def rest(self) -> list[Message]:
        rest = [_merged(turn) for turn in self._turns]
        if not rest or rest[-1].role in ("system", "assistant"):
            rest.append(Message("user", wording.CONTINUE))
        return rest

    def _add(self, message: Message) -> None:
        turns = self._turns
        blank = not message.content or message.content.isspace()
        previous = turns[-1][-1] if turns else None
        opening = previous is None or previous.role == "system"
        if message.role == "tool":
            content = wording.EMPTY_RESULT if blank else message.content
            turns.append([replace(message, content=content, tool_call_id=self._ids.of_result(message))])
            return
        if blank and not message.tool_calls:
            if message.role != "user":
                return
            message = replace(message, content=wording.EMPTY_MESSAGE)
        if message.role == "system" and not opening:
            message = replace(message, role="user")
        if message.tool_calls:
            calls = tuple(_tidy_call(call, self._ids.of_call(call)) for call in message.tool_calls)
            message = replace(message, tool_calls=calls)
        if message.role == "assistant" and opening:
            turns.append([Message("user", wording.EMPTY_MESSAGE)])
        if previous is not None and previous.role == message.role and not previous.tool_calls:
            turns[-1].append(message)
        else:
            turns.append([message])


def _merged(turn: list[Message]) -> Message:
    if len(turn) == 1:
        return turn[0]
    return replace(turn[-1], content="\n\n".join(message.content for message in turn if message.content))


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
