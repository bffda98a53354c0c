"""All that an agent loop is told, as one frozen value."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import msgspec

from retinue.backends.base import Backend
from retinue.protocol import Message, ToolCall
from retinue.protocol.limits import check_at_least, check_positive
from retinue.protocol.names import CONCURRENT
from retinue.protocol.records import Starter
from retinue.runs.budget import Budget
from retinue.runs.hooks import Hooks
from retinue.runs.parts import Workflow
from retinue.tools.base import Provider

Summarise = Callable[[Sequence[Message]], str | Awaitable[str]]
Compact = bool | Backend | Summarise


class Limits(msgspec.Struct, frozen=True, gc=False):
    """These bound one loop. Times are in seconds, and `context_window` in tokens."""

    max_rounds: int = 100
    max_identical_calls: int = 5
    max_retries: int = 4
    max_requests: int | None = None
    request_timeout: float | None = None
    tool_timeout: float | None = 900
    park_idle_timeout: float = 1800
    drain_grace: float = 30
    context_window: int | None = None
    outage_timeout: float = 3600

    def __post_init__(self) -> None:
        optional = ("max_requests", "request_timeout", "tool_timeout", "context_window")
        for name, value in msgspec.structs.asdict(self).items():
            if name in ("max_retries", "outage_timeout"):
                check_at_least(value, name, 0)
            elif not (value is None and name in optional):
                check_positive(value, name)


# The thousands of loops of a fan-out have the same limits, so they are checked once.
shared_limits = functools.lru_cache(maxsize=64)(Limits)


class LoopSettings(msgspec.Struct, frozen=True, kw_only=True):
    """An agent's models, tools, instructions and limits.

    `facts` gives what may change under a conversation, such as the date, each as a paragraph by name.
    `notes_near` gives the standing instructions that apply where a call works. A provider that `asks_first`
    stores a call's start itself, once the person has agreed. With `reads_long_texts`, the model is offered
    the tool for that. With `code`, that function answers in place of a model. `new_workflow` is a host's, and
    lets code delegate.
    """

    backends: tuple[Backend, ...]
    limits: Limits
    provider: Provider | None = None
    instructions: str = ""
    budget: Budget | None = None
    concurrent_tools: tuple[str, ...] = CONCURRENT
    identical_call_exempt: tuple[str, ...] = ()
    hooks: tuple[Hooks, ...] = ()
    compact: Compact = True
    on_park: Callable[..., Any] | None = None
    on_unpark: Callable[..., Any] | None = None
    facts: Callable[[], dict[str, str]] | None = None
    notes_near: Callable[[ToolCall], Iterable[str]] | None = None
    asks_first: bool = False
    reads_long_texts: bool = True
    code: Callable[[Any, str], Awaitable[Any]] | None = None
    new_workflow: Callable[[Any, Starter], Workflow] | None = None


def check_compact(compact: object) -> None:
    if not (isinstance(compact, bool) or hasattr(compact, "complete") or callable(compact)):
        raise TypeError("compact must be True, False, a model, or a function from messages to their summary")
