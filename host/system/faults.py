"""Telling a fault of the application's code from a stop that is passing through it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from retinue.protocol.text import describe


def is_fault(error: BaseException) -> bool:
    """Whether code has failed by itself.

    It gets a `CancelledError` too if something that it awaits is cancelled, though nobody has stopped it.
    """
    if isinstance(error, Exception | SystemExit):
        return True
    if isinstance(error, KeyboardInterrupt | GeneratorExit):
        return False
    task = asyncio.current_task()
    return task is not None and not task.cancelling()


@contextmanager
def ordinary_faults() -> Iterator[None]:
    """Makes every fault an `Exception`. Another kind would pass for a stop, or end the event loop."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or not is_fault(error):
            raise
        raise RuntimeError(f"it raised {describe(error)}") from error
