"""What the adapters share: another framework's agent, reported as a run."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any

import msgspec

from retinue.agent_loop.wording import sent_back
from retinue.backends.loading import load_aside
from retinue.integrations.foreign_calls import calling
from retinue.protocol import RequestEnded, RequestStarted, RunResult, Spent, Token, ToolEnded, ToolStarted
from retinue.protocol.spend import spent_beyond
from retinue.protocol.text import describe
from retinue.runs.budget import Budget
from retinue.runs.calls import LimitReached, check_may_go_on
from retinue.runs.ending import review_answer
from retinue.runs.hooks import Deny
from retinue.runs.run import Run
from retinue.system.handle import core_of
from retinue.tools.results import for_json

Send = Callable[["Reporter", str], Awaitable[str]]


def start_foreign(send: Send, prompt: str, budget: Budget | None) -> Run:
    """Starts the run. `send` gives the agent a message in the same talk, and returns its answer."""
    return Run.start(lambda run: Reporter(run).run_to_end(send, prompt), budget=budget)


class Reporter:
    """Turns what a framework's hooks see, on any thread, into a run's events and spend."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._text = ""
        self._requests = self._tool_uses = 0
        self._tools: dict[str, str] = {}
        self._limit: LimitReached | None = None
        self._meter: object = None
        self._counted: Spent | None = None  # as much of the meter's total as has been charged
        self._enclosing = _INNERMOST.get()
        _INNERMOST.set(self)

    async def run_to_end(self, send: Send, prompt: str) -> RunResult:
        try:
            # Reading the list of prices takes most of a second, which must not hold up the event loop.
            await load_aside(lambda: priced(Spent(input_tokens=1), "gpt-4o", "openai"))
            result = await self._converse(send, prompt)
            self._text = result.text
        except asyncio.CancelledError:
            result = RunResult("cancelled")
        except Exception as error:
            limit = self._limit  # a framework may have wrapped it in an error of its own
            reason, detail = (limit.reason, str(limit)) if limit else ("error", describe(error))
            result = RunResult("failed", reason=reason, detail=detail)
        cause = result.detail or "cancelled"
        for _ in range(self._requests):
            self.request_failed(cause)
        for call_id in list(self._tools):
            self.tool_ended(call_id, cause, is_error=True)
        return msgspec.structs.replace(result, text=self._text, tool_uses=self._tool_uses)

    async def _converse(self, send: Send, prompt: str) -> RunResult:
        core = core_of(self._run)
        form = core.link.answer_format if core.link else None
        message = f"{prompt}\n\n{form.instructions}" if form else prompt
        corrected = times_sent_back = 0
        while True:
            self._counted = None
            with calling(core):
                result = RunResult("completed", await send(self, message), tool_uses=self._tool_uses)
            if form and (result := form.check(result)).outcome != "completed":
                if corrected >= form.retries:
                    return result
                corrected, message = corrected + 1, form.correction(result.detail or "")
                continue
            ruling = await review_answer(core, result, times_sent_back)
            if not isinstance(ruling, Deny):
                return ruling
            times_sent_back, message = times_sent_back + 1, sent_back(ruling.reason)

    def request_started(self, model: str) -> None:
        """Raises if the run was stopped, or a cap in its tree has been reached."""
        try:
            check_may_go_on(core_of(self._run))
        except LimitReached as limit:
            self._limit = limit
            raise
        self._requests += 1
        self._run.emit(RequestStarted(model))

    def request_ended(self, text: str, spent: Spent) -> None:
        if text:
            self._text = text
            self._run.emit(Token(text))
        self._charge(spent)
        self._requests -= 1
        self._run.emit(RequestEnded())

    def request_failed(self, cause: str) -> None:
        self._requests -= 1
        self._run.emit(RequestEnded(cause))

    def catch_up(self, meter: object, total: Spent) -> None:
        """Charges what is new on `meter`, the framework's own count, which covers agents inside tools too."""
        self._meter = meter
        if self.reader_of(meter) is not self:
            return
        if self._counted is None:
            self._counted = total
        elif unreported := spent_beyond(total, self._counted):
            self._charge(unreported)

    def tool_started(self, call_id: str, name: str, arguments: str) -> None:
        self._tools[call_id] = name
        self._tool_uses += 1
        self._run.emit(ToolStarted(call_id, name, arguments))

    def tool_ended(self, call_id: str, output: object, is_error: bool = False) -> None:
        if (name := self._tools.pop(call_id, None)) is not None:
            self._run.emit(ToolEnded(call_id, name, as_text(output), is_error))

    def _charge(self, spent: Spent) -> None:
        if spent.total_tokens:  # the frameworks count zero where a provider reported nothing
            self._run.add_spend(spent)
            (self.reader_of(self._meter) or self).count(spent)

    def count(self, charged: Spent) -> None:
        self._counted = self._counted and self._counted + charged

    def reader_of(self, meter: object) -> "Reporter | None":
        """Finds who reads a shared meter. The outermost agent does, so that nothing is charged twice."""
        outer = self._enclosing.reader_of(meter) if self._enclosing else None
        return outer or (self if meter is not None and meter is self._meter else None)


_INNERMOST: ContextVar[Reporter | None] = ContextVar("retinue_reporter", default=None)


def awaits_approval(tools: Iterable[str]) -> RuntimeError:
    return RuntimeError(f"the agent stopped for approval of {', '.join(tools)}, which did not run")


def as_answer(output: object) -> str:
    """Makes text of an answer. A structured one becomes JSON, or raises if it cannot."""
    if output is None or isinstance(output, str):
        return output or ""
    return msgspec.json.encode(output, enc_hook=_in_json).decode()


def _in_json(value: Any) -> object:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else for_json(value)


def as_text(value: object) -> str:
    """Makes text of what is only shown, and so need not be whole."""
    try:
        return as_answer(value)
    except (TypeError, ValueError, RecursionError):
        return str(value)


def priced(spent: Spent, model: str, provider: str, *, cached_for_an_hour: int | None = None) -> Spent:
    """Adds the list price, if the provider lists the model. Cache writes that last an hour cost more."""
    from genai_prices import Usage, calc_price

    try:
        usage = Usage(
            input_tokens=spent.input_tokens,
            output_tokens=spent.output_tokens,
            cache_read_tokens=spent.cache_read_tokens,
            cache_write_tokens=spent.cache_write_tokens,
            cache_write_1h_tokens=cached_for_an_hour,
        )
        cost = float(calc_price(usage, model, provider_id=provider).total_price)
    except (LookupError, ValueError):
        return spent
    return msgspec.structs.replace(spent, cost=cost)
