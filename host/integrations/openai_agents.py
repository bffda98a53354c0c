"""An agent of the OpenAI Agents SDK as a child."""

from typing import Any

from retinue.integrations.extras import needs_extra
from retinue.integrations.foreign import Reporter, as_answer, awaits_approval, priced, start_foreign
from retinue.protocol import Spent
from retinue.runs.budget import Budget
from retinue.runs.run import Run

with needs_extra("openai-agents"):
    from agents import Agent, ItemHelpers, ModelResponse, RunContextWrapper, RunHooks, Runner, Tool, Usage
    from agents.models import get_default_model
    from agents.tool import default_tool_error_function, default_tool_timeout_error_message
    from agents.tracing import get_current_span

__all__ = ["start"]

_Context = RunContextWrapper[Any]


def start(agent: Agent[Any], prompt: str, *, budget: Budget | None = None, **options: Any) -> Run:
    """Start the agent as a run, for a `Child` or as a root. `options` go to `Runner.run`."""
    if "hooks" in options:
        raise TypeError("the run's hooks are taken: set yours on the agent, as Agent(hooks=...)")
    config = options.get("run_config")
    model = config.get("model") if isinstance(config, dict) else getattr(config, "model", None)
    keeps_history = any(options.get(key) for key in ("session", "conversation_id"))
    history: list[Any] = []

    async def send(reporter: Reporter, message: str) -> str:
        nonlocal history, agent
        items: list[Any] = [*history, {"role": "user", "content": message}]
        result = await Runner.run(agent, items, hooks=_Reporting(reporter, model), **options)
        usage = result.context_wrapper.usage
        reporter.catch_up(usage, _spent(usage))
        if result.interruptions:
            raise awaits_approval(call.name or "a tool" for call in result.interruptions)
        history, agent = [] if keeps_history else result.to_input_list(), result.last_agent
        return as_answer(result.final_output)

    return start_foreign(send, prompt, budget)


class _Reporting(RunHooks[Any]):
    def __init__(self, reporter: Reporter, model: object) -> None:
        self._reporter, self._model = reporter, model

    async def on_llm_start(self, context: _Context, agent: Agent[Any], *_: object) -> None:
        self._reporter.catch_up(context.usage, _spent(context.usage))
        self._reporter.request_started(self._model_name(agent))

    async def on_llm_end(self, context: _Context, agent: Agent[Any], response: ModelResponse) -> None:
        text = "".join(ItemHelpers.extract_text(item) or "" for item in response.output)
        self._reporter.request_ended(text, priced(_spent(response.usage), self._model_name(agent), "openai"))

    async def on_tool_start(self, context: _Context, agent: Agent[Any], tool: Tool) -> None:
        call_id = getattr(context, "tool_call_id", tool.name)  # only function tools have the two
        self._reporter.tool_started(call_id, tool.name, getattr(context, "tool_arguments", "{}"))

    async def on_tool_end(self, context: _Context, agent: Agent[Any], tool: Tool, result: object) -> None:
        call_id = getattr(context, "tool_call_id", tool.name)
        self._reporter.tool_ended(call_id, result, _failed(context, tool, result))

    def _model_name(self, agent: Agent[Any]) -> str:
        model = self._model or agent.model or get_default_model()
        return model if isinstance(model, str) else str(getattr(model, "model", type(model).__name__))


def _failed(context: _Context, tool: Tool, result: object) -> bool:
    """Whether a tool raised. The SDK makes a result of that, so only its wording and its span tell."""
    if (span := get_current_span()) and span.span_data.type == "function" and span.error:
        return True
    wordings = [default_tool_error_function(context, Exception())]
    if seconds := getattr(tool, "timeout_seconds", None):
        wordings.append(default_tool_timeout_error_message(tool_name=tool.name, timeout_seconds=seconds))
    return isinstance(result, str) and result in wordings


def _spent(usage: Usage) -> Spent:
    return Spent(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.input_tokens_details.cached_tokens or None,
        cache_write_tokens=usage.input_tokens_details.cache_write_tokens or None,
    )
