"""`AgentTools`: the `agent` and `send_message` tools, which check and describe calls and start nothing."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from retinue.catalog import DEFAULT_AGENT, Agent, Catalog
from retinue.catalog.listing import ROOT_SIZE, list_agents
from retinue.catalog.models import ALIASES
from retinue.delegation.arguments import BadCall, Text, declare, read
from retinue.delegation.wording import BRIEF, LABEL, bad_value, unknown_tool
from retinue.hosting.agents import wording
from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.names import AGENT, SEND_MESSAGE
from retinue.protocol.text import describe
from retinue.runs.context import call_back, current_run, no_deadline
from retinue.runs.run import Run
from retinue.tools.base import together
from retinue.tools.wording import tool_failed


class AgentCall(msgspec.Struct, frozen=True, kw_only=True):
    """The checked arguments of an `agent` call."""

    description: Annotated[Text, Meta(description=LABEL)]
    prompt: Annotated[Text, Meta(description=BRIEF)]
    subagent_type: Annotated[str, Meta(description=f"An agent's name; by default {DEFAULT_AGENT}.")] = (
        DEFAULT_AGENT
    )
    model: Annotated[str | None, Meta(description="Overrides the agent's own.")] = None
    run_in_background: bool = False
    name: Annotated[str | None, Meta(description="A name to reach the agent by later.")] = None
    isolation: Annotated[Literal["worktree"] | None, Meta(extra_json_schema={"enum": ["worktree"]})] = None


class AgentMessage(msgspec.Struct, frozen=True, kw_only=True):
    """The checked arguments of a `send_message` call."""

    to: Annotated[Text, Meta(description="The agent's id, or the name that you gave it.")]
    message: Text
    summary: Annotated[str | None, Meta(description="A few words that name the message.")] = None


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
        self._catalog, self._on_spawn, self._on_send = catalog, on_spawn, on_send
        # It is not known which tools exist, so those that the files name stand for them.
        named = (tool for agent in catalog.agents for tool in (*(agent.tools or ()), *agent.disallowed))
        known = dict.fromkeys((*named, "read_file"))
        listing = list_agents(catalog.agents, known, ROOT_SIZE, lambda agent: [*filter(agent.allows, known)])
        tools = agent_tools(listing, ALIASES, can_send=bool(on_send), has_bus=notifies, can_isolate=True)
        # What the application's callbacks do is not known to be safe to repeat.
        self._tools = [replace(tool, safe_to_repeat=False) for tool in tools]

    async def tools_for_llm(self) -> list[ToolSpec]:
        return list(self._tools)

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        results: list[ToolResult] = []
        with no_deadline():
            for concurrent, neighbours in itertools.groupby(calls, lambda call: call.name == AGENT):
                if concurrent:
                    results += await together([self._execute(call) for call in neighbours])
                else:
                    results += [await self._execute(call) for call in neighbours]
        return results

    async def _execute(self, call: ToolCall) -> ToolResult:
        context = CallContext(call_id=call.id, run=current_run())
        try:
            if call.name == AGENT:
                text, is_error = await call_back(self._on_spawn, *self._read_agent_call(call), context)
            elif call.name == SEND_MESSAGE and self._on_send:
                text, is_error = await call_back(self._on_send, read_message(call), context)
            else:
                raise BadCall(unknown_tool(call.name))
        except BadCall as refusal:
            return ToolResult(call.id, str(refusal), True)
        except Exception as error:
            return ToolResult(call.id, tool_failed(call.name, describe(error)), True)
        return ToolResult(call.id, str(text), bool(is_error))

    def _read_agent_call(self, call: ToolCall) -> tuple[Agent, AgentCall]:
        given = read_agent_call(call, ALIASES)
        if (agent := self._catalog.find(given.subagent_type)) is None:
            known = ", ".join(each.name for each in self._catalog.agents)
            raise BadCall(wording.no_such_agent("subagent_type", given.subagent_type, known))
        return agent, given


def agent_tools(
    listing: str, models: Sequence[str], *, can_send: bool, has_bus: bool, can_isolate: bool
) -> list[ToolSpec]:
    changes = {"model": {"enum": list(models)} if models else None, "isolation": {} if can_isolate else None}
    starting = declare(AGENT, wording.agent_tool(listing, can_send, has_bus, can_isolate), AgentCall, changes)
    sending = declare(SEND_MESSAGE, wording.send_tool(has_bus), AgentMessage)
    return [starting, sending] if can_send else [starting]


def read_agent_call(call: ToolCall, models: Sequence[str]) -> AgentCall:
    given = read(call, AgentCall)
    if (model := _trimmed(given.model)) and model not in models:
        raise BadCall(bad_value(call.name, "model", {"enum": models}))
    kind = _trimmed(given.subagent_type) or DEFAULT_AGENT
    return replace(given, subagent_type=kind, model=model, name=_trimmed(given.name))


def read_message(call: ToolCall) -> AgentMessage:
    given = read(call, AgentMessage)
    return replace(given, to=given.to.strip(), summary=_trimmed(given.summary))


def _trimmed(text: str | None) -> str | None:
    return (text or "").strip() or None
