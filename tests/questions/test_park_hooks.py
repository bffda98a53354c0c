import asyncio
from collections import Counter

import pytest

from retinue import AgentLoop, Child, Run, current_run

from support.family import Family, is_interim
from support.harness import Model, answer, begin, everywhere, one, subagents, task, until, virtual_time, wait

pytestmark = pytest.mark.guarantee("question.park-hooks")


class Hooks:
    def __init__(self):
        self.seen = []
        self.options = {"on_child_park": self.park, "on_child_unpark": self.unpark}

    def park(self, *, agent_id, call_id, tool):
        self.seen.append((agent_id, call_id, tool, "park"))

    def unpark(self, *, agent_id, call_id, tool, outcome):
        self.seen.append((agent_id, call_id, tool, outcome))

    async def reach(self, count):
        await until(lambda: len(self.seen) >= count)

    @property
    def steps(self):
        return [step for *_, step in self.seen]


@everywhere
async def test_each_parked_call_is_reported_with_how_it_was_released(system):
    hooks = Hooks()
    family = Family(system, **hooks.options)
    batch = await family.start("a")
    await hooks.reach(1)
    await family.ask("worker-1")
    await batch
    batch = family.begin(answer("worker-1", "Blue."), wait("worker-1", id="w"))
    await hooks.reach(3)
    family.children.release("a")
    await batch
    assert hooks.seen == [
        ("worker-1", "start-a", "task", "park"),
        ("worker-1", "start-a", "task", "interim"),
        ("worker-1", "w", "task_wait", "park"),
        ("worker-1", "w", "task_wait", "final"),
    ]


@pytest.mark.parametrize(
    ("end", "outcome"),
    [
        (lambda family, batch: family.children["a"].release(ValueError("broken")), "final"),
        (lambda family, batch: family.subagents.cancel_children(), "unstoppable"),
        (lambda family, batch: family.run.cancel(), "unstoppable"),
        (lambda family, batch: batch.cancel(), "error"),
    ],
    ids=["child fails", "child will not stop", "parent is cancelled", "batch is abandoned"],
)
@virtual_time
async def test_they_balance_when(system, end, outcome):
    hooks = Hooks()
    family = Family(system, **hooks.options)
    family.children["a"].stubborn = True
    batch = await family.start("a")
    await hooks.reach(1)
    end(family, batch)
    await asyncio.sleep(100)
    family.children.release("a")
    await asyncio.sleep(100)
    assert hooks.steps == ["park", outcome]


@everywhere
async def test_they_balance_when_spawn_fails(system):
    hooks = Hooks()
    await one(subagents(system, lambda spec: None, **hooks.options), task())
    assert hooks.steps == ["park", "error"]


@everywhere
async def test_a_call_that_does_not_wait_is_not_reported(system):
    hooks = Hooks()
    family = Family(system, background=True, max_live=2, **hooks.options)
    await family.with_question("b")
    await family.one(task("over the limit"))
    await family.end("b")
    await family.begin(wait("worker-2"), wait("worker-9"), answer("worker-1", "Blue."))
    assert hooks.seen == []


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
@pytest.mark.parametrize("is_async", [False, True])
@everywhere
async def test_a_hook_that_raises_harms_nothing(system, error, is_async):
    called = []

    def hook(**arguments):
        called.append(arguments.get("outcome", "park"))
        raise error

    async def async_hook(**arguments):
        hook(**arguments)

    chosen = async_hook if is_async else hook
    provider = subagents(system, on_child_park=chosen, on_child_unpark=chosen)
    results = await asyncio.wait_for(begin(provider, task("a"), task("b")), 5)
    assert [result.content for result in results] == ["answer to a", "answer to b"]
    assert Counter(called) == {"park": 2, "final": 2}


@virtual_time
async def test_the_batch_returns_only_after_its_async_hooks(system):
    finished = []

    async def slow(**arguments):
        await asyncio.sleep(60)
        finished.append(arguments.get("outcome", "park"))

    await one(subagents(system, on_child_park=slow, on_child_unpark=slow), task())
    assert sorted(finished) == ["final", "park"]


class OneAtATime:
    """A budget of one. A run gives it up while any call of its own is parked, or while it asks."""

    def __init__(self):
        self.token = asyncio.Semaphore(1)
        self.parked = Counter()
        self.working = self.most_working = 0

    async def take(self):
        await self.token.acquire()
        self.working += 1
        self.most_working = max(self.most_working, self.working)

    def give(self):
        self.working -= 1
        self.token.release()

    def on_park(self, **_):
        self.parked[current_run()] += 1
        if self.parked[current_run()] == 1:
            self.give()

    def on_unpark(self, **_):
        self.parked[current_run()] -= 1
        return None if self.parked[current_run()] else self.take()


@everywhere
async def test_a_budget_of_one_finishes_a_tree_whose_child_asks_while_its_sibling_is_queued(system):
    budget, steps = OneAtATime(), []

    async def spawn(spec):
        await budget.take()
        steps.append(f"{spec.prompt} starts")

        async def work(run):
            if spec.prompt == "asker":
                outcome = run.ask_parent("Which colour?")
                await until(lambda: not any(budget.parked.values()))
                steps.append("the parent is released")
                budget.give()
                await outcome
                await budget.take()
            budget.give()
            return f"{spec.prompt} is done"

        return Child(Run.start(work))

    provider = subagents(system, spawn, on_child_park=budget.on_park, on_child_unpark=budget.on_unpark)
    model = Model(
        [task("asker"), task("sibling")], [answer("worker-1", "Blue."), wait("worker-1"), wait("worker-2")]
    )
    await budget.take()
    result = await AgentLoop([model], provider=provider).run("go").result

    results = model.seen("tool")
    assert result.outcome == "completed" and all(map(is_interim, results[:2]))
    assert [each.content for each in results[3:]] == ["asker is done", "sibling is done"]
    assert steps == ["asker starts", "the parent is released", "sibling starts"]
    assert (budget.most_working, budget.working) == (1, 1)
