"""The conversations that are open in one host, and where each is kept. Used on the host's loop."""

import asyncio
import contextlib
import inspect
import os
import shutil
from collections.abc import Awaitable, Callable, Mapping
from contextvars import Context
from pathlib import Path
from typing import Any

from retinue.hosting.agents.tree import Setup
from retinue.hosting.conversations import news
from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.held import Held
from retinue.hosting.conversations.options import Given
from retinue.hosting.conversations.signals import EVERYONE, Signals
from retinue.hosting.conversations.worker import Worker
from retinue.stores import FileStore
from retinue.stores.base import EVERY, POSTED, RELEASED, Claim, State, Store, Stored, TranscriptError
from retinue.stores.names import escape
from retinue.system.faults import ordinary_faults
from retinue.system.future import call_on, spawn
from retinue.system.handle import core_of
from retinue.system.scratch import scratch_folder
from retinue.system.threads import on_store_thread
from retinue.system.tripwire import Tripwire
from retinue.system.world import current_world
from retinue.transcript.committer import Committer
from retinue.transcript.roots import in_file, release
from retinue.transcript.session import Session
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer

SessionLike = Session | str | os.PathLike[str]
Options = Mapping[str, Any] | None
Prepare = Callable[[str], Options | Awaitable[Options]]

POLL_EVERY = 10.0
_POLLS_FOR_A_RENEWAL = 3
_POLLS_FOR_A_ROLL_CALL = 60  # which costs a read for each conversation that sleeps here
# A session's file of more bytes than this is read off the event loop, so its faults come with its first use.
_READ_AT_ONCE = 1 << 20


