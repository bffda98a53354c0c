"""Noticing that a scenario depends on a real thread, which no seed can order."""

import threading

NO_THREADS = "system.no-threads"  # it outranks the scenario's own error, which it may have caused
_PATIENCE = 0.2  # real seconds


class RealThreads:
    """`caller` is the first other thread that has called into the loop."""

    def __init__(self) -> None:
        self.caller: str | None = None
        self._own = threading.get_ident()
        self._earlier = set(threading.enumerate())
        self._awaited = set(self._earlier)
        self._called = threading.Event()

    def is_calling(self) -> bool:
        if threading.get_ident() == self._own:
            return False
        self.caller = self.caller or threading.current_thread().name
        self._called.set()
        return True

    def wait_for_new(self) -> None:
        """Before the clock jumps, or a timeout would hide that a thread is the cause."""
        if new := set(threading.enumerate()) - self._awaited:
            self._awaited |= new
            self._called.wait(_PATIENCE)

    def suspects(self) -> list[str]:
        """When nothing else can wake the scenario. A pool's thread may be older than it is."""
        if threading.active_count() > 1 and self._called.wait(_PATIENCE) and self.caller:
            return [self.caller]
        return [thread.name for thread in threading.enumerate() if thread not in self._earlier]


def blame(names: list[str]) -> str:
    return (
        f"the scenario uses a real thread ({', '.join(names)}), which the simulator cannot order. A sync "
        "FastAPI route starts one, for instance: make such code async, or call it with asyncio.to_thread"
    )
