"""Telling a busy process, which has no descriptor or memory to spare, from a file that cannot be had.

A guard that took the one for the other would find nothing to guard, and let everything through.
"""

import asyncio
import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
TRIES, _PAUSE_SECONDS = 1000, 0.01


def raise_if_shortage(error: Exception) -> None:
    if isinstance(error, OSError) and error.errno in SHORTAGES:
        raise error


@contextmanager
def if_possible() -> Iterator[None]:
    """Suppresses every `OSError` but a shortage."""
    try:
        yield
    except OSError as error:
        raise_if_shortage(error)


def patiently(work: Callable[..., T], *arguments: object) -> T:
    """Waits out a shortage for about 10 s. It blocks the thread."""
    for _ in range(TRIES):
        try:
            return work(*arguments)
        except OSError as error:
            if error.errno not in SHORTAGES:
                raise
        time.sleep(_PAUSE_SECONDS)
    return work(*arguments)


async def patiently_on_loop(work: Callable[..., T], *arguments: object) -> T:
    """Does the same on the event loop, whose other tasks must go on in order to free what they hold."""
    for _ in range(TRIES):
        try:
            return work(*arguments)
        except OSError as error:
            if error.errno not in SHORTAGES:
                raise
        await asyncio.sleep(_PAUSE_SECONDS)
    return work(*arguments)
