"""What the agent loop needs of a model."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from loguru import logger

from retinue.protocol import Log, Reply, Request, Spent
from retinue.runs.context import current_run

Kind = Literal["transient", "rate-limit", "overflow", "permanent"]


class Backend(Protocol):
    """A backend makes one attempt at a request. Retries, fallback and timeouts belong to the loop."""

    @property
    def name(self) -> str:
        """Names the model, as in `openai:gpt-5`."""

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        """Call `on_text` with each piece of text, and with `""` for any other sign of life."""


class BackendError(Exception):
    """An attempt has failed. The message is one line that a person can act on.

    `transient` and `rate-limit` are retried, `overflow` makes the loop shorten the conversation,
    and `permanent` goes on to the next backend. `spent` is what the attempt cost all the same.
    `window` is the limit in tokens that an overflow names, if it does. `down` is True if the server says
    that it is overloaded or unavailable, and False if the fault lies in this one reply.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: Kind = "permanent",
        retry_after: float | None = None,
        spent: Spent | None = None,
        window: int | None = None,
        down: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.spent = spent
        self.window = window
        self.down = down


class Refused(BackendError):
    """The server itself sent this error. `status` is `None` if it came in mid-stream and names none."""

    def __init__(self, message: str, status: int | None = None, body: object = None, **details: Any) -> None:
        super().__init__(message, **details)
        self.status, self.body = status, body


def tell(level: Literal["info", "warning"], message: str) -> None:
    """Tells the current run's readers, or else the log."""
    if run := current_run():
        run.emit(Log(level, message))
    else:
        logger.log(level.upper(), "{}", message)


def well_formed(text: str) -> str:
    """Joins surrogate pairs that arrived in two pieces, and replaces lone ones, which cannot be stored."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
