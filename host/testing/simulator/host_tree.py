"""The host as a tree: a node for each sequence of inputs that it has been given."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from retinue.protocol.messages import ActorMessage
from retinue.testing.simulator.loop import Breach
from retinue.testing.simulator.network import Channel, Network
from retinue.testing.simulator.process import Process, Scenario, switch_to
from retinue.testing.simulator.trace import Step
from retinue.testing.simulator.world import VirtualWorld

_STEPS_FOR_ONE_INPUT = 100_000


@dataclass(frozen=True, slots=True, eq=False)
class Post:
    """Equal ones are one object, which makes a state quick to look up."""

    channel: Channel
    messages: tuple[ActorMessage, ...]


Input = Post | int  # a number is the place of a move among the host's own


@dataclass(slots=True, eq=False)
class HostNode:
    """The host after `cause`, once it has nothing left to run. `posts` are what it sent meanwhile.

    It can make its `moves` at any time, and its `rests` only while no post is on its way.
    """

    parent: "HostNode | None"
    cause: Input | None
    posts: list[Post]
    notes: list[Step]
    time: float
    moves: range
    rests: range
    done: bool
    wound_down: bool
    breach: Breach | None
    error: BaseException | None
    after: dict[Input, "HostNode"] = field(default_factory=dict)


class HostTree:
    """One host is alive at a time. To go on from any other node, a new one is brought there."""

    def __init__(self, scenario: Scenario[Any], latency: float) -> None:
        self._scenario, self._latency, self.post = scenario, latency, functools.cache(Post)
        self._host = self._begin()
        self.root = self._at = self._give(None, None)

    def after(self, node: HostNode, cause: Input) -> HostNode:
        if cause not in node.after:
            if node is not self._at:
                self._replay(node)
            self._at = node.after[cause] = self._give(node, cause)
        return node.after[cause]

    def close(self) -> None:
        self._host.close()

    def _begin(self) -> Process[Any]:
        host = Process(self._scenario, VirtualWorld(0), Network(), self._latency, frugal=True)
        switch_to(host.loop)
        return host

    def _replay(self, node: HostNode) -> None:
        history = [node]
        while parent := history[-1].parent:
            history.append(parent)
        self.close()
        self._host = self._begin()
        if any(self._run(earlier.cause) != earlier.posts for earlier in reversed(history)):
            raise RuntimeError(
                "the scenario did something else when it was run again with the same inputs: "
                "it must keep no state between runs, and use no real clock or random source"
            )

    def _give(self, parent: HostNode | None, cause: Input | None) -> HostNode:
        host, loop = self._host, self._host.loop
        posts, (moves, rests) = self._run(cause), self._choices()
        return HostNode(
            parent,
            cause,
            posts,
            loop.steps,
            loop.time(),
            moves=range(len(moves)),
            rests=range(len(moves), len(moves) + len(rests)),
            done=host.task.done(),
            wound_down=host.core.wound_down,
            breach=loop.breach,
            error=host.error,
        )

    def _choices(self) -> tuple[list[Callable[[], None]], list[Callable[[], None]]]:
        """Gives the host's moves and its rests."""
        host, loop, tied = self._host, self._host.loop, self._host.loop.next_timers()
        timers = tied if loop.has_timer_within(self._latency) else []
        moves: list[Callable[[], None]] = [functools.partial(loop.let_happen, each) for each in loop.moments]
        moves += [functools.partial(loop.fire, each) for each in timers]
        if loop.moments or loop.has_timer_within(0) or (timers and not loop.settling):
            return moves, []
        if loop.settling or not tied:
            return moves, [functools.partial(host.rest, None)]
        return moves, [functools.partial(host.rest, each) for each in tied]

    def _run(self, cause: Input | None) -> list[Post]:
        loop, channels = self._host.loop, self._host.network.channels
        loop.steps = []
        channels.clear()
        if isinstance(cause, Post):
            loop.call_soon(self._host.port.deliver, cause.messages)
        elif cause is not None:
            moves, rests = self._choices()
            [*moves, *rests][cause]()
        for _ in range(_STEPS_FOR_ONE_INPUT):
            if not loop.ready:
                break
            loop.run_next()
        else:
            loop.report("system.no-deadlock", "the host keeps running without waiting for anything")
        return [self.post(channel, tuple(each)) for channel, posts in channels.items() for each in posts]
