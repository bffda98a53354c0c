"""Whatever features a run uses, no sleep, and no crash or outage after any write, changes what happens."""

import asyncio
import json
import re
from contextlib import suppress

import pytest
from msgspec.structs import replace

from retinue import AgentType, Budget, Deny, Hooks, Host, Tools, current_run
from retinue.protocol import Reply, Spent, ToolCall
from retinue.runs.hooks import Ask
from retinue.stores import StoreUnreachable
from retinue.testing import Scripted

from support.harness import answer, call, task, virtual_time, wait
from support.projects import agent, background, project, send, stop
from support.replicas import stored_events
from support.restarts import WORKER, Disk

OUTAGE = 3  # seconds, which a run sits out
PAY, ASK = call("pay"), call("ask_parent", question="Which?")
CHILDREN = {"job": [PAY, "one"], "other job": [PAY, "two"], "query": [ASK, PAY, "three"]}


class Troupe(Scripted):
    """It has no memory. The last line of a prompt names a script, and each reply since is one turn."""

    def __init__(self, scripts):
        super().__init__(self._turn)
        self._scripts, self.requests = CHILDREN | scripts, set()

    async def _turn(self, request):
        await asyncio.sleep(0.01)
        read = [re.sub(r"duration_ms: \d+", "", each.content) for each in request.messages]
        self.requests.add((*read, *(tool.name for tool in request.tools)))
        for each in request.messages:
            if each.role == "user" and (last_line := each.content.splitlines()[-1]) in self._scripts:
                turns = iter(self._scripts[last_line])
            elif each.role == "assistant":
                next(turns, None)
        turn = next(turns, "done")
        turn = [turn] if isinstance(turn, ToolCall) else turn
        reply = Reply(turn) if isinstance(turn, str) else Reply("", tuple(turn))
        return replace(reply, spent=Spent(input_tokens=10, output_tokens=0))


async def pay(amount: int = 1) -> str:
    """Pays."""
    await asyncio.sleep(0.01)
    return f"paid {amount}"


async def fan_out() -> list[str]:
    """Starts two agents."""
    return [each.text for each in await current_run().map("worker", ["job", "other job"])]


async def lead(run, prompt):
    first = await run.delegate("worker", "job")
    return [first.text, len(first.denials), first.spent.total_tokens, (await run.call("pay")).content]


async def interview(run, prompt):
    return [(await run.ask_parent(each)).content for each in ("Which?", "Why? " * 500, "Which?")]


async def mixed_interview(run, prompt):
    first, second = await run.ask_parent("Which?"), await run.call("ask_parent", question="Why?")
    return [first.content, second.content, (await run.ask_parent("When?")).content]


async def survey() -> list[dict]:
    """Asks three questions."""
    return await interview(current_run(), "")


async def pass_on(run, prompt):
    return (await run.delegate(prompt.splitlines()[-1], "poll")).text


def three_questions(agent_type, prompt):
    turns = [turn for text in "ABC" for turn in (answer(f"{agent_type}-1", text), wait(f"{agent_type}-1"))]
    coded = [AgentType("asker", "Asks.", code=interview), AgentType("relay", "Passes on.", code=pass_on)]
    coded.append(AgentType("mixer", "Asks in two ways.", code=mixed_interview))
    scripts = {"go": [task(prompt, agent_type), *turns], "poll": [call("survey")]}
    return scripts, {"dialect": "task", "agents": [WORKER, *coded]}


async def rewrite(made):
    given = json.loads(made.arguments)
    changes = {key: f"Take care.\n{given[key]}" for key in ("prompt", "message") if key in given}
    changes |= {"amount": given.get("amount", 1) + 1} if made.name == "pay" else {}
    return replace(made, arguments=json.dumps(given | changes))


async def mark(_, result):
    return f"{getattr(result, 'content', None) or result.text} (seen)"


async def add_context():
    return "It is noon."


async def want_more(run, result):
    return Deny("Go on.") if result.text == "draft" else None


