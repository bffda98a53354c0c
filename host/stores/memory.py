"""A store that lasts as long as its process."""

import bisect
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from retinue.stores.base import Batch, Claim, ClaimLost, InUse, Line, Stored, TranscriptError
from retinue.stores.names import check_key, check_log, escape
from retinue.system.world import current_world


@dataclass(slots=True)
class MemoryClaim:
    conversation: str
    held: bool = True

    def mend(self, log: str) -> str | None:
        return None

    def release(self) -> None:
        self.held = False


@dataclass(slots=True)
class _Conversation:
    updated: float
    claim: MemoryClaim
    logs: dict[str, list[Line]] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    unfinished: bool | None = None


class MemoryStore:
    def __init__(self) -> None:
        self._conversations: dict[str, _Conversation] = {}
        self._lock = threading.Lock()

    def claim(self, conversation: str, on_lost: Callable[[], None]) -> Claim:
        escape(conversation)
        claim = MemoryClaim(conversation)
        with self._lock:
            self._check_free(conversation)
            new = _Conversation(current_world().now(), claim)
            self._conversations.setdefault(conversation, new).claim = claim
        return claim

    def _check_free(self, conversation: str) -> None:
        if (kept := self._conversations.get(conversation)) and kept.claim.held:
            raise InUse(f"conversation {conversation!r} is in use: another Session is writing to it")

    def append(self, batches: Sequence[Batch]) -> Sequence[TranscriptError | None]:
        failures: list[TranscriptError | None] = [None] * len(batches)
        with self._lock:
            for place, batch in enumerate(batches):
                try:
                    self._append(batch)
                except TranscriptError as error:
                    failures[place] = error
        return failures

    def _append(self, batch: Batch) -> None:
        kept = self._conversations.get(batch.claim.conversation)
        if kept is None or kept.claim is not batch.claim or not kept.claim.held:
            raise ClaimLost("cannot write the session: it has been closed")
        for line in batch.lines:
            if line.log not in kept.logs:
                check_log(line.log)
        for key in batch.blobs:
            check_key(key)
        for line in batch.lines:
            log = kept.logs.setdefault(line.log, [])
            if not log or line.number > log[-1].number:
                log.append(line)
        kept.blobs.update(batch.blobs)
        kept.updated = current_world().now()
        if batch.unfinished is not None:
            kept.unfinished = batch.unfinished

    def _log(self, conversation: str, log: str) -> list[Line]:
        kept = self._conversations.get(conversation)
        return kept.logs.get(log, []) if kept else []

    def read(self, conversation: str, log: str, after: int = 0) -> Iterator[bytes]:
        lines = self._log(conversation, log)
        first = bisect.bisect_right(lines, after, key=lambda line: line.number)
        return (lines[place].data for place in range(first, len(lines)))

    def read_back(self, conversation: str, log: str) -> Iterator[bytes]:
        return (line.data for line in reversed(self._log(conversation, log)))

    def logs(self, conversation: str) -> list[str]:
        with self._lock:
            kept = self._conversations.get(conversation)
            return sorted(kept.logs) if kept else []

    def blob(self, conversation: str, key: str) -> bytes | None:
        kept = self._conversations.get(conversation)
        return kept.blobs.get(key) if kept else None

    def conversations(self, *, unfinished: bool = False) -> list[Stored]:
        with self._lock:
            found = [
                Stored(id, kept.updated, kept.claim.held, kept.unfinished)
                for id, kept in self._conversations.items()
                if not (unfinished and kept.unfinished is False)
            ]
        return sorted(found, key=lambda stored: -stored.updated)

    def delete(self, conversation: str) -> None:
        with self._lock:
            self._check_free(conversation)
            self._conversations.pop(conversation, None)

    def locate(self, conversation: str, log: str = "", blob: str | None = None) -> Path | None:
        return None

    def close(self) -> None:
        with self._lock:
            for kept in self._conversations.values():
                kept.claim.release()
