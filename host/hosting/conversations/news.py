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
        _let_go_if_idle(conversation)
    elif signal == ERASED:
        conversation.errands.chore(lambda: stop_if_erased(conversation))


def _let_go_if_idle(conversation: Conversation) -> None:
    held = conversation.held if conversation.is_here and not conversation.errands else None
    if held and not (held.runner.undrained or held.transcript.history.unfinished):
        held.close()


async def stop_if_erased(conversation: Conversation) -> None:
    """Asks the store first, since a signal of the erasure may be late, and the id in use again.

    Whoever begins to read while it asks may be reading a new conversation, and is left to the next poll.
    """
    held = conversation.held if conversation.is_here else None
    followers = [each for each in conversation.followers if each.is_stored]
    readers = conversation.audience.readers_here()
    assert conversation.store is not None
    if await on_store_thread(conversation.store.find, conversation.id):
        return
    conversation.waking.forget()
    for reader in readers:
        reader.erased()
    for follower in followers:
        follower.erased()
    if held:
        held.writer.lost = True
        for run in held.runner.undrained:
            run.stop()
        await held.close()


def poll(conversation: Conversation, *, renew: bool) -> None:
    """With `renew`, the holder is told again that the conversation has readers here."""
    if conversation.held and conversation.is_here:
        conversation.held.writer.try_again()
        conversation.attend_soon()
    else:
        conversation.contest()
    # What is held here may be a new conversation, which has the id of an erased one that is still followed.
    if conversation.followers or (conversation.audience.is_read_here and not conversation.is_here):
        conversation.errands.chore(lambda: _look_in_the_store(conversation, renew))


async def _look_in_the_store(conversation: Conversation, renew: bool) -> None:
    with contextlib.suppress(StoreUnreachable):
        await stop_if_erased(conversation)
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
