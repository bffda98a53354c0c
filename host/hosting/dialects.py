"""The two ways in which a host's agents delegate. Both start the same assignments, in the same pool."""

from typing import TYPE_CHECKING

import msgspec

from retinue.catalog import Agent
from retinue.delegation.arguments import Control
from retinue.delegation.child import Delegation
from retinue.delegation.task_tools import ControlTools, TaskTools
from retinue.hosting import wording
from retinue.hosting.agent_tools import AgentCall, AgentMessage, AgentTools, CallContext, Outcome
from retinue.hosting.assignment import Assignment
from retinue.protocol import QuestionOutcome
from retinue.protocol import messages as m
from retinue.protocol.records import AgentEnrolled, SubagentSettled
from retinue.runs.context import in_thread
from retinue.system.future import Future
from retinue.tools import Provider, ToolRegistry
from retinue.transcript.session import Session

if TYPE_CHECKING:
    from retinue.hosting.member import Member


class TaskDialect(TaskTools):
    def __init__(self, caller: "Member") -> None:
        tree = caller.tree
        super().__init__(tree.pool, wording.short_descriptions(tree.catalog), tree.pool.uses_bus, None)
        self._caller = caller

    def _delegation(
        self, call_id: str, name: str, prompt: str, label: str | None, background: bool
    ) -> Delegation:
        agent = self._caller.tree.catalog.find(name)
        assert agent is not None
        terms = AgentEnrolled(agent_id="", agent_type=name, label=label)
        return Assignment(self._caller, agent, terms, call_id, "task", prompt, background)


class AgentDialect:
    def __init__(self, caller: "Member") -> None:
        self._caller, self._tree = caller, caller.tree

    def provider(self, has_bus: bool) -> Provider:
        agent_tools = AgentTools(self._tree.catalog, self._spawn, self._send, notifies=has_bus)
        # In this order, so that a turn's answers are in before its `agent` calls can park.
        return ToolRegistry(ControlTools(self._tree.pool, has_bus), agent_tools)

    async def _spawn(self, agent: Agent, call: AgentCall, context: CallContext) -> Outcome:
        terms = AgentEnrolled(
            agent_id="",
            agent_type=agent.name,
            name=call.name,
            label=call.description,
            model=call.model,
            isolated=call.isolation is not None,
        )
        background = call.run_in_background or agent.background
        assignment = Assignment(self._caller, agent, terms, context.call_id, "agent", call.prompt, background)
        return await self._execute(assignment, context)

    async def _send(self, message: AgentMessage, context: CallContext) -> Outcome:
        live, session = self._caller.live, self._caller.session
        # Finished agents are looked up in the transcript, so that none of them is held in memory.
        terms = (
            live[message.to].terms
            if message.to in live
            else await in_thread(lambda: _find(session, message.to))
        )
        if terms is None:
            return wording.unknown_recipient(message.to), True
        agent_id, agent = terms.agent_id or message.to, self._tree.catalog.find(terms.agent_type)
        if agent is None:
            return wording.definition_gone(agent_id, terms.agent_type), True
        if agent.one_shot:
            return wording.one_shot(agent_id), True
        if outcome := self._prose_question(agent_id):
            respond = m.Respond(context.call_id, agent_id, "answer", message.message)
            answered = await self._execute(respond, context)
            if outcome.done() and outcome.get().action == "accept":
                return answered
        if current := live.get(agent_id):
            if current.tell(message.message):
                return wording.delivered(agent_id), False
            terms = current.terms
        terms = msgspec.structs.replace(
            terms, generation=terms.generation + 1, label=message.summary or terms.label
        )
        live[agent_id] = Assignment(
            self._caller, agent, terms, context.call_id, "send_message", message.message, True
        )
        return await self._execute(live[agent_id], context)

    def _prose_question(self, agent_id: str) -> Future[QuestionOutcome] | None:
        child = self._tree.pool.by_id.get(agent_id)
        question = child.scope.questions.of(agent_id) if child else None
        if child is None or question is None or question.schema is not None:
            return None
        return child.scope.questions.open[question.token].promise

    async def _execute(self, call: Delegation | Control, context: CallContext) -> Outcome:
        (result,) = await self._tree.pool.execute(context.run, [call])
        return result.content, result.is_error


def _find(session: Session, to: str) -> AgentEnrolled | None:
    """By id, or else the agent that was last given this name."""
    by_id: dict[str, AgentEnrolled] = {}
    for record in session.records():
        if record.type == AgentEnrolled.TYPE:
            terms = msgspec.convert(record.payload, AgentEnrolled)
            by_id[terms.agent_id] = terms
        elif record.type == SubagentSettled.TYPE:  # a generation that was never built has only this record
            settled = msgspec.convert(record.payload, SubagentSettled)
            if (known := by_id.get(settled.agent_id)) and known.generation < settled.generation:
                by_id[known.agent_id] = msgspec.structs.replace(known, generation=settled.generation)
    return by_id.get(to) or next((terms for terms in reversed(by_id.values()) if terms.name == to), None)
