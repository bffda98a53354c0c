"""The tree of a run, from its transcripts' files."""

from pathlib import Path

from retinue.display.recorded import Lineage, Recording, read_tree
from retinue.protocol.records import Record
from retinue.stores import FileStore
from retinue.transcript.reading import TranscriptError, child_file, read_file


def read_recording(path: Path) -> Recording:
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
        file = child_file(files[lineage[:-1]], lineage[-1].child_path)
        if file is None or file.resolve() in seen:  # a link could lead back up
            return []
        files[lineage] = file
        seen.add(file.resolve())
        return read_file(file)

    recording = read_tree(records_of, live=live)
    recording.notes += () if live else notes
    return recording
