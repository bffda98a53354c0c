"""The loop's side: turns, parking, questions as turns, and the idle limit."""

import asyncio

import pytest

from retinue import AgentLoop, Budget, Child, CompletionBus, Session
from retinue.protocol import Deliverable, Log, Reply, Spent

from support.family import COLOUR, Family, asker, automated, is_interim, last_message, parked
from support.harness import (
    Model,
    answer,
    call,
    events_of,
    everywhere,
    held,
    now,
    of_type,
    start,
    subagents,
    task,
    until,
    unwrapped,
    virtual_time,
    wait,
)

LONG = "Which colour?\n" + "Some background. " * 40 + "That is all."


class Parent:
    """A loop with a bus, whose model takes these turns, and children that wait to be released."""

    def __init__(self, system, *turns, **options):
        self.subagents, self.children = held(system, background=True)
        self.model, self.bus = Model(*turns), CompletionBus(system)
        self.loop = AgentLoop([self.model], provider=self.subagents, bus=self.bus, **options)
        self.run = self.loop.run("go")

    def turns(self, kind):
        return [message.content for message in automated(self.loop.messages, kind)]


@pytest.mark.guarantee("background.turn")
@everywhere
async def test_an_answer_is_a_user_turn_that_names_its_source(system):
    session = Session()
    parent = Parent(system, task("Count the files.", id="starter"), session=session)
    await parked(parent.run)
    [operation] = await parent.bus.operations()
    parent.children["Count the files."].release("Twelve.")
    await parent.run.result

    [turn] = automated(session.messages(), "subagent")
    assert all(words in turn.content for words in ("Automated", "worker-1", "Count the files.", "Twelve."))
    assert (turn.origin.operation, turn.origin.call_id) == (operation.id, "starter")
    assert parent.model.requests[-1].messages[-1] == turn


@pytest.mark.guarantee("background.turn")
@everywhere
async def test_arrivals_come_after_the_rounds_results_and_before_steering(system):
    async def busy_turn(request):
        parent.run.steer("Steered first.")
        parent.children.release("a")
        await parent.bus.wait()
        return call("anything")

    parent = Parent(system, task("a"), busy_turn)
    await parent.run.result
    result, turn, steering = parent.model.requests[2].messages[-3:]
    assert (result.role, steering.content) == ("tool", "Steered first.")
    assert "answer to a" in turn.content


@pytest.mark.guarantee("bus.deliverable")
@everywhere
async def test_only_the_body_of_a_long_turn_is_cut(system):
    head, tail = "h" * 20_000, "t" * 20_000
    parent = Parent(system)
    await parent.run.result
    await parent.bus.push(Deliverable("news", head, "b" * 50_000, tail))
    await parent.loop.run("again").result
    [turn] = parent.turns("news")
    assert turn.startswith(head) and turn.endswith(tail)
    assert "excerpt" in turn and len(turn) - len(head + tail) < 16_384


@pytest.mark.guarantee("background.park")
@virtual_time
async def test_a_parked_run_schedules_nothing_and_wakes_on_the_arrival_itself(system, monkeypatch):
    parent = Parent(system, task("a"), "Waiting.", lambda _: f"{now()}")
    await parked(parent.run)
    await asyncio.sleep(1)

    scheduled, loop = [], asyncio.get_running_loop()
    alarm = loop.create_future()
    loop.call_later(1000.123, alarm.set_result, None)
    with monkeypatch.context() as patch:
        for name in ("call_soon", "call_at"):
            original = getattr(loop, name)
            patch.setattr(loop, name, lambda *a, call=original, **k: scheduled.append(now()) or call(*a, **k))
        await alarm
    assert set(scheduled) == {now()} and not parent.run.result.done()

    released = now()
    parent.children.release("a")
    assert float((await parent.run.result).text) == released


@pytest.mark.guarantee("background.park")
@everywhere
async def test_steering_wakes_a_parked_run_which_then_parks_again(system):
    parent = Parent(
        system, task("a"), "Waiting.", lambda _: parent.children.release("a") or "Still waiting.", "All done."
    )
    await parked(parent.run)
    assert parent.run.steer("How is it going?")
    assert (await parent.run.result).text == "All done."
    assert last_message(parent.model.requests[2]) == "How is it going?"


@pytest.mark.guarantee("background.park")
@everywhere
async def test_a_cancel_ends_a_parked_run_and_its_children(system):
    parent = Parent(system, task("a"), "Waiting.")
    await parked(parent.run)
    parent.run.cancel()
    await parent.run.drained
    assert (parent.run.result.get().outcome, parent.run.result.get().text) == ("cancelled", "Waiting.")
    assert parent.children["a"].run.result.get().outcome == "cancelled"
    assert await parent.bus.quiet()


@pytest.mark.guarantee("background.park")
@pytest.mark.parametrize(("deliverable", "requests"), [(Deliverable("build", body="Green."), 2), (None, 1)])
@everywhere
async def test_a_run_waits_for_the_hosts_own_operation(system, deliverable, requests):
    parent = Parent(system, "Waiting.")
    parent.bus.open("build", "job")
    await parked(parent.run)
    await parent.bus.settle("build", deliverable)
    assert (await parent.run.result).outcome == "completed"
    assert len(parent.model.requests) == requests


@pytest.mark.guarantee("background.park")
@virtual_time
async def test_parked_time_is_not_working_time_and_a_wake_is_not_a_round(system):
    parent = Parent(system, [task(prompt) for prompt in "abcd"], budget=Budget(max_seconds=5), max_rounds=1)
    for prompt in "abcd":
        await asyncio.sleep(100)
        parent.children.release(prompt)
    assert (await parent.run.result).outcome == "completed"
    assert len(parent.model.requests) == 6


