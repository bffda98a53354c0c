"""`AgentTools`: the `agent` and `send_message` tools, which check and describe calls and start nothing."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from retinue.catalog import DEFAULT_AGENT, Agent, Catalog
from retinue.catalog.listing import ROOT_SIZE, list_agents
from retinue.catalog.models import ALIASES
from retinue.delegation.arguments import BadCall, Text, declare, read, unless_blank
from retinue.delegation.wording import BRIEF, LABEL, bad_value, unknown_tool
from retinue.hosting.agents import wording
from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.names import AGENT, SEND_MESSAGE
from retinue.protocol.text import describe
from retinue.runs.context import call_back, current_run, no_deadline
from retinue.runs.run import Run
from retinue.tools.base import together
from retinue.tools.wording import tool_failed


class _AgentArguments(msgspec.Struct):
    description: Annotated[Text, Meta(description=LABEL)]
    prompt: Annotated[Text, Meta(description=BRIEF)]
    subagent_type: Annotated[str, Meta(description=wording.SUBAGENT_TYPE)] = ""
    model: Annotated[str, Meta(description=wording.MODEL)] = ""
    run_in_background: bool = False
    name: Annotated[str, Meta(description=wording.NAME)] = ""
    isolation: Literal["worktree"] | msgspec.UnsetType = msgspec.UNSET


class _MessageArguments(msgspec.Struct):
    to: Annotated[Text, Meta(description=wording.RECIPIENT)]
    message: Text
    summary: Annotated[str, Meta(description=wording.SUMMARY)] = ""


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
        self._catalog, self._on_spawn, self._on_send = catalog, on_spawn, on_send
        # It is not known which tools exist, so those that the files name stand for them.
        named = (tool for agent in catalog.agents for tool in (*(agent.tools or ()), *agent.disallowed))
        known, can_send = dict.fromkeys((*named, "read_file")), on_send is not None
        listing = list_agents(catalog.agents, known, ROOT_SIZE, lambda agent: [*filter(agent.allows, known)])
        tools = [agent_tool(listing, ALIASES, can_send=can_send, has_bus=notifies, can_isolate=True)]
        tools += [send_tool(notifies)] if can_send else []
        # What the application's callbacks do is not known to be safe to repeat.
        self._tools = [msgspec.structs.replace(tool, safe_to_repeat=False) for tool in tools]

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


def agent_tool(
    listing: str, models: Sequence[str], *, can_send: bool, has_bus: bool, can_isolate: bool
) -> ToolSpec:
    changes = {"model": {"enum": list(models)} if models else None, "isolation": {} if can_isolate else None}
    return declare(
        AGENT, wording.agent_tool(listing, can_send, has_bus, can_isolate), _AgentArguments, changes
    )


def send_tool(has_bus: bool) -> ToolSpec:
    return declare(SEND_MESSAGE, wording.send_tool(has_bus), _MessageArguments)


def read_agent_call(call: ToolCall, models: Sequence[str]) -> AgentCall:
    given = read(call, _AgentArguments)
    if (model := unless_blank(given.model)) and model not in models:
        raise BadCall(bad_value(call.name, "model", {"enum": models}))
    return AgentCall(
        description=given.description,
        prompt=given.prompt,
        subagent_type=unless_blank(given.subagent_type) or DEFAULT_AGENT,
        model=model,
        run_in_background=given.run_in_background,
        name=given.name.strip() or None,
        isolation=given.isolation or None,
    )


def read_message(call: ToolCall) -> AgentMessage:
    given = read(call, _MessageArguments)
    return AgentMessage(to=given.to.strip(), message=given.message, summary=unless_blank(given.summary))
