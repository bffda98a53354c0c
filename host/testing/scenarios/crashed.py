"""A scenario for each seed, in which a tree must finish its jobs though its process keeps dying."""

import asyncio
import contextlib
from typing import Any

from retinue.hosting.conversations.chat import Chat
from retinue.hosting.conversations.looking import history_of
from retinue.protocol import ToolCall
from retinue.runs.budget import Budget
from retinue.runs.cancel_scope import SUSPENDED
from retinue.runs.run import Run
from retinue.stores.base import Store, StoreUnreachable
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.testing.scenarios.application import Application
from retinue.testing.scenarios.jobs import Job, Reading
from retinue.testing.scenarios.stage import Stage
from retinue.testing.simulator.crashing import Crashing
from retinue.testing.simulator.database import FragileStore
from retinue.testing.simulator.loop import any_moment, note, report
from retinue.transcript.writer import OUTAGE_PATIENCE

_STEPS_FOR_A_CALL = 60
_ID = "ticket"


def crashed(seed: int) -> Crashing[None]:
    """Gives the scenario of this seed, with the crashes and the ordering of this seed, ready to `run`."""
    return _Service(seed).crashing


class _Service(Application):
    """Each process resumes what it finds. It gives the conversation options, until one has stored them."""

    store: FragileStore

    def __init__(self, seed: int) -> None:
        super().__init__(seed, "crashed scenario")
        choose, span = self.choose, _STEPS_FOR_A_CALL * (len(self.plan.steps) + len(self.plan.jobs))
        self._room = choose.choice((None, None, None, 2500, 4000))
        self._options: dict[str, Any] = {}
        self._changes_after = choose.choice((0, 1, 1, 2, None, None, None, None))  # so many crashes
        self._crashes_seen = 0
        self._outage_began: float | None = None
        self.crashing = Crashing(self._serve, self.world, choose.choice((1, 1, 2, 3, 5)), span=span)
        self.store = self.crashing.store

    async def _serve(self, system: System, store: Store) -> None:
        self._take_stock()
        async with self._host(system, store) as host, host.conversation(id=_ID, **self._options) as chat:
            meddling = asyncio.create_task(self._meddle(chat))
            try:
                await self._converse(chat)
            finally:
                meddling.cancel()
        await Stage(system).drain()

    def _take_stock(self) -> None:
        crashes = self.crashing.history[self._crashes_seen :]  # a process may die before it gets here
        self._crashes_seen += len(crashes)
        self.witness.was_interrupted |= bool(crashes)
        if self._outage_began is not None:
            self.witness.lost_unsaved(self._outage_began)
            self._outage_began = None
        if "killed" in crashes:
            self.witness.lost_unsaved(self.world.time)
        if self._changes_after is not None and self._changes_after <= self._crashes_seen:
            self._changes_after = None
            if self.choose.random() < 0.5:
                self._options, self.witness.denies = {"deny": ["effect"]}, True
            else:
                self.witness.cap = self.choose.randrange(3 * len(self.plan.jobs) + 2)
                self._options = {"budget": Budget(max_total_tokens=self.witness.cap)}
        for option in self._options:
            note(f"the conversation is given a {option}")

    async def _converse(self, chat: Chat) -> None:
        for job in self.plan.prompts[max(0, len(self._begun(chat)) - 1) :]:
            while (result := await (run := self._go_on(job, chat)).result).reason == SUSPENDED:
                self.witness.was_interrupted = True
                await self._wait_for_the_store()
            self.witness.check_result(job, result)
            if result.outcome != "completed" and self._outage_began is not None:
                break  # such a result does not wait long for its end to be stored
            # By the stored events, since a process that is stopped does not see its own result.
            billed, (least, most) = self.billed(_ID, run.id), self.witness.spent_on(job)
            if not (most if result.outcome == "completed" else least) <= billed <= most:
                report("durable.spend", f"{job.name} was billed {billed} tokens for {most} spent")
            if result.outcome != "completed":
                break
        await self._wait_for_the_store()

    def _begun(self, chat: Chat) -> list[Job]:
        """Gives the prompts that were sent. A suspend before a run's first step leaves one in the inbox."""
        history = history_of(core_of(chat))
        sent = {message.content for message in (*history.view(), *self.recorded(_ID))}
        sent.update(posted.text for posted in history.inbox.values())
        return [job for job in self.plan.prompts if job.brief in sent]

    def _go_on(self, job: Job, chat: Chat) -> Run:
        return chat.resume() if job in self._begun(chat) else chat.run(job.brief)

    def _move(self, run: Run, reading: Reading) -> str | list[ToolCall]:
        self._options = {}  # a request waits for the store
        return super()._move(run, reading)

    async def _wait_for_the_store(self) -> None:
        if self._outage_began is not None:
            await asyncio.sleep(self.store.away_until - self.world.time)

    async def _meddle(self, chat: Chat) -> None:
        choose, draw = self.choose, self.choose.random()
        await asyncio.sleep(choose.choice((0, 0, 1, 2)))
        if draw < 0.15:
            seconds = choose.choice((1, OUTAGE_PATIENCE * 1.5))
            await any_moment(f"the store goes away for {seconds:g} s")
            self._outage_began, self.store.away_until = self.world.time, self.world.time + seconds
        elif draw < 0.35:
            grace = choose.choice((0, 0.5, 5))
            await any_moment(f"the conversation is suspended, with a grace of {grace:g} s")
            with contextlib.suppress(StoreUnreachable):
                await chat.suspend(grace)
