"""Turns to search. A conversation gets only a few, so its slow searches hold up none but its own."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import BoundedSemaphore, Event
from weakref import WeakValueDictionary

from retinue.processes.blocking import check
from retinue.runs.context import current_run
from retinue.workspace import limits

_OF_PROCESS = BoundedSemaphore(limits.SEARCHES_IN_PROCESS)
_OF_CONVERSATION: WeakValueDictionary[object, BoundedSemaphore] = WeakValueDictionary()


def share_of(workspace: object) -> BoundedSemaphore:
    """That of the calling agent's whole tree, or outside a run that of the workspace."""
    run = current_run()
    while run is not None and run.parent is not None:
        run = run.parent
    return _OF_CONVERSATION.setdefault(
        run.id if run else workspace, BoundedSemaphore(limits.SEARCHES_AT_ONCE)
    )


@contextmanager
def turn(share: BoundedSemaphore, stop: Event) -> Iterator[float]:
    """Waits for a turn, and gives the time by which the search must end."""
    with ExitStack() as held:
        for slots in (share, _OF_PROCESS):
            while not slots.acquire(timeout=0.1):
                check(stop)
            held.callback(slots.release)
        yield time.monotonic() + limits.SEARCH_SECONDS
