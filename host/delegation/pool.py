"""A pool: the slots and ids that any number of runs share. Both dialects delegate through one."""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from retinue.delegation.child import Delegation
from retinue.protocol import LiveAgent, PendingQuestion
from retinue.protocol import messages as m
from retinue.runs.core import RunCore
from retinue.runs.parts import RunScope
from retinue.system.core import SystemCore
from retinue.system.future import Future, call_on

T = TypeVar("T")


class Pool:
    """The host's side of one of the supervisor's pools.

    `children` are those that have not drained, and `by_id` has the newest generation of each agent.
    """

    def __init__(self, system: SystemCore, rules: m.PoolRules) -> None:
        self.system, self.port = system, system.port
        self.rules = replace(rules, id=self.port.new_id())
        self.scopes: dict[RunCore | None, RunScope] = {}
        self.children: dict[int, Delegation] = {}
        self.by_id: dict[str, Delegation] = {}

    def cancel_children(self) -> Future[int]:
        """Stops every child, and gives their number. Any thread may call it."""
        children = self.children.copy()
        for child in children.values():  # all of them first, or one could take the place that another frees
            child.cancel_scope.stop()
        for key, child in children.items():
            call_on(self.port.loop, self.port.send, "composer", m.StopChild(child.home.id, key))
        # One that is neither admitted nor here any more has been refused.
        return self._once_ruled_on(
            lambda: sum(child.admitted or key in self.children for key, child in children.items()), 0
        )

    def agents(self, convert: Callable[[list[LiveAgent]], T]) -> Future[T]:
        """Gives `convert` of the list of children. Any thread may call it."""
        return self._once_ruled_on(
            lambda: convert([child.listing() for child in self.children.values() if child.admitted]),
            convert([]),
        )

    def _once_ruled_on(self, read: Callable[[], T], if_closed: T) -> Future[T]:
        """Calls `read` once the supervisor has ruled on every child that has been asked for so far."""
        ping = m.Ping(self.rules.id)
        return self.port.request("composer", ping, False, lambda is_open: read() if is_open else if_closed)

    def pending_questions(self) -> Future[list[PendingQuestion]]:
        """Lists the open questions. Any thread may call it."""
        scopes = tuple({child.home.id for child in self.children.copy().values()})
        return self.port.request("composer", m.ListQuestions(self.rules.id, scopes), (), list)

    def close(self) -> None:
        if outside_any_run := self.scopes.get(None):
            outside_any_run.close()
        self.port.send("composer", m.ClosePool(self.rules.id))
