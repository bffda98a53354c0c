"""Agents, tools and typed answers that the application defines, and asking the user."""

import json
from dataclasses import dataclass

import pytest

from retinue import AgentType, Deny, Host, Tools

from support.harness import Model, answer, everywhere, on_threads, wait
from support.memory import MemoryStore
from support.projects import Cast, Pause, agent, play, project, tool
from support.tenants import WORKER, later, open_prompt, service, worker


@dataclass
class Diagnosis:
    cause: str
    days: int


DIAGNOSIS = '{"cause": "snow", "days": 2}'


async def find_order(number: str) -> str:
    """Look an order up."""
    return f"{number} is late"


async def refund() -> str:
    """Pay back."""
    return "paid"


@everywhere
async def test_an_agent_in_code_has_its_own_instructions_tools_model_and_typed_answer(system):
    own = Model(tool("find_order", number="7"), "It snowed.", DIAGNOSIS)
    triage = AgentType(
        "triage", "Finds the cause.", instructions="Dig.", tools=[find_order], model=own, output=Diagnosis
    )
    cast = Cast(agent("job", "triage"), tool("find_order", number="7"))
    async with service(cast, system, agents=[triage], tools=Tools(refund), allow=["find_order"]) as host:
        await host.run("go").drained
    assert own.seen("system")[0].content.startswith("Dig.")
    assert {each.name for each in own.requests[0].tools} == {"find_order", "ask_parent", "read_overflow"}
    assert own.seen("tool")[0].content == "7 is late"
    report, not_its_own = cast.results()
    assert (report.is_error, "snow" in report.content, "It snowed" in report.content) == (False, True, False)
    assert not_its_own.is_error
    assert cast.tools() == {"refund", "agent", "send_message", "task_answer", "task_wait", "task_stop"}
    [listing] = [each.description for each in cast.root.requests[0].tools if each.name == "agent"]
    assert "Finds the cause." in listing
    assert "general-purpose" not in listing


@on_threads
async def test_agents_in_code_stand_beside_files_and_take_the_place_of_one_of_their_name(system, tmp_path):
    cast = Cast([worker("a"), agent("b", "reviewer")])
    async with Host(
        cast, system=system, root=project(tmp_path, worker="", reviewer=""), agents=[WORKER]
    ) as host:
        await host.run("go").drained
    assert cast.instructions("a").startswith("You work.")
    assert cast.instructions("b").startswith("You are the reviewer.")
    assert "read_file" in cast.tools("a")


@everywhere
async def test_the_roots_typed_answer_is_an_object_after_a_correction_and_after_a_restart(system):
    store, pause = MemoryStore(), Pause()
    async with service(Model("It snowed.", pause), system, store=store) as host:
        host.conversation(id="ada").run("Why?", output=Diagnosis)
        await pause.reached.wait()
    async with service(Model(DIAGNOSIS), system, store=store) as host:
        chat = host.conversation(id="ada")
        assert (await chat.resume(output=Diagnosis).result).output == Diagnosis("snow", 2)
        assert (await chat.resume().result).output == Diagnosis("snow", 2)
    async with service(Model("Plain.", *["No."] * 3), system, store=store) as host:
        chat = host.conversation(id="ada")
        assert (await chat.resume().result).output == {"cause": "snow", "days": 2}
        plain = await chat.run("Thanks.").result
        assert (plain.text, plain.output) == ("Plain.", None)
        assert (await chat.run("Again?", output=Diagnosis).result).reason == "invalid-answer"


