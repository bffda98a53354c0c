"""What a parent and a worker say to each other. Each direction keeps its order."""

import asyncio
from collections import deque
from typing import Any

import msgspec

from retinue.protocol import AnyEvent, RunResult, Spent
from retinue.runs import cancel_scope
from retinue.runs.budget import Budget

BATCH = 2048  # messages in one Ray call, so that a backlog cannot hold the receiver's loop for long

Counted = tuple[Spent | None, ...]  # what each of the tree's caps has counted


class Note(msgspec.Struct, frozen=True):
    child: int


# What a worker may call for


class Wish(msgspec.Struct, frozen=True):
    pass


class Turn(Wish, frozen=True):
    """For a model request. It is held until its release."""


class Reserve(Wish, frozen=True):
    """A request's estimate, under one of the tree's caps. It is held until its release."""

    cap: int
    size: int


class Question(Wish, frozen=True):
    message: str
    schema: bytes | None


# From the parent


class Start(Note, frozen=True):
    """`order` is the pickled spec and answer format: if it does not load, only this child fails."""

    order: bytes
    budgets: tuple[Budget, ...]
    counted: Counted


class Stop(Note, frozen=True):
    cause: cancel_scope.Stop
    again: bool


class Steer(Note, frozen=True):
    message: str


class Return(Note, frozen=True):
    ticket: int
    value: Any


class Standing(Note, frozen=True):
    counted: Counted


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


class Call(Note, frozen=True):
    ticket: int
    wish: Wish


class Release(Note, frozen=True):
    """What was called for is given back, or is no longer wanted."""

    ticket: int


class Learned(Note, frozen=True):
    """What a request of this size cost, for the cap's next estimate."""

    cap: int
    size: int
    spent: Spent | None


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
