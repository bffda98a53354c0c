"""The simulator crashes the host: generated trees, and a user's own scenario."""

import asyncio
import itertools

import pytest

from retinue import Child, CompletionBus, Host, Run, Tools
from retinue.protocol import ToolCall
from retinue.protocol import messages as m
from retinue.stores.base import Batch, Line
from retinue.system.handle import core_of
from retinue.system.world import current_world
from retinue.testing import Scripted, Trace, any_moment, simulate
from retinue.testing.scenarios.crashed import crashed
from retinue.testing.scenarios.stage import CountingSession, Stage


def things_in(crashing):
    yield from crashing.history
    notes = []
    for *_, what in core_of(crashing.trace):
        if isinstance(what, str):
            notes.append(what)
            yield what
        elif isinstance(what, m.Ask) and what.question.shown:
            yield "a question is open again"
        elif isinstance(what, m.Batch):
            yield from ("a child is resumed" for call in what.calls if getattr(call, "resumed", False))
    for start, then in itertools.pairwise(notes[1:]):
        if start.startswith("a process starts") and then == "the process is killed":
            yield "it is killed as it resumes"


@pytest.mark.guarantee("durable.resume")
def test_the_fixed_seeds_break_no_rule_and_cover_every_kind_of_trouble():
    seen = set()
    for seed in range(150):
        crashing = crashed(seed)
        crashing.run()
        seen.update(things_in(crashing))
    assert seen >= {
        "killed",
        "suspended",
        "it is killed as it resumes",
        "a child is resumed",
        "a summary is written",
        "the conversation is given a deny",
        "the conversation is given a budget",
        "a question is open again",
        "the store goes away for 45 s",
        "the conversation is suspended, with a grace of 5 s",
    }


@pytest.mark.sweep
@pytest.mark.timeout(300)
def test_further_seeds_break_no_rule():
    for seed in range(150, 600):
        crashed(seed).run()


def test_a_seed_fixes_the_crashes():
    def story(seed):
        crashing = crashed(seed)
        crashing.run()
        return crashing.trace.story()

    assert all(story(seed) == story(seed) for seed in range(5))


def shop(charges, resumes):
    """An application whose one job charges a card. A careless one starts the job anew after a restart."""

    async def charge() -> str:
        """Charge the card."""
        charges.append(1)
        await any_moment("the bank replies")
        return "Charged."

    async def model(request):
        return "Done." if request.messages[-1].role == "tool" else [ToolCall("c1", "charge", "{}")]

    async def scenario(system, store):
        options = {"workspace": False, "tools": Tools(charge), "allow": ["charge"]}
        async with (
            Host(Scripted(model), system=system, store=store, **options) as host,
            host.conversation(id="order") as chat,
        ):
            return (await (chat.resume() if resumes and chat.messages else chat.run("Pay.")).result).text

    return scenario


@pytest.mark.parametrize(("resumes", "most"), [(True, 1), (False, 2)])
def test_a_user_crashes_a_scenario_and_finds_what_it_does_twice(resumes, most):
    counts = set()
    for seed in range(60):
        charges = []
        assert simulate(shop(charges, resumes), seed=seed, crashes=1) == "Done."
        counts.add(len(charges))
    assert max(counts) == most


def test_with_no_crashes_a_scenario_still_gets_a_store():
    trace, charges = Trace(), []
    simulate(shop(charges, resumes=False), crashes=0, trace=trace)
    assert charges == [1]
    assert "the process" not in trace.story()


@pytest.mark.parametrize("crashes", [-1, 1.5, "2"])
def test_a_count_of_crashes_that_is_none_is_refused(crashes):
    with pytest.raises(ValueError, match="crashes"):
        simulate(shop([], resumes=True), crashes=crashes)


def test_a_write_that_a_kill_catches_is_whole_or_lost():
    left = set()

    async def scenario(system, store):
        left.add(tuple(store.read("chat", "")))
        batch = Batch(store.claim("chat", bool), [Line("", 1, b"first"), Line("", 2, b"second")])
        current_world().start_thread(lambda: store.append([batch]), "store")
        for _ in range(100):
            await asyncio.sleep(0)

    for seed in range(20):
        simulate(scenario, seed=seed, crashes=3)
    assert left == {(), (b"first", b"second")}


def test_a_question_that_was_only_listed_is_on_record_and_can_be_answered():
    """Its turn may be slower than an interim result that gives it in one line."""
    only_listed = []

    async def scenario(system):
        stage, session, answered = Stage(system), CountingSession(), []

        async def child(run):
            for number in range(3):
                await run.ask_parent(f"[question {number}]")
            return "answer"

        async def script(run, messages):
            assert not any(message.is_error for message in messages)
            seen = [each for each in messages if f"[question {len(answered)}]" in each.content]
            if not seen:
                calls = [stage.task("job") if len(messages) == 1 else stage.wait("worker-1")]
                return calls if len(answered) < 3 else "done"
            only_listed.append(not any(" asks" in each.content for each in seen))
            answered.append(seen)
            assert [each.type for each in session.records()].count("subagent-question") >= len(answered)
            return [stage.answer("worker-1")]

        subagents = stage.subagents(lambda spec: Child(Run.start(child, system=system)), background=True)
        loop = stage.loop(script, session, provider=subagents, bus=CompletionBus(system))
        result = await loop.run("go").result
        assert result.text == "done", result.detail

    for seed in range(200):
        simulate(scenario, seed=seed)
    assert any(only_listed)