@pytest.mark.guarantee("background.park")
@everywhere
async def test_a_child_waits_for_its_own_children_while_events_nest_and_spend_adds_up(system):
    def costing(*calls, text=""):
        return Reply(text, calls, Spent(input_tokens=1))

    def relay(request):
        return costing(text=last_message(request).splitlines()[-1])

    def level(depth):
        turns = (
            [costing(task(str(depth + 1))), relay, relay] if depth < 3 else [costing(text="From the leaf.")]
        )
        return start(provider, *turns, bus=CompletionBus(system))

    provider = subagents(system, lambda spec: Child(level(int(spec.prompt))), background=True)
    run = level(0)
    events = await events_of(run)
    result = await run.result
    assert result.text == "From the leaf."
    assert result.spent.input_tokens == len(of_type(map(unwrapped, events), "usage")) >= 7
    first = next(event for event in events if getattr(unwrapped(event), "text", "") == "From the leaf.")
    assert (first.agent_id, first.inner.agent_id, first.inner.inner.agent_id) == (
        "worker-1",
        "worker-2",
        "worker-3",
    )


@pytest.mark.guarantee("background.question")
@everywhere
async def test_a_question_is_news_that_counts_as_delivered_and_stays_open(system):
    family = Family(system, background=True)
    outcome = await family.with_question(message=LONG, schema=COLOUR)
    [turn] = await family.turns()
    assert (
        turn.body == LONG and "worker-1" in turn.head and "task_answer" in turn.tail and "coats" in turn.tail
    )
    assert await family.statuses() == {"worker-1": "delivered"}
    assert len(await family.bus.operations()) == 1 and not outcome.done()

    waited = await family.one(wait("worker-1"))
    assert is_interim(waited) and LONG not in waited.content


@pytest.mark.guarantee("background.question")
@everywhere
async def test_a_question_that_a_parked_wait_carries_makes_no_turn(system):
    is_parked = asyncio.Event()
    family = Family(system, background=True, on_child_park=lambda **_: is_parked.set())
    await (await family.start("a", "b"))
    batch = family.begin(wait("worker-2"))
    await is_parked.wait()
    await family.ask("worker-1", LONG)
    assert LONG in (await batch)[0].content
    await family.one(wait("worker-2"))
    assert await family.bus.drain() == ()


@pytest.mark.guarantee("background.question")
@pytest.mark.parametrize("first_seen_in", ["a turn", "a wait"])
@everywhere
async def test_a_model_that_walks_away_is_reminded_once_and_then_the_child_goes_on(system, first_seen_in):
    may_ask = asyncio.Event()

    async def spawn(spec):
        await may_ask.wait()
        return asker(spec)

    provider = subagents(system, spawn, background=True, on_child_park=lambda **_: may_ask.set())
    then = wait("worker-1") if first_seen_in == "a wait" else lambda _: may_ask.set() or "Waiting."
    loop = AgentLoop([Model(task(LONG, label="paint"), then)], provider=provider, bus=CompletionBus(system))
    assert (await loop.run("go").result).outcome == "completed"

    [reminder], [report] = automated(loop.messages, "reminder"), automated(loop.messages, "subagent")
    assert "task_answer" in reminder.content and "worker-1" in reminder.content
    assert "No answer came" in report.content
    assert sum(LONG in message.content for message in loop.messages) == 1


@pytest.mark.guarantee("background.question")
@everywhere
async def test_a_reminded_model_can_still_answer(system):
    parent = Parent(system, task("a"), "Waiting.", "Ignoring it.", answer("worker-1", "Blue."))
    await parked(parent.run)
    assert (await parent.subagents.post_question("worker-1", "Which?")).content == {"answer": "Blue."}
    parent.children.release("a")
    await parent.run.result
    assert (len(parent.turns("question")), len(parent.turns("reminder"))) == (1, 1)


@pytest.mark.guarantee("background.question")
@everywhere
async def test_a_question_that_the_model_has_not_seen_does_not_count_as_ignored(system):
    async def asked_mid_turn(request):
        outcomes.append(parent.subagents.post_question("worker-1", "Which?"))
        await parent.bus.wait()
        return "Ending my turn, unaware."

    outcomes = []
    parent = Parent(system, task("a"), asked_mid_turn, "Ignoring it.", answer("worker-1", "Blue."))
    await until(lambda: outcomes)
    assert (await outcomes[0]).action == "accept"


@pytest.mark.guarantee("background.idle")
@virtual_time
async def test_half_an_hour_of_silence_fails_the_run_and_names_what_never_came_back(system):
    parent, began = Parent(system, [task("a", label="the survey"), task("b")], "Waiting."), now()
    parent.bus.open("build", "job")
    parent.children.release("b")
    result = await parent.run.result
    assert (result.outcome, result.reason, now() - began) == ("failed", "park-idle", pytest.approx(1800))
    assert all(name in result.detail for name in ("worker-1", "the survey", "build"))
    assert "worker-2" not in result.detail

    await parent.run.drained
    assert parent.children["a"].cancelled.is_set() and await parent.bus.quiet()


@pytest.mark.guarantee("background.idle")
@pytest.mark.parametrize(
    "sign",
    [
        lambda parent: parent.children["a"].run.emit(Log("info", "Still here.")),
        lambda parent: parent.bus.push(Deliverable("news", body="Something.")),
    ],
    ids=["event", "arrival"],
)
@virtual_time
async def test_each_sign_of_life_starts_the_idle_time_again(system, sign):
    parent, began = Parent(system, task("a"), park_idle_timeout=10), now()
    for _ in range(3):
        await asyncio.sleep(9)
        sign(parent)
    assert ((await parent.run.result).reason, now() - began) == ("park-idle", pytest.approx(37))
