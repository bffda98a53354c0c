"""Looking at how a conversation stands. Nothing here takes a claim or posts anything."""

import contextlib

import msgspec

from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.held import Held
from retinue.hosting.conversations.mail import of_item
from retinue.hosting.conversations.preparing import is_preparing
from retinue.protocol import LiveAgent, Schedule, Status
from retinue.protocol import records as r
from retinue.stores.base import Stored
from retinue.system.threads import on_store_thread
from retinue.system.world import current_world
from retinue.tools.approvals import PermissionRequest, open_prompts
from retinue.transcript.history import History
from retinue.transcript.transcript import Transcript
from retinue.transcript.waiting import at_work, only_waits, waits_in


def history_of(conversation: Conversation) -> History:
    """Gives the root's history. It blocks on the store, unless the conversation is in memory."""
    if (held := conversation.held) and held.transcript.loaded:
        return held.transcript.history
    if conversation.last_transcript and (conversation.closing or conversation.store is None):
        return conversation.last_transcript.history
    return conversation.stored.read(with_children=False)[1].history


async def _holder(conversation: Conversation) -> Held | None:
    """Waits for what this process has sent, and gives its claim if that may know more than the store."""
    if is_preparing(conversation.host, conversation.id):
        return None
    await conversation.outbox.posted()
    return held if (held := conversation.held) and held.is_ahead_of_store else None


async def view(conversation: Conversation, *, with_children: bool = True) -> Transcript:
    """Gives the root's transcript. It must not be changed, since it is the holder's own if that is here."""
    held = await _holder(conversation)
    if held and not (held.closing or held.writer.lost):
        with contextlib.suppress(Exception):  # the store then tells how it stands
            await held.open()
        if held.is_open:
            await held.intake.take_mail()  # the signal of another host's post may be late
            await held.runner.read_children()
            if held.writer.holds_claim and not held.closing:  # or another process may have gone on with it
                return held.transcript
    if held and held.closing:
        await held.closed
    return (await on_store_thread(conversation.stored.read, with_children=with_children))[1]


async def prompts(conversation: Conversation) -> list[PermissionRequest]:
    return open_prompts(await view(conversation), conversation.id)


async def schedules(conversation: Conversation) -> list[Schedule]:
    history = (await view(conversation, with_children=False)).history
    return sorted(history.schedules.values(), key=lambda each: each.at)


async def status(conversation: Conversation) -> Status:
    if held := await _holder(conversation):
        with contextlib.suppress(Exception):
            await held.open()
            await held.saved()
    stored, root = await on_store_thread(conversation.stored.read)
    return status_of(stored, root, is_held=conversation.live is not None)


def status_of(stored: Stored | None, root: Transcript, *, is_held: bool = False) -> Status:
    history = root.history
    if not (stored or history.length or history.unfinished):
        return Status("new")
    state = history.standing(current_world().now(), None).state
    reason = history.blocked.reason if history.blocked else root.unreadable if history.open_run else None
    if stored and stored.state == "blocked" and not (reason or _is_being_unblocked(root)):
        reason = "a worker could not open it, and will try again: its log says why"
    if reason:
        state = "blocked"
    elif state == "working" and history.open_run:
        if is_held or (stored and stored.held):
            state = "waiting" if only_waits(root) else "working"
        elif not history.open_run.is_woken:  # its process has died
            state = "suspended"
    owner, spent = (stored.owner, stored.spent) if stored else (None, None)
    return Status(state, tuple(waits_in(root)), reason, owner, spent)


def _is_being_unblocked(root: Transcript) -> bool:
    waiting = map(of_item, root.writer.mail_at_opening if root.writer else ())
    return any(isinstance(each, r.RunAdvanced | r.RunCancelled) for each in waiting)


async def agents(conversation: Conversation) -> list[LiveAgent]:
    if (held := conversation.held) and held.is_open and not held.is_asleep and held.runner.undrained:
        listed: list[LiveAgent] = await held.runner.tree.pool.agents(list)
        return [msgspec.structs.replace(each, conversation_id=conversation.id) for each in listed]
    if held and held.closing and held.is_open:
        await held.closed
    if conversation.store is None:
        return []
    return agents_of(*await on_store_thread(conversation.stored.read))


def agents_of(stored: Stored | None, root: Transcript) -> list[LiveAgent]:
    """Lists the agents of a tree that works on another host, or sleeps."""
    if stored is None or status_of(stored, root).state not in ("working", "waiting"):
        return []
    return [
        LiveAgent(
            child.agent_id,
            child.order.agent_type,
            child.order.label,
            child.path,
            starting=child.spawn is None,
            draining=False,
            wedged=False,
            conversation_id=stored.id,
            queued=child.is_queued,
        )
        for _, own in at_work(root)
        for child in own.history.children.unsettled()
        if child.order and not child.halted
    ]
