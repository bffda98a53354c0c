"""Getting one reply: retries, fallback between backends, and the silence timeout."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from retinue.agent_loop.throttle import Throttle
from retinue.backends.base import Backend, BackendError
from retinue.protocol import Reply, Request, RequestEnded, RequestStarted, Token
from retinue.protocol.text import describe
from retinue.runs.context import paused
from retinue.runs.countdown import timer_at
from retinue.runs.run import Run
from retinue.system.world import world_of

FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 30.0
LONGEST_RETRY_AFTER = 300.0
FREE_RETRIES = 50  # 429s that do not count, because the backend is serving others
_SUCCEEDED = RequestEnded()


class LimitReached(Exception):
    """Ends the run as failed."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def check_may_go_on(run: Run) -> None:
    if run._is_stopped():
        raise asyncio.CancelledError
    if cap := run._ledger.exhausted():
        raise LimitReached("budget-exhausted", cap)


class Requester:
    """Makes one run's requests, one at a time. Each successful one is charged before another can start."""

    __slots__ = ("_heard_at", "_max_retries", "_run", "_silent", "_spoke", "_timeout", "_timer")

    def __init__(self, run: Run, timeout: float, max_retries: int) -> None:
        self._run, self._timeout, self._max_retries = run, timeout, max_retries
        self._heard_at = 0.0
        self._spoke = self._silent = False

    async def ask(self, backends: Sequence[Backend], request: Request) -> Reply:
        errors = []
        for backend in backends:
            throttle = Throttle.join(self._run._loop, backend)
            try:
                return await self._ask_with_retries(backend, throttle, request)
            except BackendError as error:
                if error.kind == "overflow":
                    raise
                errors.append(str(error))
            finally:
                throttle.part()
        raise BackendError("; then ".join(errors))

    async def _ask_with_retries(self, backend: Backend, throttle: Throttle, request: Request) -> Reply:
        run = self._run
        failures = free = 0
        while True:
            successes = throttle.successes
            if not throttle.try_enter(run._gate):
                with paused(run._clock):
                    await throttle.enter(run._gate)
            sent_at = run._loop.time()
            try:
                check_may_go_on(run)
                reply = await self._attempt(backend, request)
                throttle.succeeded()
                return reply
            except BackendError as error:
                if (
                    error.kind not in ("transient", "rate-limit")
                    or (error.retry_after or 0) > LONGEST_RETRY_AFTER
                ):
                    raise
                pause = _pause(run, error, failures)
                if error.kind == "rate-limit":
                    throttle.refused(sent_at)
                    if throttle.is_hopeless(self._max_retries):
                        raise
                    throttle.pause(_pause(run, error, throttle.pauses_in_vain - 1))
                if error.kind == "rate-limit" and throttle.successes > successes and free < FREE_RETRIES:
                    free += 1
                else:
                    failures += 1
                if failures > self._max_retries:
                    raise
            finally:
                throttle.leave(run._gate)
            await asyncio.sleep(pause)

    async def _attempt(self, backend: Backend, request: Request) -> Reply:
        run = self._run
        self._spoke = self._silent = False
        self._heard_at = run._loop.time()
        self._timer = timer_at(run._loop, self._heard_at + self._timeout, self._check_silence)
        run._publish(RequestStarted(backend.name))
        try:
            reply = await backend.complete(request, self._hear)
        except BackendError as failure:
            error = failure
        except asyncio.CancelledError:
            if not self._silent or run._stopping:
                run._publish(RequestEnded("cancelled", self._spoke))
                raise
            assert run._task is not None
            run._task.uncancel()
            error = BackendError(f"{backend.name} was silent for {self._timeout:g} s", kind="transient")
        except Exception as failure:
            error = BackendError(f"{backend.name} failed with {describe(failure)}")
        else:
            if reply.text is None:  # as OpenAI's SDK has it beside tool calls
                reply = replace(reply, text="")
            if reply.spent:
                run._charge(reply.spent, record=False)  # it is stored with the message
            run._publish(_SUCCEEDED)
            return reply
        finally:
            self._timer.cancel()
        if error.spent:
            run._charge(error.spent, record=True)
        run._publish(RequestEnded(str(error), self._spoke))
        raise error

    def _hear(self, text: str) -> None:
        run = self._run
        self._heard_at = run._loop.time()
        if text:
            self._spoke = True
            run._publish(Token(text))

    def _check_silence(self) -> None:
        run, due = self._run, self._heard_at + self._timeout
        if due > self._timer.when():
            self._timer = timer_at(run._loop, due, self._check_silence)
        elif run._task:
            self._silent = True
            run._task.cancel()


def _pause(run: Run, error: BackendError, failures: int) -> float:
    jitter = world_of(run._loop).random()
    if error.retry_after is not None:
        return error.retry_after * (1 + jitter / 4)
    return min(FIRST_BACKOFF * 2.0 ** min(failures, 16), LONGEST_BACKOFF) * (1 + jitter) / 2
