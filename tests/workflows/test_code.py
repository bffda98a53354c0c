"""Agents whose body is a function, and tools that delegate."""

import asyncio
import itertools
import json
from dataclasses import dataclass

import pytest

from retinue import AgentLoop, AgentType, Budget, Deny, Hooks, Tools, current_run
from retinue.testing import Scripted

from support.coded import Echo, led_by, outcome_of, texts
from support.harness import answer, call, events_of, everywhere, now, of_type, virtual_time, wait
from support.projects import Cast, Pause, agent, tool
from support.tenants import WORKER, service, worker

same_road = pytest.mark.guarantee("code.same-road")


@dataclass
class Score:
    points: int


@pytest.mark.parametrize("dialect", ["agent", "task"])
@everywhere
async def test_results_are_data_in_the_order_of_the_prompts(system, dialect):
    async def lead(run, prompt):
        return texts(await run.map("worker", [prompt, "fail", *["same"] * 5]))

    result = await outcome_of(lead, Echo(go=0.01), system, dialect=dialect)
    assert result.text == "did go, model-error" + ", did same" * 5
    assert result.spent.total_tokens == 60


@pytest.mark.parametrize("kind", ["sync", "async"])
@virtual_time
async def test_map_draws_no_more_than_its_window_from_a_lazy_iterable(system, kind):
    model, ahead = Echo(1), []

    def prompts():
        for number in range(12):
            ahead.append(number - len(model.answered))
            yield str(number)

    async def streamed():
        for prompt in prompts():
            yield prompt

    async def lead(run, prompt):
        return str(len(await run.map("worker", prompts() if kind == "sync" else streamed(), limit=3)))

    assert (await outcome_of(lead, model, system)).text == "12"
    assert (model.peak, max(ahead)) == (3, 2)


@everywhere
async def test_code_is_a_models_child_and_other_codes_child(system):
    async def outer(run, prompt):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run.delegate("inner", name)) for name in "ab"]
        return texts(task.result() for task in tasks)

    async def inner(run, prompt):
        return texts(await asyncio.gather(*(run.delegate("worker", prompt + n) for n in "12")))

    cast = Cast(agent("job", "outer"), a1=["A1"], a2=["A2"], b1=["B1"], b2=["B2"])
    agents = [WORKER, AgentType("outer", "Outer.", code=outer), AgentType("inner", "Inner.", code=inner)]
    async with service(cast, system, agents=agents, max_live=1) as host:
        assert (await host.run("go").result).outcome == "completed"
    assert cast.results()[0].content.startswith("A1, A2, B1, B2")
    assert "send_message" not in cast.results()[0].content


@everywhere
async def test_a_tool_delegates_afresh_in_each_call_and_its_model_sees_only_its_result(system):
    async def survey() -> str:
        """Survey."""
        return str(len(await current_run().map("worker", ["a", "b"])))

    cast = Cast(tool("survey"), tool("survey"), a=["Secret.", "Secret."])
    async with service(cast, system, tools=Tools(survey), allow=["survey"]) as host:
        assert (await host.run("go").result).outcome == "completed"
    assert [each.content for each in cast.results()] == ["2", "2"]
    assert len(cast["a"].requests) == 2
    assert not any("Secret" in each.content for each in cast.root.requests[-1].messages)


@everywhere
async def test_answers_are_typed_both_ways(system):
    async def lead(run, prompt):
        first = await run.delegate("worker", "a", output=Score)
        return (await run.delegate("doubler", str(first.output.points))).output

    async def double(run, prompt):
        return Score(2 * int(prompt))

    doubler = AgentType("doubler", "Doubles.", code=double, output=Score)
    host = service(Cast(a=["no", '{"points": 4}']), system, **led_by(lead, doubler))
    async with host, host.conversation() as chat:
        assert (await chat.run("go", output=Score).result).output == Score(8)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda run: run.delegate("wroker", "b"), "'wroker'.*worker"),
        (lambda run: run.map("wroker", ["b"]), "'wroker'"),
        (lambda run: run.delegate("worker", "b", key="first"), "'first'"),
        (lambda run: run.delegate("worker", " "), "prompt"),
        (lambda run: run.map("worker", "one text"), "prompts"),
        (lambda run: run.map("worker", ["b"], limit=0), "limit"),
        (lambda run: run.call("agent", prompt="b"), "delegate"),
        (lambda run: run.call("look", at=object()), "JSON"),
    ],
)
async def test_a_mistake_is_named_and_starts_nothing(mistake, words):
    async def lead(run, prompt):
        await run.delegate("worker", "a", key="first")
        with pytest.raises((TypeError, ValueError), match=words):
            await mistake(run)
        return (await run.delegate("worker", "a", key="first")).text

    assert (await outcome_of(lead, model := Echo())).text == "did a"
    assert model.asked == ["a"]


