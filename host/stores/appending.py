"""Batches as one script, so that conversations which write together share a commit."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import msgspec

from retinue.protocol import Spent
from retinue.stores import sql
from retinue.stores.base import Batch, ClaimLost, StoreUnreachable, TranscriptError
from retinue.stores.claims import Claims, SqlClaim
from retinue.stores.names import check_key, check_log, mail_key
from retinue.system.world import current_world

BATCH_BYTES = 2**28

_SCRIPT_BYTES = 2**24
_SHARDS = 16
_REFUSED = "another writer has it, it has been deleted, or the store has lost lines that this write follows"


_Failed = dict[SqlClaim, TranscriptError]


class _Write(NamedTuple):
    claim: SqlClaim
    batch: Batch
    size: int


class Appender:
    def __init__(self, database: sql.Database, claims: Claims) -> None:
        self._database, self._claims = database, claims
        self._shard = random.SystemRandom().randrange(_SHARDS) if database.lease else 0

    def append(self, batches: Sequence[Batch]) -> list[TranscriptError | None]:
        failures: list[TranscriptError | None] = []
        failed: _Failed = {}  # a claim's later batches fail with its first
        unreachable: StoreUnreachable | None = None
        for group in _groups(batches):
            for claim, batch, size in group:
                if error := failed.get(claim) or _fault_of(batch, size) or claim.refusal() or unreachable:
                    failed[claim] = error
            try:
                self._store([each for each in group if each.claim not in failed], failed)
            except StoreUnreachable as error:
                unreachable = error
                failed = {each.claim: error for each in group} | failed
            failures += [failed.get(each.claim) for each in group]
        return failures

    def _store(self, batches: list[_Write], failed: _Failed) -> None:
        """Writes a script. If that fails, it is halved until the batch at fault is alone, and fails alone."""
        if not batches:
            return
        trust, first = self._claims.trust(), batches[0].claim
        try:
            self._database.write(self._script(batches))
        except StoreUnreachable:
            raise
        except TranscriptError as error:
            if half := len(batches) // 2:
                self._store(batches[:half], failed)
                self._store(batches[half:], failed)
            elif isinstance(error, sql.Refused):
                self._claims.lose(first.id, _REFUSED, first.token)
                self._claims.release([])
                failed[first] = ClaimLost(f"cannot write conversation {first.conversation!r}: {_REFUSED}")
            else:
                failed[first] = error
            return
        for claim, batch, _ in batches:
            claim.acknowledged, claim.trusted_until = claim.attempt, max(claim.trusted_until, trust)
            claim.spent_stored = batch.spent or claim.spent_stored

    def _script(self, batches: list[_Write]) -> list[sql.Step]:
        now = current_world().now()
        order = sql.FENCE, sql.REFUSE_UNFENCED, sql.ADD_LINES, sql.PUT_BLOBS, sql.TAKE_MAIL, sql.NOTE_MAIL
        rows: dict[str, list[sql.Values]] = {step: [] for step in (*order, sql.ADD_USAGE, sql.SET_SPENT)}
        for claim, batch, _ in batches:
            claim.attempt += 1
            id, write = claim.id, {**claim.key, "attempt": claim.attempt}
            standing = msgspec.structs.asdict(batch.standing) if batch.standing else _AS_IT_IS
            rows[sql.FENCE].append({**write, **standing, "acknowledged": claim.acknowledged, "now": now})
            for log, number in _lines_followed(batch) or [("", 0)]:
                rows[sql.REFUSE_UNFENCED].append({**write, "log": log, "number": number})
            rows[sql.ADD_LINES] += [
                {"id": id, "log": line.log, "number": line.number, "data": line.data} for line in batch.lines
            ]
            rows[sql.PUT_BLOBS] += [
                {"id": id, "name": key, "data": data} for key, data in batch.blobs.items()
            ]
            if batch.taken:
                rows[sql.TAKE_MAIL] += [{"id": id, "key": mail_key(key)} for key in batch.taken]
                rows[sql.NOTE_MAIL].append({"id": id})
            if batch.spent and batch.spent != claim.spent_stored:
                total = msgspec.structs.asdict((claim.spent_before or Spent()) + batch.spent)
                rows[sql.ADD_USAGE].append({"id": id, "second": int(now), "shard": self._shard, **total})
                rows[sql.SET_SPENT].append({"id": id, **total})
        return [(step, given) for step, given in rows.items() if given]


_AS_IT_IS = {"state": None, "wake_at": None, "asking_since": None}


def _lines_followed(batch: Batch) -> list[tuple[str, int]]:
    """Lists the lines that must be stored already for the batch to leave no gap."""
    followed = []
    last: dict[str, int] = {}
    for line in batch.lines:
        if line.number - 1 != last.get(line.log, 0):
            followed.append((line.log, line.number - 1))
        last[line.log] = line.number
    return followed


def _fault_of(batch: Batch, size: int) -> TranscriptError | None:
    try:
        for log in {line.log for line in batch.lines}:
            check_log(log)
        for key in batch.blobs:
            check_key(key)
        for key in batch.taken:
            mail_key(key)
    except TranscriptError as error:
        return error
    if size > BATCH_BYTES:
        return TranscriptError(f"cannot write more than {BATCH_BYTES >> 20} MiB to a conversation at once")
    return None


def _groups(batches: Sequence[Batch]) -> Iterator[list[_Write]]:
    """Makes as few groups as can be, each of a bounded size, and with one batch for a claim."""
    group: dict[SqlClaim, _Write] = {}
    total = 0
    for batch in batches:
        claim = cast(SqlClaim, batch.claim)
        size = sum([len(line.data) for line in batch.lines]) + sum(map(len, batch.blobs.values()))
        if claim in group or (group and total + size > _SCRIPT_BYTES):
            yield list(group.values())
            group, total = {}, 0
        group[claim] = _Write(claim, batch, size)
        total += size
    yield list(group.values())
