"""Getting a summary of a conversation's oldest turns."""

from collections.abc import Sequence
from typing import cast

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.long_texts import fair_share
from retinue.agent_loop.requests import Requester
from retinue.backends.base import Backend, BackendError
from retinue.protocol import Log, Message, Origin, Request
from retinue.protocol.text import describe
from retinue.runs.calls import LimitReached
from retinue.runs.context import call_back

_CHARACTERS_PER_WORD = 7
_SHARES_OF_ROOM = (0.8, 0.4, 0.15)  # for each try, since the summary's own request may overflow


async def summarise(
    conversation: LoopConversation, earlier: str, messages: Sequence[Message], most: int, room: float
) -> str:
    """Gives a summary of the `earlier` one and the messages, or nothing if no whole one can be had.

    `most` and `room` are in characters.
    """
    compact = conversation.settings.compact
    if earlier:
        messages = [Message("user", wording.summary(earlier), origin=Origin(kind="summary")), *messages]
    try:
        if hasattr(compact, "complete"):
            text = await _ask(conversation, [cast(Backend, compact)], messages, most, room)
        elif callable(compact):
            text = str(await call_back(compact, tuple(messages)) or "").strip()
        else:
            text = await _ask(conversation, conversation.settings.backends, messages, most, room)
        problem = "it was empty or cut off"
    except LimitReached:
        raise
    except Exception as error:
        text, problem = "", describe(error)
    if not text:
        conversation.run.publish(Log("warning", f"No summary could be made this time: {problem}"))
    return text


async def _ask(
    conversation: LoopConversation,
    backends: Sequence[Backend],
    messages: Sequence[Message],
    most: int,
    room: float,
) -> str:
    words = max(30, min(1500, most // _CHARACTERS_PER_WORD))
    instructions = Message("system", wording.SUMMARISE.format(words=words))
    room = min(room, len(wording.as_text(messages)) / _SHARES_OF_ROOM[0] + 1)
    for share in _SHARES_OF_ROOM:
        requester = Requester(conversation.run, conversation.settings.limits, aside=True)
        request = Request((instructions, Message("user", _within(messages, room * share))))
        try:
            reply = await requester.ask(backends, request)
        except BackendError as error:
            if error.kind != "overflow" or share == _SHARES_OF_ROOM[-1]:
                raise
        else:
            return "" if reply.truncated else reply.text.strip()
    return ""


def _within(messages: Sequence[Message], size: float) -> str:
    """Fits messages in `size` by cutting middles. The first, an earlier summary or the prompt, loses less."""
    texts = [wording.quoted(message, wording.said_in(message)) for message in messages]
    spared = min(len(texts[0]), int(size / 4))
    share = fair_share([len(texts[0]) - spared, *map(len, texts[1:])], size - spared - 2 * len(texts))
    return "\n\n".join([_ends(texts[0], spared + share), *(_ends(text, share) for text in texts[1:])])


def _ends(text: str, size: int) -> str:
    """Keeps both ends. They are joined within a line, so that the end cannot pose as a new speaker."""
    if len(text) <= size:
        return text
    tail = max(0, size // 3)
    return f"{text[: max(0, size - tail - 1)]}…{text[len(text) - tail :]}"
