"""What the application asks of a conversation. Each looks at how it stands, and posts the change."""

import contextlib
from collections.abc import Callable, Mapping

import msgspec

from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.mail import Mail, has_effect
from retinue.protocol import LiveAgent, Status
from retinue.protocol import records as r
from retinue.stores.base import ClaimLost, Stored, TranscriptError
from retinue.system.threads import thread_future
from retinue.system.world import current_world
from retinue.tools.approvals import Answer, PermissionRequest, given_answer, open_prompts
from retinue.transcript.rewinding import rewind_through, rewind_within, take_back, turns_begun
from retinue.transcript.transcript import Transcript
from retinue.transcript.waiting import at_work, only_waits, waits_in


async def if_it_has_effect(conversation: Conversation, mail: Mail) -> bool:
    return has_effect(await conversation.view(), mail) and await conversation.submit(mail)


async def answer(
    conversation: Conversation, choose: Callable[[list[PermissionRequest]], Mapping[str, Answer]]
) -> bool:
    """`choose` is given the open prompts, and gives replies by id. False if none of those had an effect."""
    root = await conversation.view()
    replies = choose(open_prompts(root, conversation.id))
    answers = [
        given_answer(prompt.opened, replies[prompt.opened.id])
        for _, own in at_work(root)
        for prompt in own.history.open_prompts()
        if prompt.opened.id in replies
    ]
    return any([await conversation.submit(each) for each in answers])


async def settle(conversation: Conversation, settled: r.CallSettled) -> bool:
    """A quick webhook may come before the holder has stored the reply that made the call."""
    root = await conversation.view()
    is_next = not conversation.live and any(
        own.history.may_be_next_call(settled.key) for _, own in at_work(root)
    )
    if not (is_next or has_effect(root, settled)):
        return False
    for _, own in at_work(root):
        if opened := own.history.operation(settled.key):
            settled = msgspec.structs.replace(settled, key=opened.key)
    return await conversation.submit(settled)


async def stop(conversation: Conversation, agent_id: str) -> bool:
    held = conversation.held
    if held and not held.closing and held.writer.holds_claim and agent_id in held.tree.pool.by_id:
        held.deliver(r.SubagentHalted(agent_id=agent_id))
        with contextlib.suppress(ClaimLost):  # then the agent goes on under another host, which must be told
            await held.saved()
            return True
    for _, own in at_work(await conversation.view()):
        if child := own.history.children.get(agent_id):
            return await if_it_has_effect(
                conversation, r.SubagentHalted(agent_id=agent_id, generation=child.generation)
            )
    return False


async def cancel(conversation: Conversation) -> bool:
    if (held := conversation.held) and (run := conversation.live):
        state, writer = held.transcript.history.open_run, held.writer
        run.stop()
        await run.result
        has_ended = held.is_open and not (state and state.closed is None)
        if conversation.store and not (has_ended and writer.is_saved and writer.holds_claim):
            # Its end is not known to be stored, so another host could go on with it.
            await conversation.submit(r.RunCancelled(run_id=state.opened.run_id if state else None))
        return True
    state = (await conversation.view()).history.open_run
    return await if_it_has_effect(conversation, r.RunCancelled(run_id=state.opened.run_id if state else None))


async def retry(conversation: Conversation) -> bool:
    """Let a worker take up one that is blocked."""
    return await if_it_has_effect(conversation, r.RunAdvanced())


async def schedule(conversation: Conversation, scheduled: r.Scheduled) -> None:
    await if_it_has_effect(conversation, scheduled)


async def rewind(conversation: Conversation, turns: int) -> None:
    held = conversation.borrow()
    await held.open()

    async def require_idle() -> None:
        if not held.live:
            await held.stopped(None)
        await held.read_children()
        if held.live or held.closing:
            raise RuntimeError(
                "this conversation is running or closed: wait for the run's result, or cancel it"
            )
        if wait := next(
            (each for each in waits_in(root) if each.kind in ("person", "result", "operation")), None
        ):
            raise RuntimeError(
                f"the unfinished run waits for {wait.what or wait.key}: resume or cancel it first"
            )

    root = held.transcript
    await require_idle()
    turns = turns_begun(root.history, turns)
    rewound = rewind_within(root.history, turns) or await thread_future(
        lambda: rewind_through(root.records(), turns), "store"
    )
    await require_idle()
    take_back(root, rewound)
    await held.forget_turns()
    await held.saved()


async def status(conversation: Conversation) -> Status:
    if conversation.held:
        with contextlib.suppress(TranscriptError):
            await conversation.held.open()
            await conversation.held.saved()
    stored, root = await thread_future(conversation.stored.read, "store")
    return status_of(stored, root, is_held=conversation.live is not None)


def status_of(stored: Stored | None, root: Transcript, *, is_held: bool = False) -> Status:
    history = root.history
    if not (stored or history.length or history.unfinished):
        return Status("new")
    state = history.standing(current_world().now(), None).state
    reason = history.blocked.reason if history.blocked else root.unreadable if history.open_run else None
    if reason:
        state = "blocked"
    elif state == "working" and history.open_run:
        if is_held or (stored and stored.held):
            state = "waiting" if only_waits(root) else "working"
        elif not history.open_run.is_woken:  # its process has died
            state = "suspended"
    owner, spent = (stored.owner, stored.spent) if stored else (None, None)
    return Status(state, tuple(waits_in(root)), reason, owner, spent)


async def agents(conversation: Conversation) -> list[LiveAgent]:
    if (held := conversation.held) and held.is_open and not held.is_asleep and held.undrained:
        listed: list[LiveAgent] = await held.tree.pool.agents(list)
        return [msgspec.structs.replace(each, conversation_id=conversation.id) for each in listed]
    if held and held.closing:
        await held.closed
    if conversation.store is None:
        return []
    return agents_of(*await thread_future(conversation.stored.read, "store"))


def agents_of(stored: Stored | None, root: Transcript) -> list[LiveAgent]:
    """Those of a tree that works on another host, or sleeps."""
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
