"""Many children against a provider's limits."""

import asyncio
import json

import pytest

from retinue import AgentLoop, AgentType, Budget, Child, Host, Subagents, System, Tools
from retinue.backends import BackendError
from retinue.protocol import Reply, Spent, ToolCall
from retinue.testing import Scripted, simulate

from support.model_server import Failure, ModelServer

ONE_TOKEN = Spent(input_tokens=1, output_tokens=0)


def agents(*prompts):
    return [ToolCall("", "agent", json.dumps({"description": "job", "prompt": prompt})) for prompt in prompts]


def tasks(*prompts):
    return [ToolCall("", "task", json.dumps({"agent-type": "worker", "prompt": each})) for each in prompts]


def prompt_of(request):
    return next(message.content for message in request.messages if message.role == "user")


def results_of(request):
    return [message.content for message in request.messages if message.role == "tool"]


def tree(system, backend, *, root=None, child=None, tools=()):
    """A loop whose children, at any depth, share one pool and one backend."""

    def spawn(spec):
        return Child(AgentLoop([backend], provider=subagents, **child or {}).run(spec.prompt))

    subagents = Subagents(
        system, types=[AgentType("worker", "Works.")], spawn=spawn, inner=Tools(*tools), max_live=1000
    )
    return AgentLoop([backend], provider=subagents, system=system, **root or {})


class Branching:
    """Each agent above the leaves delegates to `width` others. It counts the requests in flight."""

    def __init__(self, delegate, width, depth=2):
        self.delegate, self.width, self.depth = delegate, width, depth
        self.active = self.peak = self.started = 0

    async def __call__(self, request):
        self.started += 1
        self.active += 1
        self.peak = max(self.peak, self.active)
        try:
            await asyncio.sleep(1)
        finally:
            self.active -= 1
        path = prompt_of(request).split()[-1]
        if results := results_of(request):
            return Reply(str(sum(int(text.split()[0]) for text in results)), spent=ONE_TOKEN)
        if path.count("/") == self.depth:
            return Reply("1", spent=ONE_TOKEN)
        return Reply("", tuple(self.delegate(*(f"{path}/{n}" for n in range(self.width)))), ONE_TOKEN)


@pytest.mark.parametrize("limit", [1, 3])
def test_max_requests_bounds_a_loops_tree_and_a_waiting_parent_holds_no_place(limit):
    model = Branching(tasks, width=4)

    async def scenario(system):
        return await tree(system, Scripted(model), root={"max_requests": limit}).run("root").result

    assert (simulate(scenario).text, model.peak) == ("16", limit)


def test_a_childs_own_max_requests_does_not_lift_the_roots():
    model = Branching(tasks, width=4)

    async def scenario(system):
        loop = tree(system, Scripted(model), root={"max_requests": 2}, child={"max_requests": 3})
        return await loop.run("root").result

    assert (simulate(scenario).text, model.peak) == ("16", 2)


@pytest.mark.parametrize("limit", [1, 3])
def test_max_requests_on_a_host_is_shared_by_its_conversations(tmp_path, limit):
    model = Branching(agents, width=3)

    async def scenario(system):
        async with Host(Scripted(model), root=tmp_path, system=system, max_requests=limit) as host:
            runs = [host.run("first"), host.run("second")]
            return [(await run.result).text for run in runs]

    assert (simulate(scenario), model.peak) == (["9", "9"], limit)


def test_a_place_is_not_held_through_a_back_off_a_tool_or_a_cancel():
    began = {}

    async def slow_tool() -> str:
        """Takes long."""
        await asyncio.sleep(100)
        return "ok"

    async def model(request):
        prompt = prompt_of(request)
        retried = prompt in began
        began.setdefault(prompt, asyncio.get_running_loop().time())
        if results_of(request) or retried or prompt == "last":
            return "Done."
        if prompt == "fails":
            raise BackendError("busy", kind="transient", retry_after=100)
        if prompt == "hangs":
            await asyncio.sleep(1000)
        return tasks("fails", "works", "hangs", "last") if prompt == "root" else [ToolCall("", "slow_tool")]

    async def scenario(system):
        loop = tree(system, Scripted(model), root={"max_requests": 1}, tools=[slow_tool])
        run = loop.run("root")
        await asyncio.sleep(1)
        assert "hangs" in began
        run.cancel()
        await run.drained
        return await loop.run("More.").result

    result = simulate(scenario)
    assert (result.outcome, result.seconds) == ("completed", 0)


