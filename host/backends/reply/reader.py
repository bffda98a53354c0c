"""What the readers of the protocols have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

import msgspec

from retinue.backends.model_text import well_formed
from retinue.backends.reply.sse import Events, TooLarge
from retinue.protocol import Reply, Spent

LONGEST_REPLY = 8 * 2**20  # characters of text, thinking and arguments
PART_SIZE = 32  # what a call or a block counts for, so that empty ones cannot come without end

E = TypeVar("E")


class Reader(ABC, Generic[E]):
    """Gathers the bytes of one stream into a reply.

    `stop_reason` is `None` until the finish signal. Usage may follow that; after `ended`, nothing does.
    `size` grows with all that the model writes, and not with keep-alives.
    """

    def __init__(self, decoder: "msgspec.json.Decoder[E]") -> None:
        self.stop_reason: str | None = None
        self.ended = False
        self.refusal = ""  # what the model said in declining, if it marked that as such
        self.size = 0
        self._events = Events(decoder)
        self._half_character = ""

    def feed(self, data: bytes) -> str:
        """The new text of the answer."""
        return self._take(self._events.feed(data))

    def finish(self) -> str:
        return self._take(self._events.finish())

    @abstractmethod
    def spent(self) -> Spent | None: ...

    @abstractmethod
    def reply(self, provider: str, *, capped: bool) -> Reply:
        """`capped`: the finish reason says that the output cap ended it."""

    @abstractmethod
    def _read(self, events: Iterable[E]) -> str:
        """The text of the answer in these events."""

    def _take(self, events: Iterable[E]) -> str:
        text = self._half_character + self._read(events)
        self.ended = self.ended or self._events.done
        if self.size > LONGEST_REPLY:
            raise TooLarge(f"sent a reply of over {LONGEST_REPLY:,} characters")
        whole = len(text) - ("\ud800" <= text[-1:] <= "\udbff")
        self._half_character = text[whole:]
        return well_formed(text[:whole])


def reported_cost(cost: object) -> float | None:
    """Gateways send NaN or a negative number for a cost that they do not know."""
    if isinstance(cost, bool) or not isinstance(cost, int | float):
        return None
    return float(cost) if 0 <= cost < 1e15 else None
