"""Getting a summary of a conversation's oldest turns."""

from collections.abc import Sequence
from typing import cast

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import Conversation
from retinue.agent_loop.requests import Requester
from retinue.backends.base import Backend, BackendError
from retinue.protocol import Log, Message, Request
from retinue.protocol.text import describe, excerpt
from retinue.runs.calls import LimitReached
from retinue.runs.context import call_back

_CHARACTERS_PER_WORD = 7
_SHARES_OF_ROOM = (0.8, 0.4, 0.15)  # for each try, since the summary's own request may overflow


async def summarise(conversation: Conversation, messages: Sequence[Message], most: int, room: float) -> str:
    """Empty if none can be had. `most` and `room` are in characters."""
    compact = conversation.settings.compact
    try:
        if hasattr(compact, "complete"):
            return await _ask(conversation, [cast(Backend, compact)], messages, most, room)
        if callable(compact):
            return str(await call_back(compact, tuple(messages)) or "").strip()
        return await _ask(conversation, conversation.settings.backends, messages, most, room)
    except LimitReached:
        raise
    except Exception as error:
        conversation.run.publish(
            Log("warning", f"No summary could be made, so old turns are cut: {describe(error)}")
        )
        return ""


async def _ask(
    conversation: Conversation,
    backends: Sequence[Backend],
    messages: Sequence[Message],
    most: int,
    room: float,
) -> str:
    instructions = Message(
        "system", wording.SUMMARISE.format(words=max(30, min(1500, most // _CHARACTERS_PER_WORD)))
    )
    texts = [wording.as_text(message) for message in messages]
    for share in _SHARES_OF_ROOM:
        request = Request((instructions, Message("user", _within(texts, int(room * share)))))
        try:
            reply = await Requester(conversation.run, conversation.settings.limits, aside=True).ask(
                backends, request
            )
        except BackendError as error:
            if error.kind != "overflow" or share == _SHARES_OF_ROOM[-1]:
                raise
        else:
            return reply.text.strip()
    return ""


def _within(texts: list[str], size: int) -> str:
    """Each loses the same share of its end, but for the first: the earlier summary or the prompt."""
    first = excerpt(texts[0], max(1, size // 4 if len(texts) > 1 else size))
    share = min(1, (size - len(first)) / max(1, sum(len(text) + 2 for text in texts[1:])))
    return "\n\n".join(
        [
            first,
            *(text if share == 1 else excerpt(text, max(1, int(len(text) * share))) for text in texts[1:]),
        ]
    )
