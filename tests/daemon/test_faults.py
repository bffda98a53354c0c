"""A fault in each handler of each actor, on real threads."""

import asyncio
import gc

import pytest

from retinue import AgentLoop, CompletionBus, System
from retinue.actors import four_actors
from retinue.protocol import messages as m
from retinue.system.handle import core_of
from retinue.testing import Scripted

from support.fault_stories import SLOTS, STORIES, Cast, control, task

PATIENCE = 20
ACTORS = {actor.address: type(actor) for actor in four_actors()}
HANDLERS = [
    pytest.param(actor, kind, id=f"{address}-{kind.__name__}")
    for address, actor in ACTORS.items()
    for kind in actor.handlers
    if kind not in (m.Purge, m.Disown)  # only a fault leads to these
]


class Fault:
    """Raises once, for the first message of its kind about a scope that is made from now on."""

    def __init__(self, monkeypatch, system, actor, kind, when, error=RuntimeError):
        self.message = None
        handler, first_scope = actor.handlers[kind], core_of(system).port.new_id()

        def faulty(logic, message):
            if self.message is not None or message.scope < first_scope:
                return handler(logic, message)
            self.message = message
            if when == "after":
                handler(logic, message)
            raise error("injected")

        monkeypatch.setitem(actor.handlers, kind, faulty)


class Bystander:
    """A conversation with state in all four actors: a parked call's child, a question, and a bus."""

    def __init__(self, system):
        self.cast = Cast(system, background=True, grace=30)
        self.asked, self.go_on = asyncio.Event(), asyncio.Event()
        self.loop = AgentLoop([Scripted(self.model)], provider=self.cast.subagents, bus=CompletionBus(system))
        self.run = self.cast.keep(self.loop.run("Go."))

    async def model(self, request):
        if len(request.messages) == 1:
            return [task("hold"), task("ask")]
        if "Which one?" in request.messages[-1].content:
            self.asked.set()
            await self.go_on.wait()
            return [control("task_answer", self.cast.ids["ask"], answer="This.")]
        return "Done."

    async def check_unharmed(self):
        self.go_on.set()
        await self.cast.settle()
        assert [run.result.get().outcome for run in self.cast.runs] == ["completed"] * 3
        heard = [message.content for message in self.loop.messages]
        assert sum(text.endswith("did hold") for text in heard) == 1
        assert sum(text.endswith("accept") for text in heard) == 1


async def check_every_slot_serves(cast):
    async def parent():
        while await cast.subagents.owned_count():
            pass
        return str([result.content for result in await cast.call(*(task(f"n{n}") for n in range(SLOTS)))])

    assert (await cast.start(parent).result).text == str([f"did n{n}" for n in range(SLOTS)])


async def tell(system, story, background):
    cast = Cast(system, background=background)
    await story(cast)
    await cast.settle()
    assert cast.parked == 0
    return cast


async def tell_until_it_fails(system, fault):
    for story, background in STORIES:
        cast = await tell(system, story, background)
        if fault.message:
            return await check_every_slot_serves(cast)
    del cast
    while not fault.message:  # a pool's last message is sent when it is dropped
        gc.collect()
        await asyncio.sleep(0.001)
    return None


@pytest.mark.parametrize("error", [RuntimeError, pytest.param(KeyboardInterrupt, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("actor", "kind"), HANDLERS)
async def test_a_fault_in_a_handler_fails_its_own_scope_only(monkeypatch, log, actor, kind, when, error):
    async with asyncio.timeout(PATIENCE), System() as system:
        bystander = Bystander(system)
        await bystander.asked.wait()
        fault = Fault(monkeypatch, system, actor, kind, when, error)
        await tell_until_it_fails(system, fault)
        await bystander.check_unharmed()
    assert system.stragglers == ()
    (report,) = [line for line in log if line.startswith(f"The {actor.address} failed on")]
    assert f'"{kind.__name__}"' in report
    assert f'"scope":{fault.message.scope}' in report
    assert f"{error.__name__}: injected" in report


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("actor", ACTORS.values(), ids=ACTORS)
async def test_a_second_fault_while_clearing_up_leaves_nobody_waiting(monkeypatch, log, actor, when):
    async def model(request):
        return [task("hold")] if len(request.messages) == 1 else "Done."

    clearing = m.Disown if actor.address == "bus" else m.Purge
    async with asyncio.timeout(PATIENCE), System() as system:
        bystander = Bystander(system)
        await bystander.asked.wait()
        Fault(monkeypatch, system, ACTORS["composer"], m.Taken, "before")
        second = Fault(monkeypatch, system, actor, clearing, when)
        cast = Cast(system, background=True)
        loop = AgentLoop([Scripted(model)], provider=cast.subagents, bus=CompletionBus(system))
        await cast.keep(loop.run("Go.")).result
        await cast.settle()
        await check_every_slot_serves(cast)
        await bystander.check_unharmed()
    assert second.message
    assert any(
        line.startswith(f"The {actor.address} failed on") and f'"{clearing.__name__}"' in line for line in log
    )


@pytest.mark.parametrize("kind", [m.Batch, m.Admitted, m.Ended, m.Ask, m.Taken, m.CloseScope])
async def test_a_run_that_shares_the_pool_is_unharmed(monkeypatch, kind):
    async def neighbour():
        return (await cast.call(task("hold")))[0].content

    async with asyncio.timeout(PATIENCE), System() as system:
        cast = Cast(system, background=False, grace=30)
        run = cast.start(neighbour)
        await cast.began.wait()
        fault = Fault(monkeypatch, system, ACTORS["composer"], kind, "before")
        await STORIES[0][0](cast)
        await cast.runs[2].drained
        assert fault.message
        await cast.settle()
        assert (await run.result).text == "did hold"
