"""`Chat`: a hold on one conversation of a host."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Self, TypeVar

from retinue.agent_loop.loop import as_messages
from retinue.agent_loop.opening import OUTPUT_RETRIES, Plan
from retinue.hosting.conversation import OpenConversation
from retinue.hosting.events import read_cursor
from retinue.protocol import AnyEvent, Attachment, LiveAgent, Message, RunResult
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.budget import Budget
from retinue.runs.run import Run, run_of
from retinue.system.future import Future, call_and_wait, on_loop, resolved, spawn
from retinue.system.handle import Handle, handle_on
from retinue.tools.desk import Answer, PermissionRequest
from retinue.transcript.session import Session

T = TypeVar("T")


class Chat(Handle[OpenConversation]):
    """Successive runs over one history. Every method may be called from any thread.

    Made by `Host.conversation`. When the last holder of a conversation leaves, what is still running
    is suspended, or cancelled if the transcript is temporary, and the transcript is closed.
    """

    def __init__(self, conversation: OpenConversation, keep_running: bool = False) -> None:
        self._core, self._keeps_running, self._left = conversation, keep_running, False
        conversation.hold()

    @property
    def id(self) -> str:
        return self._core.id

    @property
    def session(self) -> Session:
        return handle_on(self._core.transcript, Session)

    @property
    def messages(self) -> tuple[Message, ...]:
        return self._core.transcript.history.view()

    def run(
        self,
        prompt: str | Sequence[Message] | None = None,
        *,
        output: Any = None,
        budget: Budget | None = None,
        attachments: Sequence[Attachment] = (),
    ) -> Run:
        """Start a new run, one at a time.

        With `output`, a type or a JSON Schema, the result has a typed answer.
        """
        check_budget("budget", budget)
        plan = Plan("new", as_messages(prompt, attachments), _format(output), budget)
        return run_of(self._open().start(plan))

    def resume(self, *, output: Any = None) -> Run:
        """Go on with the unfinished run and its whole tree. If the last run has ended, give its result."""
        return run_of(self._on_loop(lambda: self._core.resume(_format(output))))

    def send(self, text: str) -> Run:
        """The run that will read `text`: the live one, the unfinished one resumed, or a new one."""
        if not isinstance(text, str):
            raise TypeError(f"a message must be text, not {type(text).__name__}")
        return run_of(self._on_loop(lambda: self._core.send(text)))

    def suspend(self, grace: float = 0) -> Future[None]:
        """Stop the run so that it can be resumed. What is in flight gets `grace` seconds to finish."""
        return self._on_loop(lambda: self._core.suspend(grace))

    def events(self, after: str | None = None) -> AsyncIterator[AnyEvent]:
        """The events after this `cursor`, or all of them, until the conversation is closed."""
        number, log = read_cursor(after), self._on_loop(self._core.follow_events)

        async def read() -> AsyncIterator[AnyEvent]:
            await self._once_read(lambda: None)
            async with contextlib.aclosing(log.read(number)) as events:
                async for event in events:
                    yield event

        return read()

    def prompts(self) -> Future[list[PermissionRequest]]:
        """What waits for a person, also from before a restart."""
        return self._once_read(self._core.tree.desk.open_prompts)

    def answer(self, id: str, reply: Answer) -> Future[bool]:
        """Resolves once the reply is stored, or as False if no such prompt is open."""

        async def answer() -> bool:
            await self._core.transcript.open()
            was_open = self._core.tree.desk.answer(id, reply)
            await self._core.saved()
            return was_open

        return spawn(self._open_loop(), answer)

    def agents(self) -> Future[list[LiveAgent]]:
        return self._core.agents()

    def stop(self, agent_id: str) -> Future[bool]:
        """Stop one agent, at any depth, and what it has started. False if it is not running."""
        return resolved(self._on_loop(lambda: self._core.stop(agent_id)))

    def compact(self) -> Future[RunResult]:
        """Summarise the conversation now. That is a run of its own, which is billed."""
        return self._open().start(Plan("compact")).result

    def rewind(self, turns: int = 1) -> Future[None]:
        """Take back the last prompts, and all that followed them. What their tools did stays done."""
        if not (isinstance(turns, int) and turns > 0):
            raise ValueError(f"turns must be a whole number of at least 1, not {turns!r}")
        return spawn(self._open_loop(), lambda: self._core.rewind(turns))

    async def __aenter__(self) -> Self:
        try:
            await self._core.transcript.open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if closed := self._leave():
            await closed

    def __enter__(self) -> Self:
        try:
            self._core.transcript.load()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if (closed := self._leave()) and not on_loop(self._loop):
            closed.get()

    def _leave(self) -> Future[None] | None:
        left, self._left = self._left, True
        if left or self._core.tree.setup.system.port.inherited:
            return None
        return call_and_wait(self._loop, self._let_go)

    def _let_go(self) -> Future[None] | None:
        if not self._keeps_running:
            return self._core.let_go()
        if run := self._core.live:
            self._core.hold_until_drained(run)
        return self._core.let_go() or spawn(self._loop, self._core.saved)

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """It raises in the child of a `fork()`."""
        return self._core.tree.setup.system.port.loop

    def _open(self) -> OpenConversation:
        if self._left or self._core.closing:
            raise RuntimeError("this conversation has been closed")
        return self._core

    def _open_loop(self) -> asyncio.AbstractEventLoop:
        self._open()
        return self._loop

    def _on_loop(self, function: Callable[[], T]) -> T:
        return call_and_wait(self._open_loop(), function)

    def _once_read(self, function: Callable[[], T]) -> Future[T]:
        async def later() -> T:
            await self._core.transcript.open()
            return function()

        return spawn(self._loop, later)


def _format(output: Any) -> AnswerFormat | None:
    return None if output is None else AnswerFormat(output, OUTPUT_RETRIES)


def check_budget(name: str, budget: object) -> None:
    if not isinstance(budget, Budget | None):
        raise TypeError(f"{name} must be a Budget, such as Budget(max_total_tokens=100_000)")
