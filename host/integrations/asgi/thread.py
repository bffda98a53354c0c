"""A conversation's events as an AG-UI thread.

Each id comes from the cursor of a stored event, so it is the same on every replica. The thread keeps the
messages that a client would have made of what it was told, and a snapshot is those.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

import ag_ui.core as ui

from retinue import protocol as p
from retinue.protocol.text import excerpt

LONGEST_RESULT = 20_000  # characters
_LARGEST_SNAPSHOT = 8_000_000  # characters, since the standard client refuses an event of 10 MiB
_NO_RESULT = "The run ended before this call gave a result."
Events = Iterator[ui.BaseEvent]


@dataclass(slots=True)
class _Agent:
    """What the thread has shown of one agent.

    `opening` announces a child for as long as it runs. `request` is the id of its latest message.
    """

    id: str | None = None
    opening: ui.SubagentStartedEvent | None = None
    request: str = ""
    is_writing: bool = False
    has_spoken: bool = False
    seq: int = 0
    missed_tokens: bool = False
    calls: dict[str, str] = field(default_factory=dict)
    below: list["_Agent"] = field(default_factory=list)
    end: p.RunEnded | None = None


class Thread:
    def __init__(self) -> None:
        self.cursor = 0
        self.prompts: set[str] = set()  # all that it has ever waited on
        self.messages: dict[str, ui.Message] = {}
        self.positions: dict[str, int] = {}  # of the user's messages by id, also those that were taken back
        self._root = _Agent()
        self._waiting: set[str | None] = set()
        self._children: dict[str, _Agent] = {}

    @property
    def end(self) -> p.RunEnded | None:
        """Gives the end of the last run, if that has ended."""
        return self._root.end

    @property
    def may_rest(self) -> bool:
        """Whether some agent has said that it waits."""
        return bool(self._waiting)

    def ids_of(self, agent_id: str | None, call_id: str) -> tuple[str | None, str | None]:
        """Gives the ids by which a client knows an agent and its open call."""
        agent = self._children.get(agent_id, _Agent()) if agent_id else self._root
        return agent.id, agent.calls.get(call_id)

    def replay(self, events: Iterable[p.AnyEvent]) -> list[ui.BaseEvent]:
        return [told for event in events for told in self._take(event)]

    def snapshot(self) -> ui.MessagesSnapshotEvent:
        """Gives the newest messages, as many as a client will take."""
        newest, size = [], 0
        for message in reversed(self.messages.values()):
            if (size := size + len(message.model_dump_json())) > _LARGEST_SNAPSHOT:
                break
            newest.append(message)
        return ui.MessagesSnapshotEvent(messages=newest[::-1])

    def join(self) -> list[ui.BaseEvent]:
        """Gives the events that bring a client up to date, whatever it has."""
        return [self.snapshot(), *(each.opening for each in self._children.values() if each.opening)]

    def leave(self, interrupts: Iterable[ui.Interrupt] = ()) -> Events:
        """Closes each open message and child, since AG-UI lets no run finish before that."""
        asked: dict[str | None, list[str]] = {}
        for interrupt in interrupts:
            asked.setdefault(interrupt.subagent_run_id, []).append(interrupt.id)
        for agent in [*reversed(self._children.values()), self._root]:
            yield from self._stop_writing(agent)
            if agent.opening and agent.id:
                outcome = ui.SubagentFinishedSuspendedOutcome(interrupt_ids=asked.get(agent.id, []))
                yield ui.SubagentFinishedEvent(subagent_run_id=agent.id, outcome=outcome)

    def hear(self, id: str, text: str, attachments: Iterable[str]) -> list[ui.BaseEvent]:
        """Tells of a user's message, unless it is known already."""
        if id in self.messages:
            return []
        content = "\n".join(filter(None, (text, *(f"[Attached: {name}]" for name in attachments))))
        self.messages[id] = ui.UserMessage(id=id, content=content)
        return [
            ui.TextMessageStartEvent(message_id=id, role="user"),
            ui.TextMessageContentEvent(message_id=id, delta=content),
            ui.TextMessageEndEvent(message_id=id),
        ]

    def _take(self, event: p.AnyEvent) -> Events:
        number, is_token, _ = str(event.cursor).partition(".")
        if int(number) < self.cursor + (0 if is_token else 1):
            return
        self.cursor, agent = int(number), self._root
        while True:
            agent.missed_tokens |= event.seq > agent.seq + 1
            agent.seq = event.seq
            if not isinstance(event, p.Subagent):
                break
            if event.agent_id not in self._children:
                yield self._begin(agent, event)
            agent, event = self._children[event.agent_id], event.inner
            if agent.opening is None:  # it would not stop, and its end has been told
                return
        yield from self._tell(agent, event, f"retinue-{number}")

    def _tell(self, agent: _Agent, event: p.AnyEvent, id: str) -> Events:
        if isinstance(event, p.StateChanged) and event.state == "waiting":
            self._waiting.add(agent.id)
        elif isinstance(event, p.StateChanged | p.ToolEnded | p.RunEnded):
            self._waiting.discard(agent.id)
        match event:
            case p.MessageRead() if agent is self._root:
                agent.end, self.positions[event.key or id] = None, event.position
                yield from self.hear(event.key or id, event.text, event.attachments)
            case p.TakenBack():
                agent.end = p.RunEnded("completed")
                kept = takewhile(lambda each: self.positions.get(each, -1) < event.position, self.messages)
                self.messages = {each: self.messages[each] for each in kept}
                yield self.snapshot()
            case p.RunStarted():
                agent.request, agent.end, agent.has_spoken = id, None, False
            case p.RequestStarted() | p.RequestEnded(error=str()):
                yield from self._take_back(agent)
                agent.request, agent.missed_tokens = id, False
            case p.Token() if not agent.missed_tokens:  # or else the whole text comes at the end
                yield from self._write(agent, event.text)
            case p.Replied():
                so_far = self._message(agent).content or ""
                yield from self._write(agent, event.text[len(so_far) :])
                yield from self._stop_writing(agent)
                agent.has_spoken = True
            case p.ToolStarted() if event.call_id not in agent.calls:
                yield from self._call(agent, event, id)
            case p.ToolEnded() if call := agent.calls.pop(event.call_id, None):
                yield self._result(agent, call, id, event.content, event.is_error)
            case p.StateChanged():
                self.prompts.update(event.awaiting)
            case p.AgentChanged():
                child = self._children.get(event.agent_id)
                if child and event.state in ("done", "wedged"):
                    yield from self._close(child, event.outcome)
                elif event.state in ("queued", "starting", "working") and not (child and child.opening):
                    yield self._begin(agent, event)
            case p.RunEnded() if event.reason != "suspended":
                yield from self._take_back(agent)
                agent.end = event
                if event.outcome == "completed" and not agent.has_spoken:  # its answer came without tokens
                    agent.request = id
                    yield from self._write(agent, event.text)
                    yield from self._stop_writing(agent)
                while agent is self._root and agent.below:
                    yield from self._close(agent.below.pop(), None)
                yield from self._close_calls(agent)

    def _message(self, agent: _Agent) -> ui.AssistantMessage:
        new = ui.AssistantMessage(id=agent.request, subagent_run_id=agent.id)
        message = self.messages.setdefault(agent.request, new)
        return message if isinstance(message, ui.AssistantMessage) else new

    def _write(self, agent: _Agent, text: str) -> Events:
        if text:
            message = self._message(agent)
            message.content = (message.content or "") + text
            if not agent.is_writing:
                agent.is_writing = True
                yield ui.TextMessageStartEvent(
                    message_id=message.id, role="assistant", subagent_run_id=agent.id
                )
            yield ui.TextMessageContentEvent(message_id=message.id, delta=text, subagent_run_id=agent.id)

    def _stop_writing(self, agent: _Agent) -> Events:
        if agent.is_writing:
            agent.is_writing = False
            yield ui.TextMessageEndEvent(message_id=agent.request, subagent_run_id=agent.id)

    def _take_back(self, agent: _Agent) -> Events:
        """Removes the tokens of a request that gave no reply. Only a snapshot can remove a message."""
        if agent.is_writing:
            yield from self._stop_writing(agent)
            del self.messages[agent.request]
            yield self.snapshot()

    def _call(self, agent: _Agent, event: p.ToolStarted, id: str) -> Events:
        message, agent.calls[event.call_id] = self._message(agent), (id := f"{id}-call")
        call = ui.ToolCall(id=id, function=ui.FunctionCall(name=event.name, arguments=event.arguments))
        message.tool_calls = message.tool_calls or []
        message.tool_calls.append(call)
        yield ui.ToolCallStartEvent(
            tool_call_id=id, tool_call_name=event.name, parent_message_id=message.id, subagent_run_id=agent.id
        )
        yield ui.ToolCallArgsEvent(tool_call_id=id, delta=event.arguments, subagent_run_id=agent.id)
        yield ui.ToolCallEndEvent(tool_call_id=id, subagent_run_id=agent.id)

    def _result(self, agent: _Agent, call: str, id: str, content: str, is_error: bool) -> ui.BaseEvent:
        result = self.messages[id] = ui.ToolMessage(
            id=id,
            tool_call_id=call,
            content=excerpt(content, LONGEST_RESULT),
            metadata={"isError": True} if is_error else None,
            subagent_run_id=agent.id,
        )
        return ui.ToolCallResultEvent(message_id=id, **result.model_dump(exclude={"id"}))

    def _close_calls(self, agent: _Agent) -> Events:
        """Ends the calls of a run that was stopped in its sleep, or a client would show them as running."""
        calls, agent.calls = agent.calls, {}
        for call in calls.values():
            yield self._result(agent, call, f"{call}-result", _NO_RESULT, is_error=True)

    def _begin(self, parent: _Agent, event: p.Subagent | p.AgentChanged) -> ui.SubagentStartedEvent:
        """Announces a child. One that is continued is a new subagent to a client."""
        opening = ui.SubagentStartedEvent(
            subagent_run_id=(id := f"{event.agent_id}@{self.cursor}"),
            name=event.agent_type,
            description=event.label,
            parent_subagent_run_id=parent.id if parent.opening else None,
            parent_tool_call_id=parent.calls.get(event.call_id),
        )
        self._children.pop(event.agent_id, None)
        child = self._children[event.agent_id] = _Agent(id, opening, request=f"retinue-{id}")
        parent.below.append(child)
        return opening

    def _close(self, child: _Agent, outcome: str | None) -> Events:
        if not (child.opening and child.id):
            return
        child.opening, end = None, child.end
        self._waiting.discard(child.id)
        for below in child.below:
            yield from self._close(below, None)
        yield from self._take_back(child)
        yield from self._close_calls(child)
        if (outcome := outcome or (end.outcome if end else "cancelled")) == "completed":
            yield ui.SubagentFinishedEvent(subagent_run_id=child.id, result=end.text if end else None)
        else:
            message = (end and end.detail) or f"its outcome is {outcome}"
            yield ui.SubagentErrorEvent(subagent_run_id=child.id, message=message, code=outcome)
