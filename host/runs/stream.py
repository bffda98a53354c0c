"""A run's events, on their way to its listeners and straight up to its ancestors'."""

from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from retinue.protocol import AnyEvent, RunStarted, Subagent
from retinue.runs.link import Link

BACKLOG = 1024
STARTED = RunStarted()

Listener = Callable[[AnyEvent], object]


class Stream:
    """Numbers a run's events, on the run's loop. A listener is called as each is made, and must not block."""

    __slots__ = ("backlog", "last", "link", "listeners", "parent", "recorder", "run_id", "seq")

    def __init__(self, run_id: str, keep_backlog: bool) -> None:
        self.run_id, self.seq = run_id, 0
        self.listeners: tuple[Listener, ...] = ()
        self.recorder: Listener | None = None  # it is not given what was told before a restart
        # For whoever subscribes late. A child has none: its events are on its parent's stream.
        self.backlog: deque[AnyEvent] | None = deque(maxlen=BACKLOG) if keep_backlog else None
        self.last: AnyEvent | None = None  # the terminal event
        self.parent: Stream | None = None
        self.link: Link[Any] | None = None

    def begin(self, again: bool = False) -> None:
        if not self.seq:
            self.publish(STARTED, again)

    def publish(self, event: AnyEvent, again: bool = False) -> AnyEvent:
        if not self.seq and event is not STARTED:
            self.publish(STARTED)
        self.seq += 1
        first = event = replace(event, run_id=self.run_id, seq=self.seq)
        stream = self
        while True:
            if stream.backlog is not None:
                stream.backlog.append(event)
            for listener in stream.listeners:
                listener(event)
            if stream.recorder and not again:
                stream.recorder(event)
            link, parent = stream.link, stream.parent
            if link is None or parent is None or parent.last is not None:
                return first
            parent.seq += 1
            event = Subagent(
                link.agent_id,
                link.agent_type,
                link.label,
                link.call_id,
                event,
                run_id=parent.run_id,
                seq=parent.seq,
            )
            stream = parent

    def close(self, terminal: AnyEvent, again: bool = False) -> None:
        self.last = self.publish(terminal, again)
        self.listeners, self.recorder = (), None

    def attach(self, parent: "Stream", link: Link[Any]) -> None:
        self.parent, self.link = parent, link
        if self.backlog and parent.last is None:
            for event in self.backlog:
                parent.publish(Subagent(link.agent_id, link.agent_type, link.label, link.call_id, event))

    def listen(self, listener: Listener, *, from_start: bool = True) -> None:
        if from_start:
            for event in tuple(self.backlog or ([self.last] if self.last else [])):
                listener(event)
        if self.last is None:
            self.listeners += (listener,)

    def unlisten(self, listener: Listener) -> None:
        self.listeners = tuple(other for other in self.listeners if other != listener)
