"""The engine of a `local:` model, in a child process.

A thread would not do: the engine holds Python's lock for as long as it loads, and cannot be interrupted.
"""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from retinue.backends.base import BackendError
from retinue.backends.reply.sse import LONGEST_EVENT
from retinue.protocol.text import one_line
from retinue.system.future import start_task

REMINDER_SECONDS = 20.0
QUANTISING = "quantising, which is done once and takes minutes"
# mistral.rs 0.9.5 can deadlock as it quantises, if the weights leave a little over 11 GiB of memory free:
# later jobs use up the budget that an earlier one waits for. Wider floats leave another amount free.
_READ_AS = ("BF16", "F32")
_IDLE_SHARE = 0.05  # of a core: a thread that waits for Python's lock uses about 0.01
_OVERFLOW = "sequence length is greater than"


class Event(msgspec.Struct):
    """This is one line from the worker."""

    stage: str = ""
    text: str = ""
    error: str = ""
    done: bool = False
    window: int | None = None
    finish_reason: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


class _Usage(NamedTuple):
    cpu_seconds: float
    memory: int


class Engine:
    """An engine belongs to one event loop, and ends with it. Hold `turn` to use it."""

    def __init__(self, name: str, model: str, quantization: str) -> None:
        self.turn = asyncio.Lock()
        self.window: int | None = None
        self._name, self._arguments = name, (model, quantization)
        self._process: asyncio.subprocess.Process | None = None
        self._keeper: asyncio.Task[None] | None = None

    async def load(self, on_progress: Callable[[str], None]) -> None:
        if self._process and self._process.returncode is None:
            return
        for read_as in _READ_AS:
            try:
                if await self._follow_loading(await self._start(read_as), on_progress):
                    return
            except BaseException:
                await self.stop()
                raise
            await self.stop()
            on_progress(f"{self._name}: the engine hung, and was stopped")
        raise BackendError(
            f"{self._name} cannot be loaded: its engine hangs. Free some memory, and try again"
        )

    async def ask(self, fields: dict[str, Any], on_event: Callable[[Event], None]) -> Event:
        """Gives the last event. A cancel ends the process, since nothing else stops it reading a prompt."""
        assert self._process and self._process.stdin
        try:
            self._process.stdin.write(json.dumps(fields, ensure_ascii=False).encode(errors="replace") + b"\n")
            while not ((event := await self._next()).done or event.error):
                on_event(event)
        except BaseException:
            await self.stop()
            raise
        if event.error:
            message = f"{self._name} failed: {one_line(event.error, 400)}"
            if _OVERFLOW in event.error:
                raise BackendError(message, kind="overflow", window=self.window)
            raise BackendError(message)
        return event

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process and self._keeper:
            _kill(process)
            await asyncio.wait([self._keeper])

    async def _start(self, read_as: str) -> int:
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "retinue.backends.local.worker", *self._arguments, read_as),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"},
            limit=LONGEST_EVENT,
            start_new_session=True,  # Ctrl-C is for our own process to handle.
        )
        self._keeper = start_task(_keep(self._process))
        return self._process.pid

    async def _follow_loading(self, pid: int, on_progress: Callable[[str], None]) -> bool:
        """Reports progress until the model is loaded. Gives False if the engine hangs."""
        now = asyncio.get_running_loop().time
        stage, since = "starting", now()
        readings: list[_Usage] = []
        while True:
            try:
                async with asyncio.timeout(REMINDER_SECONDS):
                    event = await self._next()
            except TimeoutError:
                if stage == QUANTISING:
                    readings = [*readings[-2:], _usage(pid)]
                    if len(readings) == 3 and _is_idle(readings[0], readings[2], 2 * REMINDER_SECONDS):
                        return False
                on_progress(f"{self._name}: {stage} ({now() - since:.0f} s so far)")
                continue
            if event.error:
                raise BackendError(f"{self._name} cannot be loaded: {one_line(event.error, 400)}")
            if event.done:
                self.window = event.window
                return True
            stage, since = event.stage, now()
            on_progress(f"{self._name}: {stage}")

    async def _next(self) -> Event:
        process = self._process
        if process and process.stdout and (line := await process.stdout.readline()).endswith(b"\n"):
            return msgspec.json.decode(line, type=Event)
        code = await process.wait() if process else "closed"
        advice = ": memory may have run out" if code == -9 else ""
        raise BackendError(f"the engine of {self._name} ended ({code}){advice}")


async def _keep(process: asyncio.subprocess.Process) -> None:
    """Kills the engine when `asyncio.run` cancels this at its end, so that none outlives its loop."""
    try:
        await process.wait()
    finally:
        _kill(process)
        await process.wait()


def _usage(pid: int) -> _Usage:
    import psutil

    try:
        process = psutil.Process(pid)
        times = process.cpu_times()
        return _Usage(times.user + times.system, process.memory_info().rss)
    except psutil.NoSuchProcess:
        return _Usage(0, 0)


def _is_idle(before: _Usage, after: _Usage, seconds: float) -> bool:
    """Whether it has hung. Reading from a slow disk takes little CPU too, but then memory grows."""
    return after.cpu_seconds - before.cpu_seconds < _IDLE_SHARE * seconds and after.memory <= before.memory


def _kill(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
