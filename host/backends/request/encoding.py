"""Request bodies as bytes. A long conversation keeps its encoding, so a turn pays only for what is new."""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from retinue.backends.model_text import well_formed
from retinue.backends.request.history import Tidier
from retinue.protocol import Message

Json = dict[str, Any]

KEPT_BYTES = 32 * 2**20
KEPT_SECONDS = 600
_FEWEST_WORTH_KEEPING = 10  # messages
_BYTES_TO_HOLD_A_MESSAGE = 200


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(_well_formed(value))


def _well_formed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed(each) for each in value]
    return well_formed(value) if isinstance(value, str) else value


class Writer(Protocol):
    """Turns one conversation's tidied messages, in order, into a protocol's items."""

    @property
    def valid_id(self) -> re.Pattern[str]: ...

    def items(self, messages: Sequence[Message]) -> list[Json]: ...


W = TypeVar("W", bound=Writer)


class Encoded(Generic[W]):
    """A conversation: the JSON of the turns that nothing later can change, and the `recent` ones."""

    def __init__(self, writer: W, terms: object) -> None:
        self.writer, self.terms = writer, terms
        self.messages: Sequence[Message] = ()
        self.recent: list[Message] = []
        self.used_at = 0.0
        self._tidier = Tidier(writer.valid_id)
        self._settled = bytearray()

    @property
    def size(self) -> int:
        recent = sum(len(message.content) for message in self.recent)
        return len(self._settled) + recent + _BYTES_TO_HOLD_A_MESSAGE * len(self.messages)

    def extend_to(self, messages: Sequence[Message]) -> None:
        self._tidier.extend(messages[len(self.messages) :])
        self.messages = messages
        if settled := self._tidier.take_settled():
            self._settled += encode(self.writer.items(settled))[1:-1] + b","
        self.recent = self._tidier.rest()

    def body(self, fields: Mapping[str, Any], key: str, recent: list[Json]) -> bytes:
        """`fields` without those that are `None`, and all the conversation's items under `key`."""
        head = encode({name: value for name, value in fields.items() if value is not None})
        return b"".join((head[:-1], b',"%b":[' % key.encode(), self._settled, encode(recent)[1:], b"}"))


class Encodings:
    """The conversations that a backend sent lately, each found by the identity of its last message."""

    def __init__(self) -> None:
        self._kept: OrderedDict[int, tuple[Encoded[Any], int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()  # A backend may serve event loops on several threads.

    def __reduce__(self) -> tuple[type["Encodings"], tuple[()]]:
        """A backend that is copied to another process starts with none."""
        return Encodings, ()

    @contextmanager
    def of(self, messages: Sequence[Message], terms: object, writer: Callable[[], W]) -> Iterator[Encoded[W]]:
        """`terms` is all else that the encoding depends on."""
        messages = tuple(messages)
        keep = len(messages) >= _FEWEST_WORTH_KEEPING
        encoded = self._take(messages) if keep else None
        if encoded is None or encoded.terms != terms or messages[: len(encoded.messages)] != encoded.messages:
            encoded = Encoded(writer(), terms)
        encoded.extend_to(messages)
        yield encoded
        if keep:
            self._keep(encoded)

    def _take(self, messages: Sequence[Message]) -> Encoded[Any] | None:
        with self._lock:
            key = next((id(message) for message in reversed(messages) if id(message) in self._kept), None)
            return None if key is None else self._remove(key)

    def _keep(self, encoded: Encoded[Any]) -> None:
        encoded.used_at = now = time.monotonic()
        key, size = id(encoded.messages[-1]), encoded.size
        with self._lock:
            if key in self._kept:
                self._remove(key)
            self._kept[key] = encoded, size
            self._size += size
            while self._kept:
                key, (oldest, _) = next(iter(self._kept.items()))
                if self._size <= KEPT_BYTES and now - oldest.used_at < KEPT_SECONDS:
                    break
                self._remove(key)

    def _remove(self, key: int) -> Encoded[Any]:
        encoded, size = self._kept.pop(key)
        self._size -= size
        return encoded
