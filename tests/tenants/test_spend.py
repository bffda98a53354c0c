"""Caps on a wide tree, and runs that a tool starts."""

import asyncio

import pytest

from retinue import AgentLoop, Budget, Tools, current_run
from retinue.protocol import Reply, Spent
from retinue.testing import Scripted

from support.harness import Model, everywhere, forever, start, virtual_time
from support.memory import MemoryStore
from support.projects import Cast, Pause, tool
from support.tenants import after_a_crash, service, worker

HUNDRED = Spent(input_tokens=100, cost=0.1)


def costing(text="", *calls):
    return Reply(text, calls, spent=HUNDRED)


@pytest.mark.guarantee("tenant.cap")
@pytest.mark.parametrize(
    "budget", [Budget(max_total_tokens=500), Budget(max_cost=0.5)], ids=["tokens", "cost"]
)
@pytest.mark.parametrize("width", [8, 20])
@virtual_time
async def test_a_wide_tree_overshoots_its_cap_by_one_request_at_most(system, budget, width):
    async def reply(request):
        await asyncio.sleep(1)
        if request.messages[-1].content == "go":
            return costing("", *(worker(f"job {number}") for number in range(width)))
        return costing("done")

    async with service(Scripted(reply), system, budget=budget) as host:
        result = await host.run("go").result
    assert result.reason == "budget-exhausted"
    assert 500 <= result.spent.total_tokens <= 600


@pytest.mark.guarantee("tenant.cap")
@pytest.mark.parametrize("by", ["tokens", "cost"])
@pytest.mark.parametrize("each", [100, 3000])
@pytest.mark.parametrize(
    "parents",
    [None, Spent(), Spent(input_tokens=5, cost=0.005), Spent(input_tokens=5, cost=0)],
    ids=["silent", "empty", "cheap", "free"],
)
@virtual_time
async def test_a_parents_cheap_request_does_not_let_all_its_children_go(system, by, each, parents):
    async def reply(request):
        await asyncio.sleep(1)
        if request.messages[-1].content == "go":
            return Reply("", tuple(worker(f"job {number}") for number in range(20)), spent=parents)
        return Reply("done", spent=Spent(input_tokens=20, output_tokens=each - 20, cost=each / 1000))

    budget = Budget(max_total_tokens=5 * each) if by == "tokens" else Budget(max_cost=5 * each / 1000)
    async with service(Scripted(reply), system, budget=budget) as host:
        result = await host.run("go").result
    assert result.reason == "budget-exhausted"
    assert 5 * each <= result.spent.total_tokens <= 6 * each + 5


@pytest.mark.guarantee("tenant.cap")
@virtual_time
async def test_one_short_reply_does_not_make_the_cap_forget_a_long_one(system):
    def writing(tokens, *calls):
        return Reply("done", calls, spent=Spent(output_tokens=tokens))

    async def long(request):
        await asyncio.sleep(1)
        return writing(20_000)

    jobs = {f"job{number}": [long] for number in range(20)}
    cast = Cast(writing(20_000, worker("short")), writing(10, *map(worker, jobs)), **jobs)
    async with service(cast, system, budget=Budget(max_total_tokens=100_000)) as host:
        assert 100_000 <= (await host.run("go").result).spent.total_tokens <= 120_000


@pytest.mark.guarantee("tenant.cap")
@virtual_time
async def test_a_cap_on_cost_does_not_keep_a_free_model_to_one_request_at_a_time(system):
    async def reply(request):
        await asyncio.sleep(1)
        return [worker(f"job {n}") for n in range(15)] if request.messages[-1].content == "go" else "done"

    async with service(Scripted(reply), system, budget=Budget(max_cost=1)) as host:
        result = await host.run("go").result
    assert result.outcome == "completed"
    assert result.seconds < 8  # one at a time would take 17


@pytest.mark.guarantee("tenant.cap")
@virtual_time
async def test_a_cap_that_is_far_off_leaves_the_children_side_by_side(system):
    async def reply(request):
        await asyncio.sleep(1)
        first = request.messages[-1].content == "go"
        return costing("done", *(worker(f"job {number}") for number in range(8 * first)))

    async with service(Scripted(reply), system, budget=Budget(max_total_tokens=50_000)) as host:
        result = await host.run("go").result
    assert (result.outcome, result.spent.total_tokens, round(result.seconds)) == ("completed", 1000, 3)


