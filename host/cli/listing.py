"""`retinue sessions`."""

import itertools
import math
import time
from collections.abc import Iterator

import msgspec
from rich.table import Table
from rich.text import Text

from retinue.cli import streams
from retinue.cli.places import Place, Places
from retinue.cli.showing import print_out, why_it_waits
from retinue.cli.streams import UsageError, tell
from retinue.display import text
from retinue.display.recorded import worktree_notes
from retinue.protocol import Spent, Status, Wait
from retinue.protocol.records import MessageAdded, Posted
from retinue.stores.base import Stored, TranscriptError

_DAY = 86_400
_WAITS_SHOWN = 3


class _Row(msgspec.Struct):
    """A session. `updated` is a Unix time, `outcome` is the last run's, and `prompt` starts the first."""

    id: str
    state: str
    updated: float
    owner: str | None
    spent: Spent | None
    waits: tuple[Wait, ...] = ()
    reason: str | None = None
    outcome: str | None = None
    prompt: str = ""


def list_sessions(places: Places, limit: int, as_json: bool) -> None:
    if limit < 0:
        raise UsageError(f"--limit must be 0 or more, not {limit}")
    stored = places.newest_first(limit + 1) if limit else places.newest_first()
    rows = [_row(places.of_id(each.id), each) for each in stored[: limit or None]]
    if as_json:
        streams.write_json(rows, indent=2)
    elif rows:
        print_out([_table(rows)])
    if not rows:
        tell("There are no sessions.")
    elif len(stored) > len(rows):
        tell("There are older ones: --limit 0 lists all.")


def _row(place: Place, stored: Stored) -> _Row:
    row = _Row(stored.id, "unreadable", stored.updated, stored.owner, stored.spent)
    try:
        status, history = place.status()
        row.prompt = text.line(next(_prompts(place), ""))
    except TranscriptError as error:
        row.reason = str(error)
        return row
    row.state, row.waits, row.reason = status.state, status.waits, status.reason
    row.outcome = history.run.closed.outcome if history.run and history.run.closed else None
    return row


def _prompts(place: Place) -> Iterator[str]:
    for record in place.payloads():
        if isinstance(record, Posted):
            yield record.text
        elif isinstance(record, MessageAdded) and record.message.role == "user" and not record.message.origin:
            yield record.message.content


def _table(rows: list[_Row]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("session", overflow="fold")
    for heading in ("state", "updated", "tokens", "cost"):
        table.add_column(heading, justify="right" if heading in ("tokens", "cost") else "left", no_wrap=True)
    table.add_column("prompt")
    for row in rows:
        state = row.state if row.outcome in (None, "completed") else f"{row.state} ({row.outcome})"
        cells = (row.id, state, text.date(row.updated), text.tokens(row.spent), text.cost(row.spent))
        # That a parent waits for its child says nothing of why the tree does.
        causes = Status("waiting", tuple(wait for wait in row.waits if wait.kind != "child"), row.reason)
        said = [text.line(row.prompt, 60), *itertools.islice(why_it_waits(causes), _WAITS_SHOWN)]
        prompt = Text("\n".join(said), no_wrap=True, overflow="ellipsis")
        table.add_row(*(Text(text.line(cell)) for cell in cells), prompt)
    return table


def prune(places: Places, days: float, unfinished_too: bool, as_json: bool) -> None:
    if not 0 <= days < math.inf:
        raise UsageError(f"--prune takes a number of days, not {days:g}")
    old = [each for each in places.newest_first() if each.updated <= time.time() - days * _DAY]
    deleted = list(_delete(places, old, unfinished_too))
    if as_json:
        streams.write_json(deleted)
    elif deleted:
        streams.write("\n".join(deleted))
    tell(f"Deleted {text.counted(len(deleted), 'session')}.")


def _delete(places: Places, old: list[Stored], unfinished_too: bool) -> Iterator[str]:
    """Claims each session before deleting it, so that one in use stays. So does an unreadable one."""
    for stored in old:
        place = places.of_id(stored.id)
        try:
            claim = places.store.claim(stored.id, lambda: None, make=False)
            try:
                status, history = place.status()
                if (now := place.find()) and now.updated > stored.updated:
                    tell(f"Kept {stored.id}: it has just been used.")
                    continue
                if (status.state != "idle" or history.schedules) and not unfinished_too:
                    tell(f"Kept {stored.id}: it has work left. --unfinished deletes it too.")
                    continue
                worktrees = worktree_notes(place.recording().root) if history.runs else []
                places.store.delete(stored.id)
            finally:
                claim.release()
        except TranscriptError as error:
            tell(f"Kept {stored.id}: {error}")
            continue
        for note in worktrees:
            tell(f"Left on disk by {stored.id}: {note}")
        yield stored.id
