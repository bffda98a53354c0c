"""Getting one reply: retries, fallback between backends, waiting out an outage, and the silence timeout."""

import asyncio
import contextlib
import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from retinue.agent_loop.settings import Limits
from retinue.agent_loop.traffic import Health, Traffic
from retinue.backends.base import Backend, BackendError
from retinue.protocol import Reply, Request, RequestEnded, RequestStarted, Spent, Token
from retinue.protocol.records import Paused
from retinue.protocol.text import describe
from retinue.runs import hooks
from retinue.runs.calls import InFlight, check_may_go_on, halt_if_winding_down
from retinue.runs.context import awaiting
from retinue.runs.core import RunCore
from retinue.runs.countdown import Countdown
from retinue.system.faults import is_fault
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
_MAY_PASS = ("transient", "rate-limit")
_SUCCEEDED = RequestEnded()


class Requester:
    """Makes one request. A successful one is charged before another can start.

    An `aside` shows no tokens, and does not wait for an outage to end.
    """

    backend: Backend  # the one that replied
    _traffic: Traffic
    _task: "asyncio.Task[object] | None"

    def __init__(self, run: RunCore, limits: Limits, aside: bool = False) -> None:
        self._run, self._limits, self._aside, self.caps = run, limits, aside, run.ledger.caps()
        self._silence, self._timeout = Countdown(run.loop), 0.0
        self._spoke = self._silent = False
        pause = run.transcript.history.pause
        self._waited = pause.until - pause.since if pause else 0.0  # for an outage to end

    async def ask(self, backends: Sequence[Backend], request: Request) -> Reply:
        """Tries each backend in turn. It raises an overflow only if no later one may have a larger window."""
        run = self._run
        if run.hooks:
            request = await hooks.before_request(run, request)
        while True:
            began, overflow, too_small = run.loop.time(), None, 0
            errors: list[str] = []
            advice: list[float] = []  # how long to wait, from each failure that is worth waiting out
            for backend in self._in_order(backends) if len(backends) > 1 else backends:
                if overflow and 0 < (getattr(backend, "context_window", None) or 0) <= too_small:
                    continue
                self.backend, self._traffic = backend, Traffic.join(run.loop, backend)
                ask = self._ask_within_caps if self.caps else self._ask_with_retries
                try:
                    return await ask(request, len(errors) + 1 < len(backends))
                except BackendError as error:
                    errors.append(str(error))
                    if error.kind == "overflow":
                        overflow, too_small = error, getattr(backend, "context_window", None) or 0
                    elif self._may_outlast(error):
                        advice.append(error.retry_after or 0)
                finally:
                    self._traffic.part()
            left = self._limits.outage_timeout - self._waited - (run.loop.time() - began)
            if overflow or min(advice, default=math.inf) >= left:
                raise overflow or BackendError("; then ".join(errors))
            await self._wait_out(min(advice), left, "; then ".join(errors))
            self._waited, self.caps = self._waited + run.loop.time() - began, run.ledger.caps()

    async def _wait_out(self, least: float, most: float, reason: str) -> None:
        """Pauses for an outage, outside all deadlines. A long pause is recorded, so the tree can sleep."""
        world = world_of(self._run.loop)
        pause = max(least, min(1 + self._waited / 4, LONGEST_OUTAGE_PAUSE))
        if (pause := min(pause * (1 + world.random() / 4), most)) >= WORTH_SLEEPING:
            now = world.now()
            self._run.record(Paused(reason=reason, since=now - self._waited, until=now + pause))
        with awaiting((reason,), person=True):
            await asyncio.sleep(pause)

    def _in_order(self, backends: Sequence[Backend]) -> Iterator[Backend]:
        """Puts a backend that keeps failing last, except when it is due to be probed."""
        loop, passed_over = self._run.loop, []
        for backend in backends:
            health = Health.of(backend, loop)
            if health.failures > self._limits.max_retries and not health.take_probe(loop.time()):
                passed_over.append(backend)
            else:
                yield backend
        yield from passed_over

    def _is_down(self, error: BackendError) -> bool:
        """Whether the backend is down. One that had begun to answer is not, and retries would cost money."""
        is_down = not (self._spoke or error.spent) if error.down is None else error.down
        return is_down and error.kind in _MAY_PASS

    def _may_outlast(self, error: BackendError) -> bool:
        """Whether to wait for the backend. An address that has never answered is likely just wrong."""
        if self._aside or not (self._limits.max_retries and self._limits.outage_timeout):
            return False
        return self._is_down(error) and bool(error.down or self._traffic.health.has_answered or self._waited)

    async def _ask_within_caps(self, request: Request, has_fallback: bool) -> Reply:
        size = sum(map(size_of, request.messages))
        with contextlib.ExitStack() as reservations:
            with self._run.clock:
                for cap in self.caps:
                    reservations.callback(cap.release, await cap.reserve(size))
            reply = await self._ask_with_retries(request, has_fallback)
            for cap in self.caps:
                cap.learn(size, reply.spent)
            return reply

    async def _ask_with_retries(self, request: Request, has_fallback: bool) -> Reply:
        run, traffic, max_retries = self._run, self._traffic, self._limits.max_retries
        failures = free = 0
        while True:
            successes, sent_at = traffic.successes, run.loop.time()
            if not traffic.try_enter(run.gate, sent_at):
                with run.clock:
                    await traffic.enter(run.gate, run.shared)
                sent_at = run.loop.time()
            try:
                if run.shared.on_idle:
                    await halt_if_winding_down(run)
                check_may_go_on(run)
                with InFlight(run):
                    return await self._attempt(request)
            except BackendError as error:
                if error.kind == "transient" and self._is_down(error):
                    traffic.health.failed(run.loop.time())
                    if traffic.health.failures > max_retries and (has_fallback or self._may_outlast(error)):
                        raise
                if error.kind not in _MAY_PASS or (error.retry_after or 0) > LONGEST_RETRY_AFTER:
                    raise
                pause = _pause(run, error, failures)
                if error.kind == "rate-limit":
                    traffic.refused(sent_at)
                    if traffic.is_hopeless(max_retries):
                        raise
                    traffic.pause(_pause(run, error, traffic.pauses_in_vain - 1))
                if error.kind == "rate-limit" and traffic.successes > successes and free < FREE_RETRIES:
                    free += 1
                else:
                    failures += 1
                if failures > max_retries or self._waited:
                    raise
            finally:
                traffic.leave(run.gate)
            await asyncio.sleep(pause)

    async def _attempt(self, request: Request) -> Reply:
        run, backend = self._run, self.backend
        self._spoke = self._silent = False
        self._timeout = self._limits.request_timeout or (
            LOCAL_SILENCE if getattr(backend, "local", False) else SILENCE
        )
        self._task = asyncio.current_task(run.loop)
        self._silence.start(self._timeout, self._check_silence)
        run.publish(RequestStarted(backend.name))
        try:
            reply = await backend.complete(request, self._hear)
        except BackendError as failure:
            error = failure
        except BaseException as failure:
            if is_fault(failure):
                error = BackendError(f"{backend.name} failed with {describe(failure)}")
            elif self._silent and self._task and not run.cancel_scope.stopped:
                self._task.uncancel()
                error = BackendError(f"{backend.name} was silent for {self._timeout:g} s", kind="transient")
            else:
                run.publish(RequestEnded("cancelled", self._spoke))
                raise
        else:
            self._note_price(reply.spent or Spent())
            if reply.spent:
                run.charge(reply.spent, record=self._aside)  # otherwise it is stored with the message
            run.publish(_SUCCEEDED)
            self._traffic.succeeded()
            # OpenAI's SDK has no text beside tool calls.
            return replace(reply, text="") if reply.text is None else reply
        finally:
            self._silence.cancel()
        if error.spent:
            run.charge(error.spent, record=True)
        run.publish(RequestEnded(str(error), self._spoke))
        raise error

    def _note_price(self, spent: Spent) -> None:
        """Tells the caps of a model that has no price. One reply that lost its usage does not count."""
        health = self._traffic.health
        health.has_price = health.has_price or spent.cost is not None
        for cap in self.caps if spent.cost is None else ():
            if spent.total_tokens or not (health.has_price or getattr(self.backend, "free", False)):
                cap.note_unpriced(self.backend.name)

    def _hear(self, text: str) -> None:
        self._silence.postpone(self._timeout)
        if text:
            self._traffic.progress_at = self._run.loop.time()
            if not self._aside:
                self._spoke = True
                self._run.publish(Token(text))

    def _check_silence(self) -> None:
        """Gives up on a silent backend, unless it is a local server that is busy with our other requests."""
        left = self._traffic.progress_at + self._timeout - self._run.loop.time()
        if left > 0 and getattr(self.backend, "local", False) and not self._spoke:
            self._silence.start(left, self._check_silence)
        elif self._task:
            self._silent = True
            self._task.cancel()


def _pause(run: RunCore, error: BackendError, failures: int) -> float:
    jitter = world_of(run.loop).random()
    if error.retry_after is not None:
        return error.retry_after * (1 + jitter / 4)
    return min(FIRST_BACKOFF * 2.0 ** min(failures, 16), LONGEST_BACKOFF) * (1 + jitter) / 2
