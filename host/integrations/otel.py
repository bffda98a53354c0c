"""A run's tree as OpenTelemetry spans, named by the GenAI semantic conventions."""

from collections import deque
from typing import Any

import msgspec
from loguru import logger

from retinue import protocol as p
from retinue.integrations.extras import needs_extra
from retinue.protocol.limits import check_switches
from retinue.protocol.spend import add_spent
from retinue.protocol.text import excerpt
from retinue.runs.run import Run, listen_to

with needs_extra("otel"):
    from opentelemetry import trace
    from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, TracerProvider

__all__ = ["trace_run"]

CONTENT_LIMIT = 16_384
# The conventions' names, where the prefix of a spec is another.
_PROVIDERS = {
    "openai-responses": "openai",
    "openai-chat": "openai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
    "google-cloud": "gcp.vertex_ai",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_USAGE = {
    "gen_ai.usage.input_tokens": "input_tokens",
    "gen_ai.usage.output_tokens": "output_tokens",
    "gen_ai.usage.cache_read.input_tokens": "cache_read_tokens",
    "gen_ai.usage.cache_write.input_tokens": "cache_write_tokens",
    "retinue.cost": "cost",
}
_TREE_USAGE = {"retinue.tree.tokens": "total_tokens", "retinue.tree.cost": "cost"}


def trace_run(
    run: Run,
    *,
    name: str = "retinue",
    tracer_provider: TracerProvider | None = None,
    capture_content: bool = False,
) -> Run:
    """Trace a run that has just been started, under the current span, and return it.

    What people, models and tools wrote is left out, unless `capture_content` is set.
    """
    check_switches(capture_content=capture_content)
    tracer = trace.get_tracer("retinue", tracer_provider=tracer_provider)
    root = _AgentSpan(tracer, capture_content, trace.get_current_span(), name, run.id)

    def offer(event: p.AnyEvent) -> None:
        """Takes each event as it happens, so that the times are exact and none is missed."""
        try:
            root.take(event)
            if isinstance(event, p.RunEnded):
                root.span.set_attribute("gen_ai.agent.id", event.run_id)  # another host may have chosen it
                root.end(event.outcome)
        except Exception:
            logger.exception("Tracing an event failed")

    if root.span.is_recording():
        listen_to(run, offer)
    return run


class _AgentSpan:
    """One run's span, and those open under it."""

    def __init__(self, tracer: Tracer, capture: bool, parent: Span, name: str, agent_id: str) -> None:
        self._tracer, self._capture = tracer, capture
        attributes = {"gen_ai.agent.name": name, "gen_ai.agent.id": agent_id}
        self.span = self._open(parent, "invoke_agent", name, attributes)
        self._requests: deque[Span] = deque()
        self._tools: dict[str, Span] = {}
        self._children: dict[tuple[str, str], _AgentSpan] = {}
        self._spent: p.Spent | None = None
        self._request_spent: p.Spent | None = None
        self.ending: p.RunEnded | None = None
        self.over = False

    def take(self, event: p.AnyEvent) -> None:
        if self.over:
            return
        match event:
            case p.Subagent():
                self._child(event).take(event.inner)
            case p.AgentChanged():
                self._child_changed(event)
            case p.RequestStarted():
                self._request_started(event.model)
            case p.Usage():
                self._spent = add_spent(self._spent, event.spent)
                if self._requests:
                    self._request_spent = add_spent(self._request_spent, event.spent)
            case p.RequestEnded() if self._requests:
                span = self._requests.popleft()
                span.set_attributes(_figures(self._request_spent, _USAGE))
                self._request_spent = None
                if event.error == "cancelled":
                    span.set_attribute("retinue.outcome", "cancelled")
                elif event.error:
                    self._fail(span, "request_error", event.error)
                _end(span)
            case p.ToolStarted():
                self._tool_started(event)
            case p.ToolEnded() if event.call_id in self._tools:
                span = self._tools.pop(event.call_id)
                if event.is_error:
                    self._fail(span, "tool_error", event.content)
                else:
                    span.set_attributes(self._content("gen_ai.tool.call.result", event.content))
                _end(span)
            case p.StateChanged():
                self.span.add_event(f"retinue.{event.state}")
            case p.RunEnded():
                self.ending = event

    def end(self, outcome: str) -> None:
        """Ends the span and all that is open under it, since a run does not wait for what it stops."""
        if self.over:
            return
        self.over = True
        for child in self._children.values():
            child.end(child.ending.outcome if child.ending else "cancelled")
        for span in (*self._requests, *self._tools.values()):
            span.set_attribute("retinue.outcome", "cancelled")
            _end(span)
        ending = self.ending or p.RunEnded("cancelled")
        self.span.set_attribute("retinue.outcome", outcome)
        self.span.set_attributes(_figures(self._spent, _USAGE) | _figures(ending.spent, _TREE_USAGE))
        if outcome not in ("completed", "cancelled"):
            self._fail(self.span, ending.reason or outcome, ending.detail or "")
        if self._capture and ending.text:
            parts = [{"type": "text", "content": excerpt(ending.text, CONTENT_LIMIT)}]
            finish = "stop" if outcome == "completed" else "error"
            messages = [{"role": "assistant", "parts": parts, "finish_reason": finish}]
            self.span.set_attribute("gen_ai.output.messages", msgspec.json.encode(messages).decode())
        _end(self.span)

    def _child(self, event: p.Subagent | p.AgentChanged) -> "_AgentSpan":
        if (key := (event.agent_id, event.call_id)) not in self._children:
            parent = self._tools.get(event.call_id, self.span)
            self._children[key] = _AgentSpan(
                self._tracer, self._capture, parent, event.agent_type, event.agent_id
            )
        return self._children[key]

    def _child_changed(self, event: p.AgentChanged) -> None:
        child = self._child(event)
        if event.state == "asking" and not child.over:
            child.span.add_event("retinue.asking", self._content("retinue.question", event.text or ""))
        if event.outcome:
            child.end(event.outcome)
        if event.state == "done":
            child.end("unknown")
            del self._children[event.agent_id, event.call_id]

    def _request_started(self, backend: str) -> None:
        provider, _, model = backend.partition(":") if ":" in backend else ("unknown", "", backend)
        if provider == "pydantic-ai":
            provider, _, model = model.removeprefix("gateway/").partition(":")
        attributes = {
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": model,
        }
        self.span.set_attributes(attributes)
        self._requests.append(self._open(self.span, "chat", model, attributes))

    def _tool_started(self, event: p.ToolStarted) -> None:
        attributes = {
            "gen_ai.tool.name": event.name,
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": "function",
            **self._content("gen_ai.tool.call.arguments", event.arguments),
        }
        if repeated := self._tools.get(event.call_id):
            _end(repeated)
        self._tools[event.call_id] = self._open(self.span, "execute_tool", event.name, attributes)

    def _open(self, parent: Span, operation: str, subject: str, attributes: dict[str, str]) -> Span:
        return self._tracer.start_span(
            f"{operation} {excerpt(subject, 128)}",
            trace.set_span_in_context(parent),
            SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            {"gen_ai.operation.name": operation, **attributes},
        )

    def _fail(self, span: Span, kind: str, detail: str) -> None:
        # An error's text may quote a prompt.
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, excerpt(detail, CONTENT_LIMIT) if self._capture else None)

    def _content(self, attribute: str, text: str) -> dict[str, str]:
        return {attribute: excerpt(text, CONTENT_LIMIT)} if self._capture else {}


def _end(span: Span) -> None:
    try:
        span.end()
    except Exception:  # the application's span processors run in there
        logger.exception("Ending a span failed")


def _figures(spent: p.Spent | None, fields: dict[str, str]) -> dict[str, Any]:
    """Gives a span's attributes for a spend. A figure that nobody reported is left out."""
    figures = {attribute: getattr(spent, field, None) for attribute, field in fields.items()}
    return {attribute: figure for attribute, figure in figures.items() if figure is not None}
