"""One agent's records, folded into its node."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from retinue.display import text
from retinue.display.dialogue import Dialogue
from retinue.display.tree import DELEGATING_TOOLS, Exchange, Node, Span, Step
from retinue.protocol import Message, Spent, ToolCall
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent
from retinue.transcript.reading import payloads

Entries = list[tuple[r.Record, r.Payload | dict[str, Any]]]
# Only shown, so they are read as plain fields, any of which may be missing.
_MARKS = {
    "summary",
    "shrunk",
    "elided",
    "rewind",
    "prompt",
    "prompt-answered",
    "run-suspended",
    "run-resumed",
}
_BOOKKEEPING = {"tool-started", "inbox", "checkpoint", "numbered", "preamble"}
# A resume writes what the crashed run owed just before it opens its own run.
_RECOVERY_SECONDS = 1.0
_SHORTEST_REQUEST = 0.05  # a shorter gap before the end is the run closing its books
# A batch's results are stored together, so the first of them stands for the whole wait.
_BATCHED_WITH_WAITS = DELEGATING_TOOLS | {"task_answer", "task_stop"}


@dataclass(slots=True)
class Hearsay:
    """What a parent's transcript says of a child. It stands in for whatever the child's own cannot tell."""

    spawned: r.SubagentSpawned | None = None
    spans: dict[int, Span] = field(default_factory=dict)  # by generation, as is `spent`
    spent: dict[int, Spent | None] = field(default_factory=dict)
    outcome: str | None = None


def entries_in(records: list[r.Record]) -> Iterator[tuple[r.Record, r.Payload | dict[str, Any]]]:
    for record in records:
        if record.type in _MARKS:
            yield record, record.payload if isinstance(record.payload, dict) else {}
        elif record.type not in _BOOKKEEPING:
            yield from payloads([record])


class Reader:
    """Folds one transcript into its node."""

    def __init__(self, node: Node, live: bool) -> None:
        self._node, self._live = node, live
        self._dialogue = Dialogue(node.turns)
        self._prompts: dict[str, str] = {}  # the tool of each that the person has yet to answer
        self._children: dict[Node, Hearsay] = {}
        self._questions: dict[tuple[str, str], Exchange] = {}
        self._calls: dict[str, ToolCall] = {}
        self._since = 0.0  # when the step that is under way began
        self._last_role = ""

    def read(self, entries: Entries) -> dict[Node, Hearsay]:
        node = self._node
        node.state = "done"
        for (record, payload), at in zip(entries, _times(entries), strict=True):
            if isinstance(payload, r.RunOpened):
                self._open(record.ts)
                self._dialogue.open_turn(record.ts)
                self._prompts.clear()
            elif isinstance(payload, dict):
                self._mark(record.type, payload, at)
            else:
                self._take(payload, at)
        if node.spans and node.spans[-1].crashed and self._live:
            node.spans[-1].end, node.spans[-1].crashed = None, False
            node.state, node.outcome = "working", None
            call = next(iter(self._calls.values()), None)
            if self._prompts:
                node.state, node.activity = "waiting", f"for you: {next(iter(self._prompts.values()))}"
            elif call is None and self._last_role != "assistant":
                node.activity = "thinking"
            elif call is None or call.name in _BATCHED_WITH_WAITS:
                node.state, node.activity = "waiting", "for its agents"
            else:
                node.activity = text.call_summary(call.name, call.arguments)
        return self._children

    def _open(self, at: float) -> None:
        """A run counts as crashed until its end is read."""
        node = self._node
        node.spans.append(Span(at, at, crashed=True))
        node.outcome, node.activity, self._since = "unknown", "", at

    def _alive_at(self, at: float) -> None:
        if (spans := self._node.spans) and spans[-1].crashed:
            spans[-1].end = max(at, spans[-1].start)

    def _mark(self, kind: str, fields: dict[str, Any], at: float) -> None:
        node = self._node
        self._dialogue.add_mark(kind, fields, at)
        match kind:
            case "run-resumed":
                self._open(at)
            case "run-suspended" if node.spans:
                self._alive_at(at)
                node.spans[-1].crashed, node.outcome = False, "suspended"
            case "summary":
                self._alive_at(at)
                with contextlib.suppress(msgspec.ValidationError):
                    node.spent = add_spent(node.spent, msgspec.convert(fields.get("spent"), Spent))
            case "prompt":
                self._alive_at(at)
                self._prompts[str(fields.get("id"))] = str(fields.get("tool", ""))
            case "prompt-answered":  # perhaps in a later process, so it does not show that the run was alive
                self._prompts.pop(str(fields.get("id")), None)

    def _take(self, payload: r.Payload, at: float) -> None:
        node = self._node
        self._alive_at(at)
        match payload:
            case r.RunClosed() if node.spans:
                node.spans[-1].crashed = False
                node.outcome = "suspended" if payload.reason == "suspended" else payload.outcome
                self._dialogue.close_turn(payload, at)
                node.activity = (payload.detail or payload.reason or "") if node.outcome == "failed" else ""
                if self._last_role in ("user", "tool") and at - self._since > _SHORTEST_REQUEST:
                    node.steps.append(Step("model", self._since, at, "model request, with no reply"))
            case r.MessageAdded():
                node.spent = add_spent(node.spent, payload.spent)
                self._message(payload.message, at)
                self._dialogue.add_message(payload.message, at)
            case r.SpendAdded():
                node.spent = add_spent(node.spent, payload.spent)
            case r.SubagentAdmitted() | r.SubagentSpawned():
                child, said = self._child(payload.agent_id)
                child.label = child.label or payload.label or ""
                said.spans.setdefault(payload.generation, Span(at))
                said.outcome = None
                if isinstance(payload, r.SubagentSpawned):
                    child.prompts.append(payload.prompt)
                    said.spawned = payload
            case r.AgentEnrolled() if payload.worktree:
                self._child(payload.agent_id)[0].worktree = payload.worktree
            case r.SubagentReport() | r.SubagentSettled():
                self._settle(payload, at)
            case r.SubagentSpent():
                said = self._child(payload.agent_id)[1]
                said.spent[payload.generation] = add_spent(said.spent.get(payload.generation), payload.spent)
            case r.SubagentQuestion():
                asked = self._questions[payload.agent_id, payload.token] = Exchange(at, payload.message)
                self._child(payload.agent_id)[0].exchanges.append(asked)
            case r.SubagentAnswered() if (payload.agent_id, payload.token) in self._questions:
                asked = self._questions.pop((payload.agent_id, payload.token))
                asked.answered_at, asked.action = at, payload.action
                asked.answer = _prose(payload.content) if payload.content else payload.reason or ""

    def _child(self, agent_id: str) -> tuple[Node, Hearsay]:
        child = self._node.child(agent_id)
        return child, self._children.setdefault(child, Hearsay())

    def _settle(self, end: r.SubagentReport | r.SubagentSettled, at: float) -> None:
        child, said = self._child(end.agent_id)
        span = said.spans.setdefault(end.generation, Span(at))
        if span.end is None:  # the report comes first, and has the whole text
            child.result = end.text if isinstance(end, r.SubagentReport) else end.result
            span.end = max(at, span.start)
        said.outcome, said.spent[end.generation] = end.outcome, end.spent

    def _message(self, message: Message, at: float) -> None:
        node, step = self._node, None
        if message.role == "assistant":
            self._calls = {call.id: call for call in message.tool_calls}
            node.result = message.content if message.content.strip() else node.result
            step = Step("model", self._since, at, "model request")
        elif call := self._calls.pop(message.tool_call_id or "", None):
            if call.name == "ask_parent":
                step = Step("wait", self._since, at, "waiting for its parent")
            elif call.name in _BATCHED_WITH_WAITS:
                step = Step("wait", self._since, at, "waiting for its agents")
            else:
                step = Step("tool", self._since, at, text.call_summary(call.name, call.arguments))
        elif message.origin:
            step = Step("wait", self._since, at, "waiting for its agents")
        elif message.role == "user" and node.parent is None:
            node.prompts.append(message.content)
            node.label = node.label or message.content
        if step and node.spans and node.spans[-1].crashed and at > step.start:
            last = node.steps[-1] if node.steps else None
            if last and (last.kind, last.what, last.end) == ("wait", step.what, step.start):
                last.end = at
            else:
                node.steps.append(step)
        self._since, self._last_role = at, message.role


def _times(entries: Entries) -> list[float]:
    """When each thing happened. What a resume wrote for a crashed run is dated back to the crash."""
    times = [record.ts for record, _ in entries]
    for index, (opened, payload) in enumerate(entries):
        if isinstance(payload, r.RunOpened):
            first = index
            while first > 1 and _is_recovery(*entries[first - 1], opened.ts):
                first -= 1
            if first < index:
                times[first:index] = [times[first - 1]] * (index - first)
    return times


def _is_recovery(record: r.Record, payload: object, resumed_at: float) -> bool:
    if isinstance(payload, r.MessageAdded):
        owed = payload.message.role == "tool" or payload.message.origin is not None
    else:
        owed = isinstance(payload, r.SubagentReport | r.SubagentSettled)
    return owed and record.ts > resumed_at - _RECOVERY_SECONDS


def _prose(content: str) -> str:
    """The words of a prose answer. Fields, and an excerpt that is no longer JSON, stay as they are."""
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        return content
    return str(fields["answer"]) if isinstance(fields, dict) and list(fields) == ["answer"] else content
