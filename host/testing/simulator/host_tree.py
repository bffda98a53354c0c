"""The host as a tree: a node for each sequence of inputs that it has been given."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, Literal

from retinue.protocol.messages import ActorMessage, Address
from retinue.system.handle import core_of
from retinue.testing.rules.watch import Breach
from retinue.testing.simulator.host_side import HostSide, Scenario
from retinue.testing.simulator.loop import VirtualLoop, VirtualWorld
from retinue.testing.simulator.trace import Step, Trace

Post = tuple[ActorMessage, ...]

_STEPS_FOR_ONE_INPUT = 100_000


@dataclass(frozen=True, slots=True)
class Input:
    """`which` of the open moments, or of the timers that are next."""

    kind: Literal["moment", "timer", "rest"]
    which: int


@dataclass(slots=True, eq=False)
class HostNode:
    """The host after `cause`, once it has nothing left to run. `posts` are what it sent meanwhile."""

    parent: "HostNode | None"
    cause: Input | Post | None
    posts: tuple[tuple[Address, Post], ...]
    notes: list[Step]
    time: float
    own_moves: list[Input]
    rests: list[Input]
    done: bool
    wound_down: bool
    breach: Breach | None
    error: BaseException | None
    after: dict[object, "HostNode"] = field(default_factory=dict)


class _Outbox:
    def __init__(self) -> None:
        self.posts: list[tuple[Address, Post]] = []

    def start(self, address: Address) -> None:
        pass

    def post(self, receiver: Address, messages: list[ActorMessage]) -> None:
        self.posts.append((receiver, tuple(messages)))

    def stop(self) -> None:
        pass

    def join(self, timeout: float) -> None:
        pass


class HostTree:
    """One host is alive at a time. To go on from any other node, a new one is brought there."""

    def __init__(self, scenario: Scenario[Any], latency: float) -> None:
        self.replays = 0
        self._scenario, self._latency = scenario, latency
        self._host: HostSide[Any] | None = None
        self._at: HostNode | None = None

    def start(self) -> HostNode:
        return self._grow(None, None)

    def after(self, node: HostNode, move: Input) -> HostNode:
        return node.after.get(move) or node.after.setdefault(move, self._grow(node, move))

    def after_post(self, node: HostNode, number: int, post: Post) -> HostNode:
        return node.after.get((number,)) or node.after.setdefault((number,), self._grow(node, post))

    def close(self) -> None:
        if self._host:
            self._host.close()
            self._host = None

    def _grow(self, parent: HostNode | None, cause: Input | Post | None) -> HostNode:
        if parent is not None and parent is not self._at:
            self._replay(parent)
        host = self._give(cause)
        loop = host.loop
        moments = [Input("moment", which) for which in range(len(loop.open_moments()))]
        tied = range(len(loop.next_timers()))
        timers = [Input("timer", which) for which in tied] if host.timer_within(self._latency) else []
        may_rest = not (moments or host.timer_within(0) or (timers and not loop.settling))
        rests = [Input("rest", which) for which in (tied if tied and not loop.settling else [0])]
        done = host.task.done()
        self._at = HostNode(
            parent,
            cause,
            tuple(self._outbox.posts),
            list(core_of(self._trace).all),
            host.loop.time(),
            own_moves=moments + timers,
            rests=rests if may_rest else [],
            done=done,
            wound_down=host.core.wound_down,
            breach=host.breach,
            error=host.task.exception() if done else None,
        )
        return self._at

    def _replay(self, node: HostNode | None) -> None:
        history = []
        while node is not None:
            history.append(node)
            node = node.parent
        for earlier in reversed(history):
            self._give(earlier.cause)
            if tuple(self._outbox.posts) != earlier.posts:
                raise RuntimeError(
                    "the scenario did something else when it was run again with the same inputs: "
                    "it must keep no state between runs, and use no real clock or random source"
                )

    def _give(self, cause: Input | Post | None) -> HostSide[Any]:
        host = self._begin() if cause is None or self._host is None else self._host
        loop = host.loop
        self._outbox.posts.clear()
        core_of(self._trace).all.clear()
        if isinstance(cause, tuple):
            loop.call_soon(host.port.deliver, cause)
        elif cause and cause.kind == "moment":
            host.let_happen(loop.open_moments()[cause.which])
        elif cause and cause.kind == "timer":
            loop.fire_timer(loop.next_timers()[cause.which])
        elif cause:
            host.rest(timers[cause.which] if (timers := loop.next_timers()) else None)
        for _ in range(_STEPS_FOR_ONE_INPUT):
            if not loop.ready:
                return host
            loop.run_next()
        host.watch.report("system.no-deadlock", "the host keeps running without waiting for anything")
        return host

    def _begin(self) -> HostSide[Any]:
        self.close()
        self.replays += 1
        self._outbox, self._trace = _Outbox(), Trace()
        self._host = HostSide(
            self._scenario, self._outbox, self._trace, VirtualLoop(VirtualWorld(0), frugal=True)
        )
        asyncio._set_running_loop(self._host.loop)  # noqa: SLF001
        return self._host
