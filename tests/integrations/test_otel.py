import asyncio
import json
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import NoOpTracerProvider, SpanKind, StatusCode

from retinue import AgentLoop, AgentType, Child, CompletionBus, Run, Subagents, System
from retinue.integrations.otel import trace_run
from retinue.protocol import Reply, Spent, ToolCall
from retinue.system.handle import core_of
from retinue.testing import Scripted

from support.harness import Model, call, virtual_time
from support.replicas import Replicas, Shop
from support.restarts import standstill


class Tracing(SpanProcessor):
    def __init__(self):
        self.started, self.exporter, self.provider = 0, InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.provider.add_span_processor(self)

    def on_start(self, span, parent_context=None):
        self.started += 1

    def spans(self):
        """By their path of names. None may still be open."""
        spans = self.exporter.get_finished_spans()
        assert len(spans) == self.started
        by_id = {span.context.span_id: span for span in spans}

        def path(span):
            return f"{path(by_id[span.parent.span_id])}/{span.name}" if span.parent else span.name

        return {path(span): span for span in spans}


async def answers():
    return "secret answer"


def tree(system, tracing, leaf=answers, *, depth=2, background=False, spawn=None, **options):
    """Each level delegates once, and the deepest runs `leaf`."""

    def start(level):
        async def model(request):
            spent = Spent(input_tokens=10, output_tokens=2, cache_read_tokens=4, cache_write_tokens=3)
            if level == depth:
                return Reply(await leaf(), spent=spent)
            if len(request.messages) > 1:
                return Reply("secret summary", spent=spent)
            arguments = {"agent-type": "w", "prompt": f"secret {level + 1}", "label": "secret label"}
            return Reply("", (ToolCall("c", "task", json.dumps(arguments)),), spent)

        bus = CompletionBus(system) if background else None
        return AgentLoop([Scripted(model, name="openai:m")], provider=subagents, bus=bus).run("secret")

    spawn = spawn or (lambda spec: Child(start(int(spec.prompt[-1]))))
    subagents = Subagents(system, types=[AgentType("w", "Works.")], spawn=spawn, background=background)
    return trace_run(start(0), name="lead", tracer_provider=tracing.provider, **options)


ROOT = "invoke_agent lead"
STEP = "/execute_tool task/invoke_agent w"


async def test_spans_nest_as_the_tree_does_and_follow_the_conventions():
    tracing = Tracing()
    async with System() as system:
        with tracing.provider.get_tracer("app").start_as_current_span("app"):
            await tree(system, tracing).result
    spans = tracing.spans()
    assert tracing.started == 1 + 3 + 2 + 5
    request, child = spans[f"app/{ROOT}{STEP}{STEP}/chat m"], spans[f"app/{ROOT}{STEP}"]
    assert request.kind is SpanKind.CLIENT
    assert dict(request.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 2,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.cache_write.input_tokens": 3,
    }
    wanted = ("gen_ai.agent.id", "gen_ai.usage.input_tokens", "retinue.tree.tokens", "retinue.outcome")
    assert [child.attributes[name] for name in wanted] == ["w-1", 20, 36, "completed"]
    assert child.start_time < request.start_time < request.end_time < child.end_time
    assert not any("secret" in span.to_json() for span in spans.values())


async def test_the_text_false_does_not_ask_for_content():
    async with System() as system:
        with pytest.raises(TypeError, match="capture_content must be True or False"):
            tree(system, Tracing(), depth=1, capture_content="false")


