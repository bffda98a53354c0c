"""Storing a conversation's events, so that a reader can come back for what it missed."""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from retinue.protocol import AnyEvent, MessageRead, Replied, RequestEnded, RunEnded, Subagent, Token
from retinue.protocol import records as r
from retinue.runs.cancel_scope import SUSPENDED
from retinue.runs.core import RunCore
from retinue.transcript.transcript import Transcript

# An event with the number of those that were stored before it.
Placed = tuple[int, AnyEvent]
KEYED = "key:"  # begins the id of a message that was sent with a key


class Recorder:
    """Stores each event, and only then gives it to `tell`, so that no crash can reuse its cursor.

    Tokens are not stored. They are told if `is_read()`, and a `Replied` stands for them.
    """

    def __init__(
        self, transcript: Transcript, tell: Callable[[list[Placed]], None], is_read: Callable[[], bool]
    ) -> None:
        assert transcript.writer is not None
        self._transcript, self._writer = transcript, transcript.writer
        self._tell, self._is_read = tell, is_read
        self._writer.on_stored = self.release
        self._unstored: deque[tuple[int, Placed]] = deque()  # with how many lines must be stored first
        self._tokens: dict[str, list[str]] = {}  # by run
        self._token_count = itertools.count(1)

    def follow(self, run: RunCore) -> None:
        def take(event: AnyEvent) -> None:
            # What a suspend cuts short goes on later, so its ending is no news.
            if not (run.over or run.cancel_scope.suspension):
                self._take(event)

        def end(terminal: RunEnded) -> None:
            self._tokens.clear()
            suspension = run.cancel_scope.suspension
            if not run.repeats_result and (suspension is None or suspension.reason == SUSPENDED):
                self.store(terminal)

        run.stream.recorder, run.on_ending = take, end

    def note_read(self, run: RunCore, read: r.MessageAdded) -> None:
        key = read.posted.removeprefix(KEYED) if read.posted and read.posted.startswith(KEYED) else None
        if read.posted and not self._transcript.path:
            self._writer.put_blob(place_of_message(read.posted), b"%d" % self._writer.last_event)
        names = tuple(each.name or each.media_type for each in read.message.attachments)
        event = MessageRead(
            read.message.content, read.posted, key, names, self._transcript.history.length - 1
        )
        is_of_no_run = read.was_cancelled and not run.cancel_scope.stopped  # a later one only passes over it
        self.store(event if is_of_no_run else replace(event, run_id=run.stream.run_id, seq=run.stream.seq))

    def _take(self, event: AnyEvent) -> None:
        inner = innermost(event)
        if type(inner) is Token:
            self._tokens.setdefault(inner.run_id, []).append(inner.text)
            if self._is_read():
                before = self._writer.last_event
                self._unstored.append(
                    (0, (before, replace(event, cursor=f"{before}.{next(self._token_count)}")))
                )
                self.release(self._writer.stored)
            return
        if (
            type(inner) is RequestEnded
            and (tokens := self._tokens.pop(inner.run_id, None))
            and not inner.error
        ):
            self.store(_in_place_of(event, Replied("".join(tokens), run_id=inner.run_id, seq=inner.seq)))
        self.store(event)

    def store(self, event: AnyEvent) -> None:
        if self._transcript.loaded:
            try:
                number = self._writer.add_event(event)
            except TypeError:  # an application's own event may not be JSON
                return
            self._unstored.append((self._writer.added, (number - 1, event)))

    def release(self, stored: int) -> None:
        ready = []
        while self._unstored and self._unstored[0][0] <= stored:
            ready.append(self._unstored.popleft()[1])
        if ready and self._is_read():
            self._tell(ready)


def place_of_message(id: str) -> str:
    """Names the blob that says after which event a message was read, for followers on other hosts."""
    return f"read-{hashlib.sha256(id.encode()).hexdigest()[:24]}.txt"


def innermost(event: AnyEvent) -> AnyEvent:
    while type(event) is Subagent:
        event = event.inner
    return event


def _in_place_of(event: AnyEvent, inner: AnyEvent) -> AnyEvent:
    return replace(event, inner=_in_place_of(event.inner, inner)) if isinstance(event, Subagent) else inner
