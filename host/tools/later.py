"""`Later`: a tool's result that comes from outside, perhaps days after the tool has returned."""

import asyncio
import contextlib
from dataclasses import dataclass
from datetime import timedelta

from retinue.protocol import ToolResult
from retinue.protocol import records as r
from retinue.protocol.limits import MAX_RESULT_CHARACTERS
from retinue.protocol.text import describe
from retinue.runs.context import awaiting
from retinue.runs.core import RunCore, current_core
from retinue.stores.base import StoreUnreachable
from retinue.system.alarm import longest_wait
from retinue.system.world import world_of
from retinue.tools import wording
from retinue.tools.results import ToolError, as_result
from retinue.transcript.run_state import OpenCall

_LONGEST_KEY = 900
_RETRY_AFTER = 1.0


@dataclass(frozen=True, kw_only=True, slots=True)
class Later:
    """A tool returns this if its result comes by `Chat.settle`, under `current_run().call_key`.

    At the `timeout`, a `timedelta` or seconds, the result is `default`, or with none an error.
    """

    timeout: timedelta | float | None = None
    default: object = None

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, timedelta | int | float | None):
            raise TypeError(f"timeout must be a timedelta or seconds, not {self.timeout!r}")
        if self.seconds is not None and not 0 <= self.seconds < float("inf"):
            raise ValueError(f"timeout must be a time that is not negative, not {self.timeout!r}")

    @property
    def seconds(self) -> float | None:
        return self.timeout.total_seconds() if isinstance(self.timeout, timedelta) else self.timeout


def defer(call_id: str, later: Later) -> None:
    """Records that the call in progress waits. Its round does the waiting, so a restart changes nothing."""
    run = current_core()
    if run is None or run.shared.post is None or run.transcript.history.open_call(call_id) is None:
        raise ToolError(wording.CANNOT_WAIT)
    until = None if later.seconds is None else world_of(run.loop).now() + later.seconds
    default = None if later.default is None else _as_late_result(later.default)
    if default and default.attachments:
        raise TypeError("the default of Later cannot hold an attachment")
    text, is_error = (default.content, default.is_error) if default else (None, False)
    run.record(r.CallDeferred(call_id=call_id, until=until, default=text, is_error=is_error))


async def late_result(run: RunCore, call: OpenCall) -> ToolResult:
    """Waits for the result. A timeout is posted like any other, so the store decides which was first."""
    deferred = call.deferred
    assert deferred is not None and run.shared.post is not None
    if call.settled:
        run.note_wait_is_over()
    with awaiting((call.key,), person=True) if call.settled is None else contextlib.nullcontext():
        while call.settled is None:
            left = None if deferred.until is None else deferred.until - world_of(run.loop).now()
            if left is not None and left <= 0:
                text, is_error = deferred.default, deferred.is_error or deferred.default is None
                with contextlib.suppress(StoreUnreachable):
                    await run.shared.post(
                        r.CallSettled(
                            key=call.key,
                            result=wording.TIMED_OUT if text is None else text,
                            is_error=is_error,
                        )
                    )
                left = _RETRY_AFTER
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left and min(left, longest_wait(run.loop))):
                    if call.settled is None:
                        await run.transcript.changed()
    return ToolResult(call.call.id, call.settled.result, call.settled.is_error, call.settled.attachments)


def as_settled(call_key: str, result: object) -> r.CallSettled:
    if not (isinstance(call_key, str) and 0 < len(call_key.encode(errors="replace")) <= _LONGEST_KEY):
        raise ValueError(f"{repr(call_key)[:60]} is not the key of a call")
    result = _as_late_result(result)
    if (size := len(result.content)) > MAX_RESULT_CHARACTERS:
        raise ValueError(f"the result has {size:,} characters, and the limit is {MAX_RESULT_CHARACTERS:,}")
    return r.CallSettled(
        key=call_key, result=result.content, is_error=result.is_error, attachments=result.attachments
    )


def _as_late_result(value: object) -> ToolResult:
    """Reads what a tool might have returned or raised, or a `ToolResult`."""
    if isinstance(value, ToolResult):
        return value
    if isinstance(value, BaseException):
        return ToolResult("", str(value) if isinstance(value, ToolError) else describe(value), True)
    try:
        text, attachments = as_result("settle", value)
    except ToolError as error:
        raise TypeError(str(error)) from None
    return ToolResult("", text, False, tuple(attachments))
