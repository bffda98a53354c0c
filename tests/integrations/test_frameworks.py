"""Each framework's agent as a child, on the real package with its own fake model.

A script is `async (texts) -> str | None`: it sees what the user said, and None calls the tool `look`.
"""

import asyncio
import importlib
import json
import sys
import threading

import agents
import agents.testing
import pydantic
import pydantic_ai
import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.usage import RequestUsage

from retinue import AgentLoop, AgentType, Budget, Child, Deny, Hooks, Run, Subagents, System, Tools
from retinue.integrations import langgraph, openai_agents
from retinue.integrations import pydantic_ai as pydantic_adapter
from retinue.protocol import Subagent, ToolCall
from retinue.testing import Scripted

TOKENS = {"input_tokens": 7, "output_tokens": 3}


async def look() -> str:
    """Look around."""
    return "a tree"


def pydantic_agent(script, tools=(look,)):
    async def model(messages, info):
        text = await script([p.content for m in messages for p in m.parts if p.part_kind == "user-prompt"])
        part = pydantic_ai.ToolCallPart("look", {}) if text is None else pydantic_ai.TextPart(text)
        return pydantic_ai.ModelResponse([part], usage=RequestUsage(**TOKENS))

    return pydantic_ai.Agent(FunctionModel(model), tools=tools)


def openai_agent(script, tools=None):
    async def respond(call):
        text = await script([item["content"] for item in call.input if item.get("role") == "user"])
        if text is None:
            item = agents.testing.function_call(
                "look", {"input": "x"} if tools else {}, call_id=f"c{len(call.input)}"
            )
        else:
            item = agents.testing.assistant_message(text)
        return agents.testing.ModelStep(output=[item], usage=agents.Usage(requests=1, **TOKENS))

    model = agents.testing.ScriptedModel([agents.testing.ModelStep.respond(respond)] * 9)
    model.model = "gpt-4o"
    return agents.Agent("worker", model=model, tools=tools or [agents.function_tool(look)])


