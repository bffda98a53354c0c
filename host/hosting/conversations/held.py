"""A conversation while this process has its claim. Used on the host's loop.

opening   it is being claimed and read, and what is sent waits in order
open      its `intake` enters its mail, and its `runner` starts its runs
closing   its run is suspended, or is asleep, and its last records are being stored
closed    the claim is given up
"""

import asyncio
import contextlib
from collections.abc import Callable
from contextvars import Context

from retinue.hosting.agents.tree import Setup
from retinue.hosting.conversations.borrower import Borrower
from retinue.hosting.conversations.intake import Intake
from retinue.hosting.conversations.mail import Mail, has_effect
from retinue.hosting.conversations.options import Given
from retinue.hosting.conversations.runner import Runner
from retinue.hosting.conversations.signals import WANTED
from retinue.protocol import records as r
from retinue.runs.cancel_scope import CANCEL
from retinue.runs.core import RunCore
from retinue.stores.base import Claim, InUse, NotFound, StoreUnreachable, TranscriptError
from retinue.system.future import Future, Promise, call_on, failure_of, resolved, spawn
from retinue.system.threads import on_store_thread
from retinue.transcript.transcript import Transcript

_CHILD_WAITS_FOR_CLAIM, _IDLE_HOLDER_GETS = 60.0, 3.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class Held:
    """One period for which this process has the claim. Closing suspends a `durable` run, and cancels others.

    `release` gives up the claim. It is called once, and it blocks. If the conversation cannot be opened,
    `set_aside` is offered the claim instead, and gives whether it took it.
    """

    def __init__(
        self,
        borrower: Borrower,
        setup: Setup,
        transcript: Transcript,
        release: Callable[[], None],
        *,
        durable: bool,
        may_sleep: bool = False,
        set_aside: Callable[[Claim], bool] | None = None,
    ) -> None:
        assert transcript.writer is not None
        self.borrower, self.transcript, self.writer = borrower, transcript, transcript.writer
        self._setup, self._loop, self._release, self.is_durable = setup, borrower.loop, release, durable
        self._set_aside, self._prepared = set_aside, Given()
        self._opening: Future[None] | None = None
        self.comes_after: Future[None] | None = None  # the release of this process's previous claim
        self.forwarded: list[Future[bool]] = []  # the posts of what was sent, if it could not be opened
        self.is_open = self.closing = self.is_asleep = self._is_released = False
        self.closed: Promise[None] = Promise(self._loop)
        self.insists = False  # its work cannot be posted, so a holder that is idle is asked to make way
        self.runner = Runner(self, setup, may_sleep=may_sleep)
        self.intake = Intake(self, self.runner)

    @property
    def live(self) -> RunCore | None:
        return self.runner.live

    @property
    def given(self) -> Given:
        return self._prepared | self.borrower.given

    @property
    def is_ahead_of_store(self) -> bool:
        """Whether it may know more than the store. One that is opening with nothing to enter does not."""
        return self.is_open or bool(self.intake.early or self.live) or self.borrower.store is None

    # Opening

    def open(self) -> Future[None]:
        if self.is_open:
            return resolved(None)
        if self._opening is None:
            opening = self._opening = Promise[None](self._loop)
            work = Context().run(spawn, self._loop, lambda: self._open(opening))
            work.add_done_callback(lambda _: opening.fulfil(work.get))  # if the task is cancelled
        return self._opening

    async def _open(self, opening: Promise[None]) -> None:
        """Ends `opening` in the same step, so that nothing can be sent to a claim that has failed."""
        try:
            await self._read_and_enter()
        except Exception as error:
            opening.fail(error)
        opening.resolve(None)

    async def _read_and_enter(self) -> None:
        if self.comes_after:
            await self.comes_after
        self._prepared = await self.borrower.prepare()
        options = self._prepared.checked(self._setup)
        await self._claim_and_read()
        own = self.borrower.outbox.all_options
        if own and self.writer.makes and self.transcript.history.options == r.Options():
            options = (options or r.Options()) | own  # it is new, or has been erased since they were stored
        items, self.writer.mail_at_opening = self.writer.mail_at_opening, ()
        self.finish_opening(options, self.intake.untaken(items))

    async def _claim_and_read(self) -> None:
        began, pause = self._loop.time(), _FIRST_PAUSE
        while True:
            makes = self.writer.makes
            try:
                return await self.transcript.open()
            except NotFound:
                if makes == self.writer.makes:  # or else a prompt has come meanwhile, which makes it
                    raise
            except InUse:
                if self.closing or not await self._waits_for_claim(self._loop.time() - began):
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _waits_for_claim(self, waited: float) -> bool:
        if self.live and self.live.link:  # another's child cannot move, so it waits out a dead holder's lease
            return waited < _CHILD_WAITS_FOR_CLAIM
        return self.insists and waited < _IDLE_HOLDER_GETS and await self._ask_idle_holder_to_let_go()

    async def _ask_idle_holder_to_let_go(self) -> bool:
        """Gives False, and asks nothing, if it has unfinished work that nobody has cancelled."""
        # This is read first, since the holder takes the cancel in the same write that makes it idle.
        if await on_store_thread(self.borrower.stored.has_cancel):
            return True
        stored = await on_store_thread(self.borrower.stored.find)
        if is_idle := stored is not None and stored.state == "idle":
            self.borrower.signals.send(self.borrower.id, WANTED)
        return is_idle

    def finish_opening(
        self, prepared: r.Options | None = None, waiting: dict[str, Mail] | None = None
    ) -> None:
        if self.borrower.store or self.writer.last_event:
            self.runner.record_events()
        self.is_open = True
        self.intake.open(prepared, waiting or {})

    # Storing

    async def saved(self) -> None:
        if saving := self.writer.saved():
            await saving

    def has_stored(self, options: r.Options) -> bool:
        is_current = self.is_open and self.writer.holds_claim and not self.intake.has_unsaved_options
        return is_current and not has_effect(self.transcript, options)

    async def take(self, mail: Mail) -> bool:
        """Stores mail for a conversation that has no mailbox. Gives False if it had no effect."""
        await self.open()
        await self.runner.read_children()
        had_effect = self.intake.deliver(mail)
        await self.saved()
        return had_effect

    async def passed_on(self) -> None:
        """Returns once all that was sent is in the store's mailbox, if it could not be opened."""
        for posting in self.forwarded:
            await posting

    async def acknowledge(self) -> None:
        """Returns once each message that it was given is stored, and raises if one cannot be."""
        try:
            await self.open()
        except Exception:
            if not self.forwarded:
                raise
            await self.passed_on()
        lines = self.intake.sent_up_to  # a message that comes later is not waited for
        try:
            if self.writer.stored < lines and not self.closing:
                await self.saved()
        except TranscriptError:
            if self.writer.stored < lines:
                raise
        if self.writer.stored < lines:
            await self.closed
        if self.writer.stored < lines:
            raise TranscriptError(f"a message to {self.borrower.id!r} was not stored: {self.writer.failure}")

    @property
    def is_acknowledged(self) -> bool:
        return self.is_open and self.writer.stored >= self.intake.sent_up_to

    # Closing

    def fall_asleep(self) -> None:
        self.is_asleep = True
        self.close()

    def close(self, *, stop_runs: bool = True) -> Future[None]:
        """Begins to give up the claim. Without `stop_runs`, the runs are left to end by themselves."""
        if self.closing:
            return self.closed
        self._begin_closing()
        live = self.live
        for run in list(self.runner.undrained) if stop_runs else ():
            if self.is_durable and run.rounds and run is live:
                run.wind_down(self._setup.system.grace, only_for_threads=True)
            else:
                run.stop(CANCEL)
        if self.is_open and not self.runner.undrained:
            self.release()
        else:
            Context().run(spawn, self._loop, lambda: self._wind_down(live))
        return self.closed

    def _begin_closing(self) -> None:
        self.closing = True
        self.runner.close()
        self.intake.close()

    async def _wind_down(self, live: RunCore | None) -> None:
        try:
            await self.runner.stopped(live)
            if self._opening or self.intake.early or self.transcript.has_early_records:
                with contextlib.suppress(Exception):  # its runs and whoever sent to it are told
                    await self.open()
            if self._set_aside and not self.is_open:
                if not (self._opening and isinstance(failure_of(self._opening), StoreUnreachable)):
                    with contextlib.suppress(TranscriptError):
                        await on_store_thread(self.writer.mark_blocked)
                if (claim := self.writer.claim) and not self._is_released and self._set_aside(claim):
                    self.writer.claim = None
        finally:
            self.release()

    def release(self) -> None:
        if self._is_released:
            return
        self._is_released = True
        self._begin_closing()
        self._setup.system.port.defer(self.runner.tree.pool.close)
        if self.is_durable and self.borrower.store is None:  # a file may be opened again at once
            self._release()
            self._end()
        else:
            on_store_thread(self._release).add_done_callback(self._released_on_thread)

    def _released_on_thread(self, _: object) -> None:
        if not call_on(self._loop, self._end):
            self._end()

    def _end(self) -> None:
        if self.runner.recorder:
            self.runner.recorder.release(self.writer.stored)
        self.closed.resolve(None)
