"""A cap on the requests in flight, each of which holds a socket."""

import asyncio
import resource
from collections.abc import Callable

MOST_BY_DEFAULT = 300
_SECONDS_BETWEEN_SIGNS = 0.25
_SIGNS_A_SECOND = 20_000


def default_connections() -> int:
    """Allows no more than a quarter of the files that this process may open."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MOST_BY_DEFAULT if files == resource.RLIM_INFINITY else max(1, min(MOST_BY_DEFAULT, files // 4))


class Slots:
    """Gives those who wait signs of life, since a queue of our own is not the server's silence."""

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)
        self._waiting: dict[object, Callable[[str], None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, on_text: Callable[[str], None]) -> None:
        if not self._free.locked():
            await self._free.acquire()
            return
        self._waiting[place := object()] = on_text
        if self._timer is None:
            self._schedule()
        try:
            await self._free.acquire()
        finally:
            del self._waiting[place]

    def give_back(self) -> None:
        self._free.release()

    def _schedule(self) -> None:
        pause = max(_SECONDS_BETWEEN_SIGNS, len(self._waiting) / _SIGNS_A_SECOND)
        self._timer = asyncio.get_running_loop().call_later(pause, self._reassure)

    def _reassure(self) -> None:
        self._timer = None
        if self._waiting:
            self._schedule()
        for on_text in list(self._waiting.values()):
            on_text("")
