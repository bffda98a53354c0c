"""When this process comes back to a conversation that it does not hold. Used on the host's loop."""

import asyncio
from collections.abc import Callable

from retinue.stores.base import NotFound
from retinue.system.alarm import Alarm
from retinue.system.world import world_of
from retinue.transcript.history import History

_CLAIM_AGAIN_AFTER = (0.25, 0.5, 1, 2, 4, 4)  # and then at each poll: a lease ends without a signal


class Waking:
    """Timers that call `wake` when a sleeper's time has come, and `contest` a while after a failed claim."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, wake: Callable[[], object], contest: Callable[[], object]
    ) -> None:
        self._world, self._alarm, self._wake, self._contest = world_of(loop), Alarm(loop), wake, contest
        self.is_asleep_here = False  # it fell asleep here, so it is this process's to wake
        self._has_sleeping_run = False
        self._refusals = 0  # how often in a row it could not open the conversation, or keep it

    @property
    def was_refused(self) -> bool:
        return self._refusals > 0

    @property
    def has_sleeping_run(self) -> bool:
        """Whether it sleeps here in the middle of a run, and not only until a schedule's time."""
        return self.is_asleep_here and self._has_sleeping_run

    def note_claim(self, error: BaseException | None) -> None:
        """Takes the outcome of a try to open it. Another holder, an outage or `prepare` may prevent that."""
        if isinstance(error, NotFound | None):
            self._refusals = 0
        else:
            self.try_again()

    def try_again(self) -> None:
        self._refusals += 1
        if self._refusals <= len(_CLAIM_AGAIN_AFTER):
            self._alarm.set(_CLAIM_AGAIN_AFTER[self._refusals - 1], self._contest)

    def note_release(self, history: History, *, fell_asleep: bool, is_wanted: bool) -> None:
        """Decides whether the conversation that was just let go sleeps here, and if so sets the alarm."""
        standing = history.standing(self._world.now(), None)
        is_due = fell_asleep and standing.state == "working"  # its mail came while it was being looked at
        self._has_sleeping_run = is_due or standing.state == "waiting"
        has_schedule = standing.state == "idle" and bool(history.schedules)
        self.is_asleep_here = is_wanted and (self._has_sleeping_run or has_schedule)
        self._alarm.cancel()
        if self.is_asleep_here and standing.wake_at is not None:
            self._alarm.set_at(standing.wake_at, self._wake)

    def forget(self) -> None:
        self.is_asleep_here, self._refusals = False, 0

    def close(self) -> None:
        self._alarm.close()
