"""A scenario for each seed, in which a tree must finish its jobs though its process keeps dying."""

import asyncio
import contextlib
import random
from typing import Any

from retinue.hosting.conversations.chat import Chat
from retinue.runs.budget import Budget
from retinue.runs.cancel_scope import SUSPENDED
from retinue.runs.core import RunCore
from retinue.runs.run import Run
from retinue.stores.base import Store, StoreUnreachable
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.testing.scenarios.application import Application, Outside, recorded, tokens_in
from retinue.testing.scenarios.jobs import Job, Reading
from retinue.testing.scenarios.stage import Stage
from retinue.testing.simulator.crashing import Crashing
from retinue.testing.simulator.loop import any_moment
from retinue.testing.simulator.trace import Trace
from retinue.transcript.writer import OUTAGE_PATIENCE

_MAX_STEPS = 200_000
_STEPS_FOR_A_CALL = 60
_ID = "ticket"


def crashed(seed: int, trace: Trace | None = None) -> Crashing[None]:
    """The scenario of this seed, with the crashes and the ordering of this seed, ready to `run`."""
    return _Service(seed, trace).crashing


class _Service(Outside):
    """Each process gives the conversation `options`, until one has stored them. The later ones give none."""

    def __init__(self, seed: int, trace: Trace | None) -> None:
        super().__init__(choose := random.Random(f"crashed scenario {seed}"))
        self.room = choose.choice((None, None, None, 2500, 4000))
        self.options: dict[str, Any] = {}
        self._changes_after = choose.choice((0, 1, 1, 2, None, None, None, None))  # so many crashes
        self._crashes_seen = 0
        self.outage: tuple[float, float] | None = None
        self.crashing = Crashing(self._serve, seed, 0, trace, choose.choice((1, 1, 2, 3, 5)), _MAX_STEPS)
        self.crashing.span = _STEPS_FOR_A_CALL * (len(self.plan.steps) + len(self.plan.jobs))
        self.store = self.crashing.store

    async def _serve(self, system: System, store: Store) -> None:
        crashes = self.crashing.history[self._crashes_seen :]  # a process may die before it gets here
        self._crashes_seen += len(crashes)
        if crashes:
            self.witness.interrupted()
        if self.outage:
            self.witness.lost_unsaved(self.outage[0])
        if "killed" in crashes:
            self.witness.lost_unsaved(system.loop.time())
        if self._changes_after is not None and self._changes_after <= self._crashes_seen:
            self._changes_after = None
            self._change_options()
        self.outage = None
        self.crashing.store.is_away = lambda: bool(self.outage and system.loop.time() < self.outage[1])
        await _Process(self, Stage(system)).serve(store)

    def _change_options(self) -> None:
        if self.choose.random() < 0.5:
            self.options, self.witness.denies = {"deny": ["effect"]}, True
        else:
            self.witness.cap = self.choose.randrange(3 * len(self.plan.jobs) + 2)
            self.options = {"budget": Budget(max_total_tokens=self.witness.cap)}


class _Process(Application):
    """It resumes what it finds."""

    _outside: _Service

    async def serve(self, store: Store) -> None:
        if options := self._outside.options:
            self._stage.note(f"the conversation is given a {next(iter(options))}")
        async with self.host(store) as host, host.conversation(id=_ID, **options) as chat:
            meddling = asyncio.create_task(self._meddle(chat))
            try:
                await self._converse(chat)
            finally:
                meddling.cancel()
        await self._stage.all_drained()
        self._stage.check_for_errors()

    async def _converse(self, chat: Chat) -> None:
        begun = [job for job in self._plan.prompts if self._is_begun(job, chat)]
        for job in self._plan.prompts[max(0, len(begun) - 1) :]:
            while (result := await (run := self._go_on(job, chat)).result).reason == SUSPENDED:
                self._witness.interrupted()
                await self._wait_for_the_store()
            self._report(self._witness.problems_in_result(job, result, self._outside.hooked))
            # By the stored events, since a process that is stopped does not see its own result.
            ends = self._outside.events(_ID, "run-ended")
            billed = tokens_in(each for each in ends if each["run-id"] == run.id)
            least, most = self._witness.spent_on(job)
            if not (most if result.outcome == "completed" else least) <= billed <= most:
                self._stage.report("durable.spend", f"{job.name} was billed {billed} tokens for {most} spent")
            if result.outcome != "completed":
                break
        await self._wait_for_the_store()

    def _is_begun(self, job: Job, chat: Chat) -> bool:
        """A suspend before a run's first step leaves its prompt in the inbox."""
        waiting = [posted.text for posted in core_of(chat).history().inbox.values()]
        read = [*chat.messages, *recorded(self._outside.store, _ID)]
        return job.brief in (*waiting, *(message.content for message in read))

    def _go_on(self, job: Job, chat: Chat) -> Run:
        return chat.resume() if self._is_begun(job, chat) else chat.run(job.brief)

    def _check(self, run: RunCore, reading: Reading) -> None:
        self._outside.options = {}  # a request waits for the store
        super()._check(run, reading)

    async def _wait_for_the_store(self) -> None:
        if outage := self._outside.outage:
            await asyncio.sleep(outage[1] - self._now())

    async def _meddle(self, chat: Chat) -> None:
        choose, draw = self._choose, self._choose.random()
        if draw > 0.35:
            return
        await asyncio.sleep(choose.choice((0, 0, 1, 2)))
        if draw < 0.15:
            seconds = choose.choice((1, OUTAGE_PATIENCE * 1.5))
            await any_moment(f"the store goes away for {seconds:g} s")
            self._outside.outage = (self._now(), self._now() + seconds)
        else:
            grace = choose.choice((0, 0.5, 5))
            await any_moment(f"the conversation is suspended, with a grace of {grace:g} s")
            with contextlib.suppress(StoreUnreachable):
                await chat.suspend(grace)
