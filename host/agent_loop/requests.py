"""Getting one reply: retries, fallback between backends, waiting out an outage, and the silence timeout."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from retinue.agent_loop.health import Health
from retinue.agent_loop.settings import Limits
from retinue.agent_loop.throttle import Throttle
from retinue.backends.base import Backend, BackendError
from retinue.protocol import Reply, Request, RequestEnded, RequestStarted, Spent, Token
from retinue.protocol.records import Paused
from retinue.protocol.text import describe
from retinue.runs import hooks
from retinue.runs.budget import Cap
from retinue.runs.calls import InFlight, check_may_go_on, halt_if_winding_down
from retinue.runs.context import awaiting
from retinue.runs.core import RunCore
from retinue.runs.countdown import Countdown
from retinue.system.world import world_of
from retinue.transcript.history import size_of

SILENCE = 600.0  # a model may reason for minutes without sending a byte
LOCAL_SILENCE = 1800.0  # a model on this machine may take many minutes to load, or to read a prompt
FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 30.0
LONGEST_RETRY_AFTER = 300.0
LONGEST_OUTAGE_PAUSE = 60.0
WORTH_SLEEPING = 20.0
FREE_RETRIES = 50  # 429s that do not count, because the backend is serving others
_SUCCEEDED = RequestEnded()


class Requester:
    """Makes one request. A successful one is charged before another can start.

    An `aside` shows no tokens, and does not wait for an outage to end.
    """

    __slots__ = (
        "_aside",
        "_health",
        "_limits",
        "_run",
        "_silence",
        "_silent",
        "_spoke",
        "_task",
        "_throttle",
        "_timeout",
        "_waited",
        "backend",
    )

    backend: Backend  # the one that replied
    _health: Health
    _task: "asyncio.Task[object]"
    _throttle: Throttle

    def __init__(self, run: RunCore, limits: Limits, aside: bool = False) -> None:
        self._run, self._limits, self._aside = run, limits, aside
        self._silence, self._timeout = Countdown(run.loop), 0.0
        self._spoke = self._silent = False
        pause = run.transcript.history.pause
        self._waited = pause.until - pause.since if pause else 0.0  # for an outage to end

    async def ask(self, backends: Sequence[Backend], request: Request) -> Reply:
        run = self._run
        if run.hooks:
            request = await hooks.before_request(run, request)
        while True:
            began, outages = run.loop.time(), list[BackendError]()
            try:
                return await self._ask_each(backends, request, outages)
            except BackendError as error:
                if error.kind == "overflow" or not outages:
                    raise
                left = self._limits.outage_timeout - self._waited - (run.loop.time() - began)
                advised = min(each.retry_after or 0 for each in outages)
                if advised >= left:
                    raise
                pause = max(advised, min(1 + self._waited / 4, LONGEST_OUTAGE_PAUSE))
                reason = str(error)
            await wait_out(
                run, min(pause * (1 + world_of(run.loop).random() / 4), left), reason, self._waited
            )
            self._waited += run.loop.time() - began

    async def _ask_each(
        self, backends: Sequence[Backend], request: Request, outages: list[BackendError]
    ) -> Reply:
        """An overflow is raised only if no later backend may have a larger window.

        The failures that are worth waiting out are added to `outages`.
        """
        errors: list[str] = []
        overflow, too_small = None, 0
        for backend in self._in_order(backends):
            if overflow and 0 < (getattr(backend, "context_window", None) or 0) <= too_small:
                continue
            self.backend, self._throttle = backend, Throttle.join(self._run.loop, backend)
            self._health, has_fallback = Health.of(backend, self._run.loop), len(errors) + 1 < len(backends)
            try:
                if caps := self._run.ledger.caps():
                    return await self._ask_within(caps, request, has_fallback)
                return await self._ask_with_retries(request, has_fallback)
            except BackendError as error:
                errors.append(str(error))
                if error.kind == "overflow":
                    overflow, too_small = error, getattr(backend, "context_window", None) or 0
                elif self._may_outlast(error):
                    outages.append(error)
            finally:
                self._throttle.part()
        raise overflow or BackendError("; then ".join(errors))

    def _in_order(self, backends: Sequence[Backend]) -> Iterator[Backend]:
        """One that keeps failing comes last, except when it is due to be probed."""
        loop, passed_over = self._run.loop, []
        for backend in backends:
            health = Health.of(backend, loop)
            if health.failures > self._limits.max_retries and not health.take_probe(loop.time()):
                passed_over.append(backend)
            else:
                yield backend
        yield from passed_over

    def _is_down(self, error: BackendError) -> bool:
        """A model that had begun to answer is not down, and asking it for an hour would be paid for."""
        if error.kind not in ("transient", "rate-limit"):
            return False
        return not (self._spoke or error.spent) if error.down is None else error.down

    def _may_outlast(self, error: BackendError) -> bool:
        """An address at which no model has ever answered is more likely wrong than down."""
        if self._aside or not (self._limits.max_retries and self._limits.outage_timeout):
            return False
        return self._is_down(error) and bool(error.down or self._health.has_answered or self._waited)

    async def _ask_within(self, caps: Sequence[Cap], request: Request, has_fallback: bool) -> Reply:
        run = self._run
        size = sum(map(size_of, request.messages))
        with contextlib.ExitStack() as reservations:
            with run.clock:
                for cap in caps:
                    reservations.callback(cap.release, await cap.reserve(size))
            reply = await self._ask_with_retries(request, has_fallback)
            for cap in caps:
                cap.learn(size, reply.spent)
            return reply

    async def _ask_with_retries(self, request: Request, has_fallback: bool) -> Reply:
        run, throttle, max_retries = self._run, self._throttle, self._limits.max_retries
        failures = free = 0
        while True:
            successes = throttle.successes
            if not throttle.try_enter(run.gate):
                with run.clock:
                    await throttle.enter(run.gate, run.shared)
            sent_at = run.loop.time()
            try:
                await halt_if_winding_down(run)
                check_may_go_on(run)
                with InFlight(run):
                    reply = await self._attempt(self.backend, request)
                throttle.succeeded()
                self._health.answered()
                return reply
            except BackendError as error:
                if error.kind == "transient" and self._is_down(error):
                    self._health.failed(run.loop.time())
                    if self._health.failures > max_retries and (has_fallback or self._may_outlast(error)):
                        raise
                if (
                    error.kind not in ("transient", "rate-limit")
                    or (error.retry_after or 0) > LONGEST_RETRY_AFTER
                ):
                    raise
                pause = _pause(run, error, failures)
                if error.kind == "rate-limit":
                    throttle.refused(sent_at)
                    if throttle.is_hopeless(max_retries):
                        raise
                    throttle.pause(_pause(run, error, throttle.pauses_in_vain - 1))
                if error.kind == "rate-limit" and throttle.successes > successes and free < FREE_RETRIES:
                    free += 1
                else:
                    failures += 1
                if failures > max_retries or self._waited:
                    raise
            finally:
                throttle.leave(run.gate)
            await asyncio.sleep(pause)

    async def _attempt(self, backend: Backend, request: Request) -> Reply:
        run = self._run
        self._spoke = self._silent = False
        self._timeout = self._limits.request_timeout or (
            LOCAL_SILENCE if getattr(backend, "local", False) else SILENCE
        )
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._silence.start(self._timeout, self._check_silence)
        run.publish(RequestStarted(backend.name))
        try:
            reply = await backend.complete(request, self._hear)
        except BackendError as failure:
            error = failure
        except asyncio.CancelledError:
            if not self._silent or run.cancel_scope.stopped:
                run.publish(RequestEnded("cancelled", self._spoke))
                raise
            task.uncancel()
            error = BackendError(f"{backend.name} was silent for {self._timeout:g} s", kind="transient")
        except Exception as failure:
            error = BackendError(f"{backend.name} failed with {describe(failure)}")
        else:
            if reply.text is None:  # as OpenAI's SDK has it beside tool calls
                reply = replace(reply, text="")
            self._note_price(reply)
            if reply.spent:
                run.charge(reply.spent, record=self._aside)  # otherwise it is stored with the message
            run.publish(_SUCCEEDED)
            return reply
        finally:
            self._silence.cancel()
        if error.spent:
            run.charge(error.spent, record=True)
        run.publish(RequestEnded(str(error), self._spoke))
        raise error

    def _note_price(self, reply: Reply) -> None:
        """One reply that lost its usage on the way does not make a model with a price unpriced."""
        spent = reply.spent or Spent()
        if spent.cost is not None:
            self._health.has_price = True
        elif spent.total_tokens or not (self._health.has_price or getattr(self.backend, "free", False)):
            for cap in self._run.ledger.caps():
                cap.note_unpriced(self.backend.name)

    def _hear(self, text: str) -> None:
        self._silence.postpone(self._timeout)
        if text:
            self._throttle.progress_at = self._run.loop.time()
            if not self._aside:
                self._spoke = True
                self._run.publish(Token(text))

    def _check_silence(self) -> None:
        """A local server that is busy with our other requests has this one in its queue."""
        left = self._throttle.progress_at + self._timeout - self._run.loop.time()
        if left > 0 and getattr(self.backend, "local", False) and not self._spoke:
            self._silence.start(left, self._check_silence)
        else:
            self._silent = True
            self._task.cancel()


async def wait_out(run: RunCore, seconds: float, reason: str, waited: float) -> None:
    """It counts towards no deadline. A long one is a record, so that its tree can sleep."""
    if seconds >= WORTH_SLEEPING:
        now = world_of(run.loop).now()
        run.record(Paused(reason=reason, since=now - waited, until=now + seconds))
    with awaiting((reason,), person=True):
        await asyncio.sleep(seconds)


def _pause(run: RunCore, error: BackendError, failures: int) -> float:
    jitter = world_of(run.loop).random()
    if error.retry_after is not None:
        return error.retry_after * (1 + jitter / 4)
    return min(FIRST_BACKOFF * 2.0 ** min(failures, 16), LONGEST_BACKOFF) * (1 + jitter) / 2
