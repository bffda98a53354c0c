"""The claims of one process on a database.

Where claims have a lease, the server's clock says when another may take one. The writer's own clock,
counted from before it asked, says when it must stop relying on it, which is always sooner.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence

from loguru import logger

from retinue.protocol import Spent
from retinue.stores import sql
from retinue.stores.base import ClaimLost, InUse, NotFound, StoreUnreachable, TranscriptError
from retinue.stores.names import escape, unescape
from retinue.system.world import current_world

_TRUSTED_SHARE = 0.9
_RENEWALS_PER_LEASE = 5
_RELEASE_AGAIN_AFTER = 0.5


def spent_of(figures: Sequence[float | None]) -> Spent | None:
    """Reads a row's figures. PostgreSQL gives a sum of whole numbers as a decimal."""
    known = {name: figure for name, figure in zip(sql.FIGURES, figures, strict=True) if figure is not None}
    cost = known.pop("cost", None)
    if not known and cost is None:
        return None
    return Spent(cost=cost, **{name: int(figure) for name, figure in known.items()})


def not_found(conversation: str) -> NotFound:
    return NotFound(f"there is no conversation {conversation!r}")


class SqlClaim:
    """One claim. `id` is the conversation's as stored, and its row has `token` while the claim holds."""

    def __init__(self, claims: "Claims", id: str, token: str, on_lost: Callable[[], None]) -> None:
        self.id, self.token, self.on_lost = id, token, on_lost
        self.conversation = unescape(id) or id
        self.owner: str | None = None
        self.trusted_until = 0.0
        self.ended: str | None = None  # why
        self.attempt = self.acknowledged = 0  # the numbers of its last write, and of the last that succeeded
        self.spent_before: Spent | None = None
        self.spent_stored: Spent | None = None
        self._claims = claims

    @property
    def held(self) -> bool:
        return not self.ended and current_world().uptime() < self.trusted_until

    @property
    def key(self) -> sql.Values:
        return {"id": self.id, "claim": self.token}

    def refusal(self) -> TranscriptError | None:
        if self.held:
            return None
        kind = ClaimLost if self.ended else StoreUnreachable
        why = self.ended or "its claim could not be renewed in time"
        return kind(f"cannot write conversation {self.conversation!r}: {why}")

    def mend(self, log: str) -> str | None:
        return None

    def release(self) -> bool:
        return self._claims.release([self])


