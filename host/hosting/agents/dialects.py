"""The two ways in which a host's agents delegate. Both start the same assignments, in the same pool."""

import itertools
import json
from collections.abc import Sequence

from msgspec.structs import replace

from retinue.actors.wording import answered
from retinue.catalog.listing import CHILD_SIZE, ROOT_SIZE, find_agents, list_agents
from retinue.delegation.arguments import BadCall
from retinue.delegation.report import Spec
from retinue.delegation.task_tools import (
    PoolTools,
    Step,
    as_result,
    child_of,
    control_tools,
    is_paused,
    task_tools,
)
from retinue.delegation.wording import not_yet_resumed
from retinue.hosting.agents import wording
from retinue.hosting.agents.assignment import Assignment
from retinue.hosting.agents.node import AgentNode
from retinue.hosting.agents.offer import Offer, make_offer
from retinue.hosting.agents.roster import FORK
from retinue.hosting.agents.tools import AgentMessage, agent_tools, read_agent_call, read_message
from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol import messages as m
from retinue.protocol.names import AGENT, SEND_MESSAGE, TASK, TASK_ANSWER, TASK_STOP, TASK_WAIT, TYPE_KEYS
from retinue.protocol.records import AgentEnrolled, SubagentTold
from retinue.protocol.text import one_line
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.context import no_deadline
from retinue.runs.core import RunCore, current_core
from retinue.tools.wording import denied_by_rule
from retinue.transcript.children import Delegated

_NAMES = {
    "task": (TASK, TASK_ANSWER, TASK_WAIT),
    "agent": (TASK_ANSWER, TASK_WAIT, TASK_STOP, AGENT, SEND_MESSAGE),
}
_DECLARATIONS_KEPT = 64


