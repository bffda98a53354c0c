"""`AgentTools`: the `agent` and `send_message` tools, which check and describe calls and start nothing."""

import inspect
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from retinue.catalog import DEFAULT_AGENT, Agent, Catalog
from retinue.delegation.arguments import BadCall, optional_text, read_object, required_text
from retinue.delegation.wording import bad_value, unknown_tool
from retinue.hosting import wording
from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.text import describe
from retinue.runs.context import current_run, in_thread, no_deadline
from retinue.runs.run import Run
from retinue.tools.together import together

_AGENT_KEYS = ("description", "prompt", "subagent_type", "model", "run_in_background", "name", "isolation")


@dataclass(frozen=True, kw_only=True, slots=True)
class AgentCall:
    """The checked arguments of an `agent` call."""

    description: str
    prompt: str
    subagent_type: str = DEFAULT_AGENT
    model: str | None = None
    run_in_background: bool = False
    name: str | None = None
    isolation: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class AgentMessage:
    """The checked arguments of a `send_message` call."""

    to: str
    message: str
    summary: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class CallContext:
    call_id: str
    run: Run | None


Outcome = tuple[str, bool]
OnSpawn = Callable[[Agent, AgentCall, CallContext], Outcome | Awaitable[Outcome]]
OnSend = Callable[[AgentMessage, CallContext], Outcome | Awaitable[Outcome]]


class AgentTools:
    """The callbacks give `(text, is_error)`, and a sync one runs on a thread.

    Without `notifies`, the model is told that nothing arrives by itself and that it must wait.
    """

    def __init__(
        self, catalog: Catalog, on_spawn: OnSpawn, on_send: OnSend | None = None, *, notifies: bool = True
    ) -> None:
        self._catalog, self._on_spawn, self._on_send, self._notifies = catalog, on_spawn, on_send, notifies

    async def tools_for_llm(self) -> list[ToolSpec]:
        agent = wording.agent_tool(self._catalog, self._on_send is not None, self._notifies)
        return [agent, wording.send_tool(self._notifies)] if self._on_send else [agent]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        results: list[ToolResult] = []
        with no_deadline():
            for concurrent, neighbours in itertools.groupby(calls, lambda call: call.name == "agent"):
                if concurrent:
                    results += await together([self._execute(call) for call in neighbours])
                else:
                    results += [await self._execute(call) for call in neighbours]
        return results

    async def _execute(self, call: ToolCall) -> ToolResult:
        context = CallContext(call_id=call.id, run=current_run())
        try:
            if call.name == "agent":
                text, is_error = await _call(self._on_spawn, *self._read_agent_call(call), context)
            elif call.name == "send_message" and self._on_send:
                text, is_error = await _call(self._on_send, _read_message(call), context)
            else:
                raise BadCall(unknown_tool(call.name))
        except BadCall as refusal:
            return ToolResult(call.id, str(refusal), True)
        except Exception as error:
            return ToolResult(call.id, wording.callback_failed(call.name, describe(error)), True)
        return ToolResult(call.id, str(text), bool(is_error))

    def _read_agent_call(self, call: ToolCall) -> tuple[Agent, AgentCall]:
        arguments = read_object(call, _AGENT_KEYS)
        prompt = required_text(call, arguments, "prompt")
        description = required_text(call, arguments, "description")
        model, isolation = (
            optional_text(call, arguments, "model"),
            optional_text(call, arguments, "isolation"),
        )
        if model is not None and model not in wording.MODELS:
            raise BadCall(bad_value(call.name, "model", f"one of {', '.join(wording.MODELS)}"))
        if isolation not in (None, "worktree"):
            raise BadCall(bad_value(call.name, "isolation", '"worktree", or left out'))
        if not isinstance(background := arguments.get("run_in_background"), bool | None):
            raise BadCall(bad_value(call.name, "run_in_background", "true or false"))
        agent_type = optional_text(call, arguments, "subagent_type") or DEFAULT_AGENT
        if (agent := self._catalog.find(agent_type)) is None:
            raise BadCall(wording.unknown_type(agent_type, (known.name for known in self._catalog.agents)))
        name = optional_text(call, arguments, "name")
        return agent, AgentCall(
            description=description,
            prompt=prompt,
            subagent_type=agent_type,
            model=model,
            run_in_background=bool(background),
            name=name and name.strip(),
            isolation=isolation,
        )


def _read_message(call: ToolCall) -> AgentMessage:
    arguments = read_object(call, ("to", "message", "summary"))
    return AgentMessage(
        to=required_text(call, arguments, "to").strip(),
        message=required_text(call, arguments, "message"),
        summary=optional_text(call, arguments, "summary"),
    )


async def _call(callback: Callable[..., Any], *args: Any) -> Any:
    given = (
        callback(*args) if inspect.iscoroutinefunction(callback) else await in_thread(lambda: callback(*args))
    )
    return await given if inspect.isawaitable(given) else given