@pytest.mark.guarantee("tenant.cap")
@everywhere
async def test_max_agents_counts_the_whole_tree_and_starts_afresh_with_each_run(system):
    cast = Cast(worker("a"), [worker("c"), worker("d")], "done", worker("e"), a=[worker("b")])
    async with service(cast, system, budget=Budget(max_agents=3)) as host:
        chat = host.conversation()
        await chat.run("go").result
        await chat.run("again").result
    assert [bool(cast[name].requests) for name in "abcde"] == [True, True, True, False, True]
    assert "may start 3 agents" in cast.results()[2].content


@pytest.mark.guarantee("tenant.cap")
@virtual_time
async def test_a_restart_gives_a_tree_no_fresh_budget(system):
    async def reply(request):
        await asyncio.sleep(1)
        first = request.messages[-1].content == "go"
        return costing("done", *(worker(f"job {number}") for number in range(20 * first)))

    store, budget = MemoryStore(), Budget(max_total_tokens=500)
    async with service(Scripted(reply), system, store=store, budget=budget) as host:
        host.conversation(id="ada").run("go")
        await asyncio.sleep(3.5)
        store = after_a_crash(store)
    async with service(Scripted(reply), system, store=store, budget=budget) as host:
        [run] = await host.resume_all()
        result = await run.result
    assert (result.reason, result.spent.total_tokens) == ("budget-exhausted", 500)


class Consultant:
    """A tool that awaits a loop of its own, whose model asks for ever unless it is given an `answer`."""

    def __init__(self, answer=None):
        self.answer, self.requests, self.busy = answer, 0, asyncio.Event()
        self.tools = Tools(self.consult)

    async def consult(self) -> str:
        """Ask an expert."""
        self.run = AgentLoop([Scripted(self._reply)]).run("well?")
        return (await self.run.result).text

    async def _reply(self, request):
        self.requests += 1
        self.deps = current_run().deps
        if self.requests == 3:
            self.busy.set()
            await forever()
        return costing(self.answer) if self.answer else costing("", tool("think", about=self.requests))


@pytest.mark.guarantee("tenant.nested")
@everywhere
async def test_a_tools_own_run_is_billed_once_to_the_caller_also_on_record(system):
    consultant = Consultant("Yes.")
    model = Model(costing("", tool("consult")), costing("done"))
    async with service(model, system, tools=consultant.tools, allow=["consult"]) as host:
        async with host.conversation(id="ada", deps="ada") as chat:
            assert (await chat.run("go").result).spent.total_tokens == 300
        assert (await host.conversation(id="ada").resume().result).spent.total_tokens == 300
    assert consultant.deps == "ada"


@pytest.mark.guarantee("tenant.nested")
@everywhere
async def test_a_cancel_stops_and_drains_a_tools_own_run(system):
    consultant = Consultant()
    run = start(consultant.tools, tool("consult"), system=system)
    await consultant.busy.wait()
    run.cancel()
    await run.drained
    assert consultant.run.drained.done()
    assert (await consultant.run.result).outcome == "cancelled"
    assert (await run.result).spent.total_tokens == 200


@pytest.mark.guarantee("tenant.nested")
@virtual_time
async def test_a_calls_deadline_stops_its_run(system):
    consultant = Consultant()
    result = await start(consultant.tools, tool("consult"), system=system, tool_timeout=5).result
    assert (result.outcome, result.spent.total_tokens) == ("completed", 200)
    assert (await consultant.run.result).outcome == "cancelled"


@pytest.mark.guarantee("tenant.nested")
@everywhere
async def test_the_callers_cap_binds_a_tools_own_run(system):
    consultant = Consultant()
    run = start(consultant.tools, tool("consult"), system=system, budget=Budget(max_total_tokens=200))
    assert ((await run.result).reason, consultant.requests) == ("budget-exhausted", 2)


@pytest.mark.guarantee("tenant.nested")
@everywhere
async def test_a_run_that_outlasts_its_call_is_left_alone(system):
    pause, runs = Pause(costing("Later.")), []

    async def launch() -> str:
        """Start a job."""
        runs.append(start(None, pause))
        await pause.reached.wait()
        return "started"

    run = start(Tools(launch), tool("launch"), system=system)
    await run.drained
    run.cancel()
    pause.releasing()(None)
    assert (await runs[0].result).text == "Later."
    assert run.spent is None
