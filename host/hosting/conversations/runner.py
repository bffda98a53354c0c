"""The runs of a held conversation: starting them, binding them to its options, and letting them sleep."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from retinue.agent_loop.opening import OUTPUT_RETRIES, Mode, Plan
from retinue.hosting.agents.dialects import Dialect
from retinue.hosting.agents.node import AgentNode
from retinue.hosting.agents.tree import Setup, Tree
from retinue.hosting.conversations.admission import Admission, unfinished_output
from retinue.hosting.conversations.borrower import Holder
from retinue.hosting.conversations.options import Given, terms_of
from retinue.hosting.conversations.recording import Recorder
from retinue.protocol import Log, RunEnded, RunResult, TakenBack
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent
from retinue.runs.activity import Activity
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.cancel_scope import BLOCKED, MOVED, Stop
from retinue.runs.core import RunCore
from retinue.runs.parts import Shared
from retinue.runs.results import NO_PROMPT, is_cut_off
from retinue.runs.run import function_body
from retinue.stores.base import InUse, NotFound
from retinue.system.alarm import Alarm
from retinue.system.future import call_on, failure_of
from retinue.system.threads import on_store_thread
from retinue.tools import Provider
from retinue.transcript.transcript import Transcript
from retinue.transcript.waiting import at_work, can_sleep, only_waits, waits_in

SLEEP_AFTER = 0.25  # seconds in which every agent has waited
STILL_RUNNING = "this conversation is still running: wait for its result, send it a message, or cancel it"


class Runner:
    """Starts the runs one at a time, and has their events stored. Used on the host's loop."""

    def __init__(self, held: Holder, setup: Setup, *, may_sleep: bool) -> None:
        self._held, self._borrower, self._transcript = held, held.borrower, held.transcript
        self._system, self._may_sleep = setup.system, may_sleep
        self.tree = Tree(setup, held.transcript, Dialect)
        self._root = AgentNode.at_root(self.tree)
        self._loop = self._root.new_loop()
        self._admission = Admission(self._root, held.borrower.last_tries, self.store_event)
        self._bound: object = (r.Options(), Given().of_terms)
        self._sleep_alarm = Alarm(held.borrower.loop)
        self.undrained: dict[RunCore, None] = {}
        self.recorder: Recorder | None = None
        self.was_cut_off = False  # trouble in the store suspended its last run
        held.writer.on_message = self._note_message

    @property
    def live(self) -> RunCore | None:
        return self._loop.live

    def unended(self, run_id: str | None) -> list[RunCore]:
        """Lists the runs, or the one with that id, that have yet to record their ends, oldest first."""
        runs = (run for run in self.undrained if not (run.over or run.cancel_scope.suspension))
        return [run for run in runs if run_id in (None, run.stream.run_id)]

    def run_of(self, place: Transcript) -> RunCore | None:
        """Gives the run of the agent that has this transcript, if it works here."""
        if place is self._transcript:
            return self.live
        found = self.tree.pool.by_id.get(place.history.meta.get("agent-id", ""))
        return found.run if found else None

    def catch_up_bus(self, place: Transcript) -> None:
        """Makes an agent's bus match its records. The root's outlives a run that is suspended."""
        holder = self._loop if place is self._transcript else self.run_of(place)
        if holder and holder.bus:
            holder.bus.catch_up()

    def can_halt(self, agent_id: str) -> bool:
        """Whether the agent works here. One that is being suspended would not record that it was stopped."""
        found = self.tree.pool.by_id.get(agent_id)
        return found is not None and found.cancel_scope.suspension is None

    def bind(self) -> None:
        """Applies the options as they now stand, from the next step of every agent."""
        tree, history, given = self.tree, self._transcript.history, self._held.given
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
            so_far = add_spent(history.budgeted, self._transcript.spent_below()) if has_begun else None
            run.ledger.limit_to(terms.budget, so_far)
            run.start_clock()
        if has_begun and (stop := self._admission.block_for_lack()):
            run.stop(stop)

    async def read_children(self) -> None:
        """Reads the unsettled children's transcripts again, unless a live run keeps them in memory."""
        root, is_at_work = self._transcript, self.live and self.live.rounds and self.live.rounds.has_begun
        if not (is_at_work or root.is_as_opened) and root.history.children.unsettled():
            await self._held.writer.read(root.read_unsettled)

    # Starting

    def start(self, plan: Plan, *, by_name: bool, spares_sleeper: bool) -> RunCore:
        """Starts a run.

        Unless it is asked for `by_name`, it leaves alone work that may be killing its process. A new run
        takes the place of an unfinished one, except with `spares_sleeper` of one that is asleep.
        """

        async def admit(run: RunCore) -> Plan | RunResult:
            return await self._admit(run, plan, by_name, spares_sleeper)

        return self._loop.start(plan._replace(admit=admit), self._shared(), self._track)

    def serve(self, function: Callable[[Provider], Awaitable[str | RunResult | None]]) -> RunCore:
        """Starts a run for a parent that is not our loop and has no bus, such as an MCP client."""
        setup, provider = self.tree.setup, self._root.guarded(Dialect(self._root, external=True))
        budget, shared = self.tree.terms.budget, self._shared()
        run = RunCore(
            self._system, self._transcript, None, budget, gate=setup.gate, hooks=setup.hooks, shared=shared
        )
        self._track(run)
        run.start(function_body(lambda: function(provider)))
        return run

    def _shared(self) -> Shared:
        activity = Activity(self._borrower.loop, self._try_sleep_soon)
        return Shared(self._held.given.deps, self.tree.approvals, activity, self._borrower.post)

    def _track(self, run: RunCore) -> None:
        self.undrained[run] = None
        run.drained.add_done_callback(lambda _: call_on(self._borrower.loop, self._drained, run))
        if self.recorder:
            self.recorder.follow(run)

    async def _admit(self, run: RunCore, plan: Plan, by_name: bool, spares_sleeper: bool) -> Plan | RunResult:
        """This is the first step of every run. A run that it turns back leaves everything as it found it."""
        goes_on = plan.mode in ("resume", "reply")
        try:
            if not self._held.is_open:
                await self._held.open()
        except (InUse, NotFound) as refusal:
            if isinstance(refusal, NotFound) and not self._held.writer.makes:
                await on_store_thread(self._borrower.stored.check_owner)
                return RunResult("completed") if plan.mode == "compact" else NO_PROMPT
            if run.link or not (goes_on and self._borrower.store):
                raise
            run.turn_back(Stop(MOVED))
        history = self._transcript.history
        if plan.answer_format is None:
            plan = plan._replace(answer_format=self._answer_format(plan.mode, is_child=bool(run.link)))
        if plan.mode == "resume" and not history.unfinished:
            return plan
        if plan.mode == "compact" and history.open_run:
            run.turn_back(Stop(BLOCKED, "a run is unfinished: resume or cancel it before you compact"))
        old = history.open_run if plan.mode == "new" else None
        if old and spares_sleeper and (old.waiting or old.is_woken):
            run.turn_back(Stop(BLOCKED, STILL_RUNNING))
        has_output = plan.answer_format is not None or plan.mode == "compact"
        if goes_on:
            await self.read_children()
            obstacle = await self._admission.obstacle(by_name=by_name, has_output=has_output)
        else:
            obstacle = self._admission.obstacle_to_a_new_run(has_output=has_output)
        if obstacle:
            run.turn_back(obstacle)
        if goes_on and not by_name:
            await self._admission.wait_if_last_try()
        if old:  # its followers are told now, so no suspend or crash may bring it back
            self._transcript.record(r.RunClosed(outcome="cancelled", reason=r.REPLACED))
            self.store_event(RunEnded("cancelled", detail="a new run began", run_id=old.opened.run_id))
        setup, main_agent = self.tree.setup, self._root.role.name or None
        return plan._replace(dialect=setup.dialect, main_agent=main_agent, background=setup.uses_bus)

    def _answer_format(self, mode: Mode, *, is_child: bool = False) -> AnswerFormat | None:
        """Gives the type of a run that was given none. A stored one with checks in code may be lacking."""
        history, given = self._transcript.history, self._held.given
        if mode == "compact":
            return None
        if mode == "resume" and not history.unfinished:  # it only reads the last run's answer
            schema = history.run.opened.output if history.run else None
            return None if schema is None else self._borrower.format_for(schema, given)
        stored = unfinished_output(history) if mode in ("resume", "reply") else history.options.output
        if stored is None:
            return None if is_child else self._root.role.answer_format
        own = self._borrower.format_for(stored.schema, given)
        return own or (None if stored.validates else AnswerFormat(stored.schema, OUTPUT_RETRIES))

    async def is_obstructed(self) -> bool:
        """Whether a run that nobody asked for by name would be turned back."""
        await self.read_children()
        has_output = self._answer_format("reply") is not None
        return bool(await self._admission.obstacle(by_name=False, has_output=has_output))

    # Events

    def record_events(self) -> None:
        """Stores events from now on. Outside a store, that begins only when someone first reads them."""
        if self.recorder is None:
            audience = self._borrower.audience
            self.recorder = Recorder(self._transcript, audience.tell, audience.has_anyone)
            for run in self.undrained:
                self.recorder.follow(run)

    def store_event(self, event: Log | RunEnded | TakenBack) -> None:
        if self.recorder:
            self.recorder.store(event)

    def _note_message(self, log: str, added: r.MessageAdded) -> None:
        if added.message.role != "user":
            self._admission.note_progress()
        elif not (log or added.message.origin):
            # A run that is cancelled before its turn reads its messages too.
            run = next((each for each in self.undrained if not each.over), None)
            if run and self.recorder:
                self.recorder.note_read(run, added)

    # Sleeping and ending

    def _try_sleep_soon(self) -> None:
        self._sleep_alarm.set(SLEEP_AFTER, self._try_sleep)

    def _try_sleep(self) -> None:
        run, root, writer = self.live, self._transcript, self._held.writer
        if not (run and run.shared.activity) or run.shared.activity.working or run.shared.busy:
            return
        if writer.asking_since or only_waits(root):
            self._admission.note_progress()
        is_free = not (run.link or run.caller or run.shared.on_idle)
        if not (self._may_sleep and is_free and can_sleep(root, self.tree.setup.max_live)):
            return
        if not writer.is_saved and (saving := writer.saved()):  # to let go in an outage would lose records
            saving.add_done_callback(lambda _: None if failure_of(saving) else self._try_sleep_soon())
            return
        run.record_working_time()
        for _, own in at_work(root):
            if below := self.run_of(own):
                below.record_working_time()
        until = min((wait.until for wait in waits_in(root) if wait.until), default=None)
        root.record(r.RunWaiting(until=until))
        run.stop(Stop(MOVED))
        self._held.fall_asleep()

    def _drained(self, run: RunCore) -> None:
        self.undrained.pop(run, None)
        self._admission.end_last_try()
        self.was_cut_off = run.result.done() and is_cut_off(run.result.get())
        state = self._transcript.history.open_run
        if self._may_sleep and not self.undrained and state and (state.waiting or state.is_woken):
            self._held.fall_asleep()  # the run was turned back, and the one that it found sleeps on
        self._borrower.reconsider()

    async def stopped(self, run: RunCore | None) -> None:
        """Waits for the run's result, and then for every run to drain, as long as the system's grace."""
        if run:
            await run.result
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._system.grace):
                for each in list(self.undrained):
                    await each.drained

    async def forget_turns(self) -> None:
        await self._loop.forget_turns()

    def close(self) -> None:
        self._sleep_alarm.close()
