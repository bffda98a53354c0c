"""Ctrl-C and its kin."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from retinue.cli import streams

# A wrapper such as `timeout` can deliver one signal twice, which is not a person who insists.
_ECHO_SECONDS = 1.0


class Interrupts:
    """The first signal calls `stop`. A later one, or any before `stop` is set, cancels the command's task."""

    stdout: streams.Outlet  # while the command runs

    def __init__(self) -> None:
        self.stop: Callable[[], None] | None = None
        self._last: float | None = None
        self._insisted = False

    @property
    def were_heard(self) -> bool:
        return self._last is not None

    def run(self, command: Callable[[], Coroutine[Any, Any, int]]) -> int:
        """Runs a command on a new event loop, whose output cannot keep it from hearing a signal."""

        async def guarded() -> int:
            loop, task = asyncio.get_running_loop(), asyncio.current_task()
            assert task is not None
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            async with streams.unblocked() as outlets:
                self.stdout = outlets[0]
                for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
                    loop.add_signal_handler(number, self._interrupt, task, outlets)
                return await command()

        try:
            return asyncio.run(guarded())
        except asyncio.CancelledError:
            return streams.INTERRUPTED

    def cut_next_wait(self) -> None:
        """Lets a second signal, which has cancelled one wait, cut the next one short as well."""
        if self._insisted and (task := asyncio.current_task()):
            task.cancel()

    def _interrupt(self, task: "asyncio.Task[int]", outlets: tuple[streams.Outlet, ...]) -> None:
        now = task.get_loop().time()
        if self._last is not None and now - self._last < _ECHO_SECONDS:
            return
        for outlet in outlets:
            outlet.is_hurried = True
        self._insisted = self.were_heard and self.stop is None
        stop, self.stop, self._last = self.stop, None, now
        (stop or task.cancel)()
