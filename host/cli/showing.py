"""`retinue show` and `retinue export`, which only read a session."""

import contextlib
import difflib
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

from retinue.cli import streams
from retinue.cli.places import Place
from retinue.cli.streams import UsageError, tell
from retinue.display import dialogue, rows, text, timeline
from retinue.display.tree import ROOT, Node
from retinue.protocol import Status
from retinue.stores import Batch, Claim, Line
from retinue.stores.layout import FOLDER, TRANSCRIPT
from retinue.stores.names import escape
from retinue.stores.session_files import SessionFiles

_LINES_AT_ONCE = 256
_WIDTH_IN_A_PIPE = 240
_WAITED_FOR = {
    "person": "a person",
    "result": "a late result",
    "clock": "the clock",
    "operation": "an operation",
    "child": "a child",
    "parent": "its parent",
    "slot": "a slot",
}


def show(place: Place, page: Path | None, agent: str | None) -> None:
    status, _ = place.status()
    recording = place.recording(live=status.state in ("working", "waiting"))
    if page is None or status.state != "idle":  # a page shows each note as a warning
        recording.notes += [f"State: {status.state}", *why_it_waits(status)]
    if agent is not None:
        recording.root = _find(recording.root, agent)
        if page is None:
            streams.write("\n".join(dialogue.as_text(recording.root, recording.now)))
            return
    if page is None:
        print_out([*rows.draw(recording.root, recording.now, width=_width()), *map(Text, recording.notes)])
        return
    if page.suffix == ".jsonl" or (place.file and page.exists() and page.samefile(place.file)):
        raise UsageError(f"--html would write over a transcript, {page}: name another file")
    # As private as the transcript, whose prompts and answers it holds.
    with open(page, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(timeline.page(recording, place.file.name if place.file else place.id))
    tell(f"Wrote {page}")


def why_it_waits(status: Status) -> Iterator[str]:
    if status.reason:
        yield text.line(status.reason, 2000)
    for wait in status.waits:
        until = f" until {text.date(wait.until)}" if wait.until else ""
        what = f"{wait.agent_id or ROOT} waits for {_WAITED_FOR[wait.kind]} ({text.line(wait.what, 80)})"
        yield text.line(f"{what} since {text.date(wait.since)}{until}", 400)


def _find(root: Node, agent_id: str) -> Node:
    nodes = {node.name: node for node in root.walk()}
    if agent_id in nodes:
        return nodes[agent_id]
    nearest = text.line(", ".join(difflib.get_close_matches(agent_id, nodes, cutoff=0)), 400)
    raise UsageError(f"the session has no agent {agent_id!r}: the nearest are {nearest}")


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH_IN_A_PIPE


def print_out(parts: Iterable[RenderableType]) -> None:
    console = Console(width=_width(), markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, Text))  # a path stays whole, to be copied
    streams.write("\n".join(row.rstrip() for row in capture.get().splitlines()), is_drawn=True)


def export(place: Place, file: Path | None) -> None:
    """Writes a draft first, so that a failure leaves nothing that looks like a shorter session."""
    file = file or Path(escape(place.id) + TRANSCRIPT)
    for path in (str(file), f"{file}{FOLDER}"):
        if os.path.lexists(path):
            raise UsageError(f"{path} exists: name another file")
    if not file.parent.is_dir():
        raise UsageError(f"there is no folder {file.parent}")
    with tempfile.TemporaryDirectory(prefix=".retinue-export-", dir=file.parent) as drafts:
        with contextlib.closing(SessionFiles(Path(drafts, file.name))) as draft:
            for batch in _batches(place, draft.claim(draft.id, lambda: None)):
                if failure := draft.append([batch])[0]:
                    raise failure
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{draft.path}{FOLDER}", f"{file}{FOLDER}")
        os.rename(draft.path, file)
    tell(f"Wrote {file}")
    if unread := len(place.store.mail(place.id) if place.store else ()):
        tell(f"It lacks {text.counted(unread, 'item')} of mail that the session has yet to take in.")


def _batches(place: Place, claim: Claim) -> Iterator[Batch]:
    """Gives parents before children and blobs last, so a live session's copy has all that it names."""
    for log in place.logs.logs(place.id):
        lines = (Line(log, number, data) for number, data in enumerate(place.logs.read(place.id, log), 1))
        while some := list(itertools.islice(lines, _LINES_AT_ONCE)):
            yield Batch(claim, some)
    for key in place.logs.blob_keys(place.id):
        yield Batch(claim, [], {key: place.logs.blob(place.id, key) or b""})
