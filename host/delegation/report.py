"""What a parent is told of a child: events on its stream, records, and the words of the child's end."""

import os
from typing import Any, Literal

import msgspec

from retinue.delegation import wording
from retinue.protocol import AgentChanged, Deliverable, Origin, RunResult, Spent
from retinue.protocol import messages as m
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent, spent_beyond
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.core import RunCore
from retinue.runs.link import Link
from retinue.runs.parts import Order
from retinue.transcript.children import Delegated

State = Literal["queued", "starting", "working", "asking", "draining", "wedged", "done"]


class Spec(msgspec.Struct, frozen=True):
    """A child is started with this. `terms` are those of a host's agent.

    With `agent_id`, it is a new generation of an agent that has ended. With `earlier`, it is the very
    generation that a restart cut short.
    """

    tool: str
    agent_type: str
    prompt: str
    label: str | None = None
    background: bool = False
    terms: r.AgentEnrolled | None = None
    agent_id: str = ""
    generation: int = 1
    earlier: Delegated | None = None


class Reported(Link[RunCore]):
    """This is one generation of a child, as its parent knows it. A dialect may word its end differently."""

    order: Order | None = None  # if code has started it
    operation: str | None = None  # on its parent's bus
    session_path: str | None = None  # once it has a run
    outcome: str | None = None  # once it has ended

    def __init__(self, call_id: str, spec: Spec, answer_format: AnswerFormat | None) -> None:
        super().__init__(None, spec.agent_type, spec.label, call_id, answer_format)
        self.tool, self.prompt = spec.tool, spec.prompt
        self.background, self.earlier = spec.background, spec.earlier
        self.agent_id, self.generation = spec.agent_id, spec.generation

    # For dialects

    def remarks(self) -> list[str]:
        """Lists what the parent should know of the child's work, beside its answer."""
        return []

    def word_result(self, result: RunResult) -> str:
        return wording.result_text(self.agent_id, result)

    def word_turn(self, result: RunResult, text: str) -> tuple[str, str, str]:
        """Gives the head, body and tail of the turn that reports the child's end."""
        is_done = result.outcome == "completed"
        return wording.turn_head(self.agent_id, self.call_id, self.label or self.prompt, is_done), text, ""

    # Events

    def show(self, state: State, text: str | None = None, *, again: bool = False) -> None:
        if self.parent:
            news = AgentChanged(
                self.agent_id, self.agent_type, self.label, self.call_id, state, self.outcome, text
            )
            self.parent.publish(news, again or bool(self.earlier and self._was_shown(self.earlier, state)))

    def _was_shown(self, earlier: Delegated, state: State) -> bool:
        """Whether the parent's stream had this state of the child before a restart."""
        if state == "asking":
            return earlier.asked is not None and earlier.asked.answer is None and self.run is None
        return state == "queued" or (state == "starting" and not earlier.is_queued)

    # Records

    def _record_spawn(self, path: str) -> None:
        """Records the start. The path is relative if it can be, so that a tree's files can be moved."""
        own = path and self.parent and self.parent.transcript.path
        if own and path.startswith(f"{own}.d{os.sep}"):
            path = path.removeprefix(f"{os.path.dirname(own)}{os.sep}")
        self._record_start(r.SubagentSpawned, child_path=path)

    def _record_start(self, kind: type[r.SubagentAdmitted | r.SubagentSpawned], **more: Any) -> None:
        if self.parent:
            start = kind(
                agent_id=self.agent_id,
                generation=self.generation,
                call_id=self.call_id,
                agent_type=self.agent_type,
                label=self.label,
                prompt=self.prompt,
                background=self.background,
                **more,
            )
            self.parent.record(start)

    def _record_end(self, result: RunResult) -> tuple[m.Verdict, Deliverable | None]:
        """Gives the end as a call carries it, and as a turn on the bus."""
        outcome = "unknown" if result.reason in ("unstoppable", "worker-lost") else result.outcome
        self.outcome, spent = outcome, self.run.ledger.spent if self.run else None
        if self.earlier and self.parent:  # it may have ended before it took up what it had spent
            spent = add_spent(spent, spent_beyond(self.parent.transcript.spent_by(self.earlier), spent))
            result = msgspec.structs.replace(result, spent=spent)
        text = result.text if self.order else self.word_result(result)
        turn = self._turn(result, text) if self.operation and not self.order else None
        footer = text.removeprefix(wording.result_text(self.agent_id, result))
        if parent := self.parent:
            end = r.SubagentSettled(
                agent_id=self.agent_id,
                generation=self.generation,
                call_id=self.call_id,
                outcome=outcome,
                result=text,
                turn=turn,
                footer=len(footer),
                summary=self._summary(result) if self.order else None,
                spent=spent,
            )
            parent.record(end)
            if self.run and self.run.is_working:
                self.run.ledger.on_charge = self._record_late_spend
        return m.Verdict(text, outcome != "completed", self._origin(footer)), turn

    def _record_late_spend(self, spent: Spent) -> None:
        if self.parent:
            self.parent.record(
                r.SubagentSpent(agent_id=self.agent_id, generation=self.generation, spent=spent)
            )

    def _summary(self, result: RunResult) -> RunResult:
        detail = "\n\n".join(filter(None, (result.detail, *self.remarks())))
        return msgspec.structs.replace(result, text="", output=None, detail=detail or None)

    def _origin(self, footer: str = "") -> Origin:
        return Origin(
            kind="subagent",
            operation=self.operation,
            call_id=self.call_id,
            agent_id=self.agent_id,
            generation=self.generation,
            remarks=tuple(self.remarks()),
            footer=footer,
        )

    def _turn(self, result: RunResult, text: str) -> Deliverable:
        # The extras are for an application that drains the bus itself.
        extras = (
            ("operation", self.operation or ""),
            ("call-id", self.call_id),
            ("agent-id", self.agent_id),
            ("generation", str(self.generation)),
        )
        return Deliverable("subagent", *self.word_turn(result, text), extras, self._origin())
