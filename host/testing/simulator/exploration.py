"""Every ordering of a small scenario, pruned by state.

A state is the four actors' data, the posts in every channel, and the inputs that the host has had,
in order. The host is made of coroutines, which cannot be copied or compared, but the same inputs
always bring it to the same place. So it is replayed once for each sequence of inputs, an actor
handles each post once in each of its states, and the rest of the search is look-ups.
"""

import copy
import dataclasses
import gc
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from retinue.actors import four_actors
from retinue.actors.logic import Logic
from retinue.protocol.messages import ActorMessage, Address
from retinue.system.handle import core_of
from retinue.testing.rules.watch import Breach
from retinue.testing.simulator.host_side import Scenario, leftovers, running
from retinue.testing.simulator.host_tree import HostNode, HostTree, Input
from retinue.testing.simulator.network import Channel
from retinue.testing.simulator.real_threads import NO_THREADS
from retinue.testing.simulator.trace import Trace, Violation

_ACTORS: tuple[Address, ...] = ("composer", "supervisor", "broker", "bus")
_CHANNELS: list[Channel] = [(a, b) for a in ("host", *_ACTORS) for b in (*_ACTORS, "host") if a != b]
_CHANNEL_INDEX = {channel: index for index, channel in enumerate(_CHANNELS)}
_REPORT_EVERY = 20_000

Posts = tuple[tuple[Address, tuple[ActorMessage, ...]], ...]
Channels = tuple[tuple[int, int], ...]  # channel and post, as numbers, sorted by channel alone
State = tuple[HostNode, tuple["ActorNode", ...], Channels]
Move = tuple[int, int] | Input


@dataclass(frozen=True, slots=True)
class Exploration:
    """`orderings` counts the complete runs that the `states` stand for. Unless `finished`, more exist."""

    states: int
    orderings: int
    finished: bool


def explore(scenario: Scenario[Any], *, latency: float = 0.0, max_states: int = 1_000_000) -> Exploration:
    """Run a small scenario under every order of its messages and moments. A broken rule raises `Violation`.

    The scenario is started many times, and must do the same whenever the same happens to it.
    """
    return Explorer(scenario, latency, max_states).run()


@dataclass(slots=True, eq=False)
class ActorNode:
    logic: Logic
    after: dict[int, tuple["ActorNode", Posts]] = field(default_factory=dict)  # by post


@dataclass(slots=True)
class _Frame:
    state: State
    moves: Iterator[Move]
    move: Move | None = None
    orderings: int = 0