def test_a_429_pauses_everyone_on_that_backend_and_nobody_else():
    async def scenario(system):
        clock, times = asyncio.get_running_loop().time, {}
        start = clock()

        async def model(request):
            prompt = prompt_of(request)
            first, times[prompt] = prompt not in times, clock() - start
            if prompt == "refused" and first:
                raise BackendError("429", kind="rate-limit", retry_after=20)
            return "Done."

        shared, other = Scripted(model), Scripted(model)
        refused = AgentLoop([shared]).run("refused")
        await asyncio.sleep(1)
        for run in (refused, AgentLoop([shared]).run("sharer"), AgentLoop([other]).run("stranger")):
            assert (await run.result).outcome == "completed"
        return times

    times = simulate(scenario)
    assert min(times["refused"], times["sharer"]) >= 20
    assert times["stranger"] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("retry_after", [None, 0, 1])
def test_children_all_finish_when_refusals_come_faster_than_answers(seed, retry_after):
    """The server admits 10 at a time, and an answer takes a minute."""
    active = 0

    async def model(request):
        nonlocal active
        if prompt_of(request) == "root":
            results = results_of(request)
            return str(results.count("ok")) if results else tasks(*map(str, range(200)))
        await asyncio.sleep(0.02)
        if active >= 10:
            raise BackendError("429", kind="rate-limit", retry_after=retry_after)
        active += 1
        await asyncio.sleep(60)
        active -= 1
        return "ok"

    async def scenario(system):
        return await tree(system, Scripted(model)).run("root").result

    result = simulate(scenario, seed=seed)
    assert result.text == "200"
    assert result.seconds < 1.5 * 20 * 60


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("children", [1, 200])
def test_a_spell_of_refusals_that_one_child_outlasts_does_not_fail_many(children, seed):
    async def scenario(system):
        clock = asyncio.get_running_loop().time
        over = clock() + 3.7  # just short of the least that four back-offs add up to

        async def model(request):
            if prompt_of(request) == "root":
                results = results_of(request)
                return str(results.count("ok")) if results else tasks(*map(str, range(children)))
            await asyncio.sleep(0.01)
            if clock() < over:
                raise BackendError("429", kind="rate-limit")
            return "ok"

        return await tree(system, Scripted(model)).run("root").result

    assert simulate(scenario, seed=seed).text == str(children)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("retry_after", [None, 1])
def test_two_clients_that_share_one_limit_all_finish(seed, retry_after):
    """Like two processes with one key: neither knows that the other holds the places."""
    active = 0

    async def model(request):
        nonlocal active
        if prompt_of(request) == "root":
            results = results_of(request)
            return str(results.count("ok")) if results else tasks(*map(str, range(100)))
        await asyncio.sleep(0.02)
        if active >= 10:
            raise BackendError("429", kind="rate-limit", retry_after=retry_after)
        active += 1
        await asyncio.sleep(1 + int(prompt_of(request)) % 7 / 3)
        active -= 1
        return "ok"

    async def scenario(system):
        runs = [tree(system, Scripted(model)).run("root") for _ in range(2)]
        return [(await run.result).text for run in runs]

    assert simulate(scenario, seed=seed) == ["100", "100"]


def test_a_backend_that_only_refuses_ends_a_wide_run_soon():
    async def model(request):
        if prompt_of(request) != "root":
            await asyncio.sleep(0.1)
            raise BackendError("429", kind="rate-limit")
        results = results_of(request)
        return str(sum("429" in text for text in results)) if results else tasks(*map(str, range(200)))

    async def scenario(system):
        return await tree(system, Scripted(model), child={"outage_timeout": 200}).run("root").result

    result = simulate(scenario)
    assert result.text == "200"
    assert result.seconds < 600


