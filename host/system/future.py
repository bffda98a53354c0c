"""The one kind of future that Retinue hands out."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from typing import Any, Generic, TypeVar

from loguru import logger

T = TypeVar("T")

running_loop = asyncio._get_running_loop  # noqa: SLF001 (asyncio exports it, and it never raises)


def on_loop(loop: asyncio.AbstractEventLoop | None) -> bool:
    """Whether the caller is running on `loop`."""
    return loop is not None and running_loop() is loop


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> bool:
    """Calls a function now if on `loop`, and otherwise soon. Gives False if the loop is closed."""
    if on_loop(loop):
        function(*args)
        return True
    try:
        loop.call_soon_threadsafe(function, *args)
    except RuntimeError:
        return False
    return True


class Future(Generic[T]):
    """This is the answer to a request that has already been sent.

    Await it on any event loop, call `get` from another thread, or add a callback.
    Cancelling an awaiter leaves the future alone.
    """

    __slots__ = ("_callbacks", "_done", "_error", "_loop", "_value")

    _value: T

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        self._done = False
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Future[T]], object]] = []

    def done(self) -> bool:
        return self._done

    def get(self, timeout: float | None = None) -> T:
        """Block for the value, or raise `TimeoutError`. Only a done future may be read on its own loop."""
        if not self._done:
            if on_loop(self._loop):
                raise RuntimeError("get() would block the event loop that must resolve it: use await")
            arrived = threading.Event()

            def wake(_: object) -> None:
                arrived.set()

            self.add_done_callback(wake)
            if not arrived.wait(timeout):
                self._forget(wake)
                raise TimeoutError(f"no result within {timeout} s")
        if self._error is not None:
            raise self._error
        return self._value

    def add_done_callback(self, callback: "Callable[[Future[T]], object]") -> None:
        """`callback(future)` runs once, where the future is resolved, or at once. It must not block."""
        self._callbacks.append(callback)
        if self._done:
            self._notify()

    def __await__(self) -> Generator[Any, None, T]:
        if not self._done:
            loop = asyncio.get_running_loop()
            waiter = loop.create_future()

            def wake(_: object) -> None:
                call_on(loop, release, waiter)

            self.add_done_callback(wake)
            try:
                yield from waiter
            finally:
                if not self._done:
                    self._forget(wake)
        return self.get()

    def _notify(self) -> None:
        # Popping is atomic, so a callback added while another thread resolves still runs exactly once.
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self)
            except (Exception, asyncio.CancelledError):
                logger.exception("A future's callback raised")

    def _forget(self, callback: "Callable[[Future[T]], object]") -> None:
        with contextlib.suppress(ValueError):
            self._callbacks.remove(callback)


class Promise(Future[T]):
    """This is a future as its maker sees it. Only the first value counts."""

    __slots__ = ()

    def resolve(self, value: T) -> None:
        if not self._done:
            self._value = value
            self._done = True
            if self._callbacks:
                self._notify()

    def fulfil(self, function: Callable[[], T]) -> None:
        """Resolves with what `function` returns, or fails with what it raises."""
        try:
            value = function()
        except BaseException as error:
            self.fail(error)
        else:
            self.resolve(value)

    def fail(self, error: BaseException) -> None:
        if not self._done:
            self._error = error
            self._done = True
            self._notify()


def failure_of(done: Future[Any]) -> BaseException | None:
    try:
        done.get()
    except BaseException as error:
        return error
    return None


def call_and_wait(
    loop: asyncio.AbstractEventLoop, function: Callable[[], T], timeout: float | None = None
) -> T:
    """Calls a function on `loop`, or here if that is not running, and gives its result to any thread."""
    if on_loop(loop) or not loop.is_running():
        return function()
    promise: Promise[T] = Promise(loop)
    return promise.get(timeout) if call_on(loop, promise.fulfil, function) else function()


def start_task(
    work: Coroutine[Any, Any, T],
    loop: asyncio.AbstractEventLoop | None = None,
    context: Context | None = None,
) -> "asyncio.Task[T]":
    """Makes a task that begins in a later turn. An application's task factory might begin it at once."""
    loop = loop or asyncio.get_running_loop()
    if loop.get_task_factory():
        return asyncio.Task(work, loop=loop, context=context)
    return loop.create_task(work, context=context)


def as_future(work: Awaitable[T]) -> "asyncio.Future[T]":
    return start_task(work) if isinstance(work, Coroutine) else asyncio.ensure_future(work)


def spawn(loop: asyncio.AbstractEventLoop, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
    """Runs a coroutine on `loop`, whether or not anyone waits for it. Any thread may call this."""
    promise: Promise[T] = Promise(loop)

    def begin() -> None:
        _UNDER_WAY.add(task := start_task(work(), loop))
        task.add_done_callback(ended)

    def ended(task: "asyncio.Task[T]") -> None:
        _UNDER_WAY.discard(task)
        promise.fulfil(task.result)

    if not call_on(loop, begin):
        promise.fail(RuntimeError("the event loop is closed"))
    return promise


_UNDER_WAY: set["asyncio.Task[Any]"] = set()  # a loop holds its tasks only weakly


def resolved(value: T) -> Future[T]:
    promise: Promise[T] = Promise(None)
    promise.resolve(value)
    return promise


def release(waiter: "asyncio.Future[None]") -> None:
    if not (waiter.done() or waiter.get_loop().is_closed()):
        waiter.set_result(None)
