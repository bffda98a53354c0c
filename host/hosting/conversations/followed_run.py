"""The application's handle on a run that may sleep, or move to another host."""

import asyncio
import weakref
from typing import Any

from retinue.hosting.conversations.following import Follower
from retinue.protocol import RunResult, Spent
from retinue.protocol.limits import check_prompt
from retinue.runs.core import RunCore
from retinue.runs.run import Run
from retinue.runs.stream import Stream
from retinue.system.core import SystemCore
from retinue.system.future import Future, call_on


class FollowedRun(Run):
    """The `Run` of a `Follower`. It has a `session` and a `bus` only while the run works here."""

    __slots__ = ("_follower", "_system")

    def __init__(self, follower: Follower, system: SystemCore) -> None:
        self._follower, self._system = follower, system
        if (run := follower.local) and not follower.is_guest:
            run.handle = weakref.ref(self)
            run.pin(self)

    def __del__(self) -> None:
        # A `weakref.finalize` would hold the whole host, and so this run too if the host's tools refer to it.
        self._system.port.defer(self._follower.drop)

    @property
    def _core(self) -> RunCore:  # type: ignore[override]
        return self._follower.working_here() or RunCore.stand_in(self._system)

    def _awaited(self) -> Follower:
        self._follower.is_awaited = True
        return self._follower

    def _source(self) -> tuple[asyncio.AbstractEventLoop, Stream]:
        return self._follower.loop, self._awaited().stream

    @property
    def id(self) -> str:
        return (self._follower.local or self._follower).stream.run_id

    @property
    def conversation_id(self) -> str:
        return self._follower.conversation.id

    @property
    def owner(self) -> str | None:
        return super().owner or self._follower.conversation.stored.owner

    @property
    def deps(self) -> Any:
        return super().deps if self._follower.working_here() else self._follower.conversation.given.deps

    @property
    def spent(self) -> Spent | None:
        is_away = not (self._follower.result.done() or self._follower.working_here())
        return self._follower.spent_so_far if is_away else super().spent

    @property
    def result(self) -> Future[RunResult]:
        return self._awaited().result

    @property
    def drained(self) -> Future[None]:
        return self._awaited().drained

    def steer(self, message: str) -> bool:
        if self._follower.local:
            return super().steer(message)
        check_prompt(message, "a steering message")
        return not self._follower.result.done() and call_on(
            self._follower.loop, self._follower.steer, message
        )

    def cancel(self) -> None:
        if local := self._follower.local:
            local.cancel_scope.stop()
        call_on(self._follower.loop, self._follower.cancel)
