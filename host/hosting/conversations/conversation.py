"""When this process takes a conversation's claim, and when it gives it up. Used on the host's loop.

Whatever changes a conversation is mail. Its holder enters that at once, and others post it through their
`outbox`. The claim is taken when there is work to do here, and given up when there is none, until `waking`
says to come back. `running.py`, `asking.py` and `looking.py` have what the application does with a
`Conversation`, and `news.py` what other hosts do.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from loguru import logger

from retinue.agent_loop.opening import Plan
from retinue.hosting.agents.tree import Setup
from retinue.hosting.conversations.audience import Audience
from retinue.hosting.conversations.errands import Errands
from retinue.hosting.conversations.following import Follower
from retinue.hosting.conversations.held import Held
from retinue.hosting.conversations.mail import Mail
from retinue.hosting.conversations.options import Given
from retinue.hosting.conversations.outbox import Outbox
from retinue.hosting.conversations.preparing import preparing
from retinue.hosting.conversations.signals import Signals
from retinue.hosting.conversations.stored import StoredConversation
from retinue.hosting.conversations.waking import Waking
from retinue.hosting.conversations.wishes import Wishes
from retinue.protocol import records as r
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.core import RunCore
from retinue.stores.base import ERASED, Claim, InUse, Logs, NotFound, Store, TranscriptError
from retinue.system.future import Future, Promise, call_and_wait, failure_of
from retinue.system.threads import on_store_thread
from retinue.system.world import world_of
from retinue.transcript.history import History
from retinue.transcript.transcript import Transcript

T = TypeVar("T")


class Surroundings(Protocol):
    """This is what one conversation needs of the host's `Registry`."""

    setup: Setup
    signals: Signals
    last_tries: asyncio.Lock

    @property
    def runs_nothing(self) -> bool: ...
    @property
    def has_room(self) -> bool: ...
    def leaves_to_workers(self, *, has_objects: bool) -> bool: ...
    def nudge(self) -> None: ...
    def hear(self, id: str, signal: bytes) -> None: ...
    async def prepare(self, id: str) -> Given: ...
    def borrow(self, conversation: "Conversation", claim: Claim | None) -> Held: ...
    def note(self, conversation: "Conversation") -> None: ...


