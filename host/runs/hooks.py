"""`Hooks`: the application's functions, which see every request, call and child, and how they are called."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from loguru import logger
from msgspec.structs import replace

from retinue.protocol import Request, RunResult, ToolCall, ToolResult
from retinue.protocol.limits import check_positive
from retinue.runs import wording
from retinue.runs.calls import LimitReached, check_not_stopped
from retinue.runs.context import call_back
from retinue.runs.core import RunCore
from retinue.runs.run import Run, run_of

_T = TypeVar("_T")
_Given: TypeAlias = Awaitable[_T | None] | _T | None


@dataclass(frozen=True, slots=True)
class Deny:
    """A hook or a person returns this to refuse. The model reads `reason`."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class Ask(Deny):
    """A person must approve `call`, whatever the rules allow. Where no policy can ask, it is a refusal."""

    call: ToolCall | None = None


GIVES: dict[str, tuple[type, ...]] = {  # what each hook may return, beside None
    "before_prompt": (str, Deny),
    "add_context": (str,),
    "before_answer": (Deny,),
    "before_request": (Request, Deny),
    "before_tool": (ToolCall, Deny),
    "after_tool": (ToolResult, str, Deny),
    "child_started": (),
    "child_ended": (str, Deny),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Hooks:
    """Each hook may be sync or async, and returns `None` to change nothing.

    A hook that raises, or takes longer than `timeout` seconds, denies what it guards.
    """

    before_prompt: Callable[[str], _Given[str | Deny]] | None = None
    add_context: Callable[[], _Given[str]] | None = None
    before_answer: Callable[[RunResult], _Given[Deny]] | None = None
    before_request: Callable[[Request], _Given[Request | Deny]] | None = None
    before_tool: Callable[[ToolCall], _Given[ToolCall | Deny]] | None = None
    after_tool: Callable[[ToolCall, ToolResult], _Given[ToolResult | str | Deny]] | None = None
    child_started: Callable[[Run], _Given[None]] | None = None
    child_ended: Callable[[Run, RunResult], _Given[str | Deny]] | None = None
    timeout: float = 60

    def __post_init__(self) -> None:
        for name in GIVES:
            if not ((hook := getattr(self, name)) is None or callable(hook)):
                raise TypeError(f"{name} must be a function, not {hook!r}")
        check_positive(self.timeout, "timeout")


def as_tuple(hooks: Hooks | Sequence[Hooks] | None) -> tuple[Hooks, ...]:
    given = () if hooks is None else tuple(hooks) if isinstance(hooks, list | tuple) else (hooks,)
    if not all(isinstance(each, Hooks) for each in given):
        raise TypeError("hooks must be a Hooks, or a list of them")
    return given


class _Broken(Deny):
    """The hook failed, so it has not passed what it was shown."""


async def call_hook(hooks: Hooks, name: str, *args: Any) -> Any:
    if (hook := getattr(hooks, name)) is None:
        return None
    try:
        async with asyncio.timeout(hooks.timeout):
            given = await call_back(hook, *args)
        if GIVES[name] and given is not None and not isinstance(given, GIVES[name]):
            raise TypeError(f"it returned {type(given).__name__}")
    except Exception as error:
        logger.exception("The {} hook failed", name)
        # Only its type: the error's own text may hold what the hook was meant to remove.
        return _Broken(wording.hook_failed(name, type(error).__name__))
    return given if GIVES[name] else None


async def answers(run: RunCore, name: str, *args: Any) -> list[Any]:
    """Calls each of the run's hooks of this name, and lists the answers of those that give one."""
    said = [given for hooks in run.hooks if (given := await call_hook(hooks, name, *args))]
    check_not_stopped(run)  # a hook may have swallowed the cancel
    return said


async def before_answer(run: RunCore, result: RunResult, *, may_go_on: bool) -> Deny | None:
    """Gives the refusal, if any, that sends the root back to work. If it may not, the run fails."""
    for given in await answers(run, "before_answer", result):
        if isinstance(given, _Broken) or not may_go_on:
            raise LimitReached("denied", given.reason or "a hook refused the answer", result.text)
        return Deny(given.reason)
    return None


async def before_request(run: RunCore, request: Request) -> Request:
    for hooks in run.hooks:
        given = await call_hook(hooks, "before_request", request)
        if isinstance(given, Deny):
            raise LimitReached("denied", given.reason or "a hook denied the request")
        request = given or request
    return request


async def before_tool(run: RunCore, call: ToolCall) -> ToolCall | Deny:
    asking = None
    for hooks in run.hooks:
        given = await call_hook(hooks, "before_tool", call)
        if isinstance(given, Ask):  # a later hook may still refuse the call
            asking, given = given, given.call
        if isinstance(given, Deny):
            return given
        call = replace(given, id=call.id) if given else call
    return Ask(asking.reason, call) if asking else call


async def after_tool(run: RunCore, call: ToolCall, result: ToolResult) -> ToolResult:
    for hooks in run.hooks:
        given = await call_hook(hooks, "after_tool", call, result)
        if isinstance(given, Deny):
            return ToolResult(call.id, wording.result_withheld(given.reason), True)
        if given is not None:
            result = (
                replace(result, content=given) if isinstance(given, str) else replace(given, call_id=call.id)
            )
    return result


async def child_started(all_hooks: Sequence[Hooks], child: RunCore) -> None:
    for hooks in all_hooks:
        await call_hook(hooks, "child_started", run_of(child))


async def child_ended(
    all_hooks: Sequence[Hooks], child: RunCore, result: RunResult, *, may_go_on: bool = False
) -> RunResult | Deny:
    """Gives the result as the parent may have it, or a `Deny` that sends the child back to work."""
    for hooks in all_hooks:
        given = await call_hook(hooks, "child_ended", run_of(child), result)
        if isinstance(given, str):
            result = replace(result, text=given)
        elif given and may_go_on and not isinstance(given, _Broken):
            return Deny(given.reason)
        elif given:
            return replace(
                result, outcome="failed", text="", reason="denied", detail=given.reason, output=None
            )
    return result


def watching_children(all_hooks: Sequence[Hooks]) -> tuple[Hooks, ...]:
    return tuple(hooks for hooks in all_hooks if hooks.child_started or hooks.child_ended)
