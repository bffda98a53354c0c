"""What the code inside a run can know and do without being handed the run."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from retinue.protocol import StateChanged
from retinue.runs.activity import Strand
from retinue.runs.calls import BATCH, current_batch
from retinue.runs.core import RunCore, current_core
from retinue.runs.countdown import Countdown
from retinue.runs.run import Run, run_of
from retinue.system.faults import ordinary_faults
from retinue.system.future import call_on
from retinue.system.threads import thread_future

T = TypeVar("T")
Clocks = list[tuple[RunCore, Countdown | Strand]]  # each with the run on whose loop it is used


def current_run() -> Run | None:
    """Give the run that the caller is part of. Inside `spawn` that is the parent."""
    core = current_core()
    return run_of(core) if core else None


def no_deadline() -> AbstractContextManager[None]:
    """Stops the deadline of the tool call in progress."""
    return _paused(_deadline())


def resting() -> AbstractContextManager[None]:
    """Marks a wait for other agents or the outside. A tree in which all agents rest is not working."""
    return _paused(_strand())


def waiting() -> AbstractContextManager[None]:
    """Marks a wait for a person: it counts towards no deadline and no working time, anywhere in the tree."""
    return awaiting((), person=True)


@contextmanager
def awaiting(what: tuple[str, ...], *, person: bool) -> Iterator[None]:
    run = current_core()
    if run is None:
        yield
        return
    call_on(run.loop, run.publish, StateChanged("waiting", what))
    try:
        with _paused([*_strand(), *(_clocks_above(run) if person else [(run, run.clock), *_deadline()])]):
            yield
    finally:
        call_on(run.loop, run.publish, StateChanged("working"))


def _deadline() -> Clocks:
    batch = BATCH.get()
    return [(batch.run, batch.deadline)] if batch and batch.run is current_core() else []


def _strand() -> Clocks:
    run, batch = current_core(), current_batch()
    strand = (batch and batch.strand) or (run and run.strand)
    return [(run, strand)] if run and strand else []


def _clocks_above(run: RunCore) -> Clocks:
    """Gives the clocks of the run, and of every run and call that waits for it."""
    clocks: Clocks = []
    for above in run.lineage():
        clocks += [(above, above.clock), (above, above.idle)]
        if above.caller and above.caller.strand:
            clocks.append((above.caller, above.caller.strand))
    batch = BATCH.get()
    while batch:
        clocks.append((batch.run, batch.deadline))
        batch = batch.outer
    return clocks


@contextmanager
def _paused(clocks: Clocks) -> Iterator[None]:
    """Holds the clocks still. Any thread may use it."""
    for run, clock in clocks:
        call_on(run.loop, clock.pause)
    try:
        yield
    finally:
        for run, clock in reversed(clocks):
            call_on(run.loop, clock.unpause)


async def in_thread(function: Callable[[], T]) -> T:
    """Calls a function on a thread. No cancel can reach that, so the run drains only when it has ended."""
    future = thread_future(function)
    if batch := current_batch():
        batch.note_thread()
    try:
        return await future
    finally:
        if not future.done() and (run := current_core()):
            run.hold_until(future)


async def call_back(callback: Callable[..., Any], *args: Any) -> Any:
    """Calls a function of the application's. A sync one may block, so it gets a thread."""
    is_async = inspect.iscoroutinefunction(callback)
    with ordinary_faults():
        given = callback(*args) if is_async else await in_thread(lambda: callback(*args))
        return await given if inspect.isawaitable(given) else given
