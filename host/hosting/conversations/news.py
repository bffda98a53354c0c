"""How a conversation learns what other hosts have done: by a signal, or by a poll if that was lost."""

import contextlib
from collections.abc import Iterable

from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.signals import WANTED
from retinue.stores.base import ERASED, POSTED, RELEASED, StoreUnreachable, TranscriptError
from retinue.system.threads import on_store_thread


def hear(conversation: Conversation, signal: bytes) -> None:
    if conversation.store is None or conversation.closing:
        return
    conversation.audience.hear(signal)
    if signal == POSTED and (conversation.waking.is_asleep_here or conversation.staying):
        conversation.attend_soon()
    elif signal == RELEASED:
        conversation.contest()
    elif signal == WANTED:
        conversation.let_go_if_idle()
    elif signal == ERASED:
        conversation.chore(conversation.stop_if_erased)


def poll(conversation: Conversation, *, renew: bool) -> None:
    """With `renew`, the holder is told again that the conversation has readers here."""
    if conversation.is_here:
        conversation.attend_soon()
    else:
        conversation.contest()
    # What is held here may be a new conversation, which has the id of an erased one that is still followed.
    if conversation.followers or (conversation.audience.is_read_here and not conversation.is_here):
        conversation.chore(lambda: _look_in_the_store(conversation, renew))


async def _look_in_the_store(conversation: Conversation, renew: bool) -> None:
    with contextlib.suppress(StoreUnreachable):
        await conversation.stop_if_erased()
        conversation.audience.poll(renew=renew)
        for follower in list(conversation.followers):
            await follower.end_if_erased()


async def find_ended_sleepers(conversations: Iterable[Conversation]) -> None:
    """Lets go of each one whose run sleeps here, and has since been ended or erased on another host."""
    for each in conversations:
        if each.waking.has_sleeping_run and not each.closing:
            with contextlib.suppress(TranscriptError):
                stored = await on_store_thread(each.stored.find)
                if stored is None or stored.state == "idle":
                    hear(each, POSTED)
