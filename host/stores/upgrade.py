"""Taking over what the first durable release stored: a folder of files, or its tables in PostgreSQL.

Each conversation is copied in a transaction of its own, and the version is noted last, so an upgrade that is
killed goes on at the next use. Lines are copied as they are, and the old data stays.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from loguru import logger

from retinue.protocol import Spent
from retinue.stores import disk, layout, old_journal, sql
from retinue.stores.base import EVENTS, InUse, TranscriptError
from retinue.stores.log_files import number_of
from retinue.stores.names import escape, unescape
from retinue.stores.session_files import SessionFiles

Run = Callable[[Sequence[sql.Step]], list[sql.Row]]

OLD_TABLE = "retinue_conversations"
DELETE_OLD = (
    f"DELETE FROM {OLD_TABLE} WHERE id = :id",
    *(f"DELETE FROM retinue_{table} WHERE conversation = :id" for table in ("lines", "blobs", "claims")),
)

_VERSION = "SELECT coalesce(max(version), 0) FROM retinue_version"
_FINISH = f"INSERT INTO retinue_version VALUES ({sql.VERSION}) ON CONFLICT DO NOTHING"
_ADOPT = """
INSERT INTO retinue2_conversations (id, owner, updated, said, wake_at)
VALUES (:id, '', :updated, :state, :wake_at)
"""
# Another process has finished meanwhile, and the conversation may have been deleted since.
_REFUSE_IF_FINISHED = (
    f"INSERT INTO retinue2_refusals SELECT 1 FROM retinue_version WHERE version >= {sql.VERSION}"
)

_OLD_HOLDER = "SELECT conversation FROM retinue_claims WHERE expires > clock_timestamp() LIMIT 1"
# An old replica that is still running could otherwise go on with a conversation that has been copied.
_END_OLD_CLAIMS = f"""
LOCK TABLE retinue_claims;
INSERT INTO retinue2_refusals SELECT 1 FROM ({_OLD_HOLDER}) AS holder;
DELETE FROM retinue_claims;
ALTER TABLE retinue_claims DROP CONSTRAINT IF EXISTS taken_over_by_a_newer_retinue,
    ADD CONSTRAINT taken_over_by_a_newer_retinue CHECK (false)
"""
_OLD_PAGE = f"""
SELECT id, date_part('epoch', updated), unfinished IS FALSE FROM {OLD_TABLE} AS old
WHERE id > :after AND NOT EXISTS (SELECT FROM retinue2_conversations WHERE id = old.id) ORDER BY id LIMIT 1000
"""
_OLD_SPENDING = f"""
SELECT data FROM retinue_lines
WHERE conversation = :id AND log <> '{EVENTS}' AND position('"spent"' IN data) > 0
"""
_COPY_OLD = """
INSERT INTO retinue2_lines SELECT * FROM retinue_lines WHERE conversation = :id;
INSERT INTO retinue2_blobs SELECT * FROM retinue_blobs WHERE conversation = :id
"""


class Old(msgspec.Struct, frozen=True):
    """This is a conversation as it was stored. `records` has at least the lines that tell its spend."""

    id: str
    updated: float
    is_finished: bool
    records: Iterable[bytes]
    copy: list[sql.Step]


class _Paid(msgspec.Struct):
    spent: Spent | None = None


class _Record(msgspec.Struct):
    ts: float
    type: str
    payload: _Paid


_decode = msgspec.json.Decoder(_Record, strict=False).decode


def is_current(run: Run, place: object) -> bool:
    [(version,)] = run([(_VERSION, {})])
    if version > sql.VERSION:
        raise TranscriptError(
            f"the tables in {place} have version {version}, and this Retinue uses version {sql.VERSION}: "
            "upgrade it"
        )
    return bool(version == sql.VERSION)


def adopt(run: Run, conversations: Iterable[Old]) -> None:
    """Copies conversations. One not known to be finished is made due, so that a host reads it to see."""
    for old in conversations:
        state, wake_at = ("idle", None) if old.is_finished else ("suspended", old.updated)
        values = {"id": old.id, "updated": old.updated, "state": state, "wake_at": wake_at}
        with contextlib.suppress(sql.Refused):  # it has been copied already
            run([(_ADOPT, values), (_REFUSE_IF_FINISHED, {}), *old.copy, *_usage(old)])
    run([(_FINISH, {})])


def _usage(old: Old) -> Iterator[sql.Step]:
    """Adds up a conversation's spend from its records of requests, since the others only repeat it."""
    by_minute: dict[int, Spent] = {}
    for line in old.records:
        with contextlib.suppress(ValueError, RecursionError):
            if b'"spent"' in line and (record := _decode(line)).type in ("message", "spend"):
                minute = int(record.ts) // sql.MINUTE * sql.MINUTE
                by_minute[minute] = by_minute.get(minute, Spent()) + (record.payload.spent or Spent())
    total = Spent()
    for minute, spent in by_minute.items():
        total += spent
        figures = {"id": old.id, **msgspec.structs.asdict(total)}
        yield sql.ADD_USAGE, [{**figures, "second": minute, "shard": 0}]
        yield sql.SET_SPENT, [figures]