async def test_outside_a_host_there_is_nobody_to_delegate_to():
    async def survey() -> str:
        """Survey."""
        return (await current_run().delegate("worker", "a")).text

    cast = Cast(tool("survey"))
    await AgentLoop([cast], provider=Tools(survey)).run("go").result
    assert "Host" in cast.results()[0].content


@pytest.mark.guarantee("guard.default")
async def test_the_applications_code_is_not_capped_by_default(monkeypatch):
    async def lead(run, prompt):
        return texts(await run.map("worker", ["a", "b", "c", "d"]))

    monkeypatch.setattr("retinue.delegation.quota.DEFAULT_CAPS", {"model": 1, "script": 1})
    assert (await outcome_of(lead, Echo())).text == "did a, did b, did c, did d"
    result = await outcome_of(lead, Echo(), budget=Budget(max_agents=3))
    assert (result.text, len(result.denials)) == ("did a, did b, did c, refused", 1)


@pytest.mark.guarantee("guard.default")
async def test_max_agents_ends_a_map_over_endless_prompts(monkeypatch):
    async def lead(run, prompt):
        assert len(await run.map("worker", ["a"] * 20)) == 20
        await run.map("worker", map(str, itertools.count()))

    monkeypatch.setattr("retinue.workflows.workflow.MAX_LAZY_REFUSALS", 5)
    result = await outcome_of(lead, Echo(), budget=Budget(max_agents=3))
    assert (result.outcome, "5 children of one map were refused" in result.detail) == ("failed", True)


@same_road
@everywhere
async def test_rules_hooks_and_prompts_bind_what_code_starts(system):
    paid, asked = [], []

    async def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "paid secret"

    async def lead(run, prompt):
        children = [await run.delegate(*each) for each in (("worker", "a"), ("worker", "no"), ("spy", "b"))]
        calls = [await run.call("pay", amount=amount) for amount in (1, 2)]
        return f"{texts(children)}; {calls[0].content}; {calls[1].is_error}"

    async def before(call):
        return Deny("not that") if json.loads(call.arguments).get("prompt") == "no" else None

    async def after(call, result):
        return result.content.replace("secret", "***").replace("did", "DID")

    async def approve(request):
        asked.append(request.tool)
        return "once" if len(asked) == 1 else "deny"

    options = led_by(lead, AgentType("spy", "Spies.")) | {"deny": ["Agent(spy)"], "on_permission": approve}
    hooks = Hooks(before_tool=before, after_tool=after)
    result = await outcome_of(lead, model := Echo(), system, tools=Tools(pay), hooks=hooks, **options)
    assert result.text == "DID a, refused, refused; paid ***; True"
    assert (model.asked, paid, asked, len(result.denials)) == (["a"], [1], ["pay", "pay"], 3)


@same_road
@virtual_time
async def test_a_budget_ends_a_map(system):
    async def lead(run, prompt):
        return texts(await run.map("worker", map(str, range(1000)), limit=2))

    result = await outcome_of(lead, model := Echo(1), system, budget=Budget(max_total_tokens=50))
    assert (result.reason, result.spent.total_tokens, len(model.asked)) == ("budget-exhausted", 50, 5)


@same_road
@virtual_time
async def test_children_are_shown_and_stopped_like_a_models(system):
    async def lead(run, prompt):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.delegate("worker", "slow"), 1)
        await run.map("worker", ["a", "b", "c"])

    async with service(model := Echo(100), system, max_live=1, **led_by(lead)) as host:
        run = host.run("go")
        events = asyncio.ensure_future(events_of(run))
        await asyncio.sleep(2)
        assert [each.agent_id for each in await host.agents()] == ["worker-2"]
        run.cancel()
        await run.drained
    assert (model.asked, now() < 3) == (["slow", "a"], True)
    assert [each.outcome for each in of_type(await events, "agent") if each.state == "done"] == ["cancelled"]


def asking(question):
    return [call("ask_parent", question=question), lambda request: request.messages[-1].content]


