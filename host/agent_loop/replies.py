"""Reading a model's reply: mending its calls, and telling an answer from what only looks like one."""

from collections.abc import Mapping, Sequence

import msgspec

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.text_calls import calls_in_text
from retinue.protocol import Message, Origin, Reply, ToolCall, ToolSpec
from retinue.protocol.names import TASK_ANSWER, TASK_WAIT
from retinue.runs.calls import LimitReached
from retinue.tools.base import matches
from retinue.tools.repair import repair_call
from retinue.transcript.run_state import TRUNCATED

MALFORMED = Origin(kind="malformed-call")
_MOST_IN_A_ROW = 3
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


def read_reply(
    conversation: LoopConversation, reply: Reply, tools: Mapping[str, ToolSpec], text_calls: bool
) -> Message:
    text, calls, origin = reply.text, reply.tool_calls, None
    if reply.truncated:
        calls, origin = tuple(filter(_is_whole, calls)), TRUNCATED
    elif text_calls and tools and not calls and (found := calls_in_text(text, tools)):
        text, calls, origin = (found.rest, found.calls, None) if found.calls else (text, (), MALFORMED)
    if calls:
        calls = conversation.with_unique_ids([repair_call(call, tools) for call in calls])
    return Message("assistant", text, calls, None, False, reply.provider_data, origin)


def ask_again(conversation: LoopConversation, kind: str, notice: str, most: int) -> bool:
    """Adds the notice, unless this run's model has given `most` such replies in a row."""
    state = conversation.history.run
    if state and state.replied and conversation.count_notices(kind, in_a_row=True) + 1 >= most:
        return False
    conversation.add_notice(kind, notice)
    return True


def ask_to_go_on(conversation: LoopConversation) -> None:
    if not ask_again(conversation, "cut-off", wording.CUT_OFF, _MOST_IN_A_ROW):
        raise LimitReached(
            "output-cap", f"{_MOST_IN_A_ROW} replies in a row were cut off by the output limit"
        )


def ask_for_a_real_call(conversation: LoopConversation) -> None:
    if not ask_again(conversation, "not-a-call", wording.NOT_A_CALL, _MOST_IN_A_ROW):
        raise LimitReached("malformed-call", "it kept writing a tool call as text that could not be read")


class Repeats(msgspec.Struct):
    """Counts the rounds in a row that made the same calls, whatever the spacing and the order of keys."""

    calls: Sequence[tuple[str, str]] = ()
    rounds: int = 0

    def count(self, calls: Sequence[ToolCall], exempt: Sequence[str]) -> int:
        passed = {
            name for name in {call.name for call in calls} if matches(name, (TASK_WAIT, TASK_ANSWER, *exempt))
        }
        counted = [(call.name, call.arguments) for call in calls if call.name not in passed]
        if not counted:
            return 0
        self.rounds = self.rounds + 1 if _same_calls(counted, self.calls) else 1
        self.calls = counted
        return self.rounds


def _same_calls(first: Sequence[tuple[str, str]], second: Sequence[tuple[str, str]]) -> bool:
    try:
        return len(first) == len(second) and all(
            name == other_name and (text == other or msgspec.json.decode(text) == msgspec.json.decode(other))
            for (name, text), (other_name, other) in zip(first, second, strict=True)
        )
    except _UNREADABLE:
        return False


def _is_whole(call: ToolCall) -> bool:
    try:
        msgspec.json.decode(call.arguments)
    except _UNREADABLE:
        return False
    return True