def _still_held(place: object, conversation: str) -> TranscriptError:
    return TranscriptError(
        f"cannot upgrade {place} while a process of an earlier Retinue has the conversation "
        f"{conversation!r}: stop that process first"
    )


def in_tables(run: Run, place: object) -> Iterator[Old]:
    try:
        run([(_END_OLD_CLAIMS, {})])
    except sql.Refused:
        for (id,) in run([(_OLD_HOLDER, {})]):
            raise _still_held(place, unescape(id) or id) from None
        run([(_END_OLD_CLAIMS, {})])
    after = ""
    while page := run([(_OLD_PAGE, {"after": after})]):
        for after, updated, is_finished in page:
            records = [data for (data,) in run([(_OLD_SPENDING, {"id": after})])]
            yield Old(after, updated, is_finished, records, [(_COPY_OLD, {"id": after})])


def transcripts_in(folder: Path) -> Iterator[tuple[str, SessionFiles]]:
    for name in sorted(layout.names_in(str(folder))):
        conversation = name.endswith(layout.TRANSCRIPT) and unescape(name.removesuffix(layout.TRANSCRIPT))
        if conversation and (files := _transcript(folder / name)):
            yield conversation, files


def _transcript(path: Path) -> SessionFiles | None:
    """Opens a file if it is a transcript. The folder may have JSON Lines of other kinds."""
    if not path.is_file():
        return None
    files = SessionFiles(path, sync=False)
    has_parts = any(os.path.exists(f"{path}{part}") for part in (layout.LOCK, layout.FOLDER))
    with contextlib.suppress(ValueError, RecursionError):
        first = {} if has_parts else msgspec.json.decode(next(files.read(files.id, ""), b""), type=dict)
        return files if has_parts or first.keys() >= {"v", "id", "ts", "type", "payload"} else None
    return None


def in_folder(folder: Path) -> Iterator[Old]:
    for conversation, files in transcripts_in(folder):
        if files.is_held:
            raise _still_held(folder, conversation)
    for conversation, files in transcripts_in(folder):
        try:
            old = _in_files(escape(conversation), files)
        except InUse:
            raise _still_held(folder, conversation) from None
        if old.copy:
            yield old


def _in_files(id: str, files: SessionFiles) -> Old:
    events = f"{files.path}{layout.log_suffix(EVENTS)}"
    updated = max(os.path.getmtime(path) for path in (files.path, events) if os.path.exists(path))
    lines: list[sql.Values] = []
    records = []
    with contextlib.closing(files):
        claim = files.claim(files.id, lambda: None)
        for log in files.logs(files.id):
            if dropped := claim.mend(log):
                logger.warning("{}", dropped)
            number = 0
            for data in files.read(files.id, log):
                number = max(number + 1, number_of(data) or 0)
                lines.append({"id": id, "log": log, "number": number, "data": data})
                if log != EVENTS:
                    records.append(data)
        blobs: list[sql.Values] = [
            {"id": id, "name": key, "data": files.blob(files.id, key)} for key in files.blob_keys(files.id)
        ]
        # Its last writer left its state in the lock, with the size that the root's log then had.
        note = (disk.read_whole(f"{files.path}{layout.LOCK}") or b"").split()
        is_finished = note == [b"finished", b"%d" % files.path.stat().st_size]
    copy: list[sql.Step] = [step for step in ((sql.ADD_LINES, lines), (sql.PUT_BLOBS, blobs)) if step[1]]
    return Old(id, updated, is_finished, records, copy)


def delete_files(folder: Path, conversation: str) -> None:
    """Deletes the root's file last, so that a deletion which is cut short can be repeated."""
    root = folder / (escape(conversation) + layout.TRANSCRIPT)
    if _transcript(root):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(f"{root}{layout.FOLDER}")
        for part in (old_journal.JOURNAL, "", layout.LOCK):
            disk.remove(f"{root}{part}")