class Claims:
    """Takes, renews and releases claims. `on_due` hears of a conversation released with work to do."""

    def __init__(self, database: sql.Database, on_due: Callable[[str], None]) -> None:
        self._database, self._on_due = database, on_due
        self._claims: dict[str, SqlClaim] = {}
        self._unreleased: set[SqlClaim] = set()  # ended here, though the database may not know it
        self._serials = itertools.count(1)
        self._lock = threading.RLock()
        self._stop_thread: Callable[[], None] | None = None
        self._is_failing = False

    def trust(self) -> float:
        """Gives until when a claim that is made or renewed from now on can be relied on."""
        return current_world().uptime() + (self._database.lease or math.inf) * _TRUSTED_SHARE

    def _token(self) -> str:
        self.release([])
        return f"{self._database.writer()}.{next(self._serials)}"

    def claim(self, conversation: str, owner: str, on_lost: Callable[[], None], make: bool) -> SqlClaim:
        claim = SqlClaim(self, escape(conversation), self._token(), on_lost)
        values = {**claim.key, "owner": owner, "now": current_world().now()}
        taking = () if claim.id in self._claims else (sql.CLAIM,)
        steps = (sql.MAKE if make else sql.LOCK, *taking, sql.CLAIMANT)
        trust = self.trust()
        try:
            rows = self._database.write([(step, values) for step in steps], sync=False)
        except StoreUnreachable:
            self._unreleased.add(claim)
            raise
        if not rows:
            raise not_found(conversation)
        if rows[0][0] != claim.token:
            raise InUse(
                f"conversation {conversation!r} is in use: another process or Session is writing to it"
            )
        return self._granted(claim, rows[0], trust)

    def claim_due(self, most: int, on_lost: Callable[[str], None]) -> list[SqlClaim]:
        if self._database.lease and (lapsed := [claim for claim in self._all() if not claim.held]):
            self._renew(lapsed)  # so that after an outage this process does not take them from itself
        token, trust = self._token(), self.trust()
        values = {"claim": token, "most": max(most, 0), "now": current_world().now()}
        steps = [(step, values) for step in (sql.QUEUE_DUE, sql.CLAIM_DUE, sql.CLAIMED)]
        claims = []
        for row in self._database.write(steps, sync=False):
            lost = functools.partial(on_lost, unescape(row[0]) or row[0])
            claims.append(self._granted(SqlClaim(self, row[0], token, lost), row, trust))
        return claims

    def _granted(self, claim: SqlClaim, row: sql.Row, trust: float) -> SqlClaim:
        claim.owner, claim.spent_before, claim.trusted_until = unescape(row[1]), spent_of(row[2:]), trust
        self.lose(claim.id, "it has been deleted")  # an earlier claim on a row that has since been made anew
        with self._lock:
            pause = (self._database.lease or 0) / _RENEWALS_PER_LEASE
            if pause and not self._start_keeping(functools.partial(self._keep, pause), pause):
                self._unreleased.add(claim)
                raise StoreUnreachable("no thread can be started to renew claims")
            self._claims[claim.id] = claim
        return claim

    def _all(self) -> list[SqlClaim]:
        with self._lock:
            return list(self._claims.values())

    def _end(self, claim: SqlClaim, why: str) -> bool:
        with self._lock:
            if claim.ended:
                return False
            claim.ended = why
            if self._claims.get(claim.id) is claim:
                del self._claims[claim.id]
        return True

    def release(self, claims: Sequence[SqlClaim]) -> bool:
        """Gives False if none is left due. A release that fails is tried again, before any other claim."""
        ended = {
            claim for claim in claims if self._end(claim, "it has been closed")
        } | self._unreleased.copy()
        if not ended:
            return True
        keys = [claim.key for claim in sorted(ended, key=lambda claim: claim.id)]
        try:
            due = self._database.write(
                [(step, key) for key in keys for step in (sql.RELEASE, sql.IS_DUE)], sync=False
            )
        except TranscriptError:
            self._unreleased.update(ended)
            if not self._database.lease:  # it would otherwise last as long as this process
                self._start_keeping(self._release_again, _RELEASE_AGAIN_AFTER)
            return True
        self._unreleased.difference_update(ended)
        for (id,) in due:
            self._on_due(unescape(id) or id)
        return bool(due)

    def lose(self, id: str, why: str, token: str | None = None) -> None:
        """Ends this process's claim on a conversation, or only the one with `token`, and tells its holder."""
        claim = self._claims.get(id)
        if claim and token in (None, claim.token) and self._end(claim, why):
            self._unreleased.add(claim)
            try:
                claim.on_lost()
            except Exception:
                logger.exception("on_lost failed for conversation {!r}", claim.conversation)

    def _keep(self, pause: float) -> float:
        """Renews the claims, and gives the time until the next renewal."""
        with self._lock:
            if not (claims := self._all()):
                self._stop_keeping()
                return pause
        try:
            self._renew(claims)
            self._is_failing = False
        except TranscriptError as error:
            if not self._is_failing:
                logger.warning("Claims could not be renewed: {}", error)
            self._is_failing = True
        return pause / 8 if self._is_failing else pause

    def _renew(self, claims: list[SqlClaim]) -> None:
        trust, keys = self.trust(), [claim.key for claim in claims]
        rows = set(self._database.write([(sql.RENEW, keys), (sql.STILL_CLAIMED, keys)]))
        for claim in claims:
            if (claim.id, claim.token, True) in rows:
                claim.trusted_until = max(claim.trusted_until, trust)
            elif (claim.id, claim.token, False) not in rows:
                self.lose(claim.id, "another writer has taken it over", claim.token)

    def _release_again(self) -> float:
        self.release([])
        with self._lock:
            if not self._unreleased:
                self._stop_keeping()
        return _RELEASE_AGAIN_AFTER

    def _start_keeping(self, step: Callable[[], float], pause: float) -> bool:
        """Gives False if the process is at its limit of threads."""
        with self._lock, contextlib.suppress(RuntimeError):
            self._stop_thread = self._stop_thread or current_world().repeat(step, pause, "retinue-claims")
        return self._stop_thread is not None

    def _stop_keeping(self) -> None:
        with self._lock:
            if self._stop_thread:
                self._stop_thread()
            self._stop_thread = None

    def close(self) -> None:
        self.release(self._all())
        self._stop_keeping()

    def disown(self) -> None:
        """Forgets the claims in a forked child, without a word to the database: they are the parent's."""
        for claim in self._claims.values():
            claim.ended = "its claim belongs to the parent process"
        self._claims, self._unreleased = {}, set()
        self._lock, self._stop_thread = threading.RLock(), None
