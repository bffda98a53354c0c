"""Ctrl-C and its kin."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from retinue.cli.streams import INTERRUPTED

# A wrapper such as `timeout` can deliver one signal twice, which is not a person who insists.
_ECHO_SECONDS = 1.0


class Interrupts:
    """The first signal calls `stop`. A later one, or any before `stop` is set, cancels the command's task."""

    def __init__(self) -> None:
        self.stop: Callable[[], None] | None = None
        self._last: float | None = None

    def run(self, command: Callable[[], Coroutine[Any, Any, int]]) -> int:
        async def guarded() -> int:
            loop, task = asyncio.get_running_loop(), asyncio.current_task()
            assert task is not None
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
                loop.add_signal_handler(number, self._interrupt, task)
            return await command()

        try:
            return asyncio.run(guarded())
        except asyncio.CancelledError:
            return INTERRUPTED

    def _interrupt(self, task: "asyncio.Task[int]") -> None:
        now = task.get_loop().time()
        if self._last is not None and now - self._last < _ECHO_SECONDS:
            return
        stop, self.stop, self._last = self.stop, None, now
        (stop or task.cancel)()
