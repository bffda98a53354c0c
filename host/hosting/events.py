"""A conversation's events, kept in its store so that a reader can come back for what it missed."""

import asyncio
import contextlib
import functools
import itertools
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from retinue.protocol import AnyEvent, Replied, RequestEnded, RunEnded, RunStarted, Subagent, Token
from retinue.runs.core import RunCore
from retinue.stores.base import EVENTS
from retinue.system.future import Promise, call_and_wait, call_on
from retinue.system.threads import thread_future
from retinue.transcript.transcript import Transcript

_PAGE = 256
_BEHIND = 10_000  # a reader that is further behind than this reads from the store again


class _Stored(msgspec.Struct):
    id: int
    payload: AnyEvent


@dataclass(eq=False)
class _Reader:
    """Each event comes with the number of the last stored one."""

    start: int
    events: deque[tuple[int, AnyEvent]] = field(default_factory=deque)
    news: Promise[None] = field(default_factory=lambda: Promise(None))
    dropped: bool = False


class EventLog:
    """An event reaches readers once the store has it, so no crash can give its cursor to another.

    Tokens are not stored. They reach the readers of the moment, and a `Replied` stands for them.
    """

    def __init__(self, transcript: Transcript, loop: asyncio.AbstractEventLoop) -> None:
        assert transcript.writer is not None
        self._transcript, self._writer, self._loop = transcript, transcript.writer, loop
        self._writer.on_stored = self._release
        self._unstored: deque[tuple[int, int, AnyEvent]] = deque()  # with the writer's count, and the number
        self._tokens: dict[str, list[str]] = {}  # by run
        self._readers: set[_Reader] = set()
        self._token_count = itertools.count(1)
        self._closed = False

    def follow(self, run: RunCore) -> None:
        def take(event: AnyEvent) -> None:
            # What a suspend cuts short goes on later, so its ending is no news.
            if run.over or run.cancel_scope.suspension:
                return
            if type(event) is RunStarted and self._has_ended(event.run_id):  # it only gives its result again
                run.on_ending = None
            elif run.on_ending:
                self._take(event)

        run.on_ending = self._end
        run.stream.listen(take)

    def _has_ended(self, run_id: str) -> bool:
        last = self._transcript.history.run
        return bool(last and last.closed and last.opened.run_id == run_id)

    def _end(self, terminal: RunEnded) -> None:
        self._tokens.clear()
        self._store(terminal)

    def _take(self, event: AnyEvent) -> None:
        inner = event
        while type(inner) is Subagent:
            inner = inner.inner
        if type(inner) is Token:
            self._tokens.setdefault(inner.run_id, []).append(inner.text)
            if self._readers:
                self._unstored.append((0, self._writer.last_event, event))
                self._release(self._writer.stored)
            return
        if (
            type(inner) is RequestEnded
            and (tokens := self._tokens.pop(inner.run_id, None))
            and not inner.error
        ):
            self._store(_in_place_of(event, Replied("".join(tokens), run_id=inner.run_id, seq=inner.seq)))
        self._store(event)

    def _store(self, event: AnyEvent) -> None:
        if self._transcript.loaded:
            with contextlib.suppress(TypeError):  # an application's own event may not be JSON
                number = self._writer.add_event(event)
                self._unstored.append((self._writer.added, number, event))

    def _release(self, stored: int) -> None:
        while self._unstored and self._unstored[0][0] <= stored:
            count, number, event = self._unstored.popleft()
            if self._readers:
                event = replace(event, cursor=str(number) if count else f"{number}.{next(self._token_count)}")
                for reader in list(self._readers):
                    reader.events.append((number if count else 0, event))
                    if len(reader.events) > _BEHIND:
                        reader.dropped = True
                        self._readers.remove(reader)
                    reader.news.resolve(None)

    def close(self) -> None:
        self._release(self._writer.stored)
        self._closed = True
        for reader in self._readers:
            reader.news.resolve(None)

    # Reading

    async def read(self, after: int) -> AsyncGenerator[AnyEvent, None]:
        """On any event loop. It ends when the conversation is closed."""
        while True:
            reader = call_and_wait(self._loop, self._join)
            try:
                while after < reader.start and (
                    page := await thread_future(functools.partial(self._page, after), "store")
                ):
                    for after, event in page:
                        if event:
                            yield replace(event, cursor=str(after))
                while reader.events or not (reader.dropped or self._closed):
                    if not reader.events:
                        await call_and_wait(self._loop, functools.partial(self._await_news, reader))
                        continue
                    number, event = reader.events.popleft()
                    if not 0 < number <= after:
                        after = number or after
                        yield event
                if not reader.dropped:
                    return
            finally:
                call_on(self._loop, self._readers.discard, reader)

    def _join(self) -> _Reader:
        unreleased = next((number for count, number, _ in self._unstored if count), None)
        reader = _Reader(self._writer.last_event if unreleased is None else unreleased - 1)
        self._readers.add(reader)
        return reader

    def _await_news(self, reader: _Reader) -> Promise[None]:
        reader.news = Promise(None)
        if reader.events or reader.dropped or self._closed:
            reader.news.resolve(None)
        return reader.news

    def _page(self, after: int) -> list[tuple[int, AnyEvent | None]]:
        """An event of a type that this release does not know is passed over."""
        page: list[tuple[int, AnyEvent | None]] = []
        for line in itertools.islice(
            self._writer.store.read(self._writer.conversation, EVENTS, after), _PAGE
        ):
            try:
                page.append((after + len(page) + 1, msgspec.json.decode(line, type=_Stored).payload))
            except msgspec.ValidationError:
                page.append((after + len(page) + 1, None))
            except msgspec.DecodeError:  # it is being written
                break
        return page


def read_cursor(cursor: str | None) -> int:
    number = str(cursor or 0).partition(".")[0]
    if not (number.isascii() and number.isdecimal() and len(number) < 19):
        raise ValueError(f"{cursor!r} is not the cursor of an event")
    return int(number)


def _in_place_of(event: AnyEvent, inner: AnyEvent) -> AnyEvent:
    return replace(event, inner=_in_place_of(event.inner, inner)) if isinstance(event, Subagent) else inner
