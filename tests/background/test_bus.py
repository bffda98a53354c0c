"""The completion bus through its public handle."""

import asyncio

import pytest

from retinue import CompletionBus, OperationRefused, System
from retinue.protocol import Deliverable, Operation

from support.family import Family
from support.harness import everywhere, wait


def news(text):
    return Deliverable("news", body=text)


async def drained(bus):
    return [turn.body for turn in await bus.drain()]


@pytest.mark.guarantee("bus.operations")
@everywhere
async def test_an_operation_is_settled_once(system):
    bus = CompletionBus(system)
    await bus.open("build", "job", "the nightly build")
    assert await bus.operations() == (Operation("build", "job", "the nightly build"),)
    assert await bus.settle("build", news("Green."))
    assert not await bus.settle("build", news("Again."))
    assert not await bus.settle("never opened", news("Stray."))
    assert (await bus.operations(), await drained(bus)) == ((), ["Green."])


@pytest.mark.guarantee("bus.operations")
@everywhere
async def test_an_id_is_refused_while_open_and_free_afterwards(system):
    bus = CompletionBus(system)
    await bus.open("build", "job")
    with pytest.raises(OperationRefused, match="'build' is already open"):
        await bus.open("build", "job")
    await bus.settle("build", news("First."))
    await bus.push(news("Between."))
    await bus.open("build", "job")
    await bus.settle("build", news("Second."))
    assert await drained(bus) == ["First.", "Between.", "Second."]


@pytest.mark.guarantee("bus.operations")
@everywhere
async def test_sixteen_may_be_outstanding_and_a_settled_one_makes_room(system):
    bus = CompletionBus(system)
    outcomes = await asyncio.gather(*(bus.open(str(n), "job") for n in range(20)), return_exceptions=True)
    assert outcomes[:16] == [None] * 16
    assert all(isinstance(each, OperationRefused) and str(each).count("16") == 2 for each in outcomes[16:])
    await bus.settle("0", news("Still queued."))
    await bus.open("late", "job")
    assert len(await bus.operations()) == 16


@pytest.mark.guarantee("bus.operations")
@everywhere
async def test_collected_queues_nothing_and_withdraws_only_its_own_turn(system):
    bus = CompletionBus(system)
    for name in "abc":
        await bus.open(name, "job")
    await bus.settle("a", news("A."), collected=True)
    await bus.settle("b", news("B."))
    await bus.settle("c", news("C."))
    await bus.settle("b", collected=True)
    assert await drained(bus) == ["C."]
    assert await bus.quiet()


@pytest.mark.guarantee("bus.operations")
@pytest.mark.parametrize(("method", "left"), [("close_all", ["Queued."]), ("clear", [])])
@everywhere
async def test_close_all_keeps_the_queue_and_clear_forgets_it(system, method, left):
    bus = CompletionBus(system, max_outstanding=1)
    await bus.open("a", "job")
    await bus.push(news("Queued."))
    await getattr(bus, method)()
    assert not await bus.settle("a", news("Too late."))
    assert await drained(bus) == left
    assert await bus.quiet()
    await bus.open("a", "job")


@pytest.mark.guarantee("bus.operations")
@pytest.mark.parametrize(
    ("act", "quiet"),
    [
        (lambda bus: bus.close_all(), True),
        (lambda bus: bus.clear(), True),
        (lambda bus: bus.settle("a"), True),
        (lambda bus: bus.settle("a", news("Done.")), False),
        (lambda bus: bus.push(news("News.")), False),
    ],
)
@everywhere
async def test_a_wait_ends_at_quiet_or_at_an_arrival(system, act, quiet):
    bus = CompletionBus(system)
    await bus.open("a", "job")
    waiting = bus.wait()
    await bus.quiet()
    assert not waiting.done()
    act(bus)
    assert await waiting is quiet


@pytest.mark.guarantee("bus.deliverable")
@pytest.mark.parametrize(
    ("deliverable", "queued"),
    [
        (Deliverable("", body="No kind."), False),
        (Deliverable("news"), False),
        (Deliverable("news", " ", "\n", "\t", (("key", "value"),)), False),
        (Deliverable("news", head="Head only."), True),
        (Deliverable("news", tail="Tail only.", extras=(("key", "value"),)), True),
    ],
)
@everywhere
async def test_only_what_has_a_kind_and_text_is_queued(system, deliverable, queued):
    bus = CompletionBus(system)
    await bus.open("a", "job")
    assert await bus.settle("a", deliverable)
    assert await bus.push(deliverable) is queued
    assert await bus.drain() == ((deliverable, deliverable) if queued else ())


@pytest.mark.guarantee("bus.deliverable")
@pytest.mark.parametrize(
    "misuse",
    [
        lambda bus: bus.push("plain text"),
        lambda bus: bus.push(Deliverable("news", body={"rows": 3})),
        lambda bus: bus.push(Deliverable("news", body="Text.", extras=None)),
        lambda bus: bus.settle("a", "plain text"),
        lambda bus: bus.open(["a"], "job"),
    ],
)
@everywhere
async def test_a_wrong_argument_raises_in_the_caller_and_harms_no_child(system, misuse):
    family = Family(system, background=True)
    await (await family.start("a"))
    await family.bus.open("a", "job")
    with pytest.raises(TypeError):
        await misuse(family.bus)
    family.children.release("a")
    assert (await family.one(wait("worker-1"))).content == "answer to a"


@pytest.mark.guarantee("bus.quiet")
@everywhere
async def test_quiet_means_nothing_open_and_nothing_queued(system):
    bus = CompletionBus(system)
    readings = [bus.quiet()]
    for step in (lambda: bus.open("a", "job"), lambda: bus.settle("a", news("Done.")), bus.drain):
        step()
        readings.append(bus.quiet())
    assert [await reading for reading in readings] == [True, False, False, True]


@pytest.mark.guarantee("bus.quiet")
@everywhere
async def test_a_drain_is_in_order_of_arrival_and_buses_do_not_meet(system):
    bus, other = CompletionBus(system), CompletionBus(system)
    for each in (bus, other):
        each.open("a", "job")
        each.open("b", "job")
    bus.settle("b", news("1"))
    bus.push(news("2"))
    bus.settle("a", news("3"))
    assert (await drained(bus), await drained(bus), await drained(other)) == (["1", "2", "3"], [], [])
    assert len(await other.operations()) == 2


@pytest.mark.guarantee("bus.operations")
def test_the_handle_works_without_an_event_loop_and_answers_after_shutdown():
    with System() as system:
        bus = CompletionBus(system)
        bus.open("a", "job").get(5)
        assert bus.settle("a", news("Done.")).get(5)
        assert bus.drain().get(5) == (news("Done."),)
        bus.open("b", "job").get(5)
        waiting = bus.wait()
    assert waiting.get(5)
    assert not bus.push(news("Late.")).get(5)
    with pytest.raises(OperationRefused, match="closed"):
        bus.open("c", "job").get(5)


def test_a_limit_below_one_is_refused():
    with pytest.raises(ValueError, match="max_outstanding"):
        CompletionBus(System(), max_outstanding=0)
