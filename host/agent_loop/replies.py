"""Reading a model's reply: mending its calls, and telling an answer from what only looks like one."""

from collections.abc import Mapping

import msgspec

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.text_calls import calls_in_text
from retinue.protocol import Message, Origin, Reply, ToolCall, ToolSpec
from retinue.runs.calls import LimitReached
from retinue.tools.repair import repair_call
from retinue.transcript.run_state import TRUNCATED

MALFORMED = Origin(kind="malformed-call")
_MOST_IN_A_ROW = 3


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


def _is_whole(call: ToolCall) -> bool:
    try:
        msgspec.json.decode(call.arguments)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return False
    return True
