"""`Chat`: the application's handle on one conversation of a host."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import datetime
from typing import Any, Self, TypeVar

from retinue.agent_loop.loop import as_messages
from retinue.agent_loop.opening import OUTPUT_RETRIES, Plan
from retinue.hosting.conversations import asking, looking, running
from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.events import read_cursor
from retinue.hosting.conversations.options import check_budget
from retinue.hosting.conversations.preparing import check_not_preparing, is_preparing
from retinue.hosting.conversations.recording import KEYED
from retinue.hosting.conversations.schedules import scheduled
from retinue.protocol import AnyEvent, Attachment, LiveAgent, Message, RunResult, Schedule, Status
from retinue.protocol import records as r
from retinue.protocol.limits import check_at_least, check_count, check_key, check_prompt
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.budget import Budget
from retinue.runs.run import Run
from retinue.system.future import Future, call_and_wait, on_loop, spawn
from retinue.system.handle import Handle, handle_on
from retinue.system.world import current_world
from retinue.tools.approvals import Answer, PermissionRequest
from retinue.tools.later import as_settled
from retinue.transcript.session import Session

T = TypeVar("T")


class Chat(Handle[Conversation]):
    """A conversation: successive runs over one history. Every method may be called from any thread.

    Made by `Host.conversation`. A conversation in a store can be read, written to and stopped on any host
    that shares the store. When the last chat on a conversation is left, what is still running here is
    suspended, or cancelled if the transcript is temporary.
    """

    def __init__(self, conversation: Conversation, keep_running: bool, options: r.Options | None) -> None:
        self._core, self._keeps_running, self._options = conversation, keep_running, options
        self._left = self._wrote = False
        self._receipts: set[Callable[[], Awaitable[object]]] = set()
        conversation.wishes.enter()

    @property
    def id(self) -> str:
        return self._core.id

    @property
    def session(self) -> Session:
        """This is the conversation's transcript. Using it takes the claim."""
        closed = self._core.last_transcript if self._left or self._core.closing else None
        return handle_on(closed or self._write(lambda: self._core.borrow().transcript), Session)

    @property
    def messages(self) -> tuple[Message, ...]:
        return looking.history_of(self._core).view()

    # Runs

    def run(
        self,
        prompt: str | Sequence[Message] | None = None,
        *,
        output: Any = None,
        budget: Budget | None = None,
        attachments: Sequence[Attachment] = (),
    ) -> Run:
        """Start a new run here, one at a time.

        With `output`, a type or a JSON Schema, the result has a typed answer.
        """
        check_budget("budget", budget)
        plan = Plan("new", as_messages(prompt, attachments), _format(output), budget)
        return self._write(lambda: running.start(self._core, plan))

    def resume(self, *, output: Any = None) -> Run:
        """Go on with the unfinished run and its whole tree. If the last run has ended, give its result."""
        answer_format = _format(output)
        return self._write(lambda: running.resume(self._core, answer_format))

    def send(self, text: str, *, key: str | None = None, attachments: Sequence[Attachment] = ()) -> Run:
        """Send a message, and give the run that reads it on any host. A repeated `key` sends nothing."""
        (message,) = as_messages(check_prompt(text), attachments)
        if key is not None and self._core.store is None:
            raise ValueError("a message can have a key only in a conversation that has an id or a store")

        def send() -> Run:
            id = current_world().new_id("message") if key is None else KEYED + check_key(key)
            posted = r.Posted(id=id, text=text, urgent=True, attachments=message.attachments)
            return running.send(self._core, posted, self._receipts)

        return self._write(send)

    def suspend(self, grace: float = 0) -> Future[None]:
        """Stop the run here so that it can be resumed. What is in flight gets `grace` seconds to finish."""
        check_at_least(grace, "grace", 0)
        return self._write(lambda: running.suspend(self._core, grace, by=self))

    def cancel(self) -> Future[bool]:
        """End the unfinished run for good, wherever it is. Gives False if there is none."""
        return call_and_wait(self._open_loop(), lambda: asking.cancel(self._core))

    def stop(self, agent_id: str) -> Future[bool]:
        """Stop one agent, at any depth, and what it has started. Gives False if it is not running."""
        return self._ask(asking.stop, agent_id)

    def retry(self) -> Future[bool]:
        """Let a worker take up a conversation that is blocked. Gives False if it is not blocked."""
        return self._ask(asking.retry)

    def compact(self) -> Future[RunResult]:
        """Summarise the conversation now. That is a run of its own, which is billed.

        If a message comes meanwhile, the same run answers it, and the result waits for that.
        """
        return self._write(lambda: running.start(self._core, Plan("compact"))).result

    def rewind(self, turns: int = 1) -> Future[None]:
        """Take back the last prompts, and all that followed them. What their tools did stays done."""
        check_count(turns, "turns")
        return self._write(lambda: self._ask(asking.rewind, turns))

    # What a run waits for

    def answer(self, id: str, reply: Answer) -> Future[bool]:
        """Answer a prompt. It resolves once the reply is stored, or as False if no such prompt is open."""
        return self._ask(asking.answer, lambda _: {id: reply})

    def settle(self, call_key: str, result: object) -> Future[bool]:
        """Give a call that returned `Later` its result. Gives False if no such call waits for one."""
        return self._ask(asking.settle, as_settled(call_key, result))

    def schedule(
        self, text: str, *, key: str, at: datetime | None = None, cron: str | None = None, zone: str = "UTC"
    ) -> Future[None]:
        """Send `text` once `at` a time, or at each time of a `cron` line. It replaces one with that `key`."""
        if self._core.store is None:
            raise ValueError("only a conversation that has an id or a store can have a schedule")
        return self._ask(asking.schedule, scheduled(text, key, at, cron, zone, current_world().now()))

    def unschedule(self, key: str) -> Future[bool]:
        """Remove a schedule. Gives False if there is none with that key."""
        return self._ask(asking.if_it_has_effect, r.Unscheduled(key=check_key(key)))

    # Reading, which takes no claim and stores nothing

    def events(self, after: str | None = None) -> AsyncIterator[AnyEvent]:
        """Read the events after this `cursor`, or all of them, until the conversation is closed here."""
        number = read_cursor(after)
        call_and_wait(self._open_loop(), lambda: asking.keep_events(self._core))
        return self._core.audience.read(number)

    def status(self) -> Future[Status]:
        return spawn(self._loop, lambda: looking.status(self._core))

    def prompts(self) -> Future[list[PermissionRequest]]:
        """List the prompts that wait for a person, including those from before a restart."""
        return spawn(self._loop, lambda: looking.prompts(self._core))

    def agents(self) -> Future[list[LiveAgent]]:
        return spawn(self._loop, lambda: looking.agents(self._core))

    def schedules(self) -> Future[list[Schedule]]:
        return spawn(self._loop, lambda: looking.schedules(self._core))

    # Entering and leaving

    async def __aenter__(self) -> Self:
        try:
            await spawn(self._loop, lambda: asking.enter(self._core, self._options))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if left := self._leave():
            await left

    def __enter__(self) -> Self:
        try:
            entered = spawn(self._loop, lambda: asking.enter(self._core, self._options))
            if not on_loop(self._loop):
                entered.get()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if (left := self._leave()) and not on_loop(self._loop):
            left.get()

    def _leave(self) -> Future[None] | None:
        left, self._left = self._left, True
        if left or self._core.host.setup.system.port.inherited:
            return None
        return call_and_wait(self._loop, self._let_go)

    def _let_go(self) -> Future[None] | None:
        if self._keeps_running:
            self._core.keep_running()
        self._core.wishes.suspenders.discard(self)
        released = self._core.let_go(wrote=self._wrote)

        async def stored() -> None:
            if released and not is_preparing(self._core.host, self.id):
                await released
            for receipt in list(self._receipts):
                await receipt()

        is_running = self._loop.is_running()
        return spawn(self._loop, stored) if is_running and (released or self._receipts) else None

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Gives the host's loop, and raises in the child of a `fork()`."""
        return self._core.host.setup.system.port.loop

    def _open_loop(self) -> asyncio.AbstractEventLoop:
        if self._left or self._core.closing:
            raise RuntimeError("this conversation has been closed")
        check_not_preparing(self._core.host, self.id)
        return self._loop

    def _write(self, function: Callable[[], T]) -> T:
        def write() -> T:
            if not self._wrote:
                self._wrote = True
                self._core.wishes.writers += 1
            return function()

        return call_and_wait(self._open_loop(), write)

    def _ask(self, work: Callable[..., Awaitable[T]], *arguments: object) -> Future[T]:
        self._open_loop()
        return self._core.ask(work, *arguments)


def _format(output: Any) -> AnswerFormat | None:
    return None if output is None else AnswerFormat(output, OUTPUT_RETRIES)