def graph_of(script, tool=look):
    class Model(GenericFakeChatModel):
        async def _agenerate(self, messages, **_):
            text = await script([message.content for message in messages if message.type == "human"])
            calls = [{"name": "look", "args": {}, "id": f"c{len(messages)}"}] if text is None else []
            reply = AIMessage(text or "", tool_calls=calls, usage_metadata={**TOKENS, "total_tokens": 10})
            return ChatResult(generations=[ChatGeneration(message=reply)])

        def _get_ls_params(self, **_):
            return {"ls_provider": "openai", "ls_model_name": "gpt-4o"}

    async def think(state):
        return {"messages": [await Model(messages=iter(())).ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([tool]))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return graph.compile()


STARTERS = {
    "pydantic-ai": lambda script, prompt: pydantic_adapter.start(pydantic_agent(script), prompt),
    "openai-agents": lambda script, prompt: openai_agents.start(openai_agent(script), prompt),
    "langgraph": lambda script, prompt: langgraph.start(graph_of(script), prompt),
}
each_framework = pytest.mark.parametrize("start", STARTERS.values(), ids=STARTERS)


def delegate(system, start, script, *, budget=None, output=None, hooks=None):
    async def parent(request):
        if request.messages[-1].role == "tool":
            return request.messages[-1].content
        return [ToolCall("1", "task", json.dumps({"agent-type": "guest", "prompt": "Go"}))]

    subagents = Subagents(
        system,
        types=[AgentType("guest", "A guest.", output=output)],
        spawn=lambda spec: Child(start(script, spec.prompt)),
    )
    return AgentLoop([Scripted(parent)], provider=subagents, budget=budget, hooks=hooks).run("Delegate")


def replies(*texts):
    left = list(texts)

    async def script(heard):
        script.heard = heard
        return left.pop(0)

    return script


async def child_events(run):
    return [event.inner async for event in run.events() if isinstance(event, Subagent)]


@each_framework
async def test_text_usage_and_events_are_carried_over(start):
    script = replies(None, "I saw a tree")
    async with System() as system:
        run = delegate(system, start, script)
        events, result = await child_events(run), await run.result
    assert (result.text, script.heard) == ("I saw a tree", ["Go"])
    assert (result.spent.input_tokens, result.spent.output_tokens) == (14, 6)
    assert " ".join(event.type for event in events) == (
        "run-started request-started usage request-ended tool-started tool-ended "
        "request-started token usage request-ended run-ended"
    )
    assert (events[5].name, events[5].content) == ("look", "a tree")


@each_framework
async def test_the_tree_s_cap_stops_the_next_request(start):
    async with System() as system:
        run = delegate(system, start, replies(*[None] * 9), budget=Budget(max_total_tokens=25))
        events, result = await child_events(run), await run.result
    assert events[-1].reason == result.reason == "budget-exhausted"
    assert result.spent.total_tokens == 30


@each_framework
async def test_a_cancel_reaches_the_model_request(start):
    asked, stopped = asyncio.Event(), asyncio.Event()

    async def script(heard):
        asked.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with System() as system:
        run = delegate(system, start, script)
        await asked.wait()
        run.cancel()
        await run.drained
        assert stopped.is_set()


@each_framework
async def test_a_failure_is_an_error_result_with_its_spend(start):
    async with System() as system:
        run = delegate(system, start, replies(None))
        events, result = await child_events(run), await run.result
    assert "pop from empty list" in result.text
    assert [event.error is None for event in events if event.type == "request-ended"] == [True, False]
    assert result.spent.total_tokens == 10


@each_framework
async def test_a_typed_answer_is_asked_for_and_corrected(start):
    script = replies("three", "3")
    async with System() as system:
        result = await delegate(system, start, script, output=int).result
    assert (result.text, result.spent.total_tokens) == ("3", 20)
    assert "JSON Schema" in script.heard[0]
    assert "not accepted" in script.heard[1]


@each_framework
@pytest.mark.guarantee("hook.once")
@pytest.mark.parametrize(("said", "outcome"), [(["the secret"], "completed"), ([], "failed")])
async def test_a_hook_sees_the_end_once_and_can_redact_it(start, said, outcome):
    seen = []

    def redact(child, result):
        seen.append((child.agent_id, result.outcome, result.text))
        return "[removed]"

    async with System() as system:
        result = await delegate(system, start, replies(*said), hooks=Hooks(child_ended=redact)).result
    assert seen == [("guest-1", outcome, "".join(said))]
    assert "[removed]" in result.text and "secret" not in result.text


@pytest.mark.guarantee("hook.once")
async def test_hooks_see_a_pydantic_child_s_calls_to_a_provider():
    ran = []

    async def touch(name: str) -> str:
        """Touch."""
        ran.append(name)
        return "touched"

    async def model(messages, info):
        if len(messages) == 1:
            return pydantic_ai.ModelResponse(
                [pydantic_ai.ToolCallPart("touch", {"name": name}) for name in ("no", "yes")]
            )
        text = "|".join(part.content for part in messages[-1].parts)
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart(text)])

    agent = pydantic_ai.Agent(FunctionModel(model), toolsets=[pydantic_adapter.ProviderToolset(Tools(touch))])
    hooks = Hooks(
        before_tool=lambda call: Deny("Not that.") if '"no"' in call.arguments else None,
        after_tool=lambda call, result: result.content.upper() if call.name == "touch" else None,
    )
    async with System() as system:
        run = delegate(system, lambda _, prompt: pydantic_adapter.start(agent, prompt), None, hooks=hooks)
        denied, allowed = (await run.result).text.split("|")
    assert "Not that." in denied and (allowed, ran) == ("TOUCHED", ["yes"])


@each_framework
async def test_a_hook_sends_the_agent_back_to_work(start):
    script = replies("3", "wrong", "4")
    hooks = Hooks(child_ended=lambda child, result: Deny("Count again.") if result.output == 3 else None)
    async with System() as system:
        result = await delegate(system, start, script, output=int, hooks=hooks).result
    assert (result.text, result.spent.total_tokens) == ("4", 30)
    assert script.heard[0].startswith("Go") and "Count again." in script.heard[1]


@each_framework
async def test_an_agent_that_is_always_sent_back_fails_without_its_text(start):
    hooks = Hooks(child_ended=lambda child, result: Deny("No."))
    async with System() as system:
        result = await delegate(system, start, replies(*["the secret"] * 9), hooks=hooks).result
    assert "denied" in result.text and "secret" not in result.text
    assert result.spent.total_tokens == 40


