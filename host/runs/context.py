"""What the code inside a run can know and do without being handed the run."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

from retinue.protocol import StateChanged
from retinue.runs.activity import Strand
from retinue.runs.calls import BATCH, CallBatch, current_batch
from retinue.runs.core import RunCore, current_core
from retinue.runs.countdown import Countdown
from retinue.runs.run import Run, run_of
from retinue.system.future import call_on
from retinue.system.threads import thread_future

T = TypeVar("T")


def current_run() -> Run | None:
    """The run that the caller is part of. Inside `spawn` that is the parent."""
    core = current_core()
    return run_of(core) if core else None


def no_deadline() -> AbstractContextManager[None]:
    """Stops the deadline of the tool call in progress."""
    batch = BATCH.get()
    return _paused(batch.run, [batch.deadline]) if batch and batch.run is current_core() else nullcontext()


def resting() -> AbstractContextManager[None]:
    """The caller waits for other agents or for the outside. A tree in which all do so is not working."""
    run, batch = current_core(), current_batch()
    strand = (batch and batch.strand) or (run and run.strand)
    return _paused(run, [strand]) if run and strand else nullcontext()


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
        with ExitStack() as pauses:
            pauses.enter_context(resting())
            if person:
                for above in run.lineage():
                    pauses.enter_context(_paused(above, [above.clock, above.idle]))
                    if above.caller and above.caller.strand:
                        pauses.enter_context(_paused(above.caller, [above.caller.strand]))
                for batch in _batches(BATCH.get()):
                    pauses.enter_context(_paused(batch.run, [batch.deadline]))
            else:
                pauses.enter_context(_paused(run, [run.clock]))
                pauses.enter_context(no_deadline())
            yield
    finally:
        call_on(run.loop, run.publish, StateChanged("working"))


def _batches(batch: CallBatch | None) -> Iterator[CallBatch]:
    while batch is not None:
        yield batch
        batch = batch.outer


@contextmanager
def _paused(run: RunCore, countdowns: Sequence[Countdown | Strand]) -> Iterator[None]:
    """Pauses the countdowns on their run's loop, so any thread may use it."""
    for countdown in countdowns:
        call_on(run.loop, countdown.pause)
    try:
        yield
    finally:
        for countdown in countdowns:
            call_on(run.loop, countdown.unpause)


async def in_thread(function: Callable[[], T]) -> T:
    """A thread cannot be cancelled, so a run whose wait for it is cancelled drains only when it ends."""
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
    given = (
        callback(*args) if inspect.iscoroutinefunction(callback) else await in_thread(lambda: callback(*args))
    )
    return await given if inspect.isawaitable(given) else given
