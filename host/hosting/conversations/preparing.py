"""The time in which the application's `prepare` runs. The claim, and all that is sent to it, must wait."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

_PREPARE_GETS = 60  # seconds
# A set, so that it can be emptied for the tasks that `prepare` has started and that outlast it.
_PREPARING: ContextVar[set[tuple[object, str]]] = ContextVar("retinue_preparing")


@asynccontextmanager
async def preparing(host: object, id: str) -> AsyncIterator[None]:
    _PREPARING.set(marks := {(host, id)})
    try:
        async with asyncio.timeout(_PREPARE_GETS) as limit:
            yield
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"prepare timed out for {id!r}: it may take {_PREPARE_GETS} s") from error
        raise
    finally:
        marks.clear()


def is_preparing(host: object, id: str) -> bool:
    """Whether the caller is that conversation's `prepare`, which would wait for itself at the opening."""
    return (host, id) in _PREPARING.get(())


def check_not_preparing(host: object, id: str) -> None:
    if is_preparing(host, id):
        raise RuntimeError(f"prepare cannot change the conversation {id!r}, which it has yet to prepare")
