"""A LangGraph graph as a child."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from retinue.integrations.extras import needs_extra
from retinue.integrations.foreign import Reporter, as_answer, as_text, priced, start_foreign
from retinue.protocol import Spent
from retinue.protocol.text import describe
from retinue.runs.budget import Budget
from retinue.runs.run import Run

with needs_extra("langgraph"):
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.messages import HumanMessage, ToolMessage, convert_to_messages
    from langchain_core.outputs import LLMResult
    from langchain_core.runnables import RunnableConfig
    from langchain_core.runnables.config import merge_configs
    from langgraph.pregel import Pregel

__all__ = ["start"]

_INNERMOST: ContextVar["_Reporting"] = ContextVar("retinue_langgraph")


def start(
    graph: Pregel[Any, Any, Any, Any],
    prompt: str,
    *,
    to_input: Callable[[str], Any] | None = None,
    to_answer: Callable[[Any], object] | None = None,
    config: RunnableConfig | None = None,
    budget: Budget | None = None,
    **options: Any,
) -> Run:
    """Start the graph as a run, for a `Child` or as a root. `options` go to `graph.ainvoke`.

    A graph whose state is not `messages` needs `to_input(prompt)` and `to_answer(final_state)`.
    """
    history: list[Any] = []

    async def send(reporter: Reporter, message: str) -> str:
        _INNERMOST.set(reporting := _Reporting(reporter))
        given = to_input(message) if to_input else {"messages": [*history, HumanMessage(message)]}
        state = await graph.ainvoke(given, merge_configs(config, {"callbacks": [reporting]}), **options)
        if isinstance(state, dict):
            if stops := state.get("__interrupt__"):
                raise RuntimeError(f"the graph stopped at an interrupt: {as_text(stops[0].value)}")
            history[:] = state.get("messages") or ()
        return as_answer((to_answer or _last_word)(state))

    return start_foreign(send, prompt, budget)


def _last_word(state: Any) -> object:
    if not isinstance(state, dict) or not state.get("messages"):
        raise ValueError("the graph's final state has no messages: pass to_input and to_answer")
    if (structured := state.get("structured_response")) is not None:
        return structured
    [last] = convert_to_messages(state["messages"][-1:])
    return "" if isinstance(last, HumanMessage) else str(last.text)


class _Reporting(BaseCallbackHandler):
    """Reports a graph's model requests and tool calls as its run's own."""

    raise_error = True  # so that a cap or a stop prevents the request
    run_inline = True

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._models: dict[UUID, tuple[str, str]] = {}
        self._calls: dict[UUID, str] = {}

    @property
    def ignore_llm(self) -> bool:
        """A graph that starts inside this one inherits its callbacks, but reports for itself."""
        return _INNERMOST.get(self) is not self

    ignore_chat_model = ignore_agent = ignore_llm

    def on_llm_start(self, serialized: dict[str, Any], prompts: Any, *, run_id: UUID, **more: Any) -> None:
        metadata = more.get("metadata") or {}
        provider, model = metadata.get("ls_provider") or "", metadata.get("ls_model_name") or ""
        self._reporter.request_started(f"{provider}:{model}".strip(":") or "model")
        self._models[run_id] = model, provider

    on_chat_model_start = on_llm_start  # type: ignore[assignment]

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **more: Any) -> None:
        reply = next((choice for choices in response.generations for choice in choices), None)
        usage = getattr(getattr(reply, "message", None), "usage_metadata", None) or {}
        cache = usage.get("input_token_details") or {}
        # langchain-anthropic counts cache writes by their lifetime, and then sets `cache_creation` to 0.
        brief, lasting = cache.get("ephemeral_5m_input_tokens"), cache.get("ephemeral_1h_input_tokens")
        spent = Spent(
            input_tokens=usage.get("input_tokens"),
            output_tokens=usage.get("output_tokens"),
            cache_read_tokens=cache.get("cache_read"),
            cache_write_tokens=(brief or 0) + (lasting or 0) or cache.get("cache_creation"),
        )
        if model := self._models.pop(run_id, None):
            spent = priced(spent, *model, cached_for_an_hour=lasting)
            self._reporter.request_ended(str(reply.text) if reply else "", spent)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        if self._models.pop(run_id, None):
            self._reporter.request_failed(describe(error) if isinstance(error, Exception) else "cancelled")

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **more: Any) -> None:
        call_id = self._calls[run_id] = more.get("tool_call_id") or str(run_id)
        self._reporter.tool_started(call_id, serialized.get("name", ""), as_text(more.get("inputs") or {}))

    def on_tool_end(self, output: Any, *, run_id: UUID, **more: Any) -> None:
        if isinstance(output, ToolMessage):
            self._reporter.tool_ended(self._calls.pop(run_id, ""), str(output.text), output.status == "error")
        else:
            self._reporter.tool_ended(self._calls.pop(run_id, ""), output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        self._reporter.tool_ended(self._calls.pop(run_id, ""), describe(error), is_error=True)
