"""A conversation's own transcript: making one for a file, letting one go, and reading one without a claim."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from retinue.protocol import records as r
from retinue.protocol.spend import spent_beyond
from retinue.stores.base import Logs, TranscriptError
from retinue.stores.session_files import SessionFiles
from retinue.transcript.committer import Committer
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer


def in_file(path: Path, meta: Mapping[str, Any] | None = None, owner: str | None = None) -> Transcript:
    files = SessionFiles(path)
    return Transcript(Writer(Committer(files), files.id, owner), "", meta)


def release(root: Transcript) -> None:
    """Writes what is left, and gives up the claim. It blocks."""
    writer = root.writer
    assert writer is not None

    def block(failure: TranscriptError) -> None:
        """Blocks the run, or each later holder would pay again for a reply that cannot be stored."""
        small = Transcript(fresh := Writer(writer.committer, writer.conversation))
        fresh.claim, fresh.spent = writer.claim, writer.spent
        with contextlib.suppress(TranscriptError):
            small.load()
            if small.history.open_run:
                if lost := spent_beyond(writer.spent, writer.spend_stored):
                    small.record(r.SpendAdded(spent=lost))
                small.record(r.RunBlocked(reason=str(failure), lasting=True))
                fresh.flush()

    writer.close(block)


def snapshot(store: Logs, conversation: str, *, with_children: bool = True) -> Transcript:
    """Reads a conversation without a claim. It blocks, and what is recorded on the copy is not stored."""
    transcript = Transcript(writer := Writer(Committer(store), conversation, only_reads=True))
    if with_children:
        transcript.load()
    else:
        with writer.glancing():
            transcript.fold()
    return transcript