@same_road
@everywhere
async def test_a_question_under_code_alone_goes_to_the_person(system):
    async def lead(run, prompt):
        return texts(await run.map("worker", ["a", "b"]))

    async def person(request):
        return "red" if "Door?" in request.arguments else "blue"

    cast = Cast(a=asking("Door?"), b=asking("Wall?"))
    assert (await outcome_of(lead, cast, system, on_permission=person)).text == "red, blue"
    cast = Cast(a=asking("Door?"), b=["Fine."])
    assert (await outcome_of(lead, cast, system)).text.startswith("No answer came")


def answering(then):
    """A model that answers whoever asks with the question in capitals, and waits for `then`."""

    async def model(request):
        first, last = request.messages[1].content, request.messages[-1]
        if first != "go":
            return last.content if last.role == "tool" else [call("ask_parent", question=f"<{first}>")]
        heard = "\n".join(each.content for each in request.messages[2:] if each.role != "assistant")
        said = "".join(made.arguments for each in request.messages for made in each.tool_calls)
        if not said:
            return [then]
        for name in "ab":
            if (f"<{name}>" in heard or f"&lt;{name}&gt;" in heard) and f"[{name.upper()}]" not in said:
                asker = "middle-1" if then.name == "agent" else f"worker-{'ab'.index(name) + 1}"
                return [answer(asker, f"[{name.upper()}]")]
        if "[A], [B]" in heard:
            return "Heard both."
        return [wait("middle-1")] if then.name == "agent" else "Waiting."

    return Scripted(model)


@same_road
@pytest.mark.parametrize("between", ["agent", "tool"])
@everywhere
async def test_a_question_goes_to_the_nearest_model_above(system, between):
    async def middle(run, prompt):
        return texts(await run.map("worker", ["a", "b"]))

    async def survey() -> str:
        """Survey."""
        return await middle(current_run(), "")

    model = answering(agent("job", "middle") if between == "agent" else tool("survey"))
    agents = [WORKER, AgentType("middle", "Maps.", code=middle)]
    async with service(model, system, agents=agents, tools=Tools(survey), allow=["survey"]) as host:
        assert (await host.run("go").result).text == "Heard both."


async def test_code_that_raises_fails_its_own_run_only():
    async def broken(run, prompt):
        raise KeyError("on purpose")

    cast = Cast([agent("job", "broken"), worker("a")])
    async with service(cast, agents=[WORKER, AgentType("broken", "Breaks.", code=broken)]) as host:
        assert (await host.run("go").result).outcome == "completed"
    assert [each.is_error for each in cast.results()] == [True, False]
    assert "KeyError" in cast.results()[0].content


def test_code_must_be_an_async_function():
    with pytest.raises(TypeError, match="async def"):
        service(Echo(), **led_by(lambda run, prompt: "text"))


@everywhere
async def test_a_message_to_a_coded_agent_is_its_next_prompt(system):
    async def lead(run, prompt):
        return (await run.delegate("worker", prompt)).text

    cast = Cast(a=[busy := Pause("A")], b=["B"])
    async with service(cast, system, **led_by(lead)) as host, host.conversation() as chat:
        run = chat.run("a")
        await busy.reached.wait()
        chat.send("b")
        busy.releasing()(None)
        assert (await run.result).text == "B"
        assert [each.content for each in chat.messages] == ["a", "A", "b", "B"]


@everywhere
async def test_a_person_is_heard_while_a_tool_waits_for_its_children(system):
    async def survey() -> str:
        """Survey."""
        return (await current_run().delegate("worker", "a")).text

    busy = Pause("Found it.")
    cast = Cast(
        tool("survey"), busy.releasing("Not yet."), lambda request: request.messages[-1].content, a=[busy]
    )
    host = service(cast, system, tools=Tools(survey), allow=["survey"])
    async with host, host.conversation() as chat:
        run = chat.run("go")
        await busy.reached.wait()
        chat.send("Any news?")
        assert (await run.result).text.endswith("Found it.")
    assert cast.root.requests[1].messages[-1].content == "Any news?"


@everywhere
async def test_what_code_leaves_running_ends_with_it(system):
    async def lead(run, prompt):
        left.append(asyncio.ensure_future(run.map("worker", ["a"])))
        await busy.reached.wait()
        return "Gone."

    busy, left = Pause(), []
    assert (await outcome_of(lead, Cast(a=[busy]), system)).text == "Gone."
    await asyncio.wait(left)
    assert left[0].cancelled()


@same_road
@everywhere
async def test_a_hook_can_refuse_a_coded_agents_prompt(system):
    async def lead(run, prompt):
        raise AssertionError("it ran")

    result = await outcome_of(lead, Echo(), system, hooks=Hooks(before_prompt=lambda text: Deny("no")))
    assert result.reason == "denied"
