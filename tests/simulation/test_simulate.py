"""`simulate` and `explore` as a user meets them."""

import asyncio
import gc
import itertools
import math
import pickle
import runpy
from pathlib import Path

import pytest

from retinue import AgentLoop, AgentType, Child, CompletionBus, Run, Subagents
from retinue.protocol import ToolCall
from retinue.protocol import messages as m
from retinue.testing import Scripted, Trace, Violation, any_moment, explore, settle, simulate
from retinue.testing.simulator.trace import SHORT_STORY

from support.planted import no_sweep

EXAMPLE = Path(__file__).parents[2] / "examples" / "simulated_test.py"


def now():
    return asyncio.get_running_loop().time()


def delegating(child, count=1):
    async def parent(request):
        arguments = '{"agent-type": "worker", "prompt": "job %d"}'
        calls = [ToolCall(f"c{n}", "task", arguments % n) for n in range(count)]
        return calls if len(request.messages) == 1 else request.messages[-1].content

    async def scenario(system):
        subagents = Subagents(
            system,
            types=[AgentType("worker", "Works.")],
            spawn=lambda spec: Child(Run.start(child)),
            max_live=count,
        )
        return (await AgentLoop([Scripted(parent)], provider=subagents).run("go").result).text

    return scenario


async def answers():
    return "answer"


def story_of(scenario, seed):
    trace = Trace()
    simulate(scenario, seed=seed, trace=trace)
    return trace.story()


def test_time_is_virtual_and_the_result_comes_back():
    async def scenario(system):
        await asyncio.sleep(86_400)
        return now(), await asyncio.to_thread(len, "abc")

    assert simulate(scenario) == (86_400, 3)
    assert gc.isenabled()


def test_a_seed_fixes_the_order_and_seeds_differ():
    scenario = delegating(answers, 3)
    assert story_of(scenario, 7) == story_of(scenario, 7)
    assert len({story_of(scenario, seed) for seed in range(100)}) > 30


def test_settle_delivers_everything_and_leaves_the_clock():
    async def scenario(system):
        quiet = CompletionBus(system).quiet()
        before = quiet.done()
        await settle()
        return before, quiet.done(), now()

    assert simulate(scenario) == (False, True, 0)


def test_a_timer_beats_a_message_only_within_the_latency():
    async def scenario(system):
        quiet = CompletionBus(system).quiet()
        await asyncio.sleep(1)
        return quiet.done()

    assert {simulate(scenario, seed=seed, latency=0.5) for seed in range(100)} == {True}
    assert {simulate(scenario, seed=seed, latency=1) for seed in range(100)} == {True, False}


def test_an_error_comes_out_as_it_is_with_the_seed():
    async def scenario(system):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="seed=5"):
        simulate(scenario, seed=5)


@pytest.mark.parametrize("run", [simulate, explore])
def test_a_deadlock_is_an_error_and_the_scenario_is_unwound(run):
    unwound = []

    async def scenario(system):
        try:
            await asyncio.Event().wait()
        finally:
            unwound.append(True)

    with pytest.raises(Violation, match=r"system\.no-deadlock"):
        run(scenario)
    assert unwound


async def test_it_runs_inside_another_event_loop():
    loop = asyncio.get_running_loop()
    assert simulate(delegating(answers)) == "answer"
    assert explore(delegating(answers)).finished
    assert asyncio.get_running_loop() is loop


@pytest.mark.parametrize("helper", [settle, any_moment])
async def test_the_helpers_refuse_a_real_loop(helper):
    with pytest.raises(RuntimeError, match="only in a scenario"):
        await helper()


@pytest.mark.parametrize(
    ("run", "option"),
    [(simulate, {"latency": -1}), (explore, {"latency": math.nan}), (explore, {"max_states": 0})],
)
def test_nonsense_is_refused(run, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        run(delegating(answers), **option)


def test_a_users_scenario_is_checked_and_its_failure_reads_as_a_story(monkeypatch):
    async def child(run):
        run.ask_parent("Which way?")
        return "answer"

    no_sweep(monkeypatch)
    with pytest.raises(Violation) as caught:
        simulate(delegating(child, 8), seed=3)
    violation, lines = caught.value, str(caught.value).splitlines()
    assert (violation.rule, violation.seed) == ("question.swept", 3)
    assert lines[0].startswith("question.swept is broken with seed=3: worker-")
    assert len(lines) == SHORT_STORY + 2 < len(violation.trace)
    assert "worker-1 asks question" in violation.trace.story()
    assert str(pickle.loads(pickle.dumps(violation))) == str(violation)


def test_a_models_text_stays_text_in_a_story_and_a_diagram():
    async def child():
        return "\x1b[2J;\nend %% <b>#"

    trace = Trace()
    simulate(delegating(child), trace=trace)
    diagram = trace.mermaid().splitlines()
    assert "\x1b" not in trace.story()
    assert len(trace.story().splitlines()) == len(trace) == len(diagram) - 6
    assert diagram[0] == "sequenceDiagram"
    assert "    supervisor->>composer: worker-1 is admitted" in diagram
    assert any("#59; end #37;#37; #60;b#62;#35;" in line for line in diagram)


def test_every_message_that_an_actor_handles_has_a_phrase():
    from retinue.actors import four_actors
    from retinue.testing.simulator.wording import _PHRASES

    handled = {kind for actor in four_actors() for kind in actor.handlers}
    assert handled - set(_PHRASES) == {m.Batch, m.Relay, m.Flag}


def test_explore_tries_and_counts_every_order_of_moments():
    orders = set()

    async def scenario(system):
        order = []

        async def happen(name):
            await any_moment(name)
            order.append(name)

        await asyncio.gather(*map(happen, "abcd"))
        orders.add(tuple(order))

    found = explore(scenario)
    assert orders == set(itertools.permutations("abcd"))
    assert (found.orderings, found.finished) == (24, True)


def test_explore_counts_orderings_that_pruning_merged():
    async def scenario(system):
        subagents = Subagents(system, types=[AgentType("worker", "Works.")], spawn=print)
        await asyncio.gather(subagents.live_count(), CompletionBus(system).quiet())
        await system.__aexit__()

    # Two independent round trips, of four hops and of two, interleave in 6!/(4!2!) ways.
    assert explore(scenario).orderings == 15


def test_explore_finds_the_one_order_that_fails_and_tells_it():
    async def scenario(system):
        order = []

        async def happen(name):
            await any_moment(f"{name} happens")
            order.append(name)

        await asyncio.gather(*map(happen, "abc"))
        assert order != ["b", "c", "a"]

    with pytest.raises(AssertionError, match=r"(?s)b happens.*c happens.*a happens"):
        explore(scenario)


def test_explore_says_when_it_has_not_finished():
    found = explore(delegating(answers, 2), max_states=10)
    assert (found.states, found.finished) == (10, False)


def test_explore_refuses_a_scenario_that_changes_between_runs():
    runs = itertools.count()

    async def scenario(system):
        CompletionBus(system).open(f"job {next(runs)}", "job")
        await any_moment()

    with pytest.raises(RuntimeError, match="same inputs"):
        explore(scenario)


def test_the_example_passes_and_would_catch_a_lock_left_behind(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    example["test_some_orderings"](0)
    example["test_every_ordering"]()
    careless = tmp_path / "careless.py"
    careless.write_text(EXAMPLE.read_text().replace('locks.remove("production")', "pass"))
    with pytest.raises(AssertionError, match="the user cancels"):
        runpy.run_path(str(careless))["test_every_ordering"]()