@pytest.mark.sweep
@pytest.mark.guarantee("loop.retry")
@pytest.mark.parametrize(
    ("wire", "headers", "max_requests"),
    [
        ("openai", {}, None),
        ("anthropic", {"retry-after": "1"}, None),
        ("anthropic", {}, 10),
        ("openai", {"retry-after-ms": "50"}, 25),
    ],
)
async def test_200_children_all_finish_on_a_server_that_admits_10(tmp_path, wire, headers, max_requests):
    admitted = refused = 0

    async def handler(seen):
        nonlocal admitted, refused
        if seen.prompt.endswith("root"):
            done = sum(text.startswith("ok") for text in seen.results)
            return str(done) if seen.results else agents(*(f"job {n}" for n in range(200)))
        if admitted >= 10:
            refused += 1
            return Failure(429, headers=headers)
        admitted += 1
        try:
            await asyncio.sleep(0.05)
        finally:
            admitted -= 1
        return "ok"

    with ModelServer(handler) as server:
        async with Host(server.backend(wire), root=tmp_path, max_live=200, max_requests=max_requests) as host:
            result = await host.run("root").result
    assert result.text == "200"
    assert server.peak <= (max_requests or 200)
    assert refused == 0 if max_requests == 10 else refused < 400


@pytest.mark.parametrize(
    ("budget", "reason"),
    [(Budget(max_seconds=10), "timeout"), (Budget(max_total_tokens=3), "budget-exhausted")],
)
@pytest.mark.parametrize("through", ["host", "loop"])
def test_a_child_at_its_own_limit_reports_its_last_text(tmp_path, through, budget, reason):
    async def model(request):
        step = len(results_of(request))
        if prompt_of(request).endswith("root"):
            delegate = agents if through == "host" else tasks
            return "\n".join(results_of(request)) if step else delegate("endless", "brief")
        if prompt_of(request).endswith("brief"):
            return "The sibling's answer."
        await asyncio.sleep(3)
        return Reply(f"Found {step + 1} so far.", (ToolCall("", "look", f'{{"at": {step}}}'),), ONE_TOKEN)

    async def scenario(system):
        if through == "loop":
            return await tree(system, Scripted(model), child={"budget": budget}).run("root").result
        async with Host(Scripted(model), root=tmp_path, system=system, child_budget=budget) as host:
            return await host.run("root").result

    result = simulate(scenario)
    assert result.outcome == "completed"
    for expected in (reason, "Found 3 so far.", "The sibling's answer."):
        assert expected in result.text


def test_waiting_for_a_place_is_not_a_childs_working_time():
    model = Branching(tasks, width=20, depth=1)

    async def scenario(system):
        loop = tree(
            system, Scripted(model), root={"max_requests": 1}, child={"budget": Budget(max_seconds=5)}
        )
        await loop.run("root").result
        return results_of(loop)

    assert simulate(scenario) == ["1"] * 20


@pytest.mark.guarantee("spend.live")
@pytest.mark.parametrize("max_requests", [None, 8])
async def test_no_request_starts_in_a_wide_tree_once_its_cap_is_reached(max_requests):
    cap, paid, late = 1500, 0, 0

    async def model(request):
        nonlocal paid, late
        late += paid >= cap
        for _ in range(len(prompt_of(request)) % 4):
            await asyncio.sleep(0)
        paid += 1
        path, step = prompt_of(request), len(request.messages)
        if path.count("/") < 2:
            return Reply("", tuple(tasks(*(f"{path}/{n}" for n in range(20)))), ONE_TOKEN)
        return Reply("", (ToolCall("", "look", f'{{"at": {step}}}'),), ONE_TOKEN)

    async with System() as system:
        options = {"budget": Budget(max_total_tokens=cap), "max_requests": max_requests}
        run = tree(system, Scripted(model), root=options).run("root")
        result = await run.result
        await run.drained
    assert (result.reason, late, result.spent.total_tokens) == ("budget-exhausted", 0, paid)
    assert cap <= paid < cap + (max_requests or 400)
