"""Conversations of one host share nothing, and none holds up another."""

import asyncio

import pytest

from retinue import AgentLoop, AgentType, Budget, Child, Policy, Subagents, Tools, current_run
from retinue.protocol import Reply, Spent
from retinue.testing import Scripted
from retinue.tools import Filtered, ToolRegistry

from support.harness import Model, everywhere, of_type, task
from support.projects import Cast, tool
from support.tenants import is_end, later, open_prompt, service, until_event, worker


async def refund(order: int) -> str:
    """Pay an order back."""
    return f"refunded {order} for {current_run().deps}"


async def refunding(request):
    last = request.messages[-1]
    return last.content if last.role == "tool" else [tool("refund", order=7)]


@pytest.mark.guarantee("tenant.apart")
@everywhere
async def test_history_deps_instructions_model_and_events_stay_in_their_conversation(system):
    casts = {
        name: Cast(worker("job"), f"Bye, {name}.", job=[tool("refund", order=7)]) for name in ("ada", "bob")
    }

    async def use(name):
        options = {"deps": name, "instructions": f"Serve {name}.", "model": casts[name]}
        async with host.conversation(id=name, **options) as chat:
            await chat.run(f"I am {name}.\ngo").result
            return await until_event(chat.events(), is_end)

    async with service(Model(), system, tools=Tools(refund), allow=["refund"]) as host:
        events = dict(zip(casts, await asyncio.gather(*map(use, casts)), strict=True))
    for name, other in (("ada", "bob"), ("bob", "ada")):
        cast = casts[name]
        assert cast.results("job")[0].content == f"refunded 7 for {name}"
        assert f"Serve {name}." in cast.instructions()
        assert events[name][-1].text == f"Bye, {name}."
        assert other not in repr([cast.root.requests, cast["job"].requests, events[name]])


STACKS = {
    "bare": lambda policy: policy,
    "registry": ToolRegistry,
    "filtered": lambda policy: Filtered(policy, bool),
    "twice": lambda policy: Policy(ToolRegistry(policy), default="allow"),
}


@pytest.mark.guarantee("tenant.apart")
@pytest.mark.parametrize("stack", STACKS)
@everywhere
async def test_a_grant_of_the_applications_own_policy_stays_in_its_conversation(system, stack):
    asked = []

    async def ask(request):
        asked.append(request.conversation_id)
        return "always" if request.conversation_id == "ada" else "deny"

    tools = STACKS[stack](Policy(Tools(refund), on_permission=ask))
    async with service(Scripted(refunding), system, tools=tools, allow=["refund"]) as host:
        texts = []
        for name in ("ada", "ada", "bob", "ada"):
            async with host.conversation(id=name, deps=name) as chat:
                texts.append((await chat.run("go").result).text)
    assert asked == ["ada", "bob"]
    assert [text.startswith("refunded") for text in texts] == [True, True, False, True]


@pytest.mark.guarantee("tenant.apart")
@everywhere
async def test_a_conversations_rules_are_its_own_and_the_hosts_deny_wins(system):
    async def outcome(host, **options):
        async with host.conversation(**options) as chat:
            return (await chat.run("go").result).text.startswith("refunded")

    async with service(Scripted(refunding), system, tools=Tools(refund)) as host:
        assert [await outcome(host, allow=["refund"]), await outcome(host)] == [True, False]
    async with service(Scripted(refunding), system, tools=Tools(refund), allow=["refund"]) as host:
        assert [await outcome(host, deny=["refund"]), await outcome(host)] == [False, True]
    async with service(Scripted(refunding), system, tools=Tools(refund), deny=["refund"]) as host:
        assert not await outcome(host, allow=["refund"])


@pytest.mark.guarantee("tenant.apart")
@everywhere
async def test_each_conversation_spends_its_own_budget(system):
    async def reply(request):
        calls = () if len(request.messages) > 8 else (tool("refund", order=len(request.messages)),)
        return Reply("done", calls, spent=Spent(input_tokens=100))

    async with service(Scripted(reply), system, tools=Tools(refund), allow=["refund"]) as host:
        chats = [host.conversation(budget=Budget(max_total_tokens=cap)) for cap in (200, 10_000)]
        poor, rich = [await run.result for run in [chat.run("go") for chat in chats]]
    assert (poor.reason, poor.spent.total_tokens) == ("budget-exhausted", 200)
    assert (rich.outcome, rich.spent.total_tokens) == ("completed", 500)


@pytest.mark.guarantee("tenant.fair")
@pytest.mark.parametrize("by", ["host", "policy"])
@everywhere
async def test_an_open_prompt_holds_up_no_other_conversation(system, by):
    waiting = asyncio.Event()

    async def ask(request):
        if request.conversation_id == "ada":
            waiting.set()
            await asyncio.Event().wait()
        return "once"

    options = {
        "host": {"tools": Tools(refund), "on_permission": ask},
        "policy": {"tools": Policy(Tools(refund), on_permission=ask), "allow": ["refund"]},
    }[by]
    async with service(Scripted(refunding), system, **options) as host:
        held = host.conversation(id="ada").run("go")
        await waiting.wait()
        assert (await host.conversation(id="bob", deps="bob").run("go").result).text == "refunded 7 for bob"
        assert not held.result.done()


@pytest.mark.guarantee("tenant.apart")
@everywhere
async def test_a_prompt_is_listed_and_answered_only_in_its_own_conversation(system):
    async with service(Scripted(refunding), system, tools=Tools(refund), on_permission=later) as host:
        ada, bob = host.conversation(id="ada", deps="ada"), host.conversation(id="bob", deps="bob")
        run, other = ada.run("go"), bob.run("go")
        hers, his = await open_prompt(ada), await open_prompt(bob)
        assert (hers.conversation_id, hers.tool, his.conversation_id) == ("ada", "refund", "bob")
        assert not await bob.answer(hers.id, "always")
        assert await ada.answer(hers.id, "always")
        assert not await ada.answer(hers.id, "deny")
        assert (await run.result).text == "refunded 7 for ada"
        assert await bob.prompts() == [his]
        assert not other.result.done()
        waits = of_type(await until_event(ada.events(), is_end), "state")
        assert [(each.state, each.awaiting) for each in waits] == [("waiting", (hers.id,)), ("working", ())]


@pytest.mark.guarantee("tenant.apart")
@everywhere
async def test_a_conversation_that_serves_as_a_child_keeps_its_deps(system):
    options = {"tools": Tools(refund), "allow": ["refund"]}
    async with service(Scripted(refunding), system, **options) as host, host.conversation(deps="ada") as chat:
        types = [AgentType("clerk", "Refunds.")]
        subagents = Subagents(system, types=types, spawn=lambda spec: Child(chat.run(spec.prompt)))
        parent = Model(task("Refund it.", "clerk"))
        await AgentLoop([parent], provider=subagents, system=system).run("go").result
    assert parent.seen("tool")[0].content == "refunded 7 for ada"
