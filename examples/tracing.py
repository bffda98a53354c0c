"""A delegation as OpenTelemetry spans, kept in memory and printed as a tree.

Needs, in a clone: pip install '.[otel]' opentelemetry-sdk
"""

import asyncio

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from retinue import AgentLoop, AgentType, Child, SpawnSpec, Subagents, System
from retinue.integrations.otel import trace_run
from retinue.protocol import Request, ToolCall
from retinue.testing import Scripted

exporter = InMemorySpanExporter()
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))


async def lead(request: Request) -> str | list[ToolCall]:
    if request.messages[-1].role == "tool":
        return "Reviewed."
    return [ToolCall("1", "task", '{"agent-type": "reviewer", "prompt": "Review billing/"}')]


async def reviewer(request: Request) -> str:
    return "No faults found."


def spawn(spec: SpawnSpec) -> Child:
    return Child(AgentLoop([Scripted(reviewer)]).run(spec.prompt))


def show(parent: int | None = None, depth: int = 0) -> None:
    for span in sorted(exporter.get_finished_spans(), key=lambda span: span.start_time):
        if (span.parent.span_id if span.parent else None) == parent:
            print("  " * depth + span.name)
            show(span.context.span_id, depth + 1)


async def main() -> None:
    async with System() as system:
        subagents = Subagents(system, types=[AgentType("reviewer", "Reviews code.")], spawn=spawn)
        run = AgentLoop([Scripted(lead)], provider=subagents).run("Have billing/ reviewed")
        await trace_run(run, name="lead", tracer_provider=provider).result
    show()


if __name__ == "__main__":
    asyncio.run(main())
