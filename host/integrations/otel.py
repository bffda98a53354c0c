"""A run's tree as OpenTelemetry spans, named by the GenAI semantic conventions."""

from collections import deque
from typing import Any

import msgspec
from loguru import logger

from retinue.integrations.extras import needs_extra
from retinue.protocol import (
    AgentChanged,
    AnyEvent,
    RequestEnded,
    RequestStarted,
    RunEnded,
    Spent,
    StateChanged,
    Subagent,
    ToolEnded,
    ToolStarted,
    Usage,
)
from retinue.protocol.spend import add_spent
from retinue.protocol.text import excerpt
from retinue.runs.run import Run
from retinue.system.future import call_on
from retinue.system.handle import core_of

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
    tracer = trace.get_tracer("retinue", tracer_provider=tracer_provider)
    root = _AgentSpan(tracer, capture_content, trace.get_current_span(), name, run.id)
    if root.span.is_recording():
        core, offer = core_of(run), _Tracing(root).offer
        if run.result.done() or not call_on(core.loop, core.stream.listen, offer):
            core.stream.listen(offer)
    return run


class _Tracing:
    """Takes each event as it happens, so that the times are exact and none is missed."""

    def __init__(self, root: "_AgentSpan") -> None:
        self._root = root

    def offer(self, event: AnyEvent) -> None:
        try:
            self._root.take(event)
            if isinstance(event, RunEnded):
                self._root.end(event.outcome)
        except Exception:
            logger.exception("Tracing an event failed")


class _AgentSpan:
    """One run's span, and those open under it."""

    def __init__(self, tracer: Tracer, capture: bool, parent: Span, name: str, agent_id: str) -> None:
        self._tracer, self._capture = tracer, capture
        attributes = {"gen_ai.agent.name": name, "gen_ai.agent.id": agent_id}
        self.span = self._open(parent, "invoke_agent", name, attributes)
        self._requests: deque[Span] = deque()
        self._tools: dict[str, Span] = {}
        self._children: dict[tuple[str, str], _AgentSpan] = {}
        self._spent: Spent | None = None
        self._request_spent: Spent | None = None
        self.ending: RunEnded | None = None
        self.over = False

    def take(self, event: AnyEvent) -> None:
        if self.over:
            return
        match event:
            case Subagent():
                self._child(event).take(event.inner)
            case AgentChanged():
                self._child_changed(event)
            case RequestStarted():
                self._request_started(event.model)
            case Usage():
                self._spent = add_spent(self._spent, event.spent)
                if self._requests:
                    self._request_spent = add_spent(self._request_spent, event.spent)
            case RequestEnded() if self._requests:
                span = self._requests.popleft()
                span.set_attributes(_usage(self._request_spent))
                self._request_spent = None
                if event.error == "cancelled":
                    span.set_attribute("retinue.outcome", "cancelled")
                elif event.error:
                    self._fail(span, "request_error", event.error)
                _end(span)
            case ToolStarted():
                self._tool_started(event)
            case ToolEnded() if event.call_id in self._tools:
                span = self._tools.pop(event.call_id)
                if event.is_error:
                    self._fail(span, "tool_error", event.content)
                else:
                    span.set_attributes(self._content("gen_ai.tool.call.result", event.content))
                _end(span)
            case StateChanged():
                self.span.add_event(f"retinue.{event.state}")
            case RunEnded():
                self.ending = event

    def end(self, outcome: str) -> None:
        """A run does not wait for what it stops, so whatever is still open under it ends here."""
        if self.over:
            return
        self.over = True
        for child in self._children.values():
            child.end(child.ending.outcome if child.ending else "cancelled")
        for span in (*self._requests, *self._tools.values()):
            span.set_attribute("retinue.outcome", "cancelled")
            _end(span)
        ending = self.ending or RunEnded("cancelled")
        self.span.set_attributes({"retinue.outcome": outcome, **_usage(self._spent), **_totals(ending.spent)})
        if outcome not in ("completed", "cancelled"):
            self._fail(self.span, ending.reason or outcome, ending.detail or "")
        if self._capture and ending.text:
            parts = [{"type": "text", "content": excerpt(ending.text, CONTENT_LIMIT)}]
            finish = "stop" if outcome == "completed" else "error"
            messages = [{"role": "assistant", "parts": parts, "finish_reason": finish}]
            self.span.set_attribute("gen_ai.output.messages", msgspec.json.encode(messages).decode())
        _end(self.span)

    def _child(self, event: Subagent | AgentChanged) -> "_AgentSpan":
        if (key := (event.agent_id, event.call_id)) not in self._children:
            parent = self._tools.get(event.call_id, self.span)
            self._children[key] = _AgentSpan(
                self._tracer, self._capture, parent, event.agent_type, event.agent_id
            )
        return self._children[key]

    def _child_changed(self, event: AgentChanged) -> None:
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
        self._requests.append(self._open(self.span, "chat", model, attributes, SpanKind.CLIENT))

    def _tool_started(self, event: ToolStarted) -> None:
        attributes = {
            "gen_ai.tool.name": event.name,
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": "function",
            **self._content("gen_ai.tool.call.arguments", event.arguments),
        }
        if repeated := self._tools.get(event.call_id):
            _end(repeated)
        self._tools[event.call_id] = self._open(self.span, "execute_tool", event.name, attributes)

    def _open(
        self,
        parent: Span,
        operation: str,
        subject: str,
        attributes: dict[str, str],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        return self._tracer.start_span(
            f"{operation} {excerpt(subject, 128)}",
            trace.set_span_in_context(parent),
            kind,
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


def _usage(spent: Spent | None) -> dict[str, Any]:
    spent = spent or Spent()
    return _known(
        {
            "gen_ai.usage.input_tokens": spent.input_tokens,
            "gen_ai.usage.output_tokens": spent.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": spent.cache_read_tokens,
            "gen_ai.usage.cache_write.input_tokens": spent.cache_write_tokens,
            "retinue.cost": spent.cost,
        }
    )


def _totals(spent: Spent | None) -> dict[str, Any]:
    spent = spent or Spent()
    return _known({"retinue.tree.tokens": spent.total_tokens, "retinue.tree.cost": spent.cost})


def _known(figures: dict[str, Any]) -> dict[str, Any]:
    return {name: figure for name, figure in figures.items() if figure is not None}
