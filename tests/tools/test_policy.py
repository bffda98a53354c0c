import asyncio

import pytest
from msgspec.structs import replace

from retinue import Child, System
from retinue.protocol import ToolCall
from retinue.tools import PermissionRequest, Policy

from support.harness import events_of, of_type, start, subagents, task, unwrapped
from support.tool_calls import Recorder, call, calls_to, fails, names_of, succeeds

TOOLS = ("read_file", "task", "bash", "mcp__git__log", "mcp__git__push")


class Person:
    """Answers prompts when the test says so."""

    def __init__(self):
        self.asked, self.answers = asyncio.Queue(), asyncio.Queue()

    async def prompt(self, request):
        self.asked.put_nowait(request)
        return await self.answers.get()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("rules", "ran", "asked"),
    [
        ({}, ["read_file", "task"], ["bash", "mcp__git__log", "mcp__git__push"]),
        ({"allow": ["mcp__*"], "ask": ["task", "mcp__git__push"]}, ["read_file", "mcp__git__log"], None),
        ({"allow": ["mcp__git__log"], "ask": ["*"], "deny": ["task", "bash"]}, ["mcp__git__log"], None),
        ({"allow": ["*", "mcp__git__log"], "deny": ["mcp__*"]}, ["read_file", "task", "bash"], []),
        ({"allow": "bash", "default": "deny"}, ["bash"], []),
        ({"allow": ["bash"], "ask": ["bash"], "default": "deny"}, None, ["bash"]),
    ],
)
async def test_rules_decide_what_runs_and_it_goes_down_as_one_batch(rules, ran, asked):
    inner, prompts = Recorder(*TOOLS), []
    policy = Policy(inner, on_permission=lambda request: prompts.append(request.tool) or "deny", **rules)
    results = await policy.execute_tool_calls(calls_to(*TOOLS))
    assert inner.batches == ([ran] if ran else [])
    assert [result.is_error for result in results] == [tool not in (ran or ()) for tool in TOOLS]
    assert asked is None or prompts == asked


async def test_a_denied_tool_is_hidden_and_no_grant_opens_it():
    policy = Policy(Recorder("bash", "grep"), deny=["bash"])
    policy.grants.update(["bash"])
    assert "forbid" in await fails(policy, "bash")
    assert await names_of(policy) == ["grep"]


@pytest.mark.parametrize(
    ("answer", "runs", "grants"),
    [
        ("once", True, set()),
        (True, True, set()),
        ("always", True, {"bash"}),
        ("deny", False, set()),
        (False, False, set()),
        ("no", False, set()),
        (None, False, set()),
    ],
)
async def test_answers(answer, runs, grants):
    policy = Policy(Recorder("bash"), on_permission=lambda request: answer)
    assert (await call(policy, "bash")).is_error is not runs
    assert policy.grants == grants


@pytest.mark.guarantee("agent.permissions")
@pytest.mark.parametrize("prompt", [None, lambda request: 1 / 0])
async def test_with_nobody_to_ask_a_call_is_denied_with_advice(prompt):
    assert "--allow bash" in await fails(Policy(Recorder("bash"), on_permission=prompt), "bash")


async def test_nobody_is_asked_about_a_tool_that_does_not_exist():
    assert "no tool named" in await fails(Policy(Recorder("bash"), on_permission=Person().prompt), "shell")


@pytest.mark.guarantee("agent.permissions")
async def test_prompts_go_one_at_a_time_and_always_answers_those_waiting():
    person = Person()
    parent = Policy(Recorder("bash"), on_permission=person.prompt)
    child = parent.over(Recorder("bash", label="child"))
    both = asyncio.gather(succeeds(parent, "bash", command="ls"), succeeds(child, "bash", command="ls -l"))
    assert replace(await person.asked.get(), id="", call_id="") == PermissionRequest(
        "bash", '{"command": "ls"}', rules=("Bash(ls:*)",)
    )
    await settle()
    person.answers.put_nowait("always")
    assert await both == ["ran", "child"]
    assert person.asked.empty()


async def test_conversations_share_the_queue_but_not_grants_and_a_cancel_frees_it():
    person = Person()
    rules = Policy(Recorder(), on_permission=person.prompt)
    one, two = (rules.over(Recorder("bash"), share_grants=False) for _ in range(2))
    first, second = (asyncio.create_task(call(policy, "bash")) for policy in (one, two))
    await settle()
    assert person.asked.qsize() == 1
    first.cancel()
    person.answers.put_nowait("always")
    assert not (await second).is_error
    assert (one.grants, two.grants, rules.grants) == (set(), {"bash"}, set())


def test_a_policy_serves_one_event_loop_after_another():
    policy = Policy(Recorder("bash"), on_permission=lambda request: asyncio.sleep(0, "once"))

    async def contend():
        return await asyncio.gather(succeeds(policy, "bash"), succeeds(policy, "bash"))

    assert asyncio.run(contend()) == asyncio.run(contend()) == ["ran", "ran"]


@pytest.mark.parametrize(
    "rules", [{"allow": ["*_file"]}, {"deny": ["a b"]}, {"ask": [""]}, {"default": "yes"}]
)
def test_a_rule_that_could_match_nothing_is_refused(rules):
    with pytest.raises(ValueError, match=next(iter(rules))):
        Policy(Recorder(), **rules)


@pytest.mark.guarantee("agent.permissions")
async def test_a_prompt_names_the_asker_and_counts_as_waiting():
    asked = []
    policy = Policy(Recorder("bash"), on_permission=lambda request: asked.append(request) or "once")
    async with System() as system:
        provider = subagents(system, lambda spec: Child(start(policy, ToolCall("c1", "bash"))))
        events = await events_of(start(provider, task("a", "reviewer")))
    [request] = asked
    assert (request.tool, request.agent_id, request.agent_type, request.call_id) == (
        "bash",
        "reviewer-1",
        "reviewer",
        "c1",
    )
    states = of_type(map(unwrapped, events), "state")
    assert [(event.state, event.awaiting) for event in states] == [
        ("waiting", (request.id,)),
        ("working", ()),
    ]
