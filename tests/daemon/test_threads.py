"""Actors' threads that die or are stopped, and event loops that close."""

import asyncio
import threading

import pykka
import pytest

from retinue import AgentLoop, CompletionBus, System, SystemFailure
from retinue.actors import four_actors
from retinue.protocol import Deliverable
from retinue.protocol import messages as m
from retinue.system.handle import core_of
from retinue.testing import Scripted

from support.fault_stories import SLOTS, Cast, task

PATIENCE = 20
ADDRESSES = [actor.address for actor in four_actors()]

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


def kill_thread(system, address):
    """The thread dies outside any handler, with no word from pykka."""
    seat = core_of(system).port.transport.seats[address]
    seat.ref.ask("are you there?")
    thread = seat.thread
    seat.ref.actor_inbox.put(None)
    thread.join(PATIENCE)
    assert not thread.is_alive()


def actor_threads(system):
    return [seat.thread for seat in core_of(system).port.transport.seats.values() if seat.thread.is_alive()]


class Busy:
    """One run parked in a call, one parked on its bus, an open question, and a wait on another bus."""

    @classmethod
    async def start(cls, system):
        self = cls()
        self.front = Cast(system, background=False, grace=30)
        self.back = Cast(system, background=True, grace=30)
        parked = asyncio.Event()

        async def parent():
            return (await self.front.call(task("hold")))[0].content

        async def owes_an_answer():
            await self.front.call(task("ask"))
            parked.set()
            await self.front.release.wait()

        async def model(request):
            return [task("hold")] if len(request.messages) == 1 else "Done."

        self.caller = self.front.start(parent)
        await self.front.began.wait()
        self.front.start(owes_an_answer)
        await parked.wait()
        self.asker = self.front.runs[-1]
        self.loop = AgentLoop([Scripted(model)], provider=self.back.subagents, bus=CompletionBus(system))
        self.sleeper = self.back.keep(self.loop.run("Go."))
        async for event in self.sleeper.events():
            if event.type == "state":
                break
        self.bus = CompletionBus(system)
        await self.bus.open("job", "work")
        self.bus_wait = self.bus.wait()
        return self

    def futures(self):
        runs = self.front.runs + self.back.runs
        return [self.bus_wait, *(run.result for run in runs), *(run.drained for run in runs)]

    async def check_resolved(self):
        assert "stopped" in (await self.caller.result).text
        await self.asker.result
        await self.sleeper.drained
        with pytest.raises(SystemFailure):
            await self.bus_wait
        await self.front.settle()
        await self.back.settle()

    async def check_serves_new_work(self):
        async def parent():
            while await self.front.subagents.owned_count() or await self.back.subagents.owned_count():
                pass
            results = await self.front.call(*(task(f"n{n}") for n in range(SLOTS)))
            return str([result.content for result in results])

        assert (await self.front.start(parent).result).text == str([f"did n{n}" for n in range(SLOTS)])
        assert (await self.loop.run("Again.").result).outcome == "completed"


@pytest.mark.parametrize("address", ADDRESSES)
async def test_a_dead_thread_resolves_every_waiter_and_is_replaced(log, address):
    async with asyncio.timeout(PATIENCE), System() as system:
        busy = await Busy.start(system)
        kill_thread(system, address)
        await busy.check_resolved()
        await busy.check_serves_new_work()
        assert len(actor_threads(system)) == 4
    assert any(f"The {address}'s thread has stopped" in line for line in log)
    assert (system.stragglers, actor_threads(system)) == ((), [])


@pytest.mark.parametrize("address", ADDRESSES)
async def test_a_thread_that_died_while_idle_costs_the_next_run_nothing(address):
    async def parent():
        return (await cast.call(task("quick")))[0].content

    async with asyncio.timeout(PATIENCE), System() as system:
        cast = Cast(system, background=False)
        kill_thread(system, address)
        await asyncio.sleep(0)
        assert (await cast.start(parent, CompletionBus(system)).result).text == "did quick"


