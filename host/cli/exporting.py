"""`retinue export`: a session as the files that `Session(path)` and `retinue show` open."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from retinue.cli.places import Place
from retinue.cli.streams import UsageError, tell
from retinue.display import text
from retinue.stores import Batch, Claim, Line
from retinue.stores.layout import FOLDER, TRANSCRIPT
from retinue.stores.names import escape
from retinue.stores.session_files import SessionFiles

_LINES_AT_ONCE = 256


def export(place: Place, file: Path | None) -> None:
    """It is written to a draft first, so that a failure leaves nothing that looks like a shorter session."""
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
    """Parents come before their children and blobs last, so a live session's copy has all that it names."""
    for log in place.logs.logs(place.id):
        lines = (Line(log, number, data) for number, data in enumerate(place.logs.read(place.id, log), 1))
        while some := list(itertools.islice(lines, _LINES_AT_ONCE)):
            yield Batch(claim, some)
    for key in place.logs.blob_keys(place.id):
        yield Batch(claim, [], {key: place.logs.blob(place.id, key) or b""})
