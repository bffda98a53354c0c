"""Starting, resuming and suspending a conversation's runs for the application. Used on the host's loop."""

from retinue.agent_loop.opening import Plan
from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.followed_run import FollowedRun
from retinue.hosting.conversations.following import Follower, Receipt
from retinue.hosting.conversations.recording import KEYED
from retinue.hosting.conversations.runner import STILL_RUNNING
from retinue.protocol import records as r
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.core import RunCore
from retinue.runs.run import Run, run_of
from retinue.system.future import Future, failure_of, resolved, spawn


def start(conversation: Conversation, plan: Plan, *, by_name: bool = True) -> Run:
    unended = [each for each in conversation.followers if not each.result.done()]
    is_running = any(each.began_here or conversation.outbox.is_posting for each in unended)
    if plan.mode == "new" and is_running:
        raise RuntimeError(STILL_RUNNING)
    conversation.wishes.suspenders.clear()
    held = conversation.borrow(may_make=plan.mode == "new")
    held.insists |= plan.mode in ("new", "compact")
    run = conversation.begin(held, plan, by_name=by_name)
    return _handle(conversation, run, receipt=held.passed_on, form=plan.answer_format)


def resume(conversation: Conversation, form: AnswerFormat | None, *, by_name: bool = True) -> Run:
    if run := conversation.live:
        return _handle(conversation, run, form=form)
    return start(conversation, Plan("resume", answer_format=form), by_name=by_name)


async def resume_unasked(conversation: Conversation) -> Run | None:
    """Resumes it for `resume_all`, or gives None if there is nothing that this host can go on with."""
    held = conversation.borrow(may_make=False)
    await held.open()
    if held.live or held.closing or not held.transcript.history.unfinished:
        return None
    if await held.runner.is_obstructed() or held.live or held.closing:
        return None
    if held.writer.lost:  # to claim it again by name would bring back one that was erased
        return None
    conversation.wishes.is_kept = True
    return resume(conversation, None, by_name=False)


def send(conversation: Conversation, message: r.Posted, receipts: set[Receipt]) -> Run:
    """Gives the run that will read a message. Until that is stored, `receipts` has something to wait on.

    It goes by way of the store's mailbox if only the store can tell a repeat, if it must not overtake an
    earlier post, or if this host has no room. Otherwise this process takes the claim and enters it at once.
    """
    conversation.wishes.suspenders.clear()
    conversation.wishes.is_suspended = False
    has_room = conversation.host.has_room or conversation.is_here
    goes_by_mailbox = message.id.startswith(KEYED) or conversation.outbox.is_posting or not has_room
    if conversation.store and goes_by_mailbox:
        posting = conversation.outbox.submit(message)
        receipts.add(receipt := lambda: posting)
        posting.add_done_callback(lambda _: None if failure_of(posting) else receipts.discard(receipt))
        return _handle(conversation, None, message.id, receipt)
    held = conversation.borrow()
    run = held.live or conversation.begin(held, Plan("reply"), by_name=False)
    is_guest = run.rounds is not None and run.rounds.may_be_refused
    handle = _handle(conversation, run, message.id, held.acknowledge, is_guest=is_guest)
    held.intake.deliver(message)
    if held.acknowledge not in receipts:
        receipts.add(held.acknowledge)
        held.closed.add_done_callback(
            lambda _: receipts.discard(held.acknowledge) if held.is_acknowledged else None
        )
    return handle


def suspend(conversation: Conversation, grace: float, by: object = None) -> Future[None]:
    """Suspends the run, and then any that is started by a message that was already on its way.

    If it is `by` a chat, it stays suspended until that is left, or something more is asked of it here.
    """

    def suspend_now() -> Future[None]:
        held, run, conversation.waking.is_asleep_here = conversation.held, conversation.live, False
        conversation.wishes.is_suspended = True
        if run:
            run.wind_down(grace)
        for follower in [each for each in conversation.followers if each.began_here]:
            follower.end_after(run)
        return spawn(conversation.loop, lambda: held.runner.stopped(run)) if held else resolved(None)

    async def suspend_again() -> None:
        await conversation.outbox.arrived()
        if by is None or by in conversation.wishes.suspenders:
            await suspend_now()
        await stopping

    if by is not None:
        conversation.wishes.suspenders.add(by)
    stopping = suspend_now()
    return conversation.errands.start(suspend_again) if conversation.outbox.is_under_way else stopping


def _handle(
    conversation: Conversation,
    run: RunCore | None,
    message_id: str | None = None,
    receipt: Receipt | None = None,
    form: AnswerFormat | None = None,
    *,
    is_guest: bool = False,
) -> Run:
    """Makes the application's `Run`. In a store, that is one which can follow it to another host.

    A guest gets one of its own, since its message is answered even if `run` is refused.
    """
    is_followed = run and not is_guest and isinstance(run.handle and run.handle(), FollowedRun)
    if run and (conversation.store is None or is_followed):
        return run_of(run)
    follower = Follower(conversation, conversation.loop, message_id, form, receipt, is_guest=is_guest)
    if run:
        follower.watch(run)
    else:
        follower.follow()
    return FollowedRun(follower, conversation.host.setup.system)
