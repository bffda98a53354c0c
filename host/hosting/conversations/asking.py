"""What the application asks of a conversation. Each function looks at how it stands, and posts a change."""

import contextlib
from collections.abc import Callable, Mapping

import msgspec

from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.held import Held
from retinue.hosting.conversations.looking import status, view
from retinue.hosting.conversations.mail import Mail, has_effect
from retinue.protocol import RunEnded, TakenBack
from retinue.protocol import records as r
from retinue.runs.core import RunCore
from retinue.stores.base import ClaimLost, NotFound, TranscriptError
from retinue.system.future import Future
from retinue.system.threads import on_store_thread
from retinue.tools.approvals import Answer, PermissionRequest, given_answer, open_prompts
from retinue.transcript.rewinding import rewind_through, rewind_within, take_back, too_many_turns, turns_begun
from retinue.transcript.run_state import RunState
from retinue.transcript.waiting import at_work, waits_in


async def enter(conversation: Conversation, options: r.Options | None) -> None:
    """Refuses another owner's conversation, and returns once one that exists has stored the options."""
    if conversation.held and conversation.store is None:
        await conversation.held.open()
    elif options and not (conversation.staying and conversation.staying.has_stored(options)):
        await conversation.outbox.send_options(options)
    elif conversation.owner is not None:
        await on_store_thread(conversation.stored.check_owner)


def keep_events(conversation: Conversation) -> None:
    if conversation.store is None and conversation.held:
        conversation.held.runner.record_events()


async def if_it_has_effect(conversation: Conversation, mail: Mail) -> bool:
    return has_effect(await view(conversation), mail) and await conversation.outbox.submit(mail)


async def answer(
    conversation: Conversation, choose: Callable[[list[PermissionRequest]], Mapping[str, Answer]]
) -> bool:
    """Posts the replies that `choose` gives, by id, for the open prompts. Gives whether any had an effect."""
    root = await view(conversation)
    replies = choose(open_prompts(root, conversation.id))
    answers = [
        given_answer(prompt.opened, replies[prompt.opened.id])
        for _, own in at_work(root)
        for prompt in own.history.open_prompts()
        if prompt.opened.id in replies
    ]
    if answers and (held := conversation.held) and held.transcript is root:
        # A prompt takes one answer by mail, which would be wasted if a crash lost the prompt itself.
        try:
            await held.saved()
        except ClaimLost:
            return await answer(conversation, choose)
    return any([await conversation.outbox.submit(each) for each in answers])


async def settle(conversation: Conversation, settled: r.CallSettled) -> bool:
    root = await view(conversation)
    if not has_effect(root, settled):
        return False
    for _, own in at_work(root):
        if opened := own.history.operation(settled.key):
            settled = msgspec.structs.replace(settled, key=opened.key)
    return await conversation.outbox.submit(settled)


async def stop(conversation: Conversation, agent_id: str) -> bool:
    held = conversation.held
    if held and not held.closing and held.writer.holds_claim and held.runner.can_halt(agent_id):
        held.intake.deliver(r.SubagentHalted(agent_id=agent_id))
        with contextlib.suppress(ClaimLost):  # then the agent goes on under another host, which must be told
            await held.saved()
            return True
    for _, own in at_work(await view(conversation)):
        if child := own.history.children.get(agent_id):
            return await if_it_has_effect(
                conversation, r.SubagentHalted(agent_id=agent_id, generation=child.generation)
            )
    return False


def cancel(conversation: Conversation) -> Future[bool]:
    """Ends the run that works here at once, and then whatever is stored or is on its way to the store."""
    held, run, is_posting = conversation.held, conversation.live, conversation.outbox.is_posting
    state = held.transcript.history.open_run if held else None
    results = [each.result for each in conversation.followers]
    if run:
        run.stop()

    async def finish() -> bool:
        had_effect = run is not None
        if not (held and run and await _store_end(conversation, held, run, state)) or is_posting:
            stored = (await view(conversation)).history.open_run
            cancelled = r.RunCancelled(run_id=stored.opened.run_id if stored else None)
            had_effect |= await if_it_has_effect(conversation, cancelled)
        if had_effect:
            await conversation.outbox.cancel_entered(*results)
        return had_effect

    return conversation.errands.start(finish)


async def _store_end(conversation: Conversation, held: Held, run: RunCore, state: RunState | None) -> bool:
    """Gives False if the claim had lapsed, since another host may then have gone on to another run."""
    writer = held.writer
    await run.result
    has_ended, lines = held.is_open and not (state and state.closed is None), writer.added
    if conversation.store is None or (has_ended and writer.is_saved and writer.holds_claim):
        return True
    # Its end is not known to be stored, so another host could go on with it.
    await conversation.outbox.submit(r.RunCancelled(run_id=state.opened.run_id if state else None))
    if state is None:  # a cancel that names no run ends whichever there is
        return True
    with contextlib.suppress(TranscriptError):
        await (held.closed if held.closing else held.saved())
    return writer.stored >= lines and not writer.lost


async def retry(conversation: Conversation) -> bool:
    """Lets a worker take up one that is blocked. Workers need no telling to try one that failed to open."""
    is_unblocked = await if_it_has_effect(conversation, r.RunAdvanced())
    return is_unblocked or (await status(conversation)).state == "blocked"


async def schedule(conversation: Conversation, scheduled: r.Scheduled) -> None:
    await if_it_has_effect(conversation, scheduled)


async def rewind(conversation: Conversation, turns: int) -> None:
    await conversation.outbox.posted()
    held = conversation.borrow(may_make=False)
    held.insists = True
    try:
        await held.open()
    except NotFound:
        await on_store_thread(conversation.stored.check_owner)
        raise too_many_turns(turns, 0) from None

    async def require_idle() -> None:
        if not held.live:
            await held.runner.stopped(None)
        await held.runner.read_children()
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
    rewound = rewind_within(root.history, turns) or await on_store_thread(
        lambda: rewind_through(root.records(), turns)
    )
    await require_idle()
    if (run := root.history.open_run) or root.history.unfinished:  # for whoever follows it
        run_id = run.opened.run_id if run else ""
        held.runner.store_event(RunEnded("cancelled", detail="it was rewound", run_id=run_id))
    take_back(root, rewound)
    if rewound.turns:
        held.runner.store_event(TakenBack(rewound.to))
        await held.runner.forget_turns()
    await held.saved()
