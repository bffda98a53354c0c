"""`retinue sessions`."""

import datetime
import math
import time
from collections.abc import Iterator

import msgspec
from rich.table import Table
from rich.text import Text

from retinue.cli import streams
from retinue.cli.inspecting import print_out
from retinue.cli.places import Place, Places
from retinue.cli.recordings import read_place
from retinue.cli.streams import UsageError, tell
from retinue.display import text
from retinue.display.recorded import worktree_notes
from retinue.protocol import Spent
from retinue.stores.base import InUse, Stored, TranscriptError

_DAY = 86_400


class _Row(msgspec.Struct):
    """`updated` is in seconds since the epoch, and `prompt` is the start of the first one."""

    id: str
    state: str
    updated: float
    spent: Spent | None = None
    prompt: str = ""


def list_sessions(places: Places, limit: int, as_json: bool) -> None:
    if limit < 0:
        raise UsageError(f"--limit must be 0 or more, not {limit}")
    stored = places.store.conversations()
    rows = [_row(places.of_id(each.id), each) for each in stored[: limit or None]]
    if as_json:
        streams.write_json(rows, indent=2)
    elif rows:
        print_out([_table(rows)])
    if not stored:
        tell("There are no sessions.")
    elif left_out := len(stored) - len(rows):
        tell(f"{left_out} older: --limit 0 lists all.")


def _row(place: Place, stored: Stored) -> _Row:
    try:
        # A child that has ended is in its parent's records with all that it spent.
        root = read_place(place, live=stored.held, children=stored.unfinished is not False).root
    except TranscriptError:
        return _Row(stored.id, "running" if stored.held else "unreadable", stored.updated)
    state = root.status if root.spans else "empty"
    if stored.held:
        state = "running" if root.running else "open"
    return _Row(stored.id, state, stored.updated, root.total(), text.line(root.label))


def _table(rows: list[_Row]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("session", overflow="fold")
    for heading in ("state", "updated", "tokens", "cost"):
        table.add_column(heading, justify="right" if heading in ("tokens", "cost") else "left", no_wrap=True)
    table.add_column("prompt")
    for row in rows:
        updated = f"{datetime.datetime.fromtimestamp(row.updated):%Y-%m-%d %H:%M}"
        cells = (row.id, row.state, updated, text.tokens(row.spent), text.cost(row.spent))
        prompt = Text(text.line(row.prompt, 60), no_wrap=True, overflow="ellipsis")
        table.add_row(*(Text(text.line(cell)) for cell in cells), prompt)
    return table


def prune(places: Places, days: float, unfinished_too: bool, as_json: bool) -> None:
    if not 0 <= days < math.inf:
        raise UsageError(f"--prune takes a number of days, not {days:g}")
    old = [each for each in places.store.conversations() if each.updated <= time.time() - days * _DAY]
    deleted = list(_delete(places, old, unfinished_too))
    if as_json:
        streams.write_json(deleted)
    elif deleted:
        streams.write("\n".join(deleted))
    tell(f"Deleted {text.counted(len(deleted), 'session')}.")


def _delete(places: Places, old: list[Stored], unfinished_too: bool) -> Iterator[str]:
    """A file that cannot be read may be no transcript at all, so it stays."""
    for stored in old:
        place = places.of_id(stored.id)
        try:
            if stored.held:
                raise InUse("it is in use")
            worktrees = worktree_notes(read_place(place, live=False).root)
            if place.history().unfinished and not unfinished_too:
                tell(f"Kept {stored.id}: it has work left. --unfinished deletes it too.")
                continue
            places.store.delete(stored.id)
        except TranscriptError as error:
            tell(f"Kept {stored.id}: {error}")
            continue
        for note in worktrees:
            tell(f"Left on disk by {stored.id}: {note}")
        yield stored.id