async def test_content_is_there_when_asked_for():
    tracing = Tracing()
    async with System() as system:
        await tree(system, tracing, depth=1, capture_content=True).result
    spans = tracing.spans()
    call = spans[f"{ROOT}/execute_tool task"].attributes
    assert json.loads(call["gen_ai.tool.call.arguments"])["prompt"] == "secret 1"
    assert call["gen_ai.tool.call.result"] == "secret answer"
    [message] = json.loads(spans[ROOT].attributes["gen_ai.output.messages"])
    assert message["parts"] == [{"type": "text", "content": "secret summary"}]
    used = {name for span in spans.values() for name in span.attributes if name.startswith("gen_ai.")}
    used.remove("gen_ai.usage.cache_write.input_tokens")  # the package has no constant for its new name
    assert used <= {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI")}


async def test_a_cancel_leaves_nothing_open():
    tracing, deepest = Tracing(), asyncio.Event()

    async def hangs():
        deepest.set()
        await asyncio.Event().wait()

    async with System() as system:
        run = tree(system, tracing, hangs)
        await deepest.wait()
        run.cancel()
        await run.result
        spans = tracing.spans()
    for path in (ROOT, ROOT + STEP, ROOT + STEP * 2, f"{ROOT}{STEP * 2}/chat m"):
        assert spans[path].attributes["retinue.outcome"] == "cancelled"
        assert spans[path].status.status_code is StatusCode.UNSET


async def test_a_failure_is_marked_without_its_text():
    async def fails(*_):
        raise OSError("secret cause")

    for options in ({"leaf": fails}, {"spawn": fails}):
        tracing = Tracing()
        async with System() as system:
            await tree(system, tracing, depth=1, **options).result
        spans = tracing.spans()
        assert spans[ROOT + STEP].status.status_code is StatusCode.ERROR
        assert spans[f"{ROOT}/execute_tool task"].attributes["error.type"] == "tool_error"
        assert spans[ROOT].status.status_code is StatusCode.UNSET
        assert not any("secret" in span.to_json() for span in spans.values())


async def test_a_background_child_outlasts_the_call_that_it_is_under():
    tracing, acknowledged = Tracing(), asyncio.Event()

    async def late():
        await acknowledged.wait()
        return "done"

    async with System() as system:
        async for event in tree(system, tracing, late, depth=1, background=True).events():
            if event.type == "tool-ended":
                acknowledged.set()
    spans = tracing.spans()
    assert spans[f"{ROOT}/execute_tool task"].end_time < spans[ROOT + STEP].end_time


async def test_a_processor_that_raises_harms_neither_the_run_nor_the_other_spans():
    class Broken(SpanProcessor):
        def on_end(self, span):
            raise OSError("full")

    tracing = Tracing()
    tracing.provider.add_span_processor(Broken())
    async with System() as system:
        assert (await tree(system, tracing).result).outcome == "completed"
    assert ROOT + STEP * 2 in tracing.spans()


async def test_off_it_neither_listens_nor_imports():
    for provider, feeds in ((NoOpTracerProvider(), 0), (TracerProvider(), 1)):
        run = trace_run(Run.start(asyncio.Event().wait), tracer_provider=provider)
        await asyncio.sleep(0)
        assert len(core_of(run).stream.listeners) == feeds
        run.cancel()
    code = "import sys, retinue; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "prefix", ["openai-responses", "azure", "bedrock", "vertex", "pydantic-ai:google", "pydantic-ai:mistral"]
)
async def test_a_provider_has_the_name_that_the_conventions_give_it(prefix):
    async def model(request):
        return "Hi"

    tracing, run = Tracing(), AgentLoop([Scripted(model, name=f"{prefix}:m")]).run("go")
    await trace_run(run, name="lead", tracer_provider=tracing.provider).result
    name = tracing.spans()[f"{ROOT}/chat m"].attributes["gen_ai.provider.name"]
    assert name in {each.value for each in gen_ai_attributes.GenAiProviderNameValues}


@pytest.mark.parametrize("sender", ["holder", "another host"])
@virtual_time
async def test_a_trace_follows_its_run_through_sleep_and_to_another_host(system, sender):
    tracing = Tracing()
    async with Replicas(system, Model([call("pay")], "Paid."), **Shop().options) as replicas:
        front = await replicas.host(worker=True, max_active=100 if sender == "holder" else 0)
        if sender != "holder":
            await replicas.host(worker=True)
        chat = front.conversation(id="c")
        run = trace_run(chat.send("go"), name="lead", tracer_provider=tracing.provider)
        await standstill()
        assert not replicas.is_held()
        await chat.answer((await chat.prompts())[0].id, "once")
        assert (await run.result).text == "Paid."
    spans = tracing.spans()
    assert spans[ROOT].attributes["retinue.outcome"] == "completed"
    assert spans[ROOT].attributes["gen_ai.agent.id"] == run.id
    assert "retinue.outcome" not in spans[f"{ROOT}/execute_tool pay"].attributes
