"""What a parent and a worker say to each other. Each direction keeps its order."""

import asyncio
import io
import pickle
from collections import deque
from typing import Any

import msgspec

from retinue.delegation.subagents import Spawn
from retinue.protocol import AnyEvent, Denial, RunResult, Spent
from retinue.runs import cancel_scope
from retinue.runs.budget import Budget
from retinue.tools.approvals import PermissionRequest
from retinue.tools.rules import Folder, Rules

BATCH = 2048  # messages in one Ray call, so that a backlog cannot hold the receiver's loop for long

Counted = tuple[Spent | None, ...]  # what each of the tree's caps has counted


class Charter(msgspec.Struct, frozen=True):
    """What every worker of a pool is given. `patience` is for a transcript that a lost worker still holds."""

    build: Spawn
    resume: Spawn | None
    patience: float


class Terms(msgspec.Struct, frozen=True):
    """As much of a policy as can travel. Without `prompts`, it has nobody to ask."""

    rules: Rules
    root: Folder | None
    prompts: bool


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


class Who(msgspec.Struct, frozen=True):
    """A run on the worker. With no `parent` it is the child itself, and otherwise a descendant."""

    run_id: str
    agent_id: str
    agent_type: str
    label: str | None
    call_id: str
    spent: Spent | None
    parent: "Who | None"


class Hook(Wish, frozen=True):
    """`index` says which of the parent's `Hooks`. The run that a hook about a child takes is `who`."""

    who: Who
    index: int
    name: str
    arguments: tuple[Any, ...]


class Grants(Wish, frozen=True):
    policy: int


class Permit(Wish, frozen=True):
    policy: int
    who: Who
    request: PermissionRequest


# From the parent


class Start(Note, frozen=True):
    """`order` is the pickled spec and answer format: if it does not load, only this child fails.

    `hooks` names those that are set, for each of the parent's `Hooks`. `in_force` are the rules about
    paths that the delegating call ran under.
    """

    order: bytes
    resumed: bool
    budgets: tuple[Budget, ...]
    counted: Counted
    agents_left: "AgentsLeft | None"
    hooks: tuple[tuple[str, ...], ...]
    policies: tuple[Terms, ...]
    in_force: tuple[Rules, ...]


class Stop(Note, frozen=True):
    cause: cancel_scope.Stop
    again: bool


class Steer(Note, frozen=True):
    message: str


class Return(Note, frozen=True):
    ticket: int
    value: Any
    fault: str | None


class Standing(Note, frozen=True):
    counted: Counted


class AgentsLeft(Note, frozen=True):
    """Under the nearest to full of the tree's `max_agents`, which is `limit`."""

    left: int
    limit: int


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
    spent: Spent | None
    agents: int


class Denied(Note, frozen=True):
    denial: Denial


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
    """`steered` counts the steering messages that the run took. With `reviewed`, the hooks have seen it."""

    result: RunResult
    steered: int
    reviewed: bool


class Drained(Note, frozen=True):
    pass


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        """Every event holds `UNSET`, which names no module, so pickle would search them all for it."""
        return (msgspec.UnsetType, ()) if obj is msgspec.UNSET else NotImplemented


def pack(note: Note) -> bytes:
    _Pickler(packed := io.BytesIO()).dump(note)
    return packed.getvalue()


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
