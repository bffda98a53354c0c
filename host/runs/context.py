"""What the code inside a run can know and do without being handed the run."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from retinue.runtime.threads import thread_future

T = TypeVar("T")

RUN: ContextVar[Any] = ContextVar("retinue_run", default=None)


def current_run() -> Any:
    return RUN.get()


@contextmanager
def waiting() -> Iterator[None]:
    yield


@contextmanager
def no_deadline() -> Iterator[None]:
    yield


async def in_thread(function: Callable[[], T]) -> T:
    return await thread_future(function)
