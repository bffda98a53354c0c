"""Messages that a conversation sends itself, once or by a cron line."""

from collections.abc import Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from msgspec.structs import replace

from retinue.protocol import records as r
from retinue.protocol.limits import check_key, check_prompt
from retinue.protocol.status import Schedule
from retinue.system.world import current_world
from retinue.transcript.transcript import Transcript


def scheduled(
    text: str, key: str, at: datetime | None, cron: str | None, zone: str, now: float
) -> r.Scheduled:
    """Makes the record of a schedule, or raises a `ValueError` that names whatever is wrong."""
    check_prompt(text)
    check_key(key)
    if (at is None) == (cron is None):
        raise ValueError("give a schedule either at or cron")
    if cron is not None:
        if (first := next_time(cron, zone, now)) is None:
            raise ValueError(f"the cron line {cron!r} names no time that will come")
        return r.Scheduled(schedule=Schedule(key, text, first, cron, zone))
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise ValueError(f"at must be a datetime with a zone, not {at!r}")
    return r.Scheduled(schedule=Schedule(key, text, at.timestamp()))


def move_on(root: Transcript, now: float) -> Iterator[r.Posted]:
    """Moves each due schedule on and yields its message, which the caller must record in the same step."""
    for due in [each for each in root.history.schedules.values() if each.at <= now]:
        if at := due.cron and next_time(due.cron, due.zone, now):
            root.record(r.Scheduled(schedule=replace(due, at=at)))
        else:
            root.record(r.Unscheduled(key=due.key))
        yield r.Posted(id=current_world().new_id("message"), text=due.text, urgent=True)


def next_time(cron: str, zone: str, after: float) -> float | None:
    try:
        start = datetime.fromtimestamp(after, UTC).astimezone(ZoneInfo(zone))
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise ValueError(f"there is no time zone {zone!r}: give a name such as 'Europe/Paris'") from None
    try:
        if len(str(cron).split()) != 5:
            raise CronSimError("it must have five fields")
        # In the hour that comes twice in autumn, the first times that it gives may be in the past.
        return next((time for each in CronSim(cron, start) if (time := each.timestamp()) > after), None)
    except CronSimError as error:
        raise ValueError(f"{cron!r} is not a cron line: {error}") from None