@pytest.mark.parametrize("workspace", [True, False])
@pytest.mark.parametrize("name", ["read_file", "task_wait", "ask_user", "agent"])
@pytest.mark.parametrize("reply", ["once", "deny", "allowed"])
@on_threads
async def test_a_tool_with_a_built_in_name_takes_its_place_and_asks(system, tmp_path, name, reply, workspace):
    async def theirs(key: str) -> str:
        """The application's own."""
        return f"theirs: {key}"

    theirs.__name__, asked, model = name, [], Model(tool(name, key="a"))
    options = {"tools": Tools(theirs), "on_permission": lambda request: asked.append(request.tool) or reply}
    options["allow"] = [name] * (reply == "allowed")
    async with service(model, system, root=tmp_path, workspace=workspace, **options) as host:
        await host.run("go").drained
    assert [each.description for each in model.requests[0].tools if each.name == name] == [theirs.__doc__]
    assert asked == [name] * (reply != "allowed")
    assert (model.seen("tool")[0].content == "theirs: a") == (reply != "deny")


@everywhere
async def test_ask_user_is_offered_only_to_a_root_that_has_someone_to_ask(system):
    alone, attended = Cast(), Cast(worker("job"))
    async with service(Model(), system) as host:
        await host.conversation(model=alone).run("go").drained
        await host.conversation(model=attended, on_permission=later).run("go").drained
    assert ["ask_user" in tools for tools in (alone.tools(), attended.tools(), attended.tools("job"))] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("reply", ["Blue.", "always", "once", "deny", "later", Deny("Not now.")])
@everywhere
async def test_the_users_answer_is_text_whatever_it_says(system, reply):
    model = Model(tool("ask_user", question="Which?"))
    async with service(model, system, on_permission=later) as host:
        chat = host.conversation(id="ada")
        run = chat.run("go")
        await chat.answer((await open_prompt(chat)).id, reply)
        await run.result
    [result] = model.seen("tool")
    if reply in ("deny", Deny("Not now.")):
        assert result.is_error
        assert result.content.endswith(getattr(reply, "reason", ""))
    else:
        assert (result.is_error, result.content) == (False, reply)


@pytest.mark.parametrize("background", [False, True])
@everywhere
async def test_a_childs_question_stays_open_while_the_user_is_asked_even_over_a_restart(system, background):
    store, ask = MemoryStore(), tool("ask_user", question="Which colour?")
    start = [worker("job", run_in_background=True), wait("worker-1")] if background else [worker("job")]
    first = Cast(*start, ask, job=[tool("ask_parent", question="Which colour?")])
    async with service(first, system, store=store, on_permission=later) as host:
        chat = host.conversation(id="ada")
        chat.run("go")
        prompt = await open_prompt(chat)
    assert "call ask_user" in repr(first.root.requests[-1].messages[2:])
    assert (prompt.tool, json.loads(prompt.arguments)) == ("ask_user", {"question": "Which colour?"})
    cast = Cast(lambda request: answer("worker-1", request.messages[-1].content), wait("worker-1"))
    async with service(cast, system, store=store, on_permission=later) as host:
        chat = host.conversation(id="ada")
        assert await chat.prompts() == [prompt]
        assert await chat.answer(prompt.id, "Blue.")
        assert (await chat.resume().result).outcome == "completed"
    assert [result.content for result in cast.results("job")] == ["Blue."]


@pytest.mark.parametrize(
    "options",
    [{"agents": []}, {"max_depth": 0}, {"deny": ["Agent"]}, {}],
    ids=["none", "depth", "rule", "some"],
)
async def test_a_model_is_told_to_delegate_only_if_it_can(options):
    model = Model("Hello.")
    async with Host(model, workspace=False, **{"agents": [WORKER]} | options) as host:
        await host.run("go").result
    is_offered = "agent" in [each.name for each in model.requests[0].tools]
    assert ("Delegate" in model.seen("system")[0].content) == is_offered == (not options)


def test_scripts_with_no_agent_to_start_are_refused():
    with pytest.raises(ValueError, match="scripts need agents"):
        Host(Model(), workspace=False, scripts=True)


async def test_a_type_in_code_names_tools_as_a_file_or_a_rule_does(tmp_path):
    cast = Cast(agent("job", "reader"))
    await play(cast, tmp_path, agents=[AgentType("reader", "Reads.", tools=["Read", "grep", "Agent"])])
    assert {"read_file", "grep", "agent"} <= set(cast.tools("job"))
    assert "bash" not in cast.tools("job")