class Dialect(PoolTools):
    """An agent's tools for delegating. An `external` parent, such as an MCP client, has no loop or bus."""

    def __init__(self, caller: AgentNode, *, external: bool = False) -> None:
        self._caller, self._setup = caller, caller.tree.setup
        self._dialect = "agent" if external else self._setup.dialect
        self._has_bus = self._setup.uses_bus and not external
        self._offer: Offer | None = None
        self.starting_tool = TASK if self._dialect == "task" else AGENT
        super().__init__(caller.tree.pool, _NAMES[self._dialect])

    # What the model is told

    async def declarations(self) -> Sequence[ToolSpec]:
        caller, setup = self._caller, self._setup
        self._offer = offer = await make_offer(caller, _NAMES[self._dialect], self._offer)
        models = setup.models.choices(caller.backends)
        key = (self._dialect, self._has_bus, offer, models, caller.shown_depth > 0)
        if key not in setup.declared:
            if len(setup.declared) >= _DECLARATIONS_KEPT:
                setup.declared.clear()
            setup.declared[key] = self._declare(offer, models)
        return setup.declared[key]

    def _declare(self, offer: Offer, models: Sequence[str]) -> Sequence[ToolSpec]:
        setup, size = self._setup, CHILD_SIZE if self._caller.shown_depth else ROOT_SIZE
        tools = {name: offer.tools_of(role, setup.settings) for name, role in setup.roster.roles.items()}
        listing = list_agents(setup.roster.agents, offer.usual, size, lambda agent: tools[agent.name])
        if self._dialect == "task":
            names = list(tools)
            return task_tools(names if sum(map(len, names)) <= size else None, listing, self._has_bus)
        own = agent_tools(
            listing, models, can_send=True, has_bus=self._has_bus, can_isolate=bool(setup.project)
        )
        return (*control_tools(self._has_bus), *own)

    # Starting

    def build(self, key: str, spec: Spec) -> Assignment:
        setup, caller, name = self._setup, self._caller, spec.agent_type
        # A new child needs the very name that the rules have judged.
        if (role := setup.roster.find(name) if spec.earlier else setup.roster.roles.get(name)) is None:
            nearest = find_agents(setup.roster.agents, name)
            raise BadCall(wording.no_such_agent(TYPE_KEYS[self.starting_tool], name, nearest))
        if caller.is_fork and (role is FORK or caller.depth >= setup.max_depth):
            raise BadCall(wording.FORK_MAY_NOT)
        assignment = Assignment(caller, role, key, spec)
        if role.agent.file and self._offer and (role.agent.tools is not None or self._offer.usual):
            assignment.has_no_tools = not self._offer.tools_of(role, setup.settings)
        return assignment

    def read(self, call: ToolCall, run: RunCore | None) -> Spec | m.Control:
        if call.name != AGENT:
            return super().read(call, run)
        given = read_agent_call(call, self._setup.models.aliases)
        terms = AgentEnrolled(
            agent_id="",
            agent_type=given.subagent_type,
            name=given.name,
            label=given.description,
            model=given.model,
            isolated=given.isolation is not None,
        )
        role = self._setup.roster.find(given.subagent_type)
        background = given.run_in_background or bool(role and role.agent.background)
        return Spec(AGENT, given.subagent_type, given.prompt, given.description, background, terms)

    # After a restart

    def knows(self, child: Delegated) -> bool:
        return bool(child.terms and child.order and self._setup.roster.find(child.terms.agent_type))

    def can_resume(self, child: Delegated) -> bool:
        return bool(child.order and child.order.prompt)

    def answer_format(self, child: Delegated) -> AnswerFormat | None:
        role = self._setup.roster.roles.get(child.terms.agent_type) if child.terms else None
        return role.answer_format if role else None

    def footer(self, child: Delegated) -> str:
        role = self._setup.roster.find(child.terms.agent_type) if child.terms else None
        can_go_on = self._dialect == "agent" and role and not role.agent.one_shot
        return f"\n\n{wording.agent_line(child.agent_id)}" if can_go_on else ""

    # Messages

    async def execute_tool_calls(
        self, calls: Sequence[ToolCall], run: RunCore | None = None
    ) -> list[ToolResult]:
        """Runs each message by itself, in its turn among the other calls."""
        results: list[ToolResult] = []
        for is_message, neighbours in itertools.groupby(calls, lambda call: call.name == SEND_MESSAGE):
            if is_message:
                results += [await self._send_safely(call, run or current_core()) for call in neighbours]
            else:
                results += await super().execute_tool_calls(list(neighbours), run)
        return results

    async def _send_safely(self, call: ToolCall, run: RunCore | None) -> ToolResult:
        try:
            with no_deadline():
                return await self._send(read_message(call), call.id, run)
        except BadCall as refusal:
            return ToolResult(call.id, str(refusal), True)

    async def _send(self, message: AgentMessage, call_id: str, run: RunCore | None) -> ToolResult:
        caller = self._caller
        child = await caller.transcript.find_child(message.to)
        if child is None or child.terms is None:
            raise BadCall(wording.UNKNOWN_RECIPIENT.format(one_line(message.to, 80)))
        agent_id, role = child.agent_id, self._setup.roster.find(child.terms.agent_type)
        if role is None:
            raise BadCall(wording.TYPE_GONE.format(agent_id, child.terms.agent_type))
        if role.agent.one_shot:
            raise BadCall(wording.ONE_SHOT.format(agent_id))
        if (known := caller.transcript.history.open_call(call_id)) and known.done:  # before a restart
            if child.asked and child.asked.answer and child.asked.answer.call_id == call_id:
                return as_result(run, call_id, answered(agent_id, False, self._has_bus))
            return ToolResult(call_id, wording.DELIVERED.format(agent_id))
        if run and is_paused(run, child):
            raise BadCall(not_yet_resumed(agent_id))
        spec = Spec(SEND_MESSAGE, role.name, message.message, background=True, agent_id=agent_id)
        if child_of(run, call_id):  # it had continued the agent before a restart
            return await self._execute(self.start(run, call_id, spec), run)
        if result := await self._answer_in_prose(agent_id, message.message, call_id, run):
            return result
        transcript = caller.transcript.child(agent_id)
        if transcript.writer and not transcript.loaded:
            await transcript.writer.read(lambda: transcript.load(if_there=True))
        if not transcript.loaded:
            raise BadCall(wording.NO_HISTORY.format(agent_id))
        current: Assignment | None = caller.live.get(agent_id)
        if current and current.tell(message.message):
            if run:
                run.record(SubagentTold(agent_id=agent_id, call_id=call_id))
            return ToolResult(call_id, wording.DELIVERED.format(agent_id))
        as_a_start = ToolCall(call_id, AGENT, json.dumps({"subagent_type": role.name}))
        if caller.rules.judge(as_a_start).verdict == "deny":
            raise BadCall(denied_by_rule(f"the agent type {role.name}"))
        child = caller.transcript.history.children.get(agent_id) or child
        generation = 1 + max(child.generation, current.generation if current else 0)
        last = current.terms if current else child.terms
        assert last is not None
        terms = replace(last, label=message.summary or last.label)
        spec = replace(spec, label=terms.label, terms=terms, generation=generation)
        caller.live[agent_id] = self.start(run, call_id, spec)
        return await self._execute(caller.live[agent_id], run)

    async def _answer_in_prose(
        self, agent_id: str, text: str, call_id: str, run: RunCore | None
    ) -> ToolResult | None:
        """Answers the agent's question with the text. Gives None if it has none that prose can answer."""
        child = self.pool.by_id.get(agent_id)
        if child is None or (asked := child.asked) is None or asked.question.schema is not None:
            return None
        result = await self._execute(m.Answer(call_id, agent_id, "answer", text), run)
        return result if asked.promise.done() and asked.promise.get().action == "accept" else None

    async def _execute(self, step: Step, run: RunCore | None) -> ToolResult:
        (result,) = await self.execute(run, [step])
        return result