@each_framework
async def test_an_agent_that_one_of_our_tools_starts_is_billed_once(start):
    async def consult() -> str:
        """Consult."""
        return (await start(replies(None, "inner"), "Go").result).text

    async def model(request):
        return "done" if request.messages[-1].role == "tool" else [ToolCall("1", "consult", "{}")]

    result = await AgentLoop([Scripted(model)], provider=Tools(consult)).run("Go").result
    assert result.spent.total_tokens == 20


def with_tool(framework, script, function):
    if framework == "pydantic-ai":
        return pydantic_adapter.start(pydantic_agent(script, [function]), "Go")
    if framework == "openai-agents":
        return openai_agents.start(openai_agent(script, [agents.function_tool(function)]), "Go")
    return langgraph.start(graph_of(script, function), "Go")


@each_framework
@pytest.mark.guarantee("tenant.nested")
@pytest.mark.parametrize("outer", STARTERS)
async def test_a_run_that_a_framework_s_tool_starts_is_billed_once(outer, start):
    async def look(input: str = "") -> str:
        """Look around."""
        return (await start(replies("inner"), "Go").result).text

    result = await with_tool(outer, replies(None, "done"), look).result
    assert (result.text, result.spent.total_tokens) == ("done", 30)


async def test_runs_that_share_the_framework_s_own_count_are_billed_once():
    async def pydantic_look(context: pydantic_ai.RunContext) -> str:
        agents = [pydantic_agent(replies(None, "inner")) for _ in range(2)]
        for run in [pydantic_adapter.start(agent, "x", usage=context.usage) for agent in agents]:
            assert (await run.result).spent.total_tokens == 20
        return ""

    async def openai_look(context: agents.RunContextWrapper, input: str) -> str:
        return (await openai_agents.start(openai_agent(replies("inner")), "x", context=context).result).text

    pydantic_look.__name__ = openai_look.__name__ = "look"
    for framework, tool, tokens in [("pydantic-ai", pydantic_look, 60), ("openai-agents", openai_look, 30)]:
        result = await with_tool(framework, replies(None, "done"), tool).result
        assert (result.text, result.spent.total_tokens) == ("done", tokens)


@pytest.mark.guarantee("tenant.nested")
@pytest.mark.parametrize("outer", STARTERS)
async def test_a_cancel_stops_the_run_that_a_framework_s_tool_started(outer):
    started = asyncio.Queue()

    async def look(input: str = "") -> str:
        """Look around."""
        started.put_nowait(run := Run.start(asyncio.Event().wait))
        return (await run.result).text

    run = with_tool(outer, replies(None), look)
    inner = await started.get()
    run.cancel()
    await run.drained
    assert inner.result.done() and inner.result.get().outcome == "cancelled"


@pytest.mark.parametrize("framework", ["openai-agents", "langgraph"])
async def test_a_listed_model_is_priced(framework):
    result = await STARTERS[framework](replies("done"), "Go").result
    assert result.spent.cost == pytest.approx((7 * 2.5 + 3 * 10) / 1e6)


async def test_agents_that_run_inside_tools_are_counted():
    async def look(context: pydantic_ai.RunContext) -> str:
        return (await pydantic_agent(replies("inner")).run("x", usage=context.usage)).output

    inner = openai_agent(replies("inner")).as_tool("look", "Look.")
    for run in (
        pydantic_adapter.start(pydantic_agent(replies(None, "done"), [look]), "Go"),
        openai_agents.start(openai_agent(replies(None, "done"), [inner]), "Go"),
    ):
        assert (await run.result).spent.total_tokens == 30


async def test_structured_output_becomes_json():
    class Verdict(pydantic.BaseModel):
        ok: bool

    agent = pydantic_ai.Agent(TestModel(custom_output_args={"ok": True}), output_type=Verdict)
    assert (await pydantic_adapter.start(agent, "Go").result).text == '{"ok":true}'


def one_node(node, state=dict):
    return StateGraph(state).add_node("only", node).add_edge(START, "only").compile()


async def test_a_graph_with_a_state_of_its_own_and_one_that_interrupts():
    graph = one_node(lambda state: {"loud": state["quiet"].upper()})
    mapped = langgraph.start(
        graph, "go", to_input=lambda text: {"quiet": text}, to_answer=lambda s: s["loud"]
    )
    assert (await mapped.result).text == "GO"
    assert "to_answer" in (await langgraph.start(one_node(lambda state: {}), "go").result).detail
    stopped = await langgraph.start(one_node(lambda state: interrupt("Sure?"), MessagesState), "go").result
    assert stopped.outcome == "failed" and "Sure?" in stopped.detail


