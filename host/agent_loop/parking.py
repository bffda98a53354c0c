"""A run's side of its completion bus: taking what has arrived, and waiting for what has not."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from loguru import logger

from retinue.agent_loop.settings import LoopSettings
from retinue.protocol import AnyEvent, Deliverable, StateChanged
from retinue.protocol import messages as m
from retinue.runs.bus import BusCore
from retinue.runs.calls import LimitReached
from retinue.runs.context import resting
from retinue.runs.core import RunCore
from retinue.system.faults import ordinary_faults
from retinue.system.future import Future, release
from retinue.system.port import SystemFailure

_AWAITED_NAMED = 16


async def take_arrivals(run: RunCore) -> tuple[Deliverable, ...]:
    """Drains the bus. Turns that are only on record, as after a restart, are older and so come first."""
    recorded = dict(run.transcript.history.queued)
    arrivals = await _drain(run, run.bus) if run.bus and run.bus.used else ()
    brought = {turn.origin.key for turn in arrivals if turn.origin} if recorded else ()
    return (*(turn for key, turn in recorded.items() if key not in brought), *arrivals)


async def _drain(run: RunCore, bus: BusCore) -> tuple[Deliverable, ...]:
    arrivals = bus.drain()
    try:
        return await arrivals
    except asyncio.CancelledError:
        arrivals.add_done_callback(lambda _: _put_back(bus, arrivals))
        run.hold_until(arrivals)
        raise


def _put_back(bus: BusCore, arrivals: Future[tuple[Deliverable, ...]]) -> None:
    """Returns the turns that a cancelled run had drained, for the conversation's next run."""
    with contextlib.suppress(SystemFailure):  # then the port puts them back, if they come at all
        bus.send(m.Restore(bus.id, arrivals.get()))


async def park(run: RunCore, bus: BusCore, settings: LoopSettings, mail: "asyncio.Future[None]") -> bool:
    """Waits for an arrival, or for `mail`. Gives True if instead the bus is quiet."""
    for scope in run.scopes:
        scope.turn_ended()
    state: m.BusState = await bus.survey(_AWAITED_NAMED)
    if state.quiet or state.queued or mail.done():
        return state.quiet
    awaiting = tuple(operation.id for operation in state.operations)
    news, outcome = bus.wait(), "error"
    news.add_done_callback(lambda _: release(mail))
    run.publish(StateChanged("waiting", awaiting))
    with run.clock, resting():
        try:
            await _call_hook(settings.on_park, awaiting=awaiting)
            if not await _wait_unless_idle(run, mail, settings.limits.park_idle_timeout) and not news.done():
                await _fail_as_idle(bus, settings.limits.park_idle_timeout)
            quiet = news.done() and news.get()
            outcome = "quiet" if quiet else "news"
        finally:
            await _call_hook(settings.on_unpark, awaiting=awaiting, outcome=outcome)
    if not quiet:
        run.publish(StateChanged("working"))
    return quiet


async def _wait_unless_idle(run: RunCore, woken: "asyncio.Future[None]", timeout: float) -> bool:
    idle = False

    def note_activity(_: AnyEvent) -> None:
        run.idle.postpone(timeout)

    def give_up() -> None:
        nonlocal idle
        idle = True
        release(woken)

    run.idle.start(timeout, give_up)
    run.stream.listen(note_activity, from_start=False)
    try:
        await woken
    finally:
        run.idle.cancel()
        run.stream.unlisten(note_activity)
    return not idle


async def _fail_as_idle(bus: BusCore, timeout: float) -> None:
    if missing := (await bus.survey(None)).operations:
        names = ", ".join(f"{each.id} ({each.label})" if each.label else each.id for each in missing)
        raise LimitReached("park-idle", f"nothing was heard for {timeout:g} s from: {names}")


async def _call_hook(hook: Callable[..., Any] | None, **arguments: object) -> None:
    try:
        with ordinary_faults():
            if hook and inspect.isawaitable(made := hook(**arguments)):
                await made
    except Exception:
        logger.exception("A park hook raised")
