"""A conversation while this process has its claim. Used on the host's loop.

opening   it is being claimed and read, and what is sent waits in order
open      its mail enters its logs, and its runs come one at a time
closing   its run is suspended, or is asleep, and its last records are being stored
closed    the claim is given up
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Protocol

from retinue.agent_loop.opening import OUTPUT_RETRIES, Plan
from retinue.hosting.agents.dialects import Dialect
from retinue.hosting.agents.node import AgentNode
from retinue.hosting.agents.tree import Setup, Tree
from retinue.hosting.conversations import mail as mailbox
from retinue.hosting.conversations.admission import Admission
from retinue.hosting.conversations.audience import Audience
from retinue.hosting.conversations.mail import Mail
from retinue.hosting.conversations.options import Given, terms_of
from retinue.hosting.conversations.recording import Recorder
from retinue.hosting.conversations.schedules import move_on
from retinue.protocol import Log, RunEnded, RunResult
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent, spent_beyond
from retinue.runs.activity import Activity
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.cancel_scope import BLOCKED, CANCEL, MOVED, Stop
from retinue.runs.core import RunCore
from retinue.runs.parts import Shared
from retinue.runs.run import function_body
from retinue.stores.base import InUse, Item, Store, StoreUnreachable, TranscriptError
from retinue.system.future import Future, Promise, call_on, failure_of, resolved, spawn
from retinue.system.threads import on_store_thread
from retinue.system.world import world_of
from retinue.tools import Provider
from retinue.transcript.run_state import RunState
from retinue.transcript.transcript import Transcript
from retinue.transcript.waiting import at_work, can_sleep, only_waits, waits_in

SLEEP_AFTER = 0.25  # seconds in which every agent has waited
STILL_RUNNING = "this conversation is still running: wait for its result, send it a message, or cancel it"
_CHILD_WAITS_FOR_CLAIM, _CLAIM_AGAIN_AFTER = 60.0, 0.5


class Borrower(Protocol):
    """This is what a `Held` needs of its `Conversation`, which outlasts the claim."""

    id: str
    given: Given
    audience: Audience
    store: Store | None  # with none, it has no mailbox and cannot go on anywhere else
    last_tries: asyncio.Lock
    closing: bool

    async def prepare(self) -> Given: ...
    async def post(self, mail: Mail) -> bool: ...
    def has_new_message(self) -> None: ...
    def reconsider(self) -> None: ...


class Held:
    """One period for which this process has the claim. Closing suspends a `durable` run, and cancels others.

    `release` gives up the claim. It is called once, and it blocks.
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
    ) -> None:
        assert transcript.writer is not None
        self._borrower, self._release, self._durable, self._may_sleep = borrower, release, durable, may_sleep
        self.transcript, self.writer, self._system = transcript, transcript.writer, setup.system
        self.tree = Tree(setup, transcript, Dialect)
        self._event_loop = setup.system.port.loop
        self._root = AgentNode.at_root(self.tree)
        self._loop = self._root.new_loop()
        self._prepared = Given()
        self._admission = Admission(self._root, borrower.last_tries, self.store_event)
        self._bound: object = (r.Options(), Given().of_terms)
        self._opening: Future[None] | None = None
        self.comes_after: Future[None] | None = None  # the release of this process's previous claim
        self.early: list[Mail] = []
        self.forwarded: list[Future[bool]] = []  # what was early, if it could not be opened
        self.is_open = self.closing = self.is_asleep = False
        self.closed: Promise[None] = Promise(self._event_loop)
        self._released = False
        self.lingers_for = 0.0  # it keeps the claim that long if it cannot be opened
        self.undrained: dict[RunCore, None] = {}
        self._recorder: Recorder | None = None
        self._taking, self._taken = asyncio.Lock(), set[str]()
        self._sent_up_to = 0  # the lines that must be stored for each message so far to be
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self.writer.on_message = self._note_message

    @property
    def live(self) -> RunCore | None:
        return self._loop.live

    @property
    def given(self) -> Given:
        return self._prepared | self._borrower.given

    # Opening

    def open(self) -> Future[None]:
        if self.is_open:
            return resolved(None)
        if self._opening is None:
            self._opening = Context().run(spawn, self._event_loop, self._open)
        return self._opening

    async def _open(self) -> None:
        if self.comes_after:
            await self.comes_after
        self._prepared = await self._borrower.prepare()
        options = self._prepared.checked(self.tree.setup)
        await self._claim_and_read()
        items, self.writer.mail_at_opening = self.writer.mail_at_opening, ()
        found = self.transcript.found_open
        was_cancelled = found is not None and found.closed is not None  # before its events could be stored
        self.finish_opening(options, self._untaken(items))
        if was_cancelled:
            self._tell_of_cancel(found)

    async def _claim_and_read(self) -> None:
        """A run that is another's child cannot move, so it waits for a dead holder's lease to end."""
        deadline = self._event_loop.time() + _CHILD_WAITS_FOR_CLAIM
        while True:
            try:
                return await self.transcript.open()
            except InUse:
                run = self.live
                if self.closing or not (run and run.link) or self._event_loop.time() >= deadline:
                    raise
            await asyncio.sleep(_CLAIM_AGAIN_AFTER)

    def finish_opening(
        self, prepared: r.Options | None = None, waiting: dict[str, Mail] | None = None
    ) -> None:
        if self._borrower.store or self.writer.last_event:
            self.record_events()
        self.is_open = True
        if prepared:
            mailbox.enter(self.transcript, prepared)
        self._take(waiting or {})
        early, self.early = self.early, []
        for each in early:
            self.deliver(each)
        self.bind()
        self._send_what_is_due()

    def bind(self) -> None:
        """Applies the options as they now stand, from the next step of every agent."""
        tree, history, given = self.tree, self.transcript.history, self.given
        before = terms = tree.terms
        if self._bound != (bound := (history.options, given.of_terms)):
            self._bound = bound
            terms, self._admission.lacking = terms_of(tree.setup, history.options, given)
        if terms != before:
            tree.terms = terms
            self._root.backends = AgentNode.at_root(tree).backends
            self._loop.use(self._root.loop_settings())
        if not (run := self.live):
            return
        run.shared.deps = run.shared.deps if given.deps is None else given.deps
        has_begun = run.rounds is not None and run.rounds.has_begun
        if terms.budget != before.budget == run.ledger.budget:
            so_far = add_spent(history.budgeted, self.transcript.spent_below()) if has_begun else None
            run.ledger.limit_to(terms.budget, so_far)
            run.start_clock()
        if has_begun and (stop := self._admission.block_for_lack()):
            run.stop(stop)

    # Mail

    async def take_mail(self) -> None:
        async with self._taking:
            waiting = await self._waiting_mail()
            if waiting:
                await self.read_children()
            if not self.closing:
                self._take(waiting)

    async def _waiting_mail(self) -> dict[str, Mail]:
        if (store := self._borrower.store) is None:
            return {}
        return self._untaken(await on_store_thread(store.mail, self._borrower.id))

    def _untaken(self, items: Sequence[Item]) -> dict[str, Mail]:
        self._taken.intersection_update(item.key for item in items)
        return {item.key: mailbox.of_item(item) for item in items if item.key not in self._taken}

    def _take(self, waiting: dict[str, Mail]) -> None:
        for key, each in waiting.items():
            run = self.live
            self.deliver(each)
            self._taken.add(key)
            if run and isinstance(each, r.RunCancelled) and run.cancel_scope.stopped:
                # The run records its own end, and a crash before that must find the item again.
                run.result.add_done_callback(lambda _, key=key: self.writer.take(key))  # type: ignore[misc]
            else:
                self.writer.take(key)

    async def read_children(self) -> None:
        """Reads the unsettled children's transcripts again, unless a live run keeps them in memory."""
        is_at_work = self.live and self.live.rounds and self.live.rounds.has_begun
        if not (is_at_work or self.transcript.is_as_opened) and self.transcript.history.children.unsettled():
            await self.writer.read(self.transcript.read_unsettled)

    def deliver(self, mail: Mail) -> bool:
        """Enters mail, and tells whoever waits for it. Gives False if it is known to have had no effect."""
        if not self.is_open:
            self.early.append(mail)
            return True
        run, was_open = self.live, self.transcript.history.open_run
        if isinstance(mail, r.SubagentHalted) and self.can_halt(mail.agent_id):
            self.tree.pool.by_id[mail.agent_id].halt()
            return True
        if isinstance(mail, r.RunCancelled) and run and mail.run_id in (None, run.stream.run_id):
            run.stop(CANCEL)
            if not was_open or was_open.opened.run_id == run.stream.run_id:
                return True
        if (place := mailbox.enter(self.transcript, mail)) is None:
            return False
        match mail:
            case r.Posted():
                self._sent_up_to = self.writer.added
                if not (run and run.rounds and run.rounds.hear(mail)):
                    self._borrower.has_new_message()
            case r.Options():
                self.bind()
            case r.PromptAnswered():
                self.tree.approvals.hear(mail)
            case r.CallSettled() if waiter := self._run_of(place):
                waiter.catch_up_bus()
            case r.RunCancelled():
                self._tell_of_cancel(was_open)
            case r.Scheduled() | r.Unscheduled():
                self._send_what_is_due()
        return True

    def can_halt(self, agent_id: str) -> bool:
        """Whether the agent works here. One that is being suspended would not record that it was stopped."""
        found = self.tree.pool.by_id.get(agent_id)
        return found is not None and found.cancel_scope.suspension is None

    def _tell_of_cancel(self, run: RunState | None) -> None:
        """Stores the last event of a run that was cancelled while it was not at work."""
        spent = spent_beyond(run.closed.spent, run.reported) if run and run.closed else None
        self.store_event(RunEnded("cancelled", spent=spent or None, run_id=run.opened.run_id if run else ""))

    def _run_of(self, place: Transcript) -> RunCore | None:
        if place is self.transcript:
            return self.live
        found = self.tree.pool.by_id.get(place.history.meta.get("agent-id", ""))
        return found.run if found else None

    def _send_what_is_due(self) -> None:
        now, schedules = world_of(self._event_loop).now(), self.transcript.history.schedules
        for message in move_on(self.transcript, now):
            self.deliver(message)
        if schedules:
            self._after(min(each.at for each in schedules.values()) - now, self._send_what_is_due)

    def _after(self, seconds: float, method: Callable[[], None]) -> None:
        if earlier := self._timers.pop(method.__name__, None):
            earlier.cancel()
        if not self.closing:
            self._timers[method.__name__] = self._event_loop.call_later(seconds, method, context=Context())

    async def acknowledge(self) -> None:
        """Returns once each message that it was given is stored, and raises if one cannot be."""
        try:
            await self.open()
        except Exception:
            if not self.forwarded:
                raise
            for posting in self.forwarded:
                await posting
        try:
            if self.writer.stored < self._sent_up_to and not self.closing:
                await self.saved()
        except TranscriptError:
            if self.writer.stored < self._sent_up_to:
                raise
        if self.writer.stored < self._sent_up_to:
            await self.closed
        if self.writer.stored < self._sent_up_to:
            raise TranscriptError(f"a message to {self._borrower.id!r} was not stored: {self.writer.failure}")

    @property
    def is_acknowledged(self) -> bool:
        return self.is_open and self.writer.stored >= self._sent_up_to

    async def saved(self) -> None:
        if saving := self.writer.saved():
            await saving

    # Runs

    def start(self, plan: Plan, *, by_name: bool, spares_sleeper: bool) -> RunCore:
        """Starts a run.

        Unless it is asked for `by_name`, it leaves alone work that may be killing its process. A new run
        takes the place of an unfinished one, except with `spares_sleeper` of one that is asleep.
        """

        async def admit(run: RunCore) -> Plan:
            return await self._admit(run, plan, by_name, spares_sleeper)

        return self._loop.start(plan._replace(admit=admit), self._shared(), self._track)

    def serve(self, function: Callable[[Provider], Awaitable[str | RunResult | None]]) -> RunCore:
        """Starts a run for a parent that is not our loop and has no bus, such as an MCP client."""
        setup, provider = self.tree.setup, self._root.guarded(Dialect(self._root, external=True))
        budget, shared = self.tree.terms.budget, self._shared()
        run = RunCore(
            self._system, self.transcript, None, budget, gate=setup.gate, hooks=setup.hooks, shared=shared
        )
        self._track(run)
        run.start(function_body(lambda: function(provider)))
        return run

    def _shared(self) -> Shared:
        activity = Activity(self._event_loop, lambda: self._after(SLEEP_AFTER, self._sleep_if_it_can))
        return Shared(self.given.deps, self.tree.approvals, activity, self._borrower.post)

    def _track(self, run: RunCore) -> None:
        self.undrained[run] = None
        run.drained.add_done_callback(lambda _: call_on(self._event_loop, self._drained, run))
        if self._recorder:
            self._recorder.follow(run)

    def _drained(self, run: RunCore) -> None:
        self.undrained.pop(run, None)
        self._admission.end_last_try()
        state = self.transcript.history.open_run
        if self._may_sleep and not self.undrained and state and (state.waiting or state.is_woken):
            self.is_asleep = True  # the run was turned back, and the one that it found sleeps on
            self.close()
        self._borrower.reconsider()

    async def _admit(self, run: RunCore, plan: Plan, by_name: bool, spares_sleeper: bool) -> Plan:
        """Is the first step of every run. A run that it turns back leaves everything as it found it."""
        goes_on = plan.mode in ("resume", "reply")
        try:
            if not self.is_open:
                await self.open()
        except InUse:
            if run.link or not (goes_on and self._borrower.store):
                raise
            run.turn_back(Stop(MOVED))
        history = self.transcript.history
        output = self.given.output
        if plan.answer_format is None and plan.mode != "compact" and output is not None:
            plan = plan._replace(answer_format=AnswerFormat(output, OUTPUT_RETRIES))
        if plan.mode == "resume" and not history.unfinished:
            return plan
        if plan.mode == "compact" and history.open_run:
            run.turn_back(Stop(BLOCKED, "a run is unfinished: resume or cancel it before you compact"))
        old = history.open_run if plan.mode == "new" else None
        if old and spares_sleeper and (old.waiting or old.is_woken):
            run.turn_back(Stop(BLOCKED, STILL_RUNNING))
        if goes_on:
            await self.read_children()
            obstacle = await self._admission.obstacle(by_name=by_name, has_output=bool(plan.answer_format))
        else:
            obstacle = self._admission.block_for_lack()
        if obstacle:
            run.turn_back(obstacle)
        if goes_on and not by_name:
            await self._admission.wait_if_last_try()
        if old:  # for whoever follows it
            self.store_event(RunEnded("cancelled", detail="a new run began", run_id=old.opened.run_id))
        return plan

    async def is_obstructed(self) -> bool:
        """Whether a run that nobody asked for by name would be turned back."""
        await self.read_children()
        return bool(await self._admission.obstacle(by_name=False, has_output=self.given.output is not None))

    def _note_message(self, log: str, added: r.MessageAdded) -> None:
        if added.message.role != "user":
            self._admission.note_progress()
        elif not (log or added.message.origin):
            # A run that is cancelled before its turn reads its messages too.
            run = next((each for each in self.undrained if not each.over), None)
            if run and self._recorder:
                self._recorder.note_read(run, added)

    def _sleep_if_it_can(self) -> None:
        run, root = self.live, self.transcript
        if not (run and run.shared.activity) or run.shared.activity.working or run.shared.busy:
            return
        if self.writer.asking_since or only_waits(root):
            self._admission.note_progress()
        is_free = not (run.link or run.caller or run.shared.on_idle)
        if self._may_sleep and is_free and can_sleep(root, self.tree.setup.max_live):
            run.record_working_time()
            for _, own in at_work(root):
                if below := self._run_of(own):
                    below.record_working_time()
            until = min((wait.until for wait in waits_in(root) if wait.until), default=None)
            root.record(r.RunWaiting(until=until))
            self.is_asleep = True
            run.stop(Stop(MOVED))
            self.close()

    # Events

    def record_events(self) -> None:
        """Stores events from now on. Outside a store, that begins only when someone first reads them."""
        if self._recorder is None:
            audience = self._borrower.audience
            self._recorder = Recorder(self.transcript, audience.tell, audience.has_anyone)
            for run in self.undrained:
                self._recorder.follow(run)

    def store_event(self, event: Log | RunEnded) -> None:
        if self._recorder:
            self._recorder.store(event)

    # Stopping

    async def stopped(self, run: RunCore | None) -> None:
        if run:
            await run.result
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._system.grace):
                for each in list(self.undrained):
                    await each.drained

    async def forget_turns(self) -> None:
        await self._loop.forget_turns()

    def close(self, *, stop_runs: bool = True) -> Future[None]:
        """Begins to give up the claim. Without `stop_runs`, the runs are left to end by themselves."""
        if "release" in self._timers:
            self.release()
        if self.closing:
            return self.closed
        self.closing = True
        for timer in self._timers.values():
            timer.cancel()
        live = self.live
        for run in list(self.undrained) if stop_runs else ():
            if self._durable and run.rounds and run is live:
                run.wind_down(self._system.grace, only_for_threads=True)
            else:
                run.stop(CANCEL)
        if self.is_open and not self.undrained:
            self.release()
        else:
            Context().run(spawn, self._event_loop, lambda: self._wind_down(live))
        return self.closed

    async def _wind_down(self, live: RunCore | None) -> None:
        try:
            await self.stopped(live)
            if self._opening or self.early or self.transcript.has_early_records:
                with contextlib.suppress(Exception):  # its runs and whoever sent to it are told
                    await self.open()
            if self.lingers_for and not self.is_open:
                if not (self._opening and isinstance(failure_of(self._opening), StoreUnreachable)):
                    with contextlib.suppress(TranscriptError):
                        await on_store_thread(self.writer.mark_blocked)
                self._timers["release"] = self._event_loop.call_later(self.lingers_for, self.release)
        finally:
            if "release" not in self._timers or self._borrower.closing:
                self.release()

    def release(self) -> None:
        if not self._released:
            self.closing = self._released = True
            for timer in self._timers.values():
                timer.cancel()
            self._system.port.defer(self.tree.pool.close)
            if self._durable and self._borrower.store is None:  # a file may be opened again at once
                self._release()
                self._end()
            else:
                on_store_thread(self._release).add_done_callback(self._released_on_thread)

    def _released_on_thread(self, _: object) -> None:
        if not call_on(self._event_loop, self._end):
            self._end()

    def _end(self) -> None:
        if self._recorder:
            self._recorder.release(self.writer.stored)
        self.closed.resolve(None)
