"""Finding a tree's transcripts, in a store or in a session's files."""

from collections.abc import Callable, Iterable

from retinue.display.recorded import Lineage, Recording, read_tree
from retinue.display.tree import Node
from retinue.protocol.records import Record
from retinue.stores.base import Logs
from retinue.stores.session_files import SessionFiles
from retinue.transcript.committer import Committer
from retinue.transcript.reading import child_file, read_log
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer


def read_stored(
    logs: Logs, id: str, *, live: bool = False, wanted: Callable[[Node], bool] = bool
) -> Recording:
    """Does `read_tree` on stored logs. It blocks, and raises `TranscriptError` only for the root's."""
    notes: list[str] = []
    root, torn = _unread(logs, id), "The last line was cut short, and is left out."
    found: dict[Lineage, Transcript] = {(): root}
    seen = {root.path and root.path.resolve()}

    def records_of(lineage: Lineage) -> Iterable[Record]:
        if not lineage:
            return read_log(logs, id, "", root.name, lambda: notes.append(torn))
        parent, spawned = found[lineage[:-1]], lineage[-1]
        child = parent.child(spawned.agent_id)
        if child.path and not child.path.exists() and (file := child_file(parent.path, spawned.child_path)):
            child = _unread(files := SessionFiles(file), files.id)  # the application has kept it elsewhere
        if file := child.path and child.path.resolve():
            if file in seen:  # a link could lead back up
                return []
            seen.add(file)
        found[lineage] = child
        assert child.writer is not None
        return read_log(child.writer.store, child.writer.conversation, child.log, child.name)

    recording = read_tree(records_of, live=live, wanted=wanted)
    recording.notes += () if live else notes
    return recording


def _unread(logs: Logs, id: str) -> Transcript:
    return Transcript(Writer(Committer(logs), id, only_reads=True))
