"""The library's logged warnings, which it keeps from an application unless asked."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from loguru import logger

from retinue.cli.streams import tell
from retinue.display import text
from retinue.protocol.text import describe

if TYPE_CHECKING:
    from loguru import Message

_TOLD_BY_CALLBACK = "retinue.mcp_client.client"
_tellers: list[Callable[[str], object]] = [lambda warning: tell(f"retinue: {text.line(warning, 2000)}")]


def warn(warning: str) -> None:
    _tellers[-1](warning)


@contextlib.contextmanager
def through(teller: Callable[[str], object]) -> Iterator[None]:
    """While something else has the screen. `teller` is called on any thread."""
    _tellers.append(teller)
    try:
        yield
    finally:
        _tellers.pop()


@contextlib.contextmanager
def logged_warnings_shown() -> Iterator[None]:
    with contextlib.suppress(ValueError):
        logger.remove(0)  # loguru's own, which prints every level, with tracebacks
    sink = logger.add(_take, level="WARNING", filter={"": False, "retinue": True, _TOLD_BY_CALLBACK: False})
    logger.enable("retinue")
    try:
        yield
    finally:
        logger.disable("retinue")
        logger.remove(sink)


def _take(message: "Message") -> None:
    words, raised = message.record["message"], message.record["exception"]
    warn(f"{words}: {describe(raised.value)}" if raised and raised.value else words)
