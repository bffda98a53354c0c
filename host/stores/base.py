"""What a store is.

A conversation is a set of logs and blobs under one id. A log is a list of lines numbered from 1: the
root agent's is named "", a child's by its agent id, a grandchild's "child/grandchild", and the
conversation's events are in `EVENTS`. Each line is a JSON object whose `id` is its number.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

EVENTS = ".events"


class TranscriptError(Exception):
    """A transcript cannot be opened, read or written. The message says why."""


class InUse(TranscriptError):
    """Another writer has the conversation."""


class ClaimLost(TranscriptError):
    """The claim has expired or been released, and the conversation may have another writer."""


class StoreUnreachable(TranscriptError):
    """The same call may succeed later."""


class Claim(Protocol):
    """The right to write one conversation."""

    @property
    def conversation(self) -> str: ...

    @property
    def held(self) -> bool:
        """False from the moment that another writer could have it. It does no I/O."""

    def mend(self, log: str) -> str | None:
        """Make a log that a crash has torn fit to append to, and say what was dropped."""

    def release(self) -> None: ...


class Line(msgspec.Struct, frozen=True, gc=False):
    """`data` has no line end."""

    log: str
    number: int
    data: bytes


class Batch(msgspec.Struct, frozen=True):
    """`unfinished` says whether the conversation has work left after it, or is `None` for no change."""

    claim: Claim
    lines: Sequence[Line]
    blobs: Mapping[str, bytes] = {}
    unfinished: bool | None = None


class Stored(msgspec.Struct, frozen=True):
    """`updated` is in seconds since the epoch. `unfinished` is `None` where only the transcript can tell."""

    id: str
    updated: float
    held: bool
    unfinished: bool | None = None


class Store(Protocol):
    """Every method may block and may be called from any thread. A failure is a `TranscriptError`."""

    def claim(self, conversation: str, on_lost: Callable[[], None]) -> Claim:
        """Become its one writer, making it if it is new, or raise `InUse`. `on_lost` runs on any thread."""

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        """Each batch is stored whole or not at all, also across a crash. Gives each one's failure.

        A batch may come again after a failure, with more lines at its end, and no line is stored twice.
        """

    def read(self, conversation: str, log: str, after: int = 0) -> Iterator[bytes]:
        """The lines numbered above `after`, at a cost that does not grow with those before."""

    def read_back(self, conversation: str, log: str) -> Iterator[bytes]:
        """The lines from the last to the first, fetched as they are asked for."""

    def logs(self, conversation: str) -> list[str]: ...

    def blob(self, conversation: str, key: str) -> bytes | None:
        """A key is a plain file name, such as `result-0a1b.txt`. The last value stored under it holds."""

    def conversations(self, *, unfinished: bool = False) -> list[Stored]:
        """Newest first. With `unfinished`, those known to have no work left are left out."""

    def delete(self, conversation: str) -> None:
        """Raises `InUse` while it has a writer."""

    def locate(self, conversation: str, log: str = "", blob: str | None = None) -> Path | None:
        """The file of a log or a blob, in a store that keeps files."""

    def close(self) -> None: ...