class Explorer:
    def __init__(
        self,
        scenario: Scenario[Any],
        latency: float,
        max_states: int,
        on_progress: Callable[[int], object] | None = None,
    ) -> None:
        if max_states < 1:
            raise ValueError(f"max_states must be at least 1, not {max_states!r}")
        if not latency >= 0:
            raise ValueError(f"latency must not be negative, not {latency!r}")
        self.host = HostTree(scenario, latency)
        self._max_states, self._on_progress = max_states, on_progress
        self._actor_nodes: dict[Hashable, ActorNode] = {}
        self._posts: list[tuple[ActorMessage, ...]] = []
        self._post_numbers: dict[tuple[ActorMessage, ...], int] = {}
        self._orderings: dict[State, int] = {}  # from each state whose successors have all been seen
        self._path: list[_Frame] = []

    def run(self) -> Exploration:
        with running(None):
            try:
                return self._search()
            finally:
                self.host.close()

    def _search(self) -> Exploration:
        by_address = {logic.address: logic for logic in four_actors()}
        actors = tuple(self._node_of(by_address[address]) for address in _ACTORS)
        root, path, known = self.host.start(), self._path, self._orderings
        self._enter((root, actors, self._sent((), "host", root.posts)))
        while True:
            frame = path[-1]
            frame.move = next(frame.moves, None)
            if frame.move is None:
                known[frame.state] = orderings = path.pop().orderings or 1
                if not path:
                    return Exploration(len(known), orderings, True)
                path[-1].orderings += orderings
            elif seen := known.get(state := self._after(frame.state, frame.move)):
                frame.orderings += seen
            elif (states := len(known) + len(path)) >= self._max_states:
                return Exploration(states, sum(frame.orderings for frame in path), False)
            else:
                self._enter(state)
                if states % _REPORT_EVERY == 0:
                    gc.collect(0)  # the hosts that are done with
                    if self._on_progress:
                        self._on_progress(states)

    def _enter(self, state: State) -> None:
        host, actors, channels = state
        if host.error and not (host.breach and host.breach.rule == NO_THREADS):
            host.error.add_note(f"in this ordering:\n{core_of(self._trace()).shortened(0).story()}")
            raise host.error
        breach: Breach | None = host.breach
        if breach is None and host.wound_down:
            breach = leftovers(actor.logic for actor in actors)
        if breach:
            raise Violation(breach.rule, breach.detail, None, self._trace(), breach.scope)
        moves: list[Move] = []
        if not host.done:
            moves += [post for i, post in enumerate(channels) if i == 0 or channels[i - 1][0] != post[0]]
            moves += host.own_moves
            if not channels:
                moves += host.rests
        self._path.append(_Frame(state, iter(moves)))

    def _after(self, state: State, move: Move) -> State:
        host, actors, channels = state
        if not isinstance(move, tuple):
            host = self.host.after(host, move)
            return host, actors, self._sent(channels, "host", host.posts)
        position = channels.index(move)
        channels = channels[:position] + channels[position + 1 :]
        receiver, post = _CHANNELS[move[0]][1], move[1]
        if receiver == "host":
            host = self.host.after_post(host, post, self._posts[post])
            return host, actors, self._sent(channels, "host", host.posts)
        index = _ACTORS.index(receiver)
        actor, posts = actors[index].after.get(post) or self._handle(actors[index], post)
        return host, (*actors[:index], actor, *actors[index + 1 :]), self._sent(channels, receiver, posts)

    def _handle(self, actor: ActorNode, post: int) -> tuple[ActorNode, Posts]:
        logic = copy.deepcopy(actor.logic)
        for message in self._posts[post]:
            logic.receive(message)
        posts = tuple((receiver, tuple(messages)) for receiver, messages in logic.take_outbox().items())
        actor.after[post] = self._node_of(logic), posts
        return actor.after[post]

    def _node_of(self, logic: Logic) -> ActorNode:
        return self._actor_nodes.setdefault((logic.address, _frozen(vars(logic), {})), ActorNode(logic))

    def _sent(self, channels: Channels, sender: Address, posts: Posts) -> Channels:
        if not posts:
            return channels
        added = [(_CHANNEL_INDEX[sender, receiver], self._number(post)) for receiver, post in posts]
        return tuple(sorted((*channels, *added), key=lambda entry: entry[0]))

    def _number(self, post: tuple[ActorMessage, ...]) -> int:
        number = self._post_numbers.setdefault(post, len(self._posts))
        if number == len(self._posts):
            self._posts.append(post)
        return number

    def _trace(self) -> Trace:
        trace = Trace()
        for frame in self._path:
            host, move = frame.state[0], frame.move
            assert move is not None
            if isinstance(move, tuple):
                for message in self._posts[move[1]]:
                    core_of(trace).add(host.time, *_CHANNELS[move[0]], message)
            after = self._after(frame.state, move)[0]
            if after is not host:
                core_of(trace).all += after.notes
        return trace


def _frozen(value: Any, seen: dict[int, int]) -> Hashable:
    """Equal for equal data. The order of a dict counts, and so does which objects are one and the same."""
    if not isinstance(value, dict | list | deque | set | tuple) and not dataclasses.is_dataclass(value):
        frozen: Hashable = value
        return frozen
    if isinstance(value, tuple):
        return tuple(_frozen(item, seen) for item in value)
    if id(value) in seen:
        return ("seen", seen[id(value)])
    seen[id(value)] = len(seen)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, dict):
        return ("dict", _frozen(tuple(value.items()), seen))
    if isinstance(value, list | deque):
        return ("list", _frozen(tuple(value), seen))
    return (
        type(value).__name__,
        _frozen(tuple(getattr(value, f.name) for f in dataclasses.fields(value)), seen),
    )