async def test_an_answer_with_no_text_of_its_own_fails_the_run():
    result = await langgraph.start(one_node(lambda state: {}), "go", to_answer=lambda _: iter([1])).result
    assert result.outcome == "failed" and "no text of its own" in result.detail


async def test_a_sync_node_starts_no_request_after_a_cancel():
    entered, cancelled, left = threading.Event(), threading.Event(), threading.Event()
    unsaid = iter(["never"])

    def node(state):
        entered.set()
        cancelled.wait()
        try:
            GenericFakeChatModel(messages=unsaid).invoke("x")
        finally:
            left.set()

    run = langgraph.start(one_node(node, MessagesState), "go")
    await asyncio.to_thread(entered.wait)
    run.cancel()
    cancelled.set()
    await asyncio.to_thread(left.wait)
    assert list(unsaid) == ["never"]


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("openai_agents", "agents", "openai-agents"),
        ("langgraph", "langgraph.pregel", "langgraph"),
        ("otel", "opentelemetry", "otel"),
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, module, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"retinue.integrations.{module}", raising=False)
    with pytest.raises(ImportError, match=rf"\.\[{extra}\]"):
        importlib.import_module(f"retinue.integrations.{module}")


async def test_a_call_that_awaits_approval_fails_the_run():
    deferring = pydantic_agent(replies(None), [pydantic_ai.Tool(look, requires_approval=True)])
    guarded = agents.function_tool(ignore, name_override="look", needs_approval=True)
    for run in (
        openai_agents.start(openai_agent(replies(None), [guarded]), "Go"),
        pydantic_adapter.start(deferring, "Go", output_type=[str, pydantic_ai.DeferredToolRequests]),
    ):
        result = await run.result
        assert (result.outcome, result.spent.total_tokens) == ("failed", 10)
        assert "approval of look" in result.detail


async def ignore(input: str) -> str:
    return "fine"


async def explode(input: str) -> str:
    raise OSError("no disk")


async def hang(input: str) -> str:
    await asyncio.Event().wait()


async def ended_in_error(function, **options):
    tool = agents.function_tool(function, name_override="look", **options)
    run = openai_agents.start(openai_agent(replies(None, "done"), [tool]), "Go")
    return [event.is_error async for event in run.events() if event.type == "tool-ended"]


async def test_an_openai_tool_that_raises_or_times_out_ends_in_error():
    assert await ended_in_error(ignore) == [False]
    assert await ended_in_error(explode) == [True]
    assert await ended_in_error(hang, timeout=0.01) == [True]


async def test_an_openai_tool_s_own_wording_of_an_error_is_known_from_its_span():
    agents.set_trace_processors([])  # nothing is exported
    agents.set_tracing_disabled(False)
    try:
        assert await ended_in_error(explode, failure_error_function=lambda *_: "Sorry.") == [True]
        assert await ended_in_error(ignore) == [False]
    finally:
        agents.set_tracing_disabled(True)


@pytest.mark.parametrize(
    ("details", "cost"),
    [
        ({"cache_creation": 100_000}, 0.375),
        ({"cache_creation": 0, "ephemeral_5m_input_tokens": 100_000, "ephemeral_1h_input_tokens": 0}, 0.375),
        ({"cache_creation": 0, "ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 100_000}, 0.6),
    ],
)
async def test_langchain_anthropic_s_cache_writes_are_counted_and_priced(details, cost):
    class Claude(GenericFakeChatModel):
        def _get_ls_params(self, **_):
            return {"ls_provider": "anthropic", "ls_model_name": "claude-sonnet-4-5"}

    usage = {"input_tokens": 100_000, "output_tokens": 0, "total_tokens": 100_000}
    model = Claude(messages=iter([AIMessage("ok", usage_metadata={**usage, "input_token_details": details})]))
    graph = one_node(lambda state: {"messages": [model.invoke("x")]}, MessagesState)
    spent = (await langgraph.start(graph, "Go").result).spent
    assert (spent.cache_write_tokens, spent.cost) == (100_000, pytest.approx(cost))