class Registry:
    """Each owner who opens an id gets a `Conversation` of their own, and those meet only in the store."""

    def __init__(
        self, setup: Setup, store: Store | None, prepare: Prepare | None, max_active: int | None
    ) -> None:
        """With `max_active`, the host is a worker, and takes up that many conversations at a time."""
        self.setup, self.store, self.default_prepare, self._max_active = setup, store, prepare, max_active
        self.signals = Signals(lambda: self.shared, lambda: self._loop, self.hear)
        self.last_tries = asyncio.Lock()
        self.open: dict[Conversation, None] = {}
        self._by_id: dict[str, dict[str | None, Conversation]] = {}
        self._by_session: dict[Session | Path, Conversation] = {}
        self._active: set[Conversation] = set()
        self._tripwire: Tripwire | None = None
        self._committer: Committer | None = None
        self._scratch: tuple[Path, Callable[[], object]] | None = None
        self._scratch_store: Store | None = None
        self._poll_timer: asyncio.TimerHandle | None = None
        self._polls, self.is_closed = 0, False
        self.worker = None
        if store and max_active is not None:
            self.worker = Worker(store, self._room, self._take_up, self._claim_lost)

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return self.setup.system.port.loop

    @property
    def _folder(self) -> Path:
        self._scratch = self._scratch or scratch_folder(self, lasting=True)
        return self._scratch[0]

    @property
    def shared(self) -> Store:
        """Gives the host's store, or for a host with none a temporary one that lasts as long as it does."""
        if self.store is None and self._scratch_store is None:
            self._scratch_store = FileStore(self._folder / "store", sync=False)
        return self.store or self._scratch_store  # type: ignore[return-value]

    # Opening

    def by_id(self, id: str, owner: str | None) -> Conversation:
        if self.is_closed:
            raise RuntimeError("this Host has been closed")
        escape(id)
        conversation = self._by_id.get(id, {}).get(owner)
        if conversation is None or conversation.closing:
            conversation = self._add(Conversation(self, id, owner, self.shared, self.shared))
            self._by_id.setdefault(id, {})[owner] = conversation
            self._poll_timer = self._poll_timer or self._poll_later()
        return conversation

    def new(self, owner: str | None) -> Conversation:
        id = current_world().new_id("chat")
        if self.store:
            return self.by_id(id, owner)
        transcript = in_file(self._folder / id / f"{id}.jsonl", owner=owner)

        def remove() -> None:
            release(transcript)
            shutil.rmtree(self._folder / id, ignore_errors=True)

        return self._private(transcript, remove, durable=False)

    def of_session(self, session: SessionLike, *, join: bool) -> Conversation:
        """Opens a session, which the application must close. Without `join`, one that is open is `InUse`."""
        key = session if isinstance(session, Session) else Path(session).resolve()
        if join and (known := self._by_session.get(key)) and known.held and not known.held.closing:
            return known
        transcript = in_file(key) if isinstance(key, Path) else core_of(key)

        def give_up() -> None:
            if isinstance(key, Path):
                release(transcript)

        writer, path = transcript.writer, transcript.path
        assert writer is not None
        try:
            writer.take_claim()
            if path and not transcript.loaded and path.stat().st_size < _READ_AT_ONCE:
                transcript.load()
                writer.flush()
            conversation = self._by_session[key] = self._private(
                transcript, give_up, durable=path is not None
            )
        except BaseException:
            give_up()
            raise
        conversation.closed.add_done_callback(
            lambda _: self._by_session.pop(key) if self._by_session.get(key) is conversation else None
        )
        return conversation

    def _private(self, transcript: Transcript, give_up: Callable[[], None], *, durable: bool) -> Conversation:
        assert transcript.writer is not None
        conversation = Conversation(self, transcript.writer.conversation, None, transcript.writer.store, None)
        conversation.hold_for_good(Held(conversation, self.setup, transcript, give_up, durable=durable))
        return self._add(conversation)

    def _add(self, conversation: Conversation) -> Conversation:
        self.open[conversation] = None
        return conversation

    # For its conversations

    def borrow(self, conversation: Conversation, claim: Claim | None) -> Held:
        self._committer = self._committer or Committer(self.shared)
        writer = Writer(self._committer, conversation.id, conversation.owner)
        writer.claim, transcript = claim, Transcript(writer)
        self._active.add(conversation)
        return Held(
            conversation,
            self.setup,
            transcript,
            lambda: release(transcript),
            durable=True,
            may_sleep=self.store is not None,
            set_aside=self.worker.set_aside if claim and self.worker else None,
        )

    async def prepare(self, id: str, prepare: Prepare | None = None) -> Given:
        if (prepare := prepare or self.default_prepare) is None:
            return Given()
        with ordinary_faults():
            options = prepare(id)
            return Given.prepared(await options if inspect.isawaitable(options) else options)

    @property
    def has_room(self) -> bool:
        return self.worker is None or (self.worker.is_working and self._room() > 0)

    @property
    def runs_nothing(self) -> bool:
        return self._max_active == 0

    def _room(self) -> int:
        return (self._max_active or 0) - len(self._active)

    def leaves_to_workers(self, *, has_objects: bool) -> bool:
        """Whether any worker could take up a conversation, which may have objects that no record holds."""
        return self.worker is not None and (self.default_prepare is not None or not has_objects)

    def nudge(self) -> None:
        if self.worker:
            self.worker.nudge()

    def note(self, conversation: Conversation) -> None:
        if conversation.is_active:
            self._active.add(conversation)
        elif conversation in self._active:
            was_full = self._room() <= 0
            self._active.remove(conversation)
            if was_full:
                self.nudge()
        self._watch_while_active()
        if conversation.closed.done() and conversation in self.open:
            del self.open[conversation]
            if (owners := self._by_id.get(conversation.id, {})).get(conversation.owner) is conversation:
                del owners[conversation.owner]
                if not owners:
                    del self._by_id[conversation.id]

    def _watch_while_active(self) -> None:
        if self._active and self._tripwire is None and self._loop.is_running():
            self._tripwire = Tripwire(self._loop, self._save_runs)
        elif self._tripwire and not self._active:
            self._tripwire.remove()
            self._tripwire = None

    def _save_runs(self) -> None:
        """Suspends what can be resumed, since a shutdown that cancels its task must not end it for good."""
        self._tripwire = None
        for conversation in list(self._active):
            if (held := conversation.held) and held.is_durable and (run := held.live):
                conversation.wishes.is_suspended = True
                run.suspend()

    def with_id(self, id: str) -> list[Conversation]:
        return list(self._by_id.get(id, {}).values())

    # Signals, polls and the worker

    def hear(self, id: str, signal: bytes) -> None:
        if signal in (POSTED, RELEASED):
            self.nudge()
        for conversation in list(self.open) if id == EVERYONE else self.with_id(id):
            news.hear(conversation, signal)

    def _poll(self) -> None:
        self._polls += 1
        self.signals.forget_old_readers()
        for owners in list(self._by_id.values()):
            for conversation in list(owners.values()):
                news.poll(conversation, renew=self._polls % _POLLS_FOR_A_RENEWAL == 0)
        if any(each.waking.is_asleep_here for each in self.open):
            spawn(self._loop, self._wake_those_with_mail)
        if self._polls % _POLLS_FOR_A_ROLL_CALL == 0:
            spawn(self._loop, lambda: news.find_ended_sleepers(list(self.open)))
        self._poll_timer = self._poll_later() if self._by_id else None

    async def _wake_those_with_mail(self) -> None:
        """Polls for all that sleep here with one listing, however many they are."""
        with contextlib.suppress(TranscriptError):
            for stored in await self.listing(["working"]):
                for conversation in () if stored.held else self.with_id(stored.id):
                    news.hear(conversation, POSTED)

    def _poll_later(self) -> asyncio.TimerHandle:
        return self._loop.call_later(current_world().poll_after(POLL_EVERY), self._poll, context=Context())

    def start(self) -> None:
        if self.worker:
            self.worker.start(self._begin_work)

    async def _begin_work(self) -> None:
        """Tries one page of the blocked conversations, since this host may have what an older one lacked."""
        await self.signals.listening()
        for stored in await on_store_thread(lambda: self.shared.conversations(states=["blocked"])):
            if self.has_room and not stored.held:
                self.by_id(stored.id, stored.owner).take_up()

    def _take_up(self, claim: Claim) -> None:
        self.by_id(claim.conversation, claim.owner).take_up(claim)

    def _claim_lost(self, id: str) -> None:
        def tell() -> None:
            for conversation in self.with_id(id):
                if (held := conversation.held) and held.writer.claim and not held.writer.holds_claim:
                    held.writer.lose_claim()

        call_on(self._loop, tell)

    async def listing(self, states: list[State] | None = None, owner: str | None = None) -> list[Stored]:
        """Lists all the conversations in those states, as they stand at one moment."""
        if (store := self.store or self._scratch_store) is None:
            return []
        return await on_store_thread(store.conversations, owner=owner, states=states, limit=EVERY)

    # Closing

    async def stop_runs(self) -> list[Conversation]:
        """Stops every run, and gives the conversations that were open. Each then closes by itself."""
        if self.worker:
            await self.worker.stop()
        self.is_closed, conversations = True, list(self.open)  # only now, as the worker may have added some
        running = [run for each in conversations if (run := each.live) and run.rounds]
        for conversation in conversations:
            conversation.close()
        for run in running:
            if not run.cancel_scope.stopped:  # it is waiting for a tool on a thread
                await run.result
        return conversations

    async def closed(self, conversations: list[Conversation]) -> None:
        for conversation in conversations:
            await conversation.closed
            if following := [each.task for each in conversation.followers if each.task]:
                await asyncio.wait(following)
        await self.signals.close()

    def release(self) -> None:
        """Gives up whatever is left, even if the wait for it was cut short."""
        self.is_closed = True
        if self._poll_timer:
            self._poll_timer.cancel()
        if self._tripwire:
            self._tripwire.remove()
        for conversation in list(self.open):
            if conversation.held:
                conversation.held.release()
        if self._scratch_store:
            with contextlib.suppress(TranscriptError):
                self._scratch_store.close()
        if self._scratch:
            self._scratch[1]()