class Conversation:
    """One conversation as this process reaches it. While the process has the claim, that is `held`.

    `logs` is where it is kept. With no `store` it has no mailbox, and is held from first to last.
    """

    def __init__(
        self, host: Surroundings, id: str, owner: str | None, logs: Logs, store: Store | None
    ) -> None:
        self.host, self.id, self.owner, self.store = host, id, owner, store
        self.stored = StoredConversation(id, owner, logs, store)
        self.loop, self.signals, self.last_tries = host.setup.system.port.loop, host.signals, host.last_tries
        self.given = Given()
        self._run_format: AnswerFormat | None = None  # the last run's own, which it needs again after a sleep
        self.errands = Errands(self.loop, self.reconsider, self._chore_failed)
        self.outbox, self.waking = Outbox(self), Waking(self.loop, self.attend_soon, self.contest)
        self.held: Held | None = None
        self.last_transcript: Transcript | None = None  # for a chat that is read after it was left
        self.followers: dict[Follower, None] = {}
        self.audience = Audience(
            self.stored, host.setup.id, host.signals, self.loop, lambda: self._is_open_here
        )
        self.wishes = Wishes()
        self.closing = False
        self.closed: Promise[None] = Promise(self.loop)

    @property
    def live(self) -> RunCore | None:
        return self.staying.live if self.staying else None

    @property
    def is_active(self) -> bool:
        return self.held is not None and bool(self.held.runner.undrained or not self.held.is_open)

    @property
    def _is_open_here(self) -> bool:
        return self.held is not None and self.held.is_open

    @property
    def staying(self) -> Held | None:
        """Gives the claim, which may still be opening, unless it is being given up."""
        return self.held if self.held and not self.held.closing else None

    @property
    def opening_with_mail(self) -> Future[None] | None:
        """Gives the opening of the claim, if a prompt, a message or a cancel is waiting for it."""
        if (held := self.held) is None or held.is_open:
            return None
        has_mail = not all(isinstance(each, r.Options) for each in held.intake.early)
        return held.open() if has_mail or (held.insists and held.live) else None

    @property
    def is_here(self) -> bool:
        return self._is_open_here and self.staying is not None

    @property
    def _runs_it(self) -> bool:
        """Whether this process goes on with the run if it gets the claim, as after the holder's death."""
        is_followed = any(not each.result.done() for each in self.followers)
        is_its_own = self.waking.is_asleep_here or (is_followed and not self._is_run_by_others)
        return is_its_own and not self.wishes.is_suspended

    @property
    def is_left_to_workers(self) -> bool:
        needs_type = self._run_format is not None and self._run_format.validates
        return self.host.leaves_to_workers(has_objects=needs_type or self.given.has_objects)

    @property
    def _is_run_by_others(self) -> bool:
        return self.host.runs_nothing or self.is_left_to_workers

    def _is_due_elsewhere(self, history: History) -> bool:
        """Whether it has work that this process is not doing, and that a worker would do given the claim."""
        if history.blocked:
            return not history.blocked.lasting
        run = history.open_run
        if not history.is_runnable(world_of(self.loop).now()):
            return False
        if self.wishes.suspenders and (run is None or run.suspended) and not self.host.runs_nothing:
            return False
        if run and run.suspended:
            return self._is_run_by_others or bool(self.followers)
        return self._is_run_by_others or bool(run and (run.is_woken or run.waiting))

    # The claim

    def hold_for_good(self, held: Held) -> None:
        self.held, self.last_transcript = held, held.transcript
        held.closed.add_done_callback(lambda _: self._given_up(held))
        if held.transcript.loaded:
            held.finish_opening()

    def borrow(self, claim: Claim | None = None, *, may_make: bool = True) -> Held:
        """Takes the claim, or keeps it. Without `may_make`, one that does not exist fails to open."""
        if self.closing:
            raise RuntimeError("this conversation has been closed")
        if (held := self.held) and self.store and (claim or held.writer.lost):
            # One that is still opening has lost a race with this host's worker, and its runs will hear so.
            held.close(stop_runs=held.is_open)
        if held and not held.closing:
            if held.writer.lost:
                raise TranscriptError(f"the conversation {self.id!r} has another writer now: open it again")
            held.writer.makes |= may_make
            return held
        if self.store is None:
            raise RuntimeError("this conversation has been closed")
        earlier, held = held, self.host.borrow(self, claim)
        self.held, held.comes_after = held, earlier.closed if earlier else None
        held.writer.makes = may_make
        held.closed.add_done_callback(lambda _: self._given_up(held))
        if earlier:
            self._rescue_options(earlier)
        if options := self.outbox.take_options():
            held.intake.deliver(options)
        held.open().add_done_callback(lambda opening: self._opened(held, opening))
        return held

    async def prepare(self) -> Given:
        if self.store is None:
            return Given()
        await self.signals.listening()
        async with preparing(self.host, self.id):
            return await self.host.prepare(self.id)

    def _opened(self, held: Held, opening: Future[None]) -> None:
        """If the claim could not be had, what was sent meanwhile goes to the store's mailbox instead."""
        self.waking.note_claim(error := failure_of(opening))
        if error:
            early, held.intake.early = held.intake.early, []
            held.close(stop_runs=False)
            self.outbox.disown_messages()
            for each in early:
                has_nothing_to_end = isinstance(error, NotFound) and not held.forwarded
                if isinstance(each, r.Options) and not isinstance(error, InUse):
                    self.outbox.put_back(each)
                elif not (isinstance(each, r.RunCancelled) and has_nothing_to_end):
                    held.forwarded.append(self.outbox.submit(each, may_make=held.writer.makes))
        else:
            self.audience.catch_up(held.writer.last_event)
        self.reconsider()

    def _given_up(self, held: Held) -> None:
        if self.held is held:
            self.held = None
            if self.store and self._rescue_options(held) and not self.closing:
                self.errands.chore(lambda: self.outbox.send_options(r.Options()))
        if self.store is None:
            self.closing = True
        elif held.is_open and not held.is_asleep and (self.closing or not self.wishes.chats):
            self.last_transcript = held.transcript
        if self.store and held.is_open and not self.closing and self.held is None:
            history = held.transcript.history
            self.wishes.is_suspended &= history.unfinished  # an idle one still wakes for its schedules
            is_wanted = self.wishes.is_wanted and not (self.is_left_to_workers or self.wishes.is_suspended)
            self.waking.note_release(history, fell_asleep=held.is_asleep, is_wanted=is_wanted)
            if held.runner.was_cut_off and self.followers:  # with no worker, they would wait for ever
                self.waking.try_again()
            self.audience.announce()
            if held.writer.is_left_due and not (held.writer.lost or self.wishes.is_suspended):
                # Whoever posted while it was closing found it held, and left the item to its holder.
                self.errands.chore(self._attend_if_there_is_mail)
        self.reconsider()

    # Attending

    def attend_soon(self) -> Future[None]:
        return self.errands.chore(self.attend)

    def contest(self) -> None:
        """Tries again to open the conversation, if the run is still this process's to do."""
        if self.waking.was_refused and self._runs_it and not self.closing:
            self.attend_soon()

    async def _attend_if_there_is_mail(self) -> None:
        store = self.store
        assert store is not None
        is_mine = self.waking.is_asleep_here or not self.is_left_to_workers
        mail = await on_store_thread(store.mail, self.id) if is_mine else []
        if mail:
            await self.attend()

    async def attend(self) -> None:
        """Takes the claim, enters the mail, and goes on with the run if that is this process's to do."""
        held = self.borrow(may_make=False)
        await held.open()
        await held.intake.take_mail()
        if self._runs_it:
            self._go_on(held)

    def take_up(self, claim: Claim | None = None) -> None:
        """Runs the conversation for this host's worker, which may have claimed it already."""
        held = self.borrow(claim, may_make=False)

        async def work() -> None:
            await (held.intake.take_mail() if held.is_open else held.open())  # an opening enters the mail too
            self.wishes.is_kept |= self._go_on(held)

        self.errands.chore(work)

    def _go_on(self, held: Held) -> bool:
        """Resumes the run if it is due and not at work, and gives whether it did."""
        is_due = held.transcript.history.is_runnable(world_of(self.loop).now())
        if goes_on := is_due and not (held.runner.unended(None) or held.closing):
            self.begin(held, Plan("resume"), by_name=False)
        return goes_on

    def ask(self, work: Callable[..., Awaitable[T]], *arguments: object) -> Future[T]:
        """Runs `work(self, *arguments)` as an errand. Any thread may call it."""
        return call_and_wait(self.loop, lambda: self.errands.start(lambda: work(self, *arguments)))

    def _chore_failed(self, error: Exception) -> None:
        if isinstance(error, NotFound):
            self.host.hear(self.id, ERASED)
        elif not (self.closing or isinstance(error, InUse)):
            logger.opt(exception=error).error("The conversation {!r} could not be attended to", self.id)

    # Runs

    def begin(self, held: Held, plan: Plan, *, by_name: bool) -> RunCore:
        spares_sleeper = self.waking.is_asleep_here or self.is_left_to_workers
        run = held.runner.start(plan, by_name=by_name, spares_sleeper=spares_sleeper)
        run.on_cancel = held.intake.note_cancel
        self.wishes.is_suspended = self.wishes.is_left = False
        self.waking.is_asleep_here, self._run_format = False, plan.answer_format or self._run_format
        self.host.note(self)
        return run

    def format_for(self, schema: dict[str, Any], prepared: Given) -> AnswerFormat | None:
        """Finds the application's own type for a stored schema, so that the answer is one of those."""
        known = (
            self.given.output,
            prepared.output,
            self._run_format,
            self.host.setup.roster.main.answer_format,
        )
        fitting = [each for each in known if each and each.stands_for(schema)]
        return min(fitting, key=lambda each: each.schema != schema, default=None)

    def note_message(self, id: str) -> None:
        """Starts a run for a message, unless one is at work. One from a chat here lasts as that chat does."""
        if is_own := self.outbox.take_if_own(id):
            for follower in self.followers:
                follower.began_here |= follower.message_id == id
        is_unwanted = self.host.runs_nothing or (is_own and self.wishes.is_left)
        if (held := self.staying) and not (held.live or is_unwanted):
            self.wishes.is_kept |= not is_own
            self.begin(held, Plan("reply"), by_name=False)

    # Mail

    async def post(self, mail: Mail, *, may_make: bool = True) -> bool:
        """Returns once the mail is stored. Gives False if it is a repeat, or is known to have no effect.

        Without `may_make`, it does not bring back a conversation that has been erased.
        """
        if self.store is None:
            # A call may reach its timeout while its run winds down.
            held = self.held if self.is_active and isinstance(mail, r.CallSettled) else None
            return await (held or self.borrow()).take(mail)
        is_new = await self.outbox.store(mail, may_make, is_own=not self.is_left_to_workers)
        self.host.nudge()
        # A reply goes on with a run that is asleep, and not with one that was suspended.
        is_reply = isinstance(mail, r.PromptAnswered | r.CallSettled | r.RunAdvanced)
        is_mine = isinstance(mail, r.RunCancelled) or not (is_reply or self.is_left_to_workers)
        if is_new and not self.closing and (is_mine or self.waking.is_asleep_here or self.staying):
            await self.attend_soon()
        return is_new

    # Options

    def give(self, given: Given, options: r.Options | None) -> None:
        """Takes the application's options. `options` is the part of them that can be stored."""
        self.given |= given
        if options:
            self.outbox.add_options(options)
        if held := self.staying:
            if unsent := self.outbox.take_options():
                held.intake.deliver(unsent)
            if held.is_open:
                held.runner.bind()

    def _rescue_options(self, held: Held) -> bool:
        if options := held.intake.take_unsaved_options():
            self.outbox.put_back(options)
        return options is not None

    # Leaving and closing

    def keep_running(self) -> None:
        self.wishes.is_kept |= bool(self.live or self.waking.is_asleep_here or self.followers or self.errands)

    def let_go(self, *, wrote: bool) -> Future[None] | None:
        """Counts a chat as left. If that ends the claim, it gives the future of the release."""
        self.wishes.leave(wrote=wrote)
        if self.wishes.is_left:
            self.waking.forget()
            for follower in [] if self._is_run_by_others else list(self.followers):
                if not follower.is_stored:
                    follower.end_after(self.live)
            if self.held and (wrote or self.held.is_ahead_of_store):  # or else a worker is taking it up
                self.held.close()
        held = self.held
        self.reconsider()
        return held.closed if held and held.closing else None

    def reconsider(self) -> None:
        """Gives up the claim, and then closes the conversation, as soon as nothing here needs it."""
        if self.wishes.is_left:  # the follower of a run that is falling asleep is listed late
            self.followers = {each: None for each in self.followers if not each.began_here}
        held = self.staying
        if held and not (held.runner.undrained or self.errands) and (held.is_open or not self.store):
            history = held.transcript.history
            self.wishes.is_kept &= bool(
                history.schedules or (self.waking.is_asleep_here and history.open_run)
            )
            is_written_to = self.wishes.writers and not self._is_due_elsewhere(history)
            if not (is_written_to if self.store else self.wishes.chats):
                held.close()
        is_in_use = self.wishes.chats or self.errands or self.followers
        if not (self.held or is_in_use or self.waking.is_asleep_here):
            self.closing = True
        if self.closing and not (self.held or self.errands or self.closed.done()):
            self.waking.close()
            self.audience.close()
            self.closed.resolve(None)
        self.host.note(self)

    def close(self) -> Future[None]:
        self.closing, self.waking.is_asleep_here = True, False
        if self.held:
            self.held.close()
        self.reconsider()
        return self.closed
