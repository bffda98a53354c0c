"""What a parent and a worker say to each other. Each direction keeps its order."""

import asyncio
from collections import deque

import msgspec

from retinue.protocol import AnyEvent, QuestionOutcome, RunResult, Spent
from retinue.runs.budget import Budget

BATCH = 2048  # messages in one Ray call, so that a backlog cannot hold the receiver's loop for long

Caps = tuple[tuple[Budget, Spent | None], ...]  # of each capped ancestor, with what it has spent


class Note(msgspec.Struct, frozen=True):
    child: int


# From the parent


class Start(Note, frozen=True):
    """`order` is the pickled spec and answer format: if it does not load, only this child fails."""

    order: bytes
    caps: Caps


class Stop(Note, frozen=True):
    again: bool


class Steer(Note, frozen=True):
    message: str


class Answer(Note, frozen=True):
    ticket: int
    outcome: QuestionOutcome


class Entered(Note, frozen=True):
    """A request's turn has come. The loop checks `stopped` and `caps` before it sends."""

    ticket: int
    stopped: bool
    caps: Caps


class CapReached(Note, frozen=True):
    caps: Caps


# From the worker


class Built(Note, frozen=True):
    session_path: str
    steerable: bool


class NotBuilt(Note, frozen=True):
    """With no `fault`, it was cancelled."""

    fault: str | None


class Emitted(Note, frozen=True):
    event: AnyEvent


class Charged(Note, frozen=True):
    spent: Spent


class Ask(Note, frozen=True):
    ticket: int
    message: str
    schema: bytes | None


class Enter(Note, frozen=True):
    ticket: int


class Leave(Note, frozen=True):
    """The request is over, or no longer wants its turn."""

    ticket: int


class Ended(Note, frozen=True):
    """`steered` counts the steering messages that the run took."""

    result: RunResult
    steered: int


class Drained(Note, frozen=True):
    pass


class Outbox:
    """Pickled notes that wait for the next Ray call. One call at a time takes them, which keeps the order."""

    def __init__(self) -> None:
        self._notes: deque[bytes] = deque()
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def put(self, note: bytes, *, linger: float = 0) -> None:
        """With `linger`, it may wait that many seconds for company."""
        self._notes.append(note)
        if not linger:
            self._due.set()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(linger, self._due.set)

    async def take(self) -> list[bytes]:
        await self._due.wait()
        batch = [self._notes.popleft() for _ in range(min(BATCH, len(self._notes)))]
        if not self._notes:
            self._due.clear()
            if self._timer:
                self._timer.cancel()
                self._timer = None
        return batch
