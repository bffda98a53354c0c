"""What a store is. The store is the conversation, and a process only borrows it by a claim.

A conversation is a set of logs and blobs under one id, and a mailbox. A log is a list of lines numbered
from 1: the root agent's is named "", a child's by its agent id, a grandchild's "child/grandchild", and the
conversation's events are in `EVENTS`. Each line is a JSON object whose `id` is its number.

Times are in seconds since the epoch. Every method may block and may be called from any thread, and a
failure is a `TranscriptError`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Protocol

import msgspec

from retinue.protocol import Spent

EVENTS = ".events"
# The signals that a store sends by itself. `POSTED` is about any post, and `RELEASED` about a conversation
# that its holder has left with work to do now or at a known time.
POSTED, RELEASED, ERASED = b"posted", b"released", b"erased"

# The `limit` for a whole listing. Page by page, it would miss whatever is written to, and so moves forward.
EVERY = 2**31 - 1
Signal = tuple[str, bytes]  # a conversation, and up to 4 KiB about it
State = Literal["idle", "working", "waiting", "suspended", "blocked"]


class TranscriptError(Exception):
    """A transcript cannot be opened, read or written. The message says why."""


class InUse(TranscriptError):
    """Another writer has the conversation."""


class NotFound(TranscriptError):
    """This owner has no such conversation."""


class ClaimLost(TranscriptError):
    """The claim has ended, or the store no longer has what was written under it."""


class StoreUnreachable(TranscriptError):
    """The same call may succeed later."""


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """Passes over a log that is spoilt. An outage is raised, since it says nothing about the log."""
    try:
        yield
    except TranscriptError as error:
        if isinstance(error, StoreUnreachable):
            raise


class Claim(Protocol):
    """A claim is the right to write one conversation."""

    @property
    def conversation(self) -> str: ...

    @property
    def owner(self) -> str | None: ...

    @property
    def held(self) -> bool:
        """This is False from the moment that another writer could have it. It does no I/O."""

    def mend(self, log: str) -> str | None:
        """Makes a log that a crash has torn fit to append to, and says what was dropped."""

    def release(self) -> bool:
        """Gives it up, and never fails. Gives False only if no mail and no time to wake is left."""


class Line(msgspec.Struct, frozen=True, gc=False):
    """This is one line of a log. `data` has no line end."""

    log: str
    number: int
    data: bytes


class Item(msgspec.Struct, frozen=True, gc=False):
    """This is something in a mailbox. `key` is any text of up to 1,000 bytes."""

    key: str
    data: bytes


class Standing(msgspec.Struct, frozen=True, gc=False):
    """A holder says this of its conversation, so that others can find it without reading its logs.

    It is due from `wake_at`, and with none only when it has mail. `asking_since` is the time of the oldest
    prompt that waits for a person.
    """

    state: State = "idle"
    wake_at: float | None = None
    asking_since: float | None = None


class Batch(msgspec.Struct, frozen=True):
    """This is one write. `taken` has the keys of the items that its lines have moved out of the mailbox.

    `spent` is all that has been spent under this claim so far, so a batch that comes again counts once.
    With no `standing`, that stays as it is.
    """

    claim: Claim
    lines: Sequence[Line]
    blobs: Mapping[str, bytes] = {}
    standing: Standing | None = None
    taken: Collection[str] = ()
    spent: Spent | None = None


class Stored(msgspec.Struct, frozen=True):
    """This is a conversation in a listing. Give `cursor` as `after` to go on from it."""

    id: str
    updated: float
    held: bool
    state: State = "idle"
    owner: str | None = None
    spent: Spent | None = None
    asking_since: float | None = None
    cursor: str = ""


class Glance(msgspec.Struct, frozen=True):
    """What `mail` and then `read_back` would give, in one read. `logs` may leave out any log."""

    mail: Sequence[Item] = ()
    logs: Mapping[str, Iterator[bytes]] = {}
    is_blank: bool = False  # no log has a line


class DailyUsage(msgspec.Struct, frozen=True):
    """This is one owner's spend on one `day`, which is a date in UTC, such as `2026-12-31`."""

    owner: str | None
    day: str
    spent: Spent


class Logs(Protocol):
    """This is the part of a store that one writer needs. The files of a `Session` have only this."""

    def claim(
        self, conversation: str, on_lost: Callable[[], None], owner: str | None = None, *, make: bool = True
    ) -> Claim:
        """Becomes a conversation's one writer, or raises `InUse`. `on_lost` runs on any thread.

        One with no owner gets `owner`, and one with another raises `NotFound`. So does one that does not
        exist, unless `make`.
        """

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        """Stores each batch whole or not at all, also across a crash, and gives each one's failure.

        A batch may come again after a failure, with more lines at its end, and no line is stored twice.
        One that would leave a gap in any log, or follows a write that the store has lost, is `ClaimLost`.
        """

    def read(self, conversation: str, log: str, after: int = 0) -> Iterator[bytes]:
        """Gives the lines numbered above `after`, at a cost that does not grow with those before."""

    def read_back(self, conversation: str, log: str) -> Iterator[bytes]:
        """Gives the lines from the last to the first, fetched as they are asked for."""

    def glance(self, conversation: str) -> Glance:
        """Fetches all that opening a conversation reads, as far as one round trip can bring it."""

    def logs(self, conversation: str) -> list[str]: ...

    def blob(self, conversation: str, key: str) -> bytes | None:
        """Gives the last value stored under a key, which is a plain file name such as `result-0a1b.txt`."""

    def locate(self, conversation: str, log: str = "", blob: str | None = None) -> Path | None:
        """Gives the file of a log or a blob, in a store that keeps files."""

    def close(self) -> None: ...


class Store(Logs, Protocol):
    """A store has conversations that several processes share."""

    def post(self, conversation: str, item: Item, owner: str | None = None, *, make: bool = True) -> bool:
        """Puts an item in the mailbox, with no claim. Gives False if its key has ever been posted there.

        It treats `owner` and `make` as `claim` does. One that is `idle` or `waiting` is
        `working` for as long as it has mail.
        """

    def mail(self, conversation: str) -> list[Item]:
        """Lists the items that no batch has taken, in the order of their posting."""

    def claim_due(self, most: int, on_lost: Callable[[str], None]) -> list[Claim]:
        """Claims conversations that nobody holds and that have mail or are past their `wake_at`.

        Owners take turns, and each owner's come longest due first.
        """

    def next_due(self) -> float | None:
        """Gives the earliest time at which `claim_due` could find something, if nothing else changes."""

    def find(self, conversation: str) -> Stored | None: ...

    def conversations(
        self,
        *,
        owner: str | None = None,
        states: Collection[State] | None = None,
        asking: bool = False,
        after: str | None = None,
        limit: int = 100,
    ) -> list[Stored]:
        """Lists a page, newest first. With `asking`, it lists those that wait for a person, oldest first."""

    def usage(self, *, owner: str | None = None, since: float | None = None) -> Spent: ...

    def daily_usage(self, *, owner: str | None = None, since: float | None = None) -> list[DailyUsage]: ...

    def delete(self, conversation: str) -> None:
        """Removes all of it but its part in the usage. A writer that still has it loses its claim."""

    def signal(self, *signals: Signal) -> None:
        """Tells every listener, in any process. A signal may be lost, so none is relied on."""

    def listen(self, hear: Callable[[str, bytes], None]) -> Callable[[], None]:
        """`hear(conversation, data)` runs on any thread and must not block. Gives the call that ends it."""
