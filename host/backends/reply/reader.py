"""What the readers of the protocols have in common: limits, and what a finish reason says of a reply."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, Literal, TypeVar

import msgspec

from retinue.backends.base import BackendError, well_formed
from retinue.backends.reply.sse import Events
from retinue.protocol import Reply, Spent

LONGEST_REPLY = 8 * 2**20  # characters of text, thinking and arguments
PART_SIZE = 32  # what a call or a block counts for, so that empty ones cannot come without end

E = TypeVar("E")
Finish = Literal["whole", "truncated", "overflow", "declined", "transient", "unknown"]

# The worst comes first, for Gemini's reasons in two parts, such as `content_filter: OTHER`.
_REASONS: dict[Finish, str] = {
    "declined": """
        content_filter content_filtered refusal sensitive safety recitation blocklist prohibited_content
        spii language guardrail_intervened error_toxic
    """,
    "overflow": "model_context_window_exceeded context_length_exceeded",
    "transient": """
        error abort aborted cancelled timeout incomplete failed other network_error repetition
        insufficient_system_resource malformed_function_call malformed_model_output malformed_tool_use
        malformed_response unexpected_tool_call too_many_tool_calls schema_enforcement_failed
    """,
    "truncated": "length model_length max_tokens max_output_tokens pause_turn",
    "whole": "stop tool_calls function_call end_turn tool_use stop_sequence eos eos_token completed",
}
_MEANINGS = {reason: finish for finish, reasons in _REASONS.items() for reason in reasons.split()}


def meaning(reason: str) -> Finish:
    if reason in _MEANINGS:
        return _MEANINGS[reason]
    found = {_MEANINGS.get(part.strip()) for part in reason.lower().split(":")}
    return next((finish for finish in _REASONS if finish in found), "unknown")


class Reader(ABC, Generic[E]):
    """Gathers the bytes of one stream into a reply.

    `stop_reason` is `None` until the finish signal. Usage may follow that; after `ended`, nothing does.
    `size` grows with all that the model writes, and not with keep-alives. `cap` is that on its output.
    `signature` is the reply's fingerprint or id, which hints at what kind of server made it.
    """

    def __init__(self, decoder: "msgspec.json.Decoder[E]", cap: int | None) -> None:
        self.stop_reason: str | None = None
        self.ended, self.size, self.spent, self.signature = False, 0, Spent(), ""
        self._events, self._cap = Events(decoder), cap or math.inf
        self._said: list[str] = []  # the pieces of the answer's text
        self._refusal = ""  # what the model said in declining, if it marked that as such
        self._half_character = ""

    def feed(self, data: bytes) -> str:
        """Gives the new text of the answer."""
        return self._take(self._events.feed(data))

    def finish(self) -> str:
        return self._take(self._events.finish())

    def reply(self, provider: str) -> Reply:
        """Gives the reply, or raises `BackendError` if there is no answer to go on with."""
        reason = self.stop_reason
        finish = "transient" if reason is None else meaning(reason)
        if self._refusal:
            raise BackendError(f"declined to answer: {self._refusal}")
        if finish == "declined":
            raise BackendError(f"declined to answer ({reason})")
        if finish == "overflow":
            raise BackendError(f"filled the model's context window ({reason})", kind="overflow")
        if finish != "transient":
            reply = self._reply(provider, well_formed("".join(self._said)), capped=finish == "truncated")
            if finish != "unknown" or reply.text.strip() or reply.tool_calls:
                return reply
        what = f"ended its stream without a whole answer ({reason or 'no finish signal'})"
        raise BackendError(what, kind="transient", down=False if reason else None)

    @abstractmethod
    def _reply(self, provider: str, streamed: str, *, capped: bool) -> Reply:
        """Builds the reply. With `capped`, the finish reason says that the output cap ended it."""

    @abstractmethod
    def _read(self, events: Iterable[E]) -> None: ...

    def _take(self, events: Iterable[E]) -> str:
        known = len(self._said)
        self._read(events)
        text = "".join([self._half_character, *self._said[known:]])
        self.size += len(text) - len(self._half_character)
        self.ended = self.ended or self._events.done
        if self.size > LONGEST_REPLY:
            raise BackendError(f"sent a reply of over {LONGEST_REPLY:,} characters")
        whole = len(text) - ("\ud800" <= text[-1:] <= "\udbff")
        self._half_character = text[whole:]
        return well_formed(text[:whole])


def reported_cost(cost: object) -> float | None:
    """Reads a cost. Gateways send NaN or a negative number for one that they do not know."""
    if isinstance(cost, bool) or not isinstance(cost, int | float):
        return None
    return float(cost) if 0 <= cost < 1e15 else None
