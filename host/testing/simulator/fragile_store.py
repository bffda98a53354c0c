"""A store that a crash or an outage can catch in the middle of a write."""

import random
from collections.abc import Callable, Sequence

from retinue.stores.base import Batch, ClaimLost, StoreUnreachable, TranscriptError
from retinue.stores.sql_store import SqlStore
from retinue.stores.sqlite import InMemory


class FragileStore(SqlStore):
    """It keeps the least that a store promises. When `is_away()`, a write fails, and may have landed."""

    def __init__(self, choose: random.Random) -> None:
        super().__init__(InMemory())
        self.is_away: Callable[[], bool] = bool
        self.is_dying = self.is_dead = False  # of the process that writes
        self._choose = choose

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        return [self._write(batch) for batch in batches]

    def _write(self, batch: Batch) -> TranscriptError | None:
        if self.is_dead:
            return ClaimLost("the process is dead")
        away = self.is_away()
        if not (away or self.is_dying) or self._choose.random() < 0.4:
            (failure,) = super().append([batch])
            return failure or (StoreUnreachable("no word came back from the store") if away else None)
        return StoreUnreachable("the store is away")

    def restart(self) -> None:
        """The dead process's claims have expired."""
        self.close()
        self.is_dying = self.is_dead = False
