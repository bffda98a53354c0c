"""A store that a crash can catch in the middle of a write."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from retinue.stores.base import Batch, Claim, ClaimLost, StoreUnreachable, TranscriptError
from retinue.stores.memory import MemoryStore

Torn = dict[tuple[str, str], bytes]  # by conversation and log: the start of a line


@dataclass(slots=True)
class _Claim:
    whole: Claim
    torn: Torn

    @property
    def conversation(self) -> str:
        return self.whole.conversation

    @property
    def held(self) -> bool:
        return self.whole.held

    def mend(self, log: str) -> str | None:
        return "A torn last line was dropped." if self.torn.pop((self.conversation, log), None) else None

    def release(self) -> None:
        self.whole.release()


class FragileStore(MemoryStore):
    """It keeps the least that a store promises. When `is_away()`, a write fails, and may have landed."""

    def __init__(self, choose: random.Random) -> None:
        super().__init__()
        self.is_away: Callable[[], bool] = bool
        self.is_dying = self.is_dead = False  # of the process that writes
        self._choose = choose
        self._torn: Torn = {}

    def claim(self, conversation: str, on_lost: Callable[[], None]) -> Claim:
        return _Claim(super().claim(conversation, on_lost), self._torn)

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        return [self._write(batch) for batch in batches]

    def _write(self, batch: Batch) -> TranscriptError | None:
        claim = batch.claim
        assert isinstance(claim, _Claim)
        if self.is_dead:
            return ClaimLost("the process is dead")
        away = self.is_away()
        if not (away or self.is_dying) or self._choose.random() < 0.4:
            for log in {line.log for line in batch.lines}:
                claim.mend(log)
            (failure,) = super().append([Batch(claim.whole, batch.lines, batch.blobs, batch.unfinished)])
            return failure or (StoreUnreachable("no word came back from the store") if away else None)
        if self.is_dying and batch.lines and claim.held:
            line = self._choose.choice(batch.lines)
            self._torn[claim.conversation, line.log] = line.data[: self._choose.randrange(1, len(line.data))]
        return StoreUnreachable("the store is away")

    def _tail(self, conversation: str, log: str) -> list[bytes]:
        return [torn] if (torn := self._torn.get((conversation, log))) else []

    def read(self, conversation: str, log: str, after: int = 0) -> Iterator[bytes]:
        return itertools.chain(super().read(conversation, log, after), self._tail(conversation, log))

    def read_back(self, conversation: str, log: str) -> Iterator[bytes]:
        return itertools.chain(self._tail(conversation, log), super().read_back(conversation, log))

    def restart(self) -> None:
        """The dead process's claims have expired."""
        self.close()
        self.is_dying = self.is_dead = False
