"""The tree of a run, from its transcripts."""

from retinue.cli.places import Place
from retinue.display.recorded import Lineage, Recording, read_tree
from retinue.protocol.records import Record
from retinue.transcript.committer import Committer
from retinue.transcript.reading import TranscriptError, child_file, read_log
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer


def read_place(place: Place, *, live: bool = False) -> Recording:
    """`live` says that it has not stopped. It raises `TranscriptError` only for the root's own log."""
    notes: list[str] = []
    torn = "The last line was cut short, and is left out."
    top = list(read_log(place.logs, place.id, "", place.name, lambda: notes.append(torn)))
    if not top:
        raise TranscriptError(f"{place.name} is empty")
    found: dict[Lineage, Transcript] = {(): _unread(place)}
    seen = {place.file}

    def records_of(lineage: Lineage) -> list[Record]:
        if not lineage:
            return top
        parent, spawned = found[lineage[:-1]], lineage[-1]
        child = parent.child(spawned.agent_id)
        if child.path and not child.path.exists():  # the application has kept it somewhere else
            file = child_file(parent.path, spawned.child_path)
            child = _unread(Place.of_file(file)) if file else child
        if file := child.path and child.path.resolve():
            if file in seen:  # a link could lead back up
                return []
            seen.add(file)
        found[lineage] = child
        assert child.writer is not None
        return list(read_log(child.writer.store, child.writer.conversation, child.log, child.name))

    recording = read_tree(records_of, live=live)
    recording.notes += () if live else notes
    return recording


def _unread(place: Place) -> Transcript:
    return Transcript(Writer(Committer(place.logs), place.id, only_reads=True))
