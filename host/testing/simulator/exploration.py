"""Every ordering of a small scenario, pruned by state.

A state is the four actors' data, the posts in every channel, and the inputs that the host has had,
in order. The host is made of coroutines, which cannot be copied or compared, but the same inputs
always bring it to the same place. So it is replayed once for each sequence of inputs, an actor
handles each post once in each of its states, and the rest of the search is look-ups.
"""

import contextlib
import copy
import dataclasses
import gc
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from retinue.actors import four_actors
from retinue.actors.logic import Logic
from retinue.system.handle import core_of
from retinue.testing.simulator.host_tree import HostNode, HostTree, Input, Post
from retinue.testing.simulator.process import Scenario, leftovers, simulating
from retinue.testing.simulator.trace import Trace, Violation, short_story

_REPORT_EVERY = 20_000

State = tuple[HostNode, tuple["_ActorNode", ...], tuple[Post, ...]]  # the posts are sorted by channel alone


@dataclass(frozen=True, slots=True)
class Exploration:
    """How much was explored.

    `orderings` counts the complete runs that the `states` stand for. Unless `finished`, more exist.
    """

    states: int
    orderings: int
    finished: bool


def explore(scenario: Scenario[Any], *, latency: float = 0.0, max_states: int = 1_000_000) -> Exploration:
    """Run a small scenario under every order of its messages and moments. A broken rule raises `Violation`.

    The scenario is started many times, and must do the same whenever the same happens to it.
    """
    return search(scenario, latency, max_states, lambda states: None)


def search(
    scenario: Scenario[Any], latency: float, max_states: int, on_progress: Callable[[int], object]
) -> Exploration:
    if max_states < 1:
        raise ValueError(f"max_states must be at least 1, not {max_states!r}")
    with simulating(), contextlib.closing(HostTree(scenario, latency)) as host:
        return _Explorer(host).run(max_states, on_progress)


@dataclass(slots=True, eq=False)
class _ActorNode:
    logic: Logic
    after: dict[Post, tuple["_ActorNode", list[Post]]] = field(default_factory=dict)


@dataclass(slots=True)
class _Frame:
    state: State
    moves: Iterator[Input]
    move: Input | None = None
    orderings: int = 0


class _Explorer:
    def __init__(self, host: HostTree) -> None:
        self._host = host
        self._actor_nodes: dict[Hashable, _ActorNode] = {}
        self._actors = tuple(map(self._node_of, four_actors()))
        self._places = {actor.logic.address: place for place, actor in enumerate(self._actors)}
        self._path: list[_Frame] = []

    def run(self, max_states: int, on_progress: Callable[[int], object]) -> Exploration:
        known: dict[State, int] = {}  # the orderings from each state whose successors have all been seen
        root, path = self._host.root, self._path
        self._enter((root, self._actors, _sent((), root.posts)))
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
            elif (states := len(known) + len(path)) >= max_states:
                return Exploration(states, sum(frame.orderings for frame in path), False)
            else:
                self._enter(state)
                if states % _REPORT_EVERY == 0:
                    gc.collect(0)  # the hosts that are done with
                    on_progress(states)

    def _enter(self, state: State) -> None:
        host, actors, posts = state
        if host.error:
            host.error.add_note(f"in this ordering:\n{short_story(self._trace())}")
            raise host.error
        if breach := host.breach or (host.wound_down and leftovers(actor.logic for actor in actors)):
            raise Violation(breach.rule, breach.detail, None, self._trace(), breach.scope)
        firsts = [post for i, post in enumerate(posts) if i == 0 or posts[i - 1].channel != post.channel]
        moves: list[Input] = [] if host.done else [*firsts, *host.moves, *(() if posts else host.rests)]
        self._path.append(_Frame(state, iter(moves)))

    def _after(self, state: State, move: Input) -> State:
        host, actors, posts = state
        if isinstance(move, Post):
            position = posts.index(move)
            posts = posts[:position] + posts[position + 1 :]
            if (place := self._places.get(move.channel[1])) is not None:
                actor, sent = actors[place].after.get(move) or self._handle(actors[place], move)
                return host, (*actors[:place], actor, *actors[place + 1 :]), _sent(posts, sent)
        host = self._host.after(host, move)
        return host, actors, _sent(posts, host.posts)

    def _handle(self, actor: _ActorNode, post: Post) -> tuple[_ActorNode, list[Post]]:
        logic = copy.deepcopy(actor.logic)
        for message in post.messages:
            logic.receive(message)
        sent = [self._host.post((logic.address, to), tuple(each)) for to, each in logic.take_outbox().items()]
        actor.after[post] = self._node_of(logic), sent
        return actor.after[post]

    def _node_of(self, logic: Logic) -> _ActorNode:
        return self._actor_nodes.setdefault((logic.address, _frozen(vars(logic), {})), _ActorNode(logic))

    def _trace(self) -> Trace:
        steps = core_of(trace := Trace())
        for frame in self._path:
            host, move = frame.state[0], frame.move
            assert move is not None
            if isinstance(move, Post):
                steps += [(host.time, *move.channel, message) for message in move.messages]
            if move in host.after:
                steps += host.after[move].notes
        return trace


def _sent(posts: tuple[Post, ...], more: list[Post]) -> tuple[Post, ...]:
    return tuple(sorted((*posts, *more), key=attrgetter("channel"))) if more else posts


def _frozen(value: Any, seen: dict[int, int]) -> Hashable:
    """Makes a key that is equal for equal data. The order of a dict counts, and so do shared objects."""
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
