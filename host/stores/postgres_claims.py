"""Claims that expire unless their writer renews them.

The server's clock says when another may take a claim. The writer's own clock, counted from before it asked,
says when it must stop relying on it, which is always sooner.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from loguru import logger

from retinue.stores import postgres_sql as sql
from retinue.stores.base import ClaimLost, InUse, StoreUnreachable, TranscriptError
from retinue.stores.names import escape
from retinue.stores.postgres_pool import Address, Locked, Pool

_CONNECTIONS = 4
_TRUSTED_SHARE = 0.9
_RENEWALS_PER_LEASE = 5


def _now() -> float:
    """Unlike `time.monotonic` on Linux, it counts the time that the machine was asleep."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class PostgresClaim:
    def __init__(
        self,
        conversation: str,
        serial: int,
        on_lost: Callable[[], None],
        release: Callable[[Sequence["PostgresClaim"]], None],
    ) -> None:
        self.conversation, self.serial, self.on_lost = conversation, serial, on_lost
        self.trusted_until: float | None = None  # None until it is granted
        self.ended: str | None = None  # why
        self._release = release

    @property
    def held(self) -> bool:
        return not self.ended and _now() < (self.trusted_until or 0)

    def refusal(self) -> TranscriptError | None:
        if self.held:
            return None
        kind = ClaimLost if self.ended else StoreUnreachable
        why = self.ended or "its claim could not be renewed in time"
        return kind(f"cannot write conversation {self.conversation!r}: {why}")

    def mend(self, log: str) -> str | None:
        return None

    def release(self) -> None:
        self._release([self])


class Writer:
    """One process's connections and claims. A thread renews the claims for as long as there are any."""

    def __init__(self, address: Address, lease: float) -> None:
        self.name = f"retinue-{secrets.token_hex(12)}"
        self.pool = Pool(address, self.name, _CONNECTIONS)
        self._renewals = Pool(address, self.name, 1)  # so that they never queue behind other work
        self._lease = lease
        self._terms = {"writer": self.name, "lease": timedelta(seconds=lease)}
        self._claims: dict[str, PostgresClaim] = {}
        self._serials = itertools.count(1)
        self._lock = threading.Lock()
        self._stop_renewing: threading.Event | None = None

    def claim(self, conversation: str, on_lost: Callable[[], None]) -> PostgresClaim:
        id = escape(conversation)
        in_use = InUse(
            f"conversation {conversation!r} is in use: another process or Session is writing to it"
        )
        with self._lock:
            if conversation in self._claims:
                raise in_use
            claim = PostgresClaim(conversation, next(self._serials), on_lost, self.release)
            self._claims[conversation] = claim
        try:
            values = {**self._terms, "id": id, "serial": claim.serial}
            asked = _now()
            try:
                granted = self.pool.run(sql.CLAIM, values)
            except Locked:
                self.pool.run(sql.END_STUCK_WRITER, values)
                asked = _now()
                granted = self.pool.run(sql.CLAIM, values)
            if not granted:
                raise in_use
        except BaseException:
            self._end([claim], "it was never claimed")
            raise
        with self._lock:
            claim.trusted_until = asked + self._lease * _TRUSTED_SHARE
            if self._stop_renewing is None:
                stop = self._stop_renewing = threading.Event()
                threading.Thread(target=self._keep, args=(stop,), name="retinue-claims", daemon=True).start()
        return claim

    def release(self, claims: Sequence[PostgresClaim]) -> None:
        if serials := [claim.serial for claim in self._end(claims, "it has been closed")]:
            with contextlib.suppress(TranscriptError):  # they expire by themselves
                self.pool.run(sql.RELEASE, {"writer": self.name, "serials": serials})

    def lose(self, claims: Sequence[PostgresClaim]) -> None:
        for claim in self._end(claims, "another writer has taken it over"):
            try:
                claim.on_lost()
            except Exception:
                logger.exception("on_lost failed for conversation {!r}", claim.conversation)

    def _end(self, claims: Sequence[PostgresClaim], why: str) -> list[PostgresClaim]:
        """Gives those that had not ended already."""
        if not (claims := [claim for claim in claims if not claim.ended]):
            return []  # without the lock, which a forked child may have inherited in a locked state
        with self._lock:
            ending = [claim for claim in claims if not claim.ended]
            for claim in ending:
                claim.ended = why
                del self._claims[claim.conversation]
        return ending

    def _keep(self, stop: threading.Event) -> None:
        pause = interval = self._lease / _RENEWALS_PER_LEASE
        while not stop.wait(pause):
            with self._lock:
                claims = [claim for claim in self._claims.values() if claim.trusted_until is not None]
                if not claims:
                    if self._stop_renewing is stop:
                        self._stop_renewing = None
                    break
            try:
                self._renew(claims)
                pause = interval
            except TranscriptError as error:
                if pause == interval:
                    logger.warning("Claims could not be renewed: {}", error)
                pause = interval / 8
        self._renewals.close()

    def _renew(self, claims: list[PostgresClaim]) -> None:
        asked = _now()
        values = {**self._terms, "serials": [claim.serial for claim in claims]}
        renewed = {row[0]: row[1] for row in self._renewals.run(sql.RENEW, values, self._lease / 3)}
        for claim in claims:
            if renewed.get(claim.serial):
                claim.trusted_until = asked + self._lease * _TRUSTED_SHARE
        self.lose([claim for claim in claims if claim.serial not in renewed])

    def close(self) -> None:
        with self._lock:
            claims = list(self._claims.values())
            if self._stop_renewing:
                self._stop_renewing.set()
            self._stop_renewing = None
        self.release(claims)
        self.pool.close()
        self._renewals.close()

    def disown(self) -> None:
        """In a forked child: the claims are the parent's, and the server must hear nothing of it."""
        for claim in self._claims.values():
            claim.ended = "its claim belongs to the parent process"
