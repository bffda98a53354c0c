"""What a parent's process and a worker say to each other.

A message calls one method, at the other end, of the object that stands for one child there. Each direction
keeps its order.
"""

import asyncio
import io
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

from retinue.delegation.subagents import Spawn
from retinue.integrations.ray.policies import Terms
from retinue.protocol import AnyEvent, Denial, RunResult, Spent
from retinue.runs.budget import Budget
from retinue.runs.cancel_scope import Stop
from retinue.tools.rules import Rules

BATCH = 2048  # messages in one Ray call, so that a backlog cannot hold the receiver's loop for long


class Builders(NamedTuple):
    """What every worker of a pool is given. `resume` waits `patience` seconds for a lost worker's claim."""

    build: Spawn
    resume: Spawn | None
    patience: float


class Standing(NamedTuple):
    counted: tuple[Spent | None, ...]  # by each of the tree's caps
    agents: tuple[int, int] | None  # how many the tightest `max_agents` still allows, and that limit


class Start(NamedTuple):
    """All that a worker needs to start one child.

    `order` is the spec and the answer's format, pickled apart so that a fault in it fails only this child.
    `hooks` names those that are set, for each of the parent's `Hooks`. `in_force` are the rules about paths
    that the delegating call ran under.
    """

    order: bytes
    resumed: bool
    budgets: list[Budget]
    standing: Standing
    hooks: list[list[str]]
    policies: list[Terms]
    in_force: tuple[Rules, ...]


class Child(Protocol):
    """What a parent tells a worker. `answer` replies to the request that came with that ticket."""

    def start(self, start: Start) -> None: ...
    def steer(self, message: str) -> None: ...
    def stop(self, cause: Stop, again: bool) -> None: ...
    def catch_up(self, standing: Standing) -> None: ...
    def answer(self, ticket: int, value: Any, fault: str | None) -> None: ...


class Parent(Protocol):
    """What a worker tells a parent. A request names a method of `Services`. `on_lost` comes from the pool."""

    def on_built(self, session_path: str, steerable: bool) -> None: ...
    def on_not_built(self, fault: str | None) -> None: ...
    def on_event(self, event: AnyEvent) -> None: ...
    def on_charged(self, spent: Spent | None, agents: int) -> None: ...
    def on_priced(self, cap: int, size: int, spent: Spent | None) -> None: ...
    def on_denied(self, denial: Denial) -> None: ...
    def on_request(self, ticket: int, service: str, arguments: tuple[Any, ...]) -> None: ...
    def on_release(self, ticket: int) -> None: ...
    def on_ended(self, result: RunResult, steered: int, reviewed: bool) -> None: ...
    def on_drained(self) -> None: ...
    def on_lost(self, cause: str) -> None: ...


def stub(send: Callable[[str, tuple[Any, ...]], object]) -> Any:
    """Stands for an object at the other end: calling any method gives `send` its name and arguments."""
    return _Stub(send)


class _Stub:
    def __init__(self, send: Callable[[str, tuple[Any, ...]], object]) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., object]:
        return lambda *arguments: self._send(method, arguments)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        """Pickles `UNSET` directly. It names no module, so pickle would search them all."""
        return (msgspec.UnsetType, ()) if obj is msgspec.UNSET else NotImplemented


class Outbox:
    """Pickled messages that wait for the next Ray call. One call at a time takes them, to keep the order."""

    def __init__(self) -> None:
        self._messages: deque[bytes] = deque()
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def put(self, child: int, method: str, arguments: tuple[Any, ...], linger: float = 0) -> None:
        """With `linger`, the message may wait that many seconds for others to go with it."""
        _Pickler(packed := io.BytesIO()).dump((child, method, arguments))
        self._messages.append(packed.getvalue())
        if not linger:
            self._due.set()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(linger, self._due.set)

    async def take(self) -> list[bytes]:
        await self._due.wait()
        batch = [self._messages.popleft() for _ in range(min(BATCH, len(self._messages)))]
        if not self._messages:
            self._due.clear()
            if self._timer:
                self._timer.cancel()
                self._timer = None
        return batch
