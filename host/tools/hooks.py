"""`Hooks`: the application's functions, which see every request, call and child."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from retinue.protocol import Request, RunResult, ToolCall, ToolResult
from retinue.runs.run import Run

_T = TypeVar("_T")
_Given: TypeAlias = Awaitable[_T | None] | _T | None


@dataclass(frozen=True, slots=True)
class Deny:
    """A refusal. The model reads `reason`."""

    reason: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Hooks:
    """Each may be sync or async, and returns `None` to change nothing.

    A hook that raises, or takes longer than `timeout` seconds, denies what it guards.
    """

    before_request: Callable[[Request], _Given[Request | Deny]] | None = None
    before_tool: Callable[[ToolCall], _Given[ToolCall | Deny]] | None = None
    after_tool: Callable[[ToolCall, ToolResult], _Given[ToolResult | str]] | None = None
    child_started: Callable[[Run], _Given[None]] | None = None
    child_ended: Callable[[Run, RunResult], _Given[str | Deny]] | None = None
    timeout: float = 60