# Each of them would show if it were applied twice, or not at all.
HOOKS = Hooks(before_tool=rewrite, after_tool=mark, child_ended=mark, add_context=add_context)
SMALL, CODED = {"toolset": "small"}, {"agents": [WORKER, AgentType("lead", "Leads.", code=lead)]}
FEATURES = {
    "queue": ({"go": [[agent("job", "worker"), agent("other job", "worker")]]}, {"max_live": 1}),
    "loose name": ({"go": [agent("job", "Worker"), background("other job", "WORKER"), "Waiting."]}, {}),
    "background": ({"go": [background("job", "worker"), "Waiting."]}, {}),
    "continued": ({"go": [agent("job", "worker", name="clerk"), send("clerk", "other job"), "Waiting."]}, {}),
    "question": ({"go": [task("query"), answer("worker-1", "red"), wait("worker-1")]}, {"dialect": "task"}),
    "too late": ({"go": [agent("job", "worker"), answer("worker-1", "red"), stop("worker-1")]}, {}),
    "questions of a tool": three_questions("worker", "poll"),
    "questions of code": three_questions("asker", "poll"),
    "questions of code and its calls": three_questions("mixer", "poll"),
    "questions of a tool, passed on": three_questions("relay", "worker"),
    "questions of code, passed on": three_questions("relay", "asker"),
    "small": ({"go": [call("agent", prompt="query"), send("1", "red"), "OK"]}, SMALL),
    "small background": ({"go": [call("background_agent", prompt="job"), "OK"]}, SMALL),
    "typed": (
        {"go": [agent("job", "worker")], "job": [PAY, "seven", PAY, "7"]},
        {"agents": [AgentType("worker", "Counts.", output=int)]},
    ),
    "budget": ({"go": [agent("job", "worker")]}, {"child_budget": Budget(max_total_tokens=10)}),
    "refused by a rule": (
        {"go": [agent("split", "worker")], "split": [[agent("other job", "lead"), agent("job", "worker")]]},
        CODED | {"deny": ["Agent(lead)"]},
    ),
    "refused by a cap": (
        {"go": [[agent("job", "worker"), agent("other job", "worker")]]},
        {"budget": Budget(max_agents=1)},
    ),
    "sent back": (
        {"go": [agent("job", "worker")], "job": ["draft", PAY]},
        {"hooks": [Hooks(child_ended=want_more)]},
    ),
    "asked by a hook": (
        {"go": [[agent("job", "worker"), agent("other job", "worker")]]},
        {"hooks": [Hooks(before_tool=lambda made: Ask("Look first."))]},
    ),
    "tool that delegates": ({"go": [call("fan_out")]}, {}),
    "code": ({"job": [call("fan_out"), PAY]}, CODED | {"main_agent": "lead", "deny": ["fan_out"]}),
    "coded child": ({"go": [agent("lead them", "lead")]}, CODED),
    "fork": ({"go": [PAY, agent("job", "fork")]}, {"workspace": True}),
    "repeated calls": ({"go": [agent("job", "worker")], "job": [PAY] * 8}, {}),
    "identical spawns": ({"go": [task("job")] * 5}, {"dialect": "task"}),
    "a child's cap on agents": (
        {
            "go": [agent("split", "worker")],
            "split": [agent("deep", "worker"), agent("other job", "worker")],
            "deep": [agent("job", "worker")],
        },
        {"child_budget": Budget(max_agents=2)},
    ),
    "futile rounds": (
        {"go": [agent("job", "worker")], "job": [agent(f"job {n}", "lead") for n in range(8)]},
        CODED | {"deny": ["Agent(lead)"]},
    ),
    "limit of rounds": (
        {"go": [agent("job", "brief")], "job": [PAY, PAY, "all I know"]},
        {"workspace": True},
    ),
}


def options_of(feature, system, root, hooks):
    own, tools = (
        FEATURES[feature][1],
        Tools(pay, fan_out, survey, safe_to_repeat=["pay", "fan_out", "survey"]),
    )
    options = {"workspace": False, "root": project(root, brief="maxTurns: 1"), "agents": [WORKER]} | own
    return options | {
        "system": system,
        "tools": tools,
        "allow": ["fan_out", "survey"],
        "hooks": own.get("hooks", []) + hooks,
    }


async def live(store, model, options, *, reply="once", resume=False):
    """Gives what the application sees of the run: its result, and each start and end of a child."""

    async def on_permission(request):
        return reply

    async with Host(model, store=store, on_permission=on_permission, **options) as host:
        async with host.conversation(id="c") as chat:
            run = chat.resume() if resume else chat.run("go")
            while not run.result.done():
                await asyncio.sleep(0.5)
                with suppress(StoreUnreachable):
                    for prompt in await chat.prompts():
                        await chat.answer(prompt.id, "once")
            await asyncio.sleep(OUTAGE)
        events = [each for each in await stored_events(host) if each.type == "agent"]
    result = await run.result
    starts = sorted(each.state for each in events if each.state in ("starting", "working"))
    ends = {(each.agent_id, each.outcome) for each in events if each.state in ("draining", "done")}
    assert all(outcome for _, outcome in ends)
    return result.outcome, result.text, result.spent.total_tokens, len(result.denials), starts, ends


@pytest.mark.guarantee("durable.resume")
@pytest.mark.parametrize("hooks", [pytest.param([], marks=pytest.mark.sweep), [HOOKS]], ids=["bare", "hooks"])
@pytest.mark.parametrize("feature", FEATURES)
@virtual_time
async def test_neither_a_sleep_nor_a_crash_changes_what_agents_read(system, tmp_path, feature, hooks):
    options = options_of(feature, system, tmp_path, hooks)
    store, model = Disk(), Troupe({"go": []} | FEATURES[feature][0])
    expected = await live(store, model, options)
    requests = set(model.requests)
    assert expected[0] == "completed"
    assert await live(Disk(), model, options, reply="later") == expected
    assert model.requests == requests
    for writes in range(1, len(store.batches)):
        assert await live(store.after_writes(writes), model, options, resume=True) == expected, writes
        assert model.requests == requests, writes


class Flaky(Disk):
    """It goes away at one write, which it may have taken without being able to say so."""

    def __init__(self, write, is_taken):
        super().__init__()
        self._write, self._is_taken, self._loop = write, is_taken, asyncio.get_running_loop()

    def append(self, batches):
        if self._write is not None and len(self.batches) >= self._write:
            if self._is_taken:
                super().append(batches)
            self._write, self.away = None, True
            self._loop.call_soon_threadsafe(self._loop.call_later, OUTAGE, setattr, self, "away", False)
        return super().append(batches)


@pytest.mark.sweep
@pytest.mark.guarantee("store.outage")
@pytest.mark.parametrize("is_taken", [False, True], ids=["refused", "unacknowledged"])
@pytest.mark.parametrize("feature", FEATURES)
@virtual_time
async def test_a_short_outage_changes_nothing_that_agents_read(system, tmp_path, feature, is_taken):
    options = options_of(feature, system, tmp_path, [HOOKS])
    store, model = Disk(), Troupe({"go": []} | FEATURES[feature][0])
    expected = await live(store, model, options, reply="later")
    requests = set(model.requests)
    for write in range(1, len(store.batches)):
        assert await live(Flaky(write, is_taken), model, options, reply="later") == expected, write
        assert model.requests == requests, write
