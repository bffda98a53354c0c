"""A scenario for each seed, in which a fleet serves a conversation for each job while its hosts fail."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable

from retinue.hosting.conversations.chat import Chat
from retinue.hosting.host import Host
from retinue.protocol import Reply, Request, ToolCall
from retinue.runs.run import Run
from retinue.stores.base import Store
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.testing.scenarios.application import Application
from retinue.testing.scenarios.customer import Customer
from retinue.testing.scenarios.jobs import Reading, step_of
from retinue.testing.scenarios.parts import this_run
from retinue.testing.scenarios.stage import Stage
from retinue.testing.simulator.fleet import Fleet
from retinue.testing.simulator.loop import report
from retinue.tools.approvals import PermissionRequest
from retinue.tools.later import Later, defer


def served(seed: int) -> Fleet[None]:
    """Makes the scenario of this seed, with its faults and its ordering, ready to `run`."""
    return _Service(seed).fleet


class _Service(Application):
    """The application of one seed, with its fleet and a customer for each conversation."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed, "fleet scenario")
        hosts, faults = self.choose.choice((1, 2, 2, 3)), self.choose.choice((0, 1, 2, 3, 5, 8))
        self.fleet = Fleet(self._play, self._serve, self.world, hosts, faults)
        self.store, self.fleet.on_fault = self.fleet.store, self._note_fault
        self._customers = {job.name: Customer(job, self, self.fleet) for job in self.plan.prompts}
        self._wants_a_plain_host = hosts > 1 and self.choose.random() < 0.3  # one that is no worker
        self._unsafe_until = 0.0
        self._has_had_deps: set[Customer] = set()

    async def _play(self, _: object) -> None:
        await asyncio.gather(*(customer.play() for customer in self._customers.values()))

    @contextlib.asynccontextmanager
    async def _serve(self, system: System, store: Store, version: int) -> AsyncIterator[Host]:
        """Newer code gives each conversation `deps`, which older code then lacks."""
        is_worker, self._wants_a_plain_host = version or not self._wants_a_plain_host, False
        async with self._host(
            system,
            store,
            worker=bool(is_worker),
            max_active=self.choose.choice((1, 100, 100)),
            prepare=lambda id: {"deps": version} if version else None,
        ) as host:
            yield host
            if self.choose.random() < 0.5:
                await host.suspend(self.choose.choice((0.5, 5)))
        await Stage(system).drain()

    def _note_fault(self, fault: str, seconds: float) -> None:
        self.witness.was_interrupted = True
        if fault != "replaced":
            self.witness.lost_unsaved(now := self.world.time)
            self._unsafe_until = max(self._unsafe_until, now if fault == "killed" else now + seconds + 2)

    @property
    def _customer(self) -> Customer:
        return self._customers[str(this_run().conversation_id)]

    async def _reply(self, request: Request) -> Reply:
        """A message that crossed an erase begins a conversation that has no job."""
        run, customer = this_run(), self._customer
        if "erase" in customer.tried and run.parent is None and run.id != customer.run_id:
            return Reply("Noted.")
        return await super()._reply(request)

    def _move(self, run: Run, reading: Reading) -> str | list[ToolCall]:
        customer = self._customer
        # A host that was frozen may make a last request, on a history that has since gone on.
        if _holds_claim(run):
            customer.see_request(run)
            if run.deps is not None:
                self._has_had_deps.add(customer)
            elif customer in self._has_had_deps and "erase" not in customer.tried:
                report("durable.closed", f"{reading.job.name} runs without its deps")
            if not customer.tried:
                self.witness.check_request(reading)
        is_later = run.parent is None and customer.run_id not in (None, run.id)
        return "Noted." if is_later else reading.next_move(run.agent_id)

    def _may_be_lost(self, run: Run) -> bool:
        return self.world.time < self._unsafe_until or not _holds_claim(run)

    async def _approve(self, request: PermissionRequest) -> str:
        def answer(chat: Chat, who: str) -> Awaitable[bool]:
            self.witness.approved.add(step_of(request.call_id))
            return chat.answer(request.id, "once")

        if self.choose.random() < 0.2:
            return await super()._approve(request)
        self._customer.reply_to(request.id, answer)
        return "later"

    async def _execute(self, call: ToolCall) -> str:
        key, step = this_run().call_key, step_of(call.id)
        if not (key and call.name == "effect" and self.choose.random() < 0.5):
            return await super()._execute(call)
        timeout = self.choose.choice((None, None, 1, 2))
        if not timeout or self.choose.random() < 0.6:
            self._customer.reply_to(step, lambda chat, who: chat.settle(key, f"#{step} by {who}"))
        await super()._execute(call)
        defer(call.id, Later(timeout=timeout, default=f"#{step} by timeout"))
        return ""


def _holds_claim(run: Run) -> bool:
    writer = core_of(run).transcript.writer
    return writer is not None and writer.holds_claim
