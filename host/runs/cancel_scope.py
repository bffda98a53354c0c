"""The one place that holds "a stop has been requested". Whatever is nested in a scope inherits it."""

from typing import NamedTuple

from msgspec import Struct


class Stop(NamedTuple):
    """This is why a run stops. With a `reason` but for `suspended` or `moved`, it fails under that name."""

    reason: str | None = None
    detail: str | None = None


CANCEL = Stop()
# These three leave the run unfinished, and its records as a crash would.
SUSPENDED = "suspended"
BLOCKED = "blocked"  # it cannot go on here
MOVED = "moved"  # it has gone to sleep, or another host has it
_LEAVE_IT_OPEN = (SUSPENDED, BLOCKED, MOVED)


class CancelScope(Struct, eq=False, gc=False):
    """A run has one, and so has each delegation and each batch of calls. Any thread may stop or read it.

    It only says that nothing new may start. Ending what has started is the supervisor's signal.
    """

    parent: "CancelScope | None" = None
    cause: Stop | None = None

    def stop(self, cause: Stop = CANCEL) -> None:
        self.cause = self.cause or cause

    @property
    def stopped(self) -> bool:
        scope: CancelScope | None = self
        while scope is not None:
            if scope.cause is not None:
                return True
            scope = scope.parent
        return False

    @property
    def suspension(self) -> Stop | None:
        scope: CancelScope | None = self
        while scope is not None:
            if scope.cause is not None and scope.cause.reason in _LEAVE_IT_OPEN:
                return scope.cause
            scope = scope.parent
        return None
