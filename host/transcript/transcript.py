"""One agent's transcript: its history, and the log in a store that it is the fold of."""

import contextlib
import functools
import re
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from loguru import logger

from retinue.protocol import Spent
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent
from retinue.stores.base import EVENTS, StoreUnreachable, TranscriptError
from retinue.stores.session_files import SessionFiles
from retinue.system.future import Future, Promise
from retinue.system.threads import on_store_thread
from retinue.transcript import retired
from retinue.transcript.attachments import may_have_attachments, without_bytes
from retinue.transcript.children import Delegated
from retinue.transcript.committer import Committer
from retinue.transcript.history import History
from retinue.transcript.reading import (
    CURRENT_LINE,
    Blob,
    child_file,
    payload_of,
    read_log,
    read_records,
)
from retinue.transcript.writer import Writer

CHECKPOINT_EVERY = 500  # records, and at least twice the size of the last checkpoint
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_CHECKPOINT = re.compile(rb'\{"v":%d,[^{]{0,80}"type":"checkpoint"' % r.FORMAT_VERSION)


class Transcript:
    """A `History` that takes each new record, and passes it on to be stored.

    With a `writer`, it must be opened before its history is read. With none, it is only the history.
    """

    __slots__ = (
        "__weakref__", "_changed", "_children", "_early", "_loading", "_opened_at", "_opening", "_owed_bytes",
        "_path", "_since_checkpoint", "handle", "history", "last_id", "loaded", "log",
        "succession", "unreadable", "unsettled", "warnings", "writer",
    )  # fmt: skip

    def __init__(
        self, writer: Writer | None = None, log: str = "", meta: Mapping[str, Any] | None = None
    ) -> None:
        self.writer, self.log, self.loaded = writer, log, writer is None
        self.history = History(dict(meta)) if meta else History()
        self.handle: weakref.ref[Any] | None = None
        self.succession: Any = None  # of the application's loops that write it
        self.warnings: tuple[str, ...] = ()
        self.last_id = self._opened_at = self._since_checkpoint = self._owed_bytes = 0
        self.unsettled: tuple[Transcript, ...] = ()  # as it was opened, kept so that they are read only once
        self.unreadable: str | None = None  # what is wrong with the log of one of them
        self._changed: Promise[None] | None = None
        self._children: weakref.WeakValueDictionary[str, Transcript] | None = None
        self._early: tuple[r.Payload, ...] = ()
        self._loading = threading.Lock() if writer else None
        self._opening: Future[None] | None = None
        self._path: Path | None = None

    @property
    def path(self) -> Path | None:
        if self.writer and self._path is None:
            self._path = self.writer.store.locate(self.writer.conversation, self.log)
        return self._path

    @property
    def name(self) -> str:
        if self.path or self.writer is None:
            return str(self.path or "the session")
        conversation = f"the conversation {self.writer.conversation!r}"
        return f"the log {self.log!r} of {conversation}" if self.log else conversation

    # Opening

    async def open(self) -> None:
        """Loads the transcript on another thread."""
        if self.writer and self.log and not self.loaded:  # a child's, so a run is under way and can wait
            await self.writer.read(self.load)
        elif not self.loaded:
            opening = self._opening = self._opening or on_store_thread(self.load)
            try:
                await opening
            finally:
                if opening.done():
                    self._opening = None

    def load(self, *, if_there: bool = False) -> None:
        """Reads the log, and blocks.

        It also reads the unsettled children, since their spend and prompts count. With `if_there`, a log that
        does not exist is not begun, and stays unloaded.
        """
        if self.writer and self._loading and not self.loaded:
            with self._loading:
                if not self.loaded:
                    with contextlib.nullcontext() if self.log else self.writer.glancing():
                        self._load(self.writer, if_there)

    def _load(self, writer: Writer, if_there: bool) -> None:
        warning = None if writer.only_reads else writer.take_claim().mend(self.log)
        if warning:
            logger.warning("{}", warning)
            self.warnings += (warning,)
        if writer.has_unsaved(self.log):
            writer.flush()
        self.fold()
        if if_there and not self.last_id:
            return
        self.read_unsettled()
        if not (self.log or writer.only_reads):
            writer.find_last_event()
        with writer.lock:
            self.begin()

    def begin(self) -> None:
        """Marks it as loaded. A log that is known to be new needs only this, and no `load`."""
        self._opened_at, self.loaded = self.last_id, True
        assert self.writer is not None
        if not self.log:
            self.writer.root = self.history
        if self.last_id:
            self._note_prompts(self.writer)
        else:
            self.record(r.SessionOpened(meta=self.history.meta, name=self.history.name))
        early, self._early = self._early, ()
        for payload in early:
            self.record(payload)

    def fold(self) -> None:
        """Reads the history from the log's last checkpoint on. It blocks."""
        assert self.writer is not None
        blob = functools.cache(self.writer.attachment)
        history, lines, checkpoint = History(self.history.meta, self.history.name), [], None
        for line in self.writer.read_back(self.log):
            if _CHECKPOINT.match(line) and (checkpoint := _read_checkpoint(line, blob)):
                self.last_id, history, self._owed_bytes = *checkpoint, 2 * len(line)
                break
            lines.append(line)
        self._since_checkpoint, self._owed_bytes = len(lines), self._owed_bytes - sum(map(len, lines))
        # Only a file can have a torn line, and only while another process writes it.
        torn = None if self.writer.only_reads and self.path else self._refuse_torn
        # Where a write is not atomic, a child's log can outlive its parent's record of it.
        is_old = lines and not lines[-1].startswith(CURRENT_LINE)
        may_have_orphans = (self.path or is_old) and not self.writer.only_reads
        oldest_first, after = (lines.pop() for _ in range(len(lines))), self.last_id
        self.last_id += len(lines)
        for record in read_records(oldest_first, self.name, torn, after, blob):
            if payload := payload_of(record):
                history.apply(payload, record.ts)
        if not (checkpoint or self.log) and (may_have_orphans or not self.last_id):
            logs = self.writer.logs()
            if logs and not self.last_id and not self.path and "" not in logs:
                raise TranscriptError(
                    f"{self.name} has lost its own log, and only {logs[0]!r} and others are left"
                )
            for log in logs:  # no new child may get the id of one
                history.children.note_id(log)
        self.history.become(history)

    def _refuse_torn(self) -> None:
        raise TranscriptError(f"the last line of {self.name} is not a transcript record")

    @property
    def has_early_records(self) -> bool:
        """Whether records were made before it was opened, and still wait for that."""
        return bool(self._early)

    @property
    def is_as_opened(self) -> bool:
        """Whether nothing has been recorded since it was opened, when its unsettled children were read."""
        return self.last_id == self._opened_at

    def read_unsettled(self) -> None:
        """Reads the transcripts of the children that have not settled. It blocks."""
        self.unreadable = None
        self.unsettled = tuple(filter(None, map(self._read_child, self.history.children.unsettled())))

    def _read_child(self, child: Delegated) -> "Transcript | None":
        """Reads one child. If that fails, a new run can still begin, but the unfinished one cannot go on."""
        try:
            own, file = self.child(child.agent_id), child_file(self.path, child.path)
            if file and file != own.path and file.resolve() != own.path:
                return _read_elsewhere(file, child.agent_id)
            if own.loaded:
                own.read_unsettled()
            else:
                own.load(if_there=True)
            if not own.loaded and child.spawn and (child.terms or child.path.startswith(self._own_folder)):
                raise TranscriptError(f"{own.name} is missing")
            self.unreadable = self.unreadable or own.unreadable
            return own if own.loaded else None
        except StoreUnreachable:
            raise
        except TranscriptError as error:
            self.unreadable = str(error)
            return None

    @property
    def _own_folder(self) -> str:
        return f"{self.path.name if self.path else self.name}.d/"

    # Writing

    def record(self, payload: r.Payload) -> None:
        """Adds a record, and never fails: whoever needs it stored waits for the writer."""
        writer = self.writer
        if writer is None or writer.only_reads:
            self.history.apply(payload, writer.world.now() if writer else 0.0)
            self._since_checkpoint += 1
            if self._since_checkpoint >= CHECKPOINT_EVERY:
                self._retire_children()
                # The next pass waits longer, so that a wide fan-out is not gone through again and again.
                self._since_checkpoint = -len(self.history.children.by_key)
            return
        with writer.lock:
            if not self.loaded:
                self._early += (payload,)
                return
            self.history.apply(payload, self.write(payload.TYPE, payload))
            if self.history.prompts or writer.asking_since:
                self._note_prompts(writer)
            if self._since_checkpoint >= CHECKPOINT_EVERY and self._owed_bytes <= 0:
                self.checkpoint()
        if writer.on_message and type(payload) is r.MessageAdded:
            writer.on_message(self.log, payload)
        if changed := self._changed:
            self._changed = None
            changed.resolve(None)

    def changed(self) -> Future[None]:
        """Resolves at the next record."""
        self._changed = self._changed or Promise(None)
        return self._changed

    def _note_prompts(self, writer: Writer) -> None:
        if prompts := self.history.open_prompts():
            writer.asking_since[self.log] = prompts[0].since
        else:
            writer.asking_since.pop(self.log, None)

    def write(self, type: str, payload: Any) -> float:
        """Adds a line to the log, and gives its time. The caller holds the writer's lock."""
        writer = self.writer
        assert writer is not None
        if may_have_attachments(payload, bool(writer.attachments)):
            payload = without_bytes(payload, writer.keep_attachment)
        at = round(writer.world.now() * 1e6) / 1e6
        self._owed_bytes -= writer.add(
            self.log, r.Record(r.FORMAT_VERSION, self.last_id + 1, at, type, payload)
        )
        self.last_id += 1
        self._since_checkpoint += 1
        return at

    def checkpoint(self) -> None:
        """Stores the history, so that opening need not read what is before it. The caller holds the lock."""
        self._retire_children()
        self._owed_bytes = 0
        self.write(r.Checkpoint.TYPE, r.Checkpoint(history=self.history))
        self._since_checkpoint, self._owed_bytes = 0, -2 * self._owed_bytes  # twice what that took off

    # Children

    def child(self, agent_id: str, meta: Mapping[str, Any] | None = None) -> "Transcript":
        """Gives a child's transcript, which is not yet opened unless someone has it already."""
        assert self.writer is not None
        with self.writer.lock:
            if self._children is None:
                self._children = weakref.WeakValueDictionary()
            if (child := self._children.get(agent_id)) is None:
                name = _NOT_IN_A_NAME.sub("_", agent_id)[-100:] or "_"
                child = type(self)(self.writer, f"{self.log}/{name}" if self.log else name, meta)
                self._children[agent_id] = child
        return child

    def kept_for(self, child: Delegated) -> "Transcript | None":
        """Gives an unsettled child's transcript, if it has one."""
        if child.order is None and child.generation == 1:
            return None
        known = self._children.get(child.agent_id) if self._children else None
        elsewhere = (each for each in self.unsettled if each.writer is None and each.log == child.agent_id)
        return known if known and known.loaded else next(elsewhere, None)

    def of_unsettled(self, child: Delegated) -> "Transcript | None":
        """Gives an unsettled child's transcript, if this generation got as far as starting a run."""
        own = self.kept_for(child)
        run = own.history.run if own else None
        if run is None:
            return None
        is_its = run.opened.call_id == child.call_id if run.opened.call_id else run.at >= child.since
        return own if is_its else None

    def unsettled_tree(self) -> Iterator[tuple[Delegated, "Transcript"]]:
        for child in self.history.children.unsettled():
            if own := self.of_unsettled(child):
                yield child, own
                yield from own.unsettled_tree()

    def spent_below(self) -> Spent | None:
        """Adds up the spend of the descendants that have not settled."""
        runs = (own.history.run for _, own in self.unsettled_tree())
        return functools.reduce(add_spent, (run.spent for run in runs if run), None)

    def spent_by(self, child: Delegated) -> Spent | None:
        """Gives what a child that has not settled has spent, with its own descendants."""
        own = self.of_unsettled(child)
        return add_spent(own.history.run.spent, own.spent_below()) if own and own.history.run else None

    def _retire_children(self) -> None:
        retired.retire_finished(self.history, self.writer, self.log)

    async def find_child(self, id_or_name: str) -> Delegated | None:
        return await retired.find(self.history, self.writer, self.log, id_or_name)

    # Reading

    def unsaved(self) -> Iterator[r.Record]:
        lines = self.writer.unsaved() if self.writer else ()
        return read_records((line.data for line in lines if line.log != EVENTS), self.name)

    def records(self) -> Iterator[r.Record]:
        """Stores what is waiting, and reads the whole log. It blocks."""
        if self.writer is None:
            return iter(())
        with contextlib.suppress(TranscriptError):  # reading still works
            self.writer.flush()
        return read_log(self.writer.store, self.writer.conversation, self.log, self.name)


def _read_elsewhere(path: Path, agent_id: str) -> Transcript:
    """Reads a child's transcript that the application keeps apart from its parent's."""
    transcript, files = Transcript(log=agent_id), SessionFiles(path)
    own = Transcript(Writer(Committer(files), files.id, only_reads=True))
    own.fold()
    transcript.history.become(own.history)
    return transcript


def _read_checkpoint(line: bytes, blob: Blob) -> tuple[int, History] | None:
    """Gives None for one that cannot be read, since the records before it say the same."""
    try:
        (record,) = read_records([line], "a checkpoint", blob=blob)
        return record.id, msgspec.convert(record.payload["history"], History, strict=False)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError):
        return None