async def test_mail_that_is_sent_while_an_actor_has_no_thread_arrives_in_order():
    async with asyncio.timeout(PATIENCE), System() as system:
        transport, bus = core_of(system).port.transport, CompletionBus(system)
        seat = transport.seats["bus"]

        def push(text):
            transport.post("bus", [m.Push(core_of(bus).id, Deliverable("news", text))])

        stopped = seat.ref.stop(block=False)
        push("behind the stop")
        stopped.get(timeout=PATIENCE)
        seat.thread.join(PATIENCE)
        push("to nobody")
        await asyncio.sleep(0)
        assert [turn.head for turn in await bus.drain()] == ["behind the stop", "to nobody"]


@pytest.mark.guarantee("cancel.shutdown")
@pytest.mark.parametrize("from_thread", [False, True])
async def test_stop_all_leaves_no_future_unresolved(from_thread):
    async with asyncio.timeout(PATIENCE), System() as system:
        busy = await Busy.start(system)
        if from_thread:
            await asyncio.to_thread(pykka.ActorRegistry.stop_all)
        else:
            pykka.ActorRegistry.stop_all()
        await busy.check_resolved()
        await busy.check_serves_new_work()
    assert system.stragglers == ()


@pytest.mark.parametrize("first", ADDRESSES)
@pytest.mark.parametrize("second", ADDRESSES)
async def test_a_second_death_that_swallows_the_clearing_up_loses_no_slot(first, second):
    """`stop_all()` from another thread does this: it stops the actors one by one."""
    async with asyncio.timeout(PATIENCE), System() as system:
        busy = await Busy.start(system)
        kill_thread(system, first)
        await asyncio.sleep(0)
        await busy.caller.result
        replaced = busy.bus.quiet()
        kill_thread(system, second)
        await asyncio.gather(replaced, return_exceptions=True)
        await busy.front.settle()
        await busy.back.settle()
        await busy.check_serves_new_work()


async def test_leaving_after_stop_all_is_prompt_and_names_nobody():
    async with asyncio.timeout(PATIENCE), System(shutdown_grace=60) as system:
        busy = await Busy.start(system)
        pykka.ActorRegistry.stop_all()
    assert all(future.done() for future in busy.futures())
    assert (system.stragglers, actor_threads(system)) == ((), [])


async def test_a_base_exception_in_the_applications_own_actor_leaves_no_future_unresolved():
    class Quitter(pykka.ThreadingActor):
        def on_receive(self, message):
            raise SystemExit  # pykka stops every actor in the process

    async with asyncio.timeout(PATIENCE), System() as system:
        busy = await Busy.start(system)
        Quitter.start().tell("quit")
        await busy.check_resolved()
        await asyncio.to_thread(pykka.ActorRegistry.stop_all)
        await asyncio.sleep(0)
        await busy.check_serves_new_work()


@pytest.mark.guarantee("cancel.shutdown")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("ending", ["asyncio.run", "close"])
def test_a_closed_event_loop_leaves_no_future_unresolved(ending):
    system = System()

    async def never_leaves():
        await system.__aenter__()
        return await Busy.start(system)

    if ending == "asyncio.run":
        busy = asyncio.run(never_leaves())
    else:
        loop = asyncio.new_event_loop()
        busy = loop.run_until_complete(never_leaves())
        loop.close()
    for future in busy.futures():
        future.get(PATIENCE)
    assert busy.front.subagents.live_agents().get(PATIENCE) == []
    assert busy.front.subagents.post_question("worker-1", "Anyone?").get(PATIENCE).action == "cancel"
    assert busy.loop.run("Again.").result.get(PATIENCE).reason == "shutdown"
    for thread in actor_threads(system):
        thread.join(PATIENCE)
    assert not [thread for thread in threading.enumerate() if thread in actor_threads(system)]
