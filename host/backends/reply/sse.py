"""Server-sent events. All that one read brought are decoded in one typed pass."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import msgspec

from retinue.backends.base import BackendError
from retinue.backends.reply.failures import reported
from retinue.protocol.text import json_object

LONGEST_EVENT = 16 * 2**20

E = TypeVar("E")

_DATA = re.compile(rb"\ndata: ?([^\n]*)")
_NAME = re.compile(rb"\nevent: ?([^\n]*)")
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_DONE = b"[DONE]"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def unreadable(why: object) -> BackendError:
    return BackendError(f"sent an unreadable event: {why}", kind="transient", down=False)


class Events(Generic[E]):
    def __init__(self, decoder: "msgspec.json.Decoder[E]") -> None:
        self.done = False
        self._decoder = decoder
        self._pending = bytearray()
        self._after_return = False

    def feed(self, data: bytes) -> Iterable[E]:
        """Gives the events that `data` completes."""
        if self._after_return:
            data = data.removeprefix(b"\n")
        self._after_return = data.endswith(b"\r")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        pending = self._pending
        searched = max(len(pending) - 1, 0)
        pending += data
        end = pending.rfind(b"\n\n", searched)
        if end < 0:
            if len(pending) > LONGEST_EVENT:
                raise BackendError(f"sent a line or an event of over {LONGEST_EVENT >> 20} MiB")
            return ()
        batch = bytes(pending[:end])
        del pending[: end + 2]
        return self._decode(batch)

    def finish(self) -> Iterable[E]:
        """Gives a last event that no blank line followed. Some gateways send a plain JSON error instead."""
        rest = bytes(self._pending).strip()
        body = json_object(rest.decode(errors="replace")) if rest.startswith(b"{") else None
        if body and body.get("error"):
            raise reported(body)
        return self._decode(rest)

    def _decode(self, batch: bytes) -> Iterable[E]:
        batch = b"\n" + batch.removeprefix(_BYTE_ORDER_MARK)
        lines = _DATA.findall(batch)
        if lines and lines[-1].startswith(_DONE):
            lines.pop()
            self.done = True
        try:
            return self._decoder.decode_lines(b"\n".join(lines))
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return self._one_by_one(batch)

    def _one_by_one(self, batch: bytes) -> Iterator[E]:
        """Decodes more slowly what is not strict JSON, such as `NaN` or half of a character."""
        for event in batch.split(b"\n\n"):
            data = b"\n".join(_DATA.findall(b"\n" + event)).strip()
            name = b"".join(_NAME.findall(b"\n" + event))
            if data.startswith(_DONE):
                self.done = True
                return
            if not data or name in _KEEP_ALIVES:
                continue
            try:
                parsed: Any = json.loads(data.decode())
                yield msgspec.convert(parsed, self._decoder.type, strict=False)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                if name == b"error":
                    raise reported(data.decode(errors="replace")) from None
                raise unreadable(error) from None
