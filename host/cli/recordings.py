"""The tree of a run, from its transcripts."""

from pathlib import Path

from retinue.cli.places import Place
from retinue.display.recorded import Lineage, Recording, read_tree
from retinue.protocol.records import Record
from retinue.stores import FileStore
from retinue.transcript.reading import TranscriptError, child_file, read_file, read_records


def read_place(place: Place, *, live: bool | None = None, children: bool = True) -> Recording:
    """`live` is looked up if it is not given. Without `children`, only the root's own records are read."""
    if place.file:
        return read_recording(place.file, children=children)
    if live is None:
        live = any(stored.held for stored in place.store.conversations() if stored.id == place.id)

    def records_of(lineage: Lineage) -> list[Record]:
        transcript = place.unclaimed()
        for spawned in lineage:
            transcript = transcript.child(spawned.agent_id)
        lines = place.store.read(place.id, transcript.log) if children or not lineage else ()
        return list(read_records(lines, place.name))

    return read_tree(records_of, live=live)


def read_recording(path: Path, *, children: bool = True) -> Recording:
    """Raises `TranscriptError` only for the root's own file."""
    path = path.resolve()
    live = any(stored.held for stored in FileStore.of_file(path)[0].conversations())
    notes: list[str] = []
    top = read_file(path, lambda: notes.append("The last line was cut short, and is left out."))
    if not top:
        raise TranscriptError(f"{path} is empty")
    files: dict[Lineage, Path] = {(): path}
    seen = {path}

    def records_of(lineage: Lineage) -> list[Record]:
        if not lineage:
            return top
        file = child_file(files[lineage[:-1]], lineage[-1].child_path) if children else None
        if file is None or file.resolve() in seen:  # a link could lead back up
            return []
        files[lineage] = file
        seen.add(file.resolve())
        return read_file(file)

    recording = read_tree(records_of, live=live)
    recording.notes += () if live else notes
    return recording
