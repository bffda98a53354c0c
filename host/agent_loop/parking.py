"""A run's side of its completion bus: taking what has arrived, and waiting for what has not."""

import asyncio
import contextlib

from retinue.agent_loop.requests import LimitReached
from retinue.protocol import Deliverable, StateChanged
from retinue.protocol import messages as m
from retinue.runs.bus import CompletionBus
from retinue.runs.context import paused
from retinue.runs.countdown import timer_at
from retinue.runs.run import Run
from retinue.system.future import Future, release
from retinue.system.port import SystemFailure


async def take_arrivals(run: Run, bus: CompletionBus) -> tuple[Deliverable, ...]:
    arrivals = bus.drain()
    try:
        return await arrivals
    except asyncio.CancelledError:
        arrivals.add_done_callback(lambda _: _put_back(bus, arrivals))
        run._hold_until(arrivals)
        raise


def _put_back(bus: CompletionBus, arrivals: Future[tuple[Deliverable, ...]]) -> None:
    """They belong to the conversation's next run."""
    with contextlib.suppress(SystemFailure):  # then the port puts them back, if they come at all
        bus._system._port.send("bus", m.Restore(bus._id, arrivals.get()))


async def park(run: Run, bus: CompletionBus, idle_timeout: float) -> bool:
    """Wait for an arrival or a steering message. True if instead the bus is quiet."""
    loop, stream = run._loop, run._stream
    for scope in run._scopes:
        scope.turn_ended()
    waiter = loop.create_future()
    last_sign = loop.time()
    idle = False
    timer: asyncio.TimerHandle

    def note_activity() -> None:
        nonlocal last_sign
        last_sign = loop.time()

    def check_idle() -> None:
        nonlocal timer, idle
        if last_sign + idle_timeout > timer.when():
            timer = timer_at(loop, last_sign + idle_timeout, check_idle)
        else:
            idle = True
            release(waiter)

    news = bus.wait()
    news.add_done_callback(lambda _: release(waiter))
    timer = timer_at(loop, last_sign + idle_timeout, check_idle)
    run._publish(StateChanged("waiting"))
    run._wake, stream.on_event = lambda: release(waiter), note_activity
    try:
        with paused(run._clock):
            await waiter
    finally:
        timer.cancel()
        run._wake = stream.on_event = None
    if idle and not news.done() and (missing := await bus.operations()):
        names = ", ".join(f"{each.id} ({each.label})" if each.label else each.id for each in missing)
        raise LimitReached("park-idle", f"nothing was heard for {idle_timeout:g} s from: {names}")
    quiet = news.done() and news.get()
    if not quiet:
        run._publish(StateChanged("working"))
    return quiet
