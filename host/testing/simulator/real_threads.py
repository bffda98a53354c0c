"""Noticing that a scenario depends on a real thread, which no seed can order."""

import threading
from collections.abc import Callable

NO_THREADS = "system.no-threads"  # it outranks the scenario's own error, which it may have caused
_PATIENCE = 0.2  # real seconds


class RealThreads:
    def __init__(self, report: Callable[[str], None]) -> None:
        self._report, self._own = report, threading.get_ident()
        self._earlier = set(threading.enumerate())
        self._awaited = set(self._earlier)
        self._called = threading.Event()

    def is_calling(self) -> bool:
        """Whether the caller is another thread than the simulator's. That is reported."""
        if threading.get_ident() == self._own:
            return False
        self._blame(threading.current_thread().name)
        self._called.set()
        return True

    def wait_for_new(self) -> None:
        """Gives a new thread time to show itself before the clock jumps, so no timeout hides the cause."""
        if new := set(threading.enumerate()) - self._awaited:
            self._awaited |= new
            self._called.wait(_PATIENCE)

    def blame_any(self) -> None:
        """Looks for a thread to blame when nothing else can wake the scenario, even an older pool's."""
        if threading.active_count() > 1:
            self._called.wait(_PATIENCE)
        if names := [thread.name for thread in threading.enumerate() if thread not in self._earlier]:
            self._blame(", ".join(names))

    def _blame(self, names: str) -> None:
        self._report(
            f"the scenario uses a real thread ({names}), which the simulator cannot order. A sync FastAPI "
            "route starts one, for instance: make such code async, or call it with asyncio.to_thread"
        )
