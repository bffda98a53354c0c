"""Reading a conversation's events: from the store as far as it has them, and then as they come."""

import itertools
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from retinue.hosting.conversations.recording import Placed
from retinue.protocol import AnyEvent
from retinue.stores.base import EVENTS, Logs, TranscriptError
from retinue.system.future import Promise
from retinue.system.threads import on_store_thread
from retinue.transcript.reading import encode, last_number

_PAGE = 256
_BEHIND = 10_000  # a reader that is further behind than this reads from the store again
_SIGNAL_BYTES = 3900
NEWS = b"events "  # begins a signal that has the number of the last stored event, and perhaps tokens


class _Line(msgspec.Struct):
    id: int
    payload: msgspec.Raw


_decode_line = msgspec.json.Decoder(_Line).decode
_decode_event = msgspec.json.Decoder(AnyEvent).decode
_decode_news = msgspec.json.Decoder(tuple[int, list[tuple[int, AnyEvent]]]).decode


@dataclass(eq=False, slots=True)
class Reader:
    events: deque[Placed] = field(default_factory=deque)
    news: Promise[None] = field(default_factory=lambda: Promise(None))
    stored: float = math.inf  # it reads from the store until it has come this far
    is_erased: bool = False
    run_id: str | None = None  # of the event at its cursor, once it has read that

    def erased(self) -> None:
        """Ends it if it has read anything, since its cursor no longer means anything."""
        self.is_erased = True
        self.news.resolve(None)


class Readers:
    """All who read one conversation in this process. A slow one holds up nobody.

    `check` is `StoredConversation.check_owner`, and `on_join` is told of each new reader.
    """

    def __init__(
        self, store: Logs, id: str, check: Callable[[], bool], on_join: Callable[[], object]
    ) -> None:
        self._store, self._id, self._check, self._on_join = store, id, check, on_join
        self._readers: dict[Reader, None] = {}
        self._closed = self._is_owned = False

    def __bool__(self) -> bool:
        return bool(self._readers)

    def tell(self, events: Iterable[Placed], stored: float = 0) -> None:
        """Queues events for each reader. `stored` is how many others the store has, or may have."""
        for reader in list(self._readers):
            reader.events.extend(events)
            if len(reader.events) > _BEHIND:
                reader.events, reader.stored = deque(), math.inf
            reader.stored = max(reader.stored, stored)
            reader.news.resolve(None)

    def hear(self, signal: bytes) -> None:
        """Takes a signal from the holder, which is in another process."""
        try:
            last, tokens = _decode_news(signal.removeprefix(NEWS))
            self.tell(tokens, last)
        except msgspec.DecodeError:  # another release may word it differently, and the store has what counts
            self.tell((), math.inf)

    def listed(self) -> list[Reader]:
        return list(self._readers)

    def close(self) -> None:
        self._closed = True
        self.tell(())

    async def read(self, after: int) -> AsyncGenerator[AnyEvent, None]:
        """Gives the events after a cursor, on any event loop, until the conversation is closed here."""
        self._readers[reader := Reader()] = None
        self._on_join()
        try:
            while True:
                reader.news = Promise(None)
                if reader.is_erased and after:
                    return
                reader.is_erased = False
                if reader.stored > after:
                    page = await self._fetch(reader, after)
                    for stored in page:
                        for token in _tokens_at(reader, after):
                            yield token
                        after, reader.run_id = after + 1, stored.run_id if stored else None
                        if stored:
                            yield replace(stored, cursor=str(after))
                elif reader.events:
                    before, event = reader.events.popleft()
                    reader.stored = max(reader.stored, before)
                    if before == after and event.cursor:
                        yield event
                    elif before == after:
                        after, reader.run_id = after + 1, event.run_id
                        yield replace(event, cursor=str(after))
                elif self._closed:
                    return
                else:
                    await reader.news
        finally:
            del self._readers[reader]

    async def _fetch(self, reader: Reader, after: int) -> list[AnyEvent | None]:
        reader.stored = 0
        page = await on_store_thread(self._page, after, reader.run_id)
        if len(page) == _PAGE:
            reader.stored = math.inf
        return page

    def _page(self, after: int, run_id: str | None) -> list[AnyEvent | None]:
        """Reads a page. It also checks that the event at the cursor is there, and is still that of `run_id`.

        An event of a type that this release does not know is `None`.
        """
        first = max(after - 1, 0)
        lines = list(itertools.islice(self._store.read(self._id, EVENTS, first), _PAGE + after - first))
        at_cursor = _event(self._id, lines[0], after) if run_id and lines else None
        is_same = at_cursor is not None and at_cursor.run_id == run_id
        if (lines or after) and not (is_same and self._is_owned):
            self._is_owned = self._check()  # afterwards, or another owner could make it in between
        if after and not lines:
            last = last_number(self._store.read_back(self._id, EVENTS), self._id)
            raise ValueError(f"the cursor {after} is from the future: the last event is {last}")
        if at_cursor and not is_same:
            raise ValueError(f"the cursor {after} is from a conversation that has been erased")
        return [
            _event(self._id, line, number) for number, line in enumerate(lines[after - first :], after + 1)
        ]


def stored_events(store: Logs, id: str, after: int = 0) -> Iterator[AnyEvent]:
    """Gives the events after a cursor, up to the last that the store has. It blocks."""
    for number, line in enumerate(store.read(id, EVENTS, after), after + 1):
        if event := _event(id, line, number):
            yield replace(event, cursor=str(number))


def _event(id: str, line: bytes, number: int) -> AnyEvent | None:
    try:
        stored = _decode_line(line)
    except msgspec.DecodeError as error:
        raise TranscriptError(f"event {number} of {id!r} is spoilt: {error}") from None
    if stored.id != number:
        raise TranscriptError(f"event {number} of {id!r} is missing")
    try:
        event: AnyEvent = _decode_event(stored.payload)
    except msgspec.ValidationError:
        return None
    return event


def _tokens_at(reader: Reader, place: int) -> Iterator[AnyEvent]:
    """Gives the queued tokens at that place. The other events up to it are about to come from the store."""
    while reader.events and reader.events[0][0] <= place:
        before, event = reader.events.popleft()
        if before == place and event.cursor:
            yield event


def as_signals(events: Iterable[Placed]) -> Iterator[bytes]:
    """Packs tokens into signals for other processes, whose readers fetch stored events themselves."""
    last, size, tokens = 0, 0, list[msgspec.Raw]()
    for before, event in events:
        if not event.cursor:
            last = before + 1
        elif len(data := encode((before, event))) < _SIGNAL_BYTES:
            if size + len(data) >= _SIGNAL_BYTES:
                yield NEWS + encode((last, tokens))
                last, size, tokens = 0, 0, []
            tokens.append(msgspec.Raw(data))
            size += len(data) + 1
    yield NEWS + encode((last, tokens))


def read_cursor(cursor: str | None) -> int:
    number = str(cursor or 0).partition(".")[0]
    if not (number.isascii() and number.isdecimal() and len(number) < 19):
        raise ValueError(f"{cursor!r} is not the cursor of an event")
    return int(number)
