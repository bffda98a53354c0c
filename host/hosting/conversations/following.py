"""Following a run beyond the process's hold on its conversation.

A follower is told by the run itself while that works here. Once the run is asleep or on another host, it is
told by the conversation's stored events.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, Protocol

from msgspec import UNSET
from msgspec.structs import replace

from retinue.agent_loop.opening import OUTPUT_RETRIES
from retinue.hosting.conversations.audience import Audience
from retinue.hosting.conversations.errands import Errands
from retinue.hosting.conversations.mail import as_item, of_item
from retinue.hosting.conversations.options import Given
from retinue.hosting.conversations.outbox import Outbox
from retinue.hosting.conversations.recording import innermost, place_of_message
from retinue.hosting.conversations.stored import StoredConversation
from retinue.protocol import AnyEvent, MessageRead, Replied, RunEnded, RunResult, RunStarted, Spent, Usage
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent, spent_beyond
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.cancel_scope import CANCEL, MOVED, SUSPENDED
from retinue.runs.core import RunCore
from retinue.runs.results import NO_PROMPT, terminal_of
from retinue.runs.stream import Stream
from retinue.stores.base import EVENTS, Store, StoreUnreachable, TranscriptError
from retinue.system.future import Promise, call_on, resolved, start_task
from retinue.system.threads import on_store_thread
from retinue.system.world import world_of
from retinue.transcript.history import History
from retinue.transcript.reading import last_number
from retinue.transcript.roots import snapshot

_RETRY_AFTER = 1.0
Receipt = Callable[[], Awaitable[object]]  # it returns once a message is stored, and raises if it cannot be


class Followed(Protocol):
    """This is what a `Follower` needs of its `Conversation`."""

    id: str
    given: Given
    store: Store | None
    stored: StoredConversation
    audience: Audience
    outbox: Outbox
    errands: Errands
    followers: dict["Follower", None]

    @property
    def live(self) -> RunCore | None: ...
    async def prepare(self) -> Given: ...
    def format_for(self, schema: dict[str, Any], prepared: Given) -> AnswerFormat | None: ...
    def note_message(self, id: str) -> None: ...
    def reconsider(self) -> None: ...


class Follower:
    """Follows the run that reads the message `message_id`, or with none the run that is unfinished.

    A guest's message has joined a run that may yet be refused, and then goes on to another.
    """

    def __init__(
        self,
        conversation: Followed,
        loop: asyncio.AbstractEventLoop,
        message_id: str | None,
        answer_format: AnswerFormat | None,
        receipt: Receipt | None,
        *,
        is_guest: bool = False,
    ) -> None:
        self.conversation, self.loop, self.is_guest = conversation, loop, is_guest
        self.message_id, self._format, self._receipt = message_id, answer_format, receipt
        self.result: Promise[RunResult] = Promise(loop)
        self.drained: Promise[None] = Promise(loop)
        self.stream = Stream("", keep_backlog=True)
        self.local: RunCore | None = None
        self.began_here = self.is_awaited = self._is_dropped = False
        self.task: asyncio.Task[None] | None = None
        self._began, self._after = loop.time(), 0
        self.spent_so_far: Spent | None = None  # by the events that it has seen
        self._spent_before: Spent | None = None  # what the suspends that it passed over reported

    def watch(self, run: RunCore) -> None:
        self.local, self.stream.run_id = run, run.stream.run_id

        def pass_on(event: AnyEvent) -> None:
            if not (type(event) is RunEnded or _has_moved(run)):
                self._publish(event)

        run.stream.listen(pass_on)
        run.result.add_done_callback(lambda _: call_on(self.loop, self._local_ended, run))

    def _local_ended(self, run: RunCore) -> None:
        writer, outbox = run.transcript.writer, self.conversation.outbox
        if _has_moved(run):
            self.local, self.began_here = None, run.transcript.loaded
            self.follow(writer.last_event if writer and self.began_here else None)
            return
        if self.is_guest and self.message_id and _has_failed_before(run, self.message_id):
            self.local, self.began_here = None, run.transcript.loaded
            self.follow()
            self.conversation.note_message(self.message_id)
            return
        self.stream.run_id = run.stream.run_id
        is_untold = run.cancel_scope.cause == CANCEL and outbox.is_under_way
        told = self.conversation.errands.start(outbox.cancel_entered) if is_untold else resolved(None)
        told.add_done_callback(lambda _: self._end(run.result.get(), run))

    def follow(self, after: int | None = None) -> None:
        """Reads stored events from `after` on. Without that, it first finds out which run is its own."""
        if after is None:
            self.stream.run_id = ""
        if self.is_awaited or not self._is_dropped:
            self.conversation.followers[self] = None
            self.task = start_task(self._follow(after), self.loop, Context())
            self.task.add_done_callback(self._let_go)

    def drop(self) -> None:
        """Stops following once nobody has its `Run`, so that a million sleeping runs cost no memory."""
        self._is_dropped = True
        if self.task and not self.is_awaited:
            self.task.cancel()

    def end_after(self, run: RunCore | None) -> None:
        """Ends as suspended once `run` has stopped, or at once if there is none, since it is asleep."""
        if run:
            run.result.add_done_callback(lambda result: self._end(result.get(), run))
        self.result.add_done_callback(lambda _: self.task and self.task.cancel())
        if run is None:
            self._end(RunResult("cancelled", reason=SUSPENDED))

    @property
    def is_stored(self) -> bool:
        """Whether its message is known to have reached the store."""
        return self._receipt is None

    async def end_if_erased(self) -> None:
        """Ends if its unread message has gone. Once a run has read that, the events show an erasure."""
        if await self._has_lost_message():
            self.erased()

    async def _has_lost_message(self) -> bool:
        store, id, message = self.conversation.store, self.conversation.id, self.message_id
        if not (store and message and self.is_stored) or self.stream.run_id:
            return False
        key = as_item(r.Posted(id=message, text="")).key

        def is_there() -> bool:  # in the order in which a message moves
            return (
                any(item.key == key for item in store.mail(id))
                or message in self._history().inbox
                or store.blob(id, place_of_message(message)) is not None
            )

        return not await on_store_thread(is_there)

    def erased(self) -> None:
        self._end(RunResult("cancelled", detail="the conversation was erased"))
        if self.task:
            self.task.cancel()

    def _let_go(self, _: object) -> None:
        self._end(RunResult("cancelled", reason=SUSPENDED))
        self.conversation.followers.pop(self, None)
        self.conversation.reconsider()

    async def _follow(self, after: int | None) -> None:
        self._after = after or 0
        try:
            if self._receipt:
                await self._receipt()
                self._receipt = None  # it would keep a sleeping tree in memory
            while not self.result.done():
                with contextlib.suppress(StoreUnreachable):
                    if after is None:
                        after, history = await on_store_thread(self._find_place)
                        self._after = after
                        await self._end_if_over(history)
                    return await self._read()
                await asyncio.sleep(_RETRY_AFTER)
        except (TranscriptError, ValueError) as error:
            with contextlib.suppress(TranscriptError):
                if self._after and not await on_store_thread(self.conversation.stored.find):
                    self.erased()
            self._end(RunResult("failed", reason="transcript-error", detail=str(error)))

    def _find_place(self) -> tuple[int, History]:
        """Finds the cursor to read from. It blocks, and reads the last event first, so as to miss none."""
        store, id = self.conversation.store, self.conversation.id
        assert store is not None
        last = last_number(store.read_back(id, EVENTS), id)
        mail = [] if self.message_id else store.mail(id)
        posted = [each.id for each in map(of_item, mail) if isinstance(each, r.Posted)]
        history = self._history()
        if self.message_id is None:
            if history.run and (history.open_run or not (history.unfinished or posted)):
                self.stream.run_id = history.run.opened.run_id
            else:
                self.message_id = next(iter([*posted, *history.inbox]), None)
        place = self.message_id and store.blob(id, place_of_message(self.message_id))
        return int(place or last), history

    def _history(self) -> History:
        stored = self.conversation.stored
        history = snapshot(stored.logs, stored.id, with_children=False).history
        stored.check_owner()  # afterwards, or another owner could make the conversation in between
        return history

    async def _read(self) -> None:
        async with contextlib.aclosing(self.conversation.audience.read(self._after)) as events:
            while not self.result.done() and (event := await anext(events, None)):
                await self._take(event)
                self._after = int(str(event.cursor).partition(".")[0])

    async def _take(self, event: AnyEvent) -> None:
        if type(event) is MessageRead and event.id == self.message_id:
            self.stream.run_id = event.run_id
            if not event.run_id:
                self._end(RunResult("cancelled"))
        if not self.stream.run_id:
            if type(event) is RunEnded:
                await self._end_if_over(await on_store_thread(self._history))
                if not self.result.done() and await self._has_lost_message():
                    self._end(RunResult("cancelled", detail="its message was taken back"))
        elif event.run_id != self.stream.run_id or isinstance(innermost(event), MessageRead | Replied):
            pass
        elif not isinstance(event, RunEnded):
            self._publish(replace(event, cursor=UNSET))
        elif event.reason == SUSPENDED:
            self._spent_before = add_spent(self._spent_before, event.spent)
        else:
            history = await on_store_thread(self._history)
            await self._end_as(
                history, RunResult(event.outcome, event.text, event.reason, event.spent, event.detail)
            )

    async def _end_if_over(self, history: History) -> None:
        """Ends if its run was over before it looked, or was cancelled before it read the message."""
        if self.message_id:
            if self.message_id in history.cancelled:
                self._end(RunResult("cancelled"))
        elif history.run is None:
            self._end(NO_PROMPT)
        elif (run := history.run).closed and run.opened.run_id == self.stream.run_id:
            closed, spent = run.closed, spent_beyond(run.closed.spent, run.reported)
            await self._end_as(
                history, RunResult(closed.outcome, run.answer, closed.reason, spent, closed.detail)
            )

    async def _end_as(self, history: History, result: RunResult) -> None:
        form, spent = self._format, add_spent(self._spent_before, result.spent)
        result = replace(result, spent=spent, seconds=self.loop.time() - self._began)
        if (run := history.run) and run.opened.run_id == self.stream.run_id:
            result = replace(result, tool_uses=run.tool_uses, denials=run.denials)
            if form is None and run.opened.output is not None:
                form = await self._format_of(run.opened.output)
        elif form is None and (usual := history.options.output):  # a later run has taken its place on record
            checked = (await self._format_of(usual.schema)).check(result)
            result = checked if checked.outcome == "completed" else result
        self._end(form.check(result) if form else result)

    async def _format_of(self, schema: dict[str, Any]) -> AnswerFormat:
        if (own := self.conversation.format_for(schema, Given())) is None:
            with contextlib.suppress(Exception):  # the answer is still worth having, as plain data
                own = self.conversation.format_for(schema, await self.conversation.prepare())
        return own or AnswerFormat(schema, OUTPUT_RETRIES)

    def _publish(self, event: AnyEvent) -> None:
        self.stream.run_id = event.run_id
        if type(inner := innermost(event)) is Usage:
            self.spent_so_far = add_spent(self.spent_so_far, inner.spent)
        if type(event) is RunStarted:
            self.stream.begin()
        else:
            self.stream.publish(event)

    def _end(self, result: RunResult, local: RunCore | None = None) -> None:
        if not self.result.done():
            self.stream.close(terminal_of(result))
            self.result.resolve(result)
            if local:
                local.drained.add_done_callback(lambda _: self.drained.resolve(None))
            else:
                self.drained.resolve(None)

    def cancel(self) -> None:
        if (run := self.local) and _has_moved(run):  # it is told of that first
            run.result.add_done_callback(lambda _: call_on(self.loop, self.cancel))
        elif run:
            run.stop()
            run.result.add_done_callback(lambda _: self._post_cancel_if_unsaved(run))
        elif self.result.done():
            pass
        elif self.stream.run_id:
            self.conversation.outbox.insist(r.RunCancelled(run_id=self.stream.run_id))
        else:  # this ends whichever run there is, so it must not arrive late
            self.conversation.outbox.submit(r.RunCancelled())

    def _post_cancel_if_unsaved(self, run: RunCore) -> None:
        """Another host goes on with a run whose end has not reached the store."""
        if (writer := run.transcript.writer) and not writer.is_saved:
            self.conversation.outbox.insist(r.RunCancelled(run_id=run.stream.run_id))

    def steer(self, text: str) -> None:
        self.conversation.outbox.insist(r.Posted(id=world_of(self.loop).new_id("message"), text=text))

    def working_here(self) -> RunCore | None:
        live = self.conversation.live
        return self.local or (live if live and live.stream.run_id == self.stream.run_id else None)


def _has_moved(run: RunCore) -> bool:
    return run.cancel_scope.cause is not None and run.cancel_scope.cause.reason == MOVED


def _has_failed_before(run: RunCore, message_id: str) -> bool:
    is_unread = not run.transcript.loaded or message_id in run.transcript.history.inbox
    return is_unread and run.result.get().outcome == "failed"
