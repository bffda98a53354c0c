"""One conversation as this process reaches it, whether or not it has the claim. Used on the host's loop.

Whatever changes a conversation is mail. Its holder enters that at once, and others post it to the store.
The claim is taken when there is work to do here, and given up when there is none.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Protocol, TypeVar

from loguru import logger

from retinue.agent_loop.opening import Plan
from retinue.hosting.agents.tree import Setup
from retinue.hosting.conversations import mail as mailbox
from retinue.hosting.conversations.audience import Audience
from retinue.hosting.conversations.following import FollowedRun, Follower, Receipt
from retinue.hosting.conversations.held import STILL_RUNNING, Held
from retinue.hosting.conversations.mail import Mail
from retinue.hosting.conversations.options import Given
from retinue.hosting.conversations.recording import KEYED
from retinue.hosting.conversations.signals import Signals
from retinue.hosting.conversations.stored import StoredConversation
from retinue.protocol import records as r
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.core import RunCore
from retinue.runs.run import Run, run_of
from retinue.stores.base import (
    ERASED,
    POSTED,
    RELEASED,
    Claim,
    InUse,
    Logs,
    NotFound,
    Store,
    StoreUnreachable,
    TranscriptError,
)
from retinue.system.future import Future, Promise, call_and_wait, failure_of, resolved, spawn
from retinue.system.threads import thread_future
from retinue.system.world import world_of
from retinue.transcript.history import History
from retinue.transcript.transcript import Transcript

_LEAVE_ALONE_FOR = 30.0  # after a worker has failed to open it, or it would be due again at once
_CLAIM_AGAIN_AFTER = (0.25, 0.5, 1, 2, 4, 4)  # and then at each poll: a lease ends without a signal
T = TypeVar("T")
Receipts = set[Receipt]


class Surroundings(Protocol):
    """All the conversations of a host, as one of them sees that."""

    setup: Setup
    signals: Signals
    last_tries: asyncio.Lock

    @property
    def runs_nothing(self) -> bool: ...
    @property
    def has_room(self) -> bool: ...
    def leaves_to_workers(self, given: Given) -> bool: ...
    def nudge(self) -> None: ...
    async def prepare(self, id: str) -> Given: ...
    def borrow(self, conversation: "Conversation", claim: Claim | None) -> Held: ...
    def note(self, conversation: "Conversation") -> None: ...


class Conversation:
    """With no `store` it has no mailbox, and is held from first to last. `logs` is where it is kept."""

    def __init__(
        self, host: Surroundings, id: str, owner: str | None, logs: Logs, store: Store | None
    ) -> None:
        self.host, self.id, self.owner, self.store = host, id, owner, store
        self.stored = StoredConversation(id, owner, logs, store)
        self.loop, self.last_tries = host.setup.system.port.loop, host.last_tries
        self.given = Given()
        self._unsent: r.Options | None = None  # those of `given` that no record has yet
        self.held: Held | None = None
        self.last_transcript: Transcript | None = None  # for a chat that is read after it was left
        self.followers: dict[Follower, None] = {}
        self.audience = Audience(
            self.stored, host.setup.id, host.signals, self.loop, lambda: self._is_open_here
        )
        self._chats = self._writers = self._errands = 0
        self._is_kept = False  # its run goes on though no chat is open
        self._is_asleep = False  # it fell asleep here, so it is this process's to wake
        self._refusals = 0  # how often in a row it wanted the claim, and another process had it
        self._alarm: asyncio.TimerHandle | None = None
        self._last_post: Future[bool] | None = None
        self.closing = False
        self.closed: Promise[None] = Promise(self.loop)

    @property
    def live(self) -> RunCore | None:
        return self._staying.live if self._staying else None

    @property
    def is_asleep_here(self) -> bool:
        return self._is_asleep

    @property
    def is_active(self) -> bool:
        return self.held is not None and bool(self.held.undrained or not self.held.is_open)

    @property
    def _is_open_here(self) -> bool:
        return self.held is not None and self.held.is_open

    @property
    def _staying(self) -> Held | None:
        """The claim, unless it is being given up. It may still be opening."""
        return self.held if self.held and not self.held.closing else None

    @property
    def _is_here(self) -> bool:
        return self._is_open_here and self._staying is not None

    @property
    def _runs_it(self) -> bool:
        """Whether this process goes on with the run if it gets the claim. The last holder may have died."""
        is_followed = any(not each.result.done() for each in self.followers)
        return self._is_asleep or (is_followed and not self._leaves_it)

    @property
    def _leaves_it(self) -> bool:
        return self.host.runs_nothing or self.host.leaves_to_workers(self.given)

    def _is_due_elsewhere(self, history: History) -> bool:
        """Whether it has work that this process is not doing, and that a worker would do given the claim."""
        if history.blocked:
            return not history.blocked.lasting
        run = history.open_run
        if not history.is_runnable(world_of(self.loop).now()) or (run and run.suspended):
            return False
        return self._leaves_it or bool(run and (run.is_woken or run.waiting))

    # The claim

    def hold_for_good(self, held: Held) -> None:
        self.held, self.last_transcript = held, held.transcript
        held.closed.add_done_callback(lambda _: self._given_up(held))
        if held.transcript.loaded:
            held.finish_opening()

    def borrow(self, claim: Claim | None = None, *, unasked: bool = False) -> Held:
        """What the host does `unasked` must not bring back a conversation that has been erased."""
        if self.closing:
            raise RuntimeError("this conversation has been closed")
        if (held := self.held) and self.store and (claim or held.writer.lost):
            # One that is still opening has lost a race with this host's worker, and its runs will hear so.
            held.close(stop_runs=held.is_open)
        if held and not held.closing:
            if held.writer.lost:
                raise TranscriptError(f"the conversation {self.id!r} has another writer now: open it again")
            held.writer.makes |= not unasked
            return held
        if self.store is None:
            raise RuntimeError("this conversation has been closed")
        earlier, held = held, self.host.borrow(self, claim)
        self.held, held.comes_after = held, earlier.closed if earlier else None
        held.writer.makes = not unasked
        held.closed.add_done_callback(lambda _: self._given_up(held))
        if self._unsent:
            held.deliver(self._unsent)
            self._unsent = None
        held.open().add_done_callback(lambda opening: self._opened(held, opening))
        return held

    async def prepare(self) -> Given:
        if self.store is None:
            return Given()
        await self.host.signals.listening()
        return await self.host.prepare(self.id)

    def _opened(self, held: Held, opening: Future[None]) -> None:
        if error := failure_of(opening):
            self._refusals = self._refusals + 1 if isinstance(error, InUse) else 0
            if 0 < self._refusals <= len(_CLAIM_AGAIN_AFTER):
                self._set_alarm(_CLAIM_AGAIN_AFTER[self._refusals - 1], self._contest)
            early, held.early = [*held.transcript.take_early_records(), *held.early], []
            held.close(stop_runs=False)
            for each in early:
                if isinstance(each, r.Options) and not isinstance(error, InUse):
                    self._unsent = each | (self._unsent or r.Options())
                elif isinstance(mail := r.RunCancelled() if isinstance(each, r.RunClosed) else each, Mail):
                    held.forwarded.append(self.submit(mail))
        else:
            self._refusals = 0
            self.audience.catch_up(held.writer.last_event)
        self.reconsider()

    def _given_up(self, held: Held) -> None:
        if self.held is held:
            self.held = None
        if self.store is None:
            self.closing = True
        elif held.is_open and not held.is_asleep and (self.closing or not self._chats):
            self.last_transcript = held.transcript
        if self.store and held.is_open and not self.closing and self.held is None:
            self._is_asleep = self._wakes_here(held)
            self.audience.announce()
            if held.writer.is_left_due and not held.writer.lost:
                # Whoever posted while it was closing found it held, and left the item to its holder.
                self._chore(self._attend_if_there_is_mail)
        self.reconsider()

    def _wakes_here(self, held: Held) -> bool:
        """Sets the alarm if so."""
        now, history = world_of(self.loop).now(), held.transcript.history
        standing = history.standing(now, None)
        if self._alarm:
            self._alarm.cancel()
        is_wanted = (self._chats or self._is_kept) and not self.host.leaves_to_workers(self.given)
        is_due = held.is_asleep and standing.state == "working"  # its mail came while it was being looked at
        sleeps = standing.state == "waiting" or (standing.state == "idle" and history.schedules)
        if not (is_wanted and (sleeps or is_due)):
            return False
        if standing.wake_at is not None:
            self._set_alarm(standing.wake_at - now, lambda: self._chore(self._attend))
        return True

    def _set_alarm(self, seconds: float, ring: Callable[[], object]) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self.loop.call_later(seconds, ring, context=Context())

    def _contest(self) -> None:
        if self._refusals and self._runs_it and not self.closing:
            self._chore(self._attend)

    async def _attend_if_there_is_mail(self) -> None:
        store = self.store
        assert store is not None
        is_mine = self._is_asleep or not self.host.leaves_to_workers(self.given)
        if is_mine and await thread_future(lambda: bool(store.mail(self.id)), "store"):
            await self._attend()

    async def _attend(self, *, to_run: bool = False) -> None:
        """Enter its mail, and go on with its run if that is this process's to do."""
        is_opening = not self._is_here
        held = self.borrow(unasked=True)
        await held.open()
        if not (is_opening and to_run):
            await held.take_mail()
        is_runnable = held.transcript.history.is_runnable(world_of(self.loop).now())
        if (to_run or self._runs_it) and is_runnable and not (held.live or held.closing):
            self._is_kept = self._is_kept or to_run
            self._begin(held, Plan("resume"), by_name=False)

    def take_up(self, claim: Claim | None) -> None:
        """For a worker."""
        held = self.borrow(claim, unasked=True)
        if claim:
            held.lingers_for = _LEAVE_ALONE_FOR
        self._chore(lambda: self._attend(to_run=True))

    def errand(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """The conversation stays open until it is done. It is no part of any run that asked for it."""

        async def run() -> T:
            try:
                return await work()
            finally:
                self._errands -= 1
                self.reconsider()

        self._errands += 1
        return Context().run(spawn, self.loop, run)

    def ask(self, work: Callable[..., Awaitable[T]], *arguments: object) -> Future[T]:
        """From any thread: `work(self, *arguments)` as an errand."""
        return call_and_wait(self.loop, lambda: self.errand(lambda: work(self, *arguments)))

    def _chore(self, work: Callable[[], Awaitable[None]]) -> Future[None]:
        """An errand whose failure is nobody's to handle."""

        async def run() -> None:
            try:
                await work()
            except InUse:
                pass
            except NotFound:
                self._chore(self.stop_if_erased)
            except Exception as error:
                if not self.closing:
                    logger.opt(exception=error).error(
                        "The conversation {!r} could not be attended to", self.id
                    )

        return self.errand(run)

    # Runs

    def _begin(self, held: Held, plan: Plan, *, by_name: bool) -> RunCore:
        spares_sleeper = self._is_asleep or self.host.leaves_to_workers(self.given)
        run = held.start(plan, by_name=by_name, spares_sleeper=spares_sleeper)
        self._is_asleep = False
        self.host.note(self)
        return run

    def start(self, plan: Plan, *, by_name: bool = True) -> Run:
        if plan.mode == "new" and any(each.began_here and not each.result.done() for each in self.followers):
            raise RuntimeError(STILL_RUNNING)
        return self._handle(self._begin(self.borrow(), plan, by_name=by_name), None, plan.answer_format)

    def resume(self, answer_format: AnswerFormat | None, *, by_name: bool = True) -> Run:
        if run := self.live:
            return self._handle(run, None, answer_format)
        return self.start(Plan("resume", answer_format=answer_format), by_name=by_name)

    def send(self, message: r.Posted, receipts: Receipts) -> Run:
        """The run that will read it. `receipts` has something to wait on until the message is stored."""
        is_in_order = self._last_post is None or self._last_post.done()
        may_run_here = self.host.has_room or self._is_here
        if self.store and (message.id.startswith(KEYED) or not (is_in_order and may_run_here)):
            posting = self.submit(message)
            receipts.add(receipt := lambda: posting)
            posting.add_done_callback(lambda _: None if failure_of(posting) else receipts.discard(receipt))
            return self._handle(None, message.id, None, receipt)
        held = self.borrow()
        run = held.live or self._begin(held, Plan("reply"), by_name=False)
        handle = self._handle(run, message.id, None, held.acknowledge)
        held.deliver(message)
        if held.acknowledge not in receipts:
            receipts.add(held.acknowledge)
            held.closed.add_done_callback(
                lambda _: receipts.discard(held.acknowledge) if held.is_acknowledged else None
            )
        return handle

    async def resume_unasked(self) -> Run | None:
        """For `resume_all`. None if there is nothing that this host can go on with."""
        held = self.borrow(unasked=True)
        await held.open()
        if held.live or held.closing or not held.transcript.history.unfinished:
            return None
        if await held.is_obstructed() or held.live or held.closing:
            return None
        self._is_kept = True
        return self.resume(None, by_name=False)

    def has_new_message(self) -> None:
        if (held := self._staying) and not (held.live or self.host.runs_nothing):
            self._is_kept = True
            self._begin(held, Plan("reply"), by_name=False)

    def suspend(self, grace: float) -> Future[None]:
        held, run, self._is_asleep = self.held, self.live, False
        if run:
            run.wind_down(grace)
        for follower in [each for each in self.followers if each.began_here]:
            follower.end_after(run)
        return spawn(self.loop, lambda: held.stopped(run)) if held else resolved(None)

    def _handle(
        self,
        run: RunCore | None,
        message_id: str | None,
        form: AnswerFormat | None,
        receipt: Receipt | None = None,
    ) -> Run:
        if run and (self.store is None or isinstance(run.handle and run.handle(), FollowedRun)):
            return run_of(run)
        follower = Follower(self, self.loop, message_id, form, receipt)
        if run:
            follower.watch(run)
        else:
            self.loop.call_soon(follower.follow)
        system = self.host.setup.system
        return FollowedRun(follower, lambda: RunCore.stand_in(system), system.port.defer)

    # Mail

    def submit(self, mail: Mail) -> Future[bool]:
        """`post`, in its turn among the others."""
        if self._unsent and self.store:
            unsent, self._unsent = self._unsent, None
            self.submit(unsent)
        before = self._last_post

        async def in_turn() -> bool:
            if before and not before.done():
                await before  # if that fails, this must not overtake it
            return await self.post(mail)

        self._last_post = self.errand(in_turn)
        return self._last_post

    async def post(self, mail: Mail) -> bool:
        """Returns once it is stored. False if one like it came first, or it is known to have no effect."""
        if (store := self.store) is None:
            held = self.borrow()
            await held.open()
            await held.read_children()
            had_effect = held.deliver(mail)
            await held.saved()
            return had_effect
        item, makes = mailbox.as_item(mail), isinstance(mail, r.Posted | r.Options | r.Scheduled)
        try:
            is_new = await thread_future(lambda: store.post(self.id, item, self.owner, make=makes), "store")
        except NotFound:
            if makes:
                raise
            return False  # it has been erased since it was looked at
        self.host.nudge()
        # A reply goes on with a run that is asleep, and not with one that was suspended.
        is_reply = isinstance(mail, r.PromptAnswered | r.CallSettled | r.RunAdvanced)
        is_mine = isinstance(mail, r.RunCancelled) or not (
            is_reply or self.host.leaves_to_workers(self.given)
        )
        if is_new and not self.closing and (is_mine or self._is_asleep or self._staying):
            await self._chore(self._attend)
        return is_new

    # Options

    def give(self, given: Given, options: r.Options | None) -> None:
        self.given |= given
        if held := self._staying:
            if options:
                held.deliver(options)
            if held.is_open:
                held.bind()
        elif options:
            self._unsent = (self._unsent or r.Options()) | options

    async def enter(self) -> None:
        """Another owner's conversation is refused, and new options reach one that exists, wherever it is."""
        if self.held and self.store is None:
            await self.held.open()
            return
        if self._unsent is None:
            if self.owner is not None:
                await thread_future(self.stored.check_owner, "store")
            return
        stored, root = await thread_future(lambda: self.stored.read(with_children=False), "store")
        if stored and (unsent := self._unsent):
            self._unsent = None
            if mailbox.has_effect(root, unsent):
                await self.submit(unsent)

    # Looking in

    def history(self) -> History:
        """It blocks, unless the conversation is in memory."""
        if (held := self.held) and held.transcript.loaded:
            return held.transcript.history
        if self.last_transcript and (self.closing or self.store is None):
            return self.last_transcript.history
        return self.stored.read(with_children=False)[1].history

    async def view(self, *, with_children: bool = True) -> Transcript:
        """Not to be changed, since it is the holder's own if that is here."""
        if (held := self.held) and not (held.closing or held.writer.lost):
            with contextlib.suppress(InUse, NotFound):  # the store then tells how it stands
                await held.open()
                await held.read_children()
                if held.writer.holds_claim:  # or another process may have gone on with it
                    return held.transcript
        if held and held.closing:
            await held.closed
        return (await thread_future(lambda: self.stored.read(with_children=with_children), "store"))[1]

    def keep_events(self) -> None:
        if self.store is None and self.held:
            self.held.record_events()

    # Signals

    def hear(self, signal: bytes) -> None:
        if self.store is None or self.closing:
            return
        self.audience.hear(signal)
        if signal == POSTED and (self._is_asleep or self._staying):
            self._chore(self._attend)
        elif signal == RELEASED:
            self._contest()
        elif signal == ERASED:
            self._chore(self.stop_if_erased)

    def poll(self, *, renew: bool) -> None:
        """Now and then, since any signal may be lost."""
        if self._is_here:
            self._chore(self._attend)
        else:
            self._contest()
            if self.followers or self.audience.is_read_here:
                self._chore(lambda: self._look_for_news(renew))

    async def _look_for_news(self, renew: bool) -> None:
        with contextlib.suppress(StoreUnreachable):
            await self.stop_if_erased()
            self.audience.poll(renew=renew)
            for follower in list(self.followers):
                await follower.end_if_erased()

    async def stop_if_erased(self) -> None:
        """The signal may be late, and the id in use again."""
        held = self.held if self._is_here else None
        followers = [each for each in self.followers if each.is_stored]
        store = self.store
        assert store is not None
        if await thread_future(lambda: store.find(self.id), "store"):
            return
        self._is_asleep, self._refusals = False, 0
        self.audience.erased()
        for follower in followers:
            follower.erased()
        if held:
            held.writer.lost = True
            for run in held.undrained:
                run.stop()
            await held.close()

    # Holding and closing

    def hold(self) -> None:
        self._chats += 1

    def note_writer(self) -> None:
        """A chat that has written keeps the claim, and so the conversation in memory, between its runs."""
        self._writers += 1

    def keep_running(self) -> None:
        self._is_kept = self._is_kept or bool(self.live or self._is_asleep or self.followers or self._errands)

    def let_go(self, *, wrote: bool) -> Future[None] | None:
        """Gives the future of the claim's release, if this ends it."""
        self._chats, self._writers = self._chats - 1, self._writers - wrote
        if not (self._chats or self._is_kept):
            self._is_asleep, self._refusals = False, 0
            self.followers = {each: None for each in self.followers if not each.began_here}
            if self.held:
                self.held.close()
        held = self.held
        self.reconsider()
        return held.closed if held and held.closing else None

    def reconsider(self) -> None:
        """Give up the claim, and then the conversation, as soon as nothing here needs it."""
        held = self._staying
        if held and not (held.undrained or self._errands) and (held.is_open or not self.store):
            history = held.transcript.history
            self._is_kept = self._is_kept and bool(
                history.schedules or (self._is_asleep and history.open_run)
            )
            is_wanted = (self._writers and not self._is_due_elsewhere(history)) if self.store else self._chats
            if not is_wanted:
                held.close()
        if self.held is None and not (self._chats or self._errands or self._is_asleep or self.followers):
            self.closing = True
        if self.closing and not (self.held or self._errands or self.closed.done()):
            if self._alarm:
                self._alarm.cancel()
            self.audience.close()
            self.closed.resolve(None)
        self.host.note(self)

    def close(self) -> Future[None]:
        self.closing, self._is_asleep = True, False
        if self.held:
            self.held.close()
        self.reconsider()
        return self.closed

    async def followers_ended(self) -> None:
        if tasks := [each.task for each in self.followers if each.task]:
            await asyncio.wait(tasks)
