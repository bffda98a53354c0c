"""A run's events, on their way to its subscribers and straight up to its ancestors'."""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from retinue.protocol import AnyEvent, RunStarted, Subagent
from retinue.runs.link import Link
from retinue.runs.subscription import Feed

BACKLOG = 1024
STARTED = RunStarted()


class Stream:
    __slots__ = ("backlog", "feeds", "last", "link", "on_event", "parent", "run_id", "seq")

    def __init__(self, run_id: str, keep_backlog: bool) -> None:
        self.run_id = run_id
        self.seq = 0
        self.feeds: tuple[Feed, ...] = ()
        # For whoever subscribes late. A child has none: its events are on its parent's stream.
        self.backlog: deque[AnyEvent] | None = deque(maxlen=BACKLOG) if keep_backlog else None
        self.last: AnyEvent | None = None  # the terminal event
        self.parent: Stream | None = None
        self.link: Link | None = None
        self.on_event: Callable[[], None] | None = None

    def publish(self, event: AnyEvent) -> AnyEvent:
        if not self.seq and event is not STARTED:
            self.publish(STARTED)
        self.seq += 1
        first = event = replace(event, run_id=self.run_id, seq=self.seq)
        stream = self
        while True:
            if stream.backlog is not None:
                stream.backlog.append(event)
            for feed in stream.feeds:
                if feed.cancelled:
                    stream.feeds = tuple(other for other in stream.feeds if other is not feed)
                else:
                    feed.offer(event)
            if stream.on_event:
                stream.on_event()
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

    def close(self, terminal: AnyEvent) -> None:
        self.last = self.publish(terminal)
        self.feeds = ()

    def attach(self, parent: "Stream", link: Link) -> None:
        self.parent, self.link = parent, link
        if self.backlog and parent.last is None:
            for event in self.backlog:
                parent.publish(Subagent(link.agent_id, link.agent_type, link.label, link.call_id, event))

    def add(self, feed: Feed) -> None:
        for event in self.backlog or ([self.last] if self.last else []):
            feed.offer(event)
        if self.last is None:
            self.feeds += (feed,)
