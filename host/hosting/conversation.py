"""One open conversation of a host, for as long as anyone holds it. Used on the host's loop."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from retinue.agent_loop.opening import Plan
from retinue.hosting.dialects import Dialect
from retinue.hosting.events import EventLog
from retinue.hosting.member import Member
from retinue.hosting.tree import Tree
from retinue.protocol import LiveAgent, RunResult
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.cancel_scope import CANCEL
from retinue.runs.core import RunCore
from retinue.runs.parts import Shared
from retinue.runs.run import function_body
from retinue.stores.base import TranscriptError
from retinue.system.future import Future, Promise, call_on, spawn
from retinue.system.threads import thread_future
from retinue.system.world import world_of
from retinue.tools import Provider
from retinue.tools.policy import Guard
from retinue.transcript.rewinding import rewind_through, rewind_within


class OpenConversation:
    """Leaving one that is `durable` suspends its run, and leaving another cancels it.

    `release` gives up its transcript, and is called once. With `keeps_events`, they are stored from the
    start.
    """

    def __init__(
        self,
        id: str,
        tree: Tree,
        deps: Any,
        *,
        durable: bool,
        keeps_events: bool,
        release: Callable[[], Future[None]],
    ) -> None:
        self.id, self.tree, self.transcript = id, tree, tree.transcript
        self._deps, self._durable, self._keeps_events, self._release = deps, durable, keeps_events, release
        self._system = tree.setup.system
        self.event_loop = self._system.port.loop
        self._root = Member.at_root(tree)
        self._loop = self._root.new_loop()
        self._events: EventLog | None = None
        self._undrained: dict[RunCore, None] = {}
        self._holders = 0
        self.closing = False
        self.closed: Promise[None] = Promise(self.event_loop)
        self._released = False

    @property
    def live(self) -> RunCore | None:
        return self._loop.live

    @property
    def is_left_unfinished(self) -> bool:
        return self.transcript.history.unfinished and not (self.live or self.closing)

    @property
    def has_lost_claim(self) -> bool:
        return bool(self.transcript.writer and self.transcript.writer.lost)

    # Runs

    def start(self, plan: Plan) -> RunCore:
        if self.closing:
            raise RuntimeError("this conversation has been closed")
        if self.has_lost_claim:
            raise TranscriptError(f"the conversation {self.id!r} has another writer now: open it again")
        return self._loop.start(plan, Shared(self._deps, self.tree.desk), self._track)

    def _track(self, run: RunCore) -> None:
        self._undrained[run] = None
        run.drained.add_done_callback(lambda _: self._undrained.pop(run, None))
        writer = self.transcript.writer
        if self._keeps_events or self._events or (writer and writer.last_event):
            call_on(self.event_loop, lambda: self.events.follow(run))

    def resume(self, answer_format: AnswerFormat | None) -> RunCore:
        return self.live or self.start(Plan("resume", answer_format=answer_format))

    def send(self, text: str) -> RunCore:
        if (run := self.live) and run.post(text, urgent=True):
            return run
        run = self.start(Plan("reply"))
        self.transcript.record(
            r.Posted(id=world_of(self.event_loop).new_id("message"), text=text, urgent=True)
        )
        return run

    def serve(self, function: Callable[[Provider], Awaitable[str | RunResult | None]]) -> RunCore:
        """For a parent that is not our loop and has no bus, such as an MCP client."""
        tree, setup = self.tree, self.tree.setup
        provider = Guard(Dialect(self._root, external=True), tree.rules, setup.root, tree.prompt, tree.desk)
        shared = Shared(self._deps, tree.desk)
        run = RunCore(
            self._system,
            self.transcript,
            None,
            tree.budget,
            gate=setup.gate,
            hooks=setup.hooks,
            shared=shared,
        )
        self._track(run)
        run.start(function_body(lambda: function(provider)))
        return run

    def suspend(self, grace: float) -> Future[None]:
        if (run := self.live) and grace > 0 and run.shared.busy:
            timer = self.event_loop.call_later(grace, run.suspend)
            run.result.add_done_callback(lambda _: timer.cancel())
            run.shared.on_idle = lambda: None if run.shared.busy else run.suspend()
        elif run:
            run.suspend()

        async def stopped() -> None:
            if run:
                await run.result
            await self._drained()

        return spawn(self.event_loop, stopped)

    async def _drained(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._system.grace):
                for run in list(self._undrained):
                    await run.drained

    async def rewind(self, turns: int) -> None:
        await self.transcript.open()
        await self._require_idle()
        history = self.transcript.history
        rewound = rewind_within(history, turns) or await thread_future(
            lambda: rewind_through(self.transcript.records(), turns), "store"
        )
        await self._require_idle()
        if run := history.open_run:
            spent = add_spent(add_spent(run.inherited, run.spent), self.transcript.spent_below())
            self.transcript.record(r.RunClosed(outcome="cancelled", spent=spent))
        self.transcript.record(rewound)
        await self._loop.forget_turns()
        await self.saved()

    async def _require_idle(self) -> None:
        if not self.live:
            await self._drained()
        if self.live or self.closing:
            raise RuntimeError(
                "this conversation is running or closed: wait for the run's result, or cancel it"
            )

    async def saved(self) -> None:
        if self.transcript.writer and (saving := self.transcript.writer.saved()):
            await saving

    # Looking in

    @property
    def events(self) -> EventLog:
        if self._events is None:
            self._events = EventLog(self.transcript, self.event_loop)
        return self._events

    def follow_events(self) -> EventLog:
        """A conversation that is not in the host's store keeps them from now on."""
        if self._events is None and not self._keeps_events and self.live:
            self.events.follow(self.live)
        return self.events

    def agents(self) -> Future[list[LiveAgent]]:
        return self.tree.pool.agents(
            lambda agents: [msgspec.structs.replace(each, conversation_id=self.id) for each in agents]
        )

    def stop(self, agent_id: str) -> bool:
        if found := self.tree.pool.find(agent_id):
            found[0].halt(found[1])
        return found is not None

    # Holding and closing

    def hold(self) -> None:
        self._holders += 1

    def hold_until_drained(self, run: RunCore) -> None:
        self.hold()
        run.drained.add_done_callback(lambda _: call_on(self.event_loop, self.let_go))

    def let_go(self) -> Future[None] | None:
        """The last holder closes it, and is given the future of that."""
        self._holders -= 1
        return None if self._holders else self.close()

    def stop_runs(self) -> None:
        self.closing = True
        for run in list(self._undrained):
            if self._durable and run.rounds:
                run.suspend()
            run.stop(CANCEL)

    def close(self) -> Future[None]:
        if not self.closing:
            self.stop_runs()
            if self._undrained or self.transcript.has_early_records:
                spawn(self.event_loop, self._wind_down).add_done_callback(lambda _: self.release())
            else:
                self.release()
        return self.closed

    async def _wind_down(self) -> None:
        await self._drained()
        if self.transcript.has_early_records:  # such as a message that was sent, and must not be lost
            await self.transcript.open()

    def release(self) -> None:
        if not self._released:
            self.closing = self._released = True
            self._system.port.defer(self.tree.pool.close)
            self._release().add_done_callback(self._released_on_thread)

    def _released_on_thread(self, _: object) -> None:
        if not call_on(self.event_loop, self._end):
            self._end()

    def _end(self) -> None:
        if self._events:
            self._events.close()
        self.closed.resolve(None)
