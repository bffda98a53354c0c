"""What the code inside a run can know and do without being handed the run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from retinue.protocol import StateChanged
from retinue.runs.countdown import Countdown
from retinue.runs.link import Link
from retinue.system.threads import thread_future

if TYPE_CHECKING:
    from retinue.runs.run import Run

T = TypeVar("T")

# Inside `spawn` this holds the link to the parent, which the first run made there takes.
CURRENT: "ContextVar[Run | Link | None]" = ContextVar("retinue_run", default=None)
TOOL_DEADLINE: ContextVar[Countdown | None] = ContextVar("retinue_tool_deadline", default=None)
_NOTHING_TO_PAUSE = nullcontext()


def current_run() -> "Run | None":
    """The run that the caller is part of. Inside `spawn` that is the parent."""
    current = CURRENT.get()
    return current.parent if isinstance(current, Link) else current


def paused(countdown: Countdown | None) -> AbstractContextManager[None]:
    return countdown or _NOTHING_TO_PAUSE


def no_deadline() -> AbstractContextManager[None]:
    """Stops the deadline of the tool call in progress."""
    return paused(TOOL_DEADLINE.get())


@contextmanager
def waiting() -> Iterator[None]:
    """Marks a wait for a person: it counts towards neither a tool's deadline nor working time."""
    run = current_run()
    if run:
        run.emit(StateChanged("waiting"))
    try:
        with no_deadline(), paused(run._clock if run else None):
            yield
    finally:
        if run:
            run.emit(StateChanged("working"))


async def in_thread(function: Callable[[], T]) -> T:
    """A thread cannot be cancelled, so a run whose wait for it is cancelled drains only when it ends."""
    future = thread_future(function)
    try:
        return await future
    finally:
        if not future.done() and (run := current_run()):
            run._hold_until(future)
