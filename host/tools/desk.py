"""Prompts for the person. An open prompt is a record, so it can be answered by a later process."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal, NamedTuple, Protocol

from retinue.protocol import ToolCall
from retinue.protocol import messages as m
from retinue.protocol import records as r
from retinue.protocol.names import ASK_USER
from retinue.protocol.value import Value
from retinue.runs.calls import current_batch
from retinue.runs.context import awaiting, call_back
from retinue.runs.core import RunCore, current_core
from retinue.runs.hooks import Deny
from retinue.system.future import Promise
from retinue.system.port import Port
from retinue.system.world import current_world
from retinue.transcript.transcript import Transcript

Answer = Literal["once", "always", "deny", "later"] | bool | Deny | str


class PermissionRequest(Value, frozen=True):
    """`arguments` is JSON text, as the model wrote it. The root run has no agent id or type.

    `rules` are what the answer "always" would grant. With none, it counts as "once". For the tool
    `ask_user`, the arguments hold the `question` and the answer is text.
    """

    tool: str
    arguments: str
    agent_id: str | None = None
    agent_type: str | None = None
    rules: tuple[str, ...] = ()
    id: str = ""
    conversation_id: str | None = None
    call_id: str = ""


Prompt = Callable[[PermissionRequest], Answer | Awaitable[Answer]]


class Queue(Protocol):
    """Lets one prompt at a time reach the application's callback."""

    def turn(self) -> contextlib.AbstractAsyncContextManager[None]: ...


class BrokerQueue:
    def __init__(self, port: Port) -> None:
        self._port, self._id = port, port.new_id()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        tickets: list[int] = []

        def join(ticket: int) -> m.ActorMessage:
            tickets.append(ticket)
            return m.QueuePrompt(self._id, ticket)

        try:
            await self._port.request("broker", join, True)
            yield
        finally:
            self._port.send("broker", m.UnqueuePrompt(self._id, *tickets))


class LoopQueue:
    """For a `Policy` outside a `Host`, which has no broker. It may outlive several event loops."""

    _loop: asyncio.AbstractEventLoop | None = None

    def turn(self) -> asyncio.Lock:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._lock = loop, asyncio.Lock()
        return self._lock


class _Waiter(NamedTuple):
    run: RunCore | None
    opened: r.PromptOpened
    answer: Promise[r.PromptAnswered]
    is_granted: Callable[[], bool]


class Desk:
    """One conversation's prompts and grants. With a `root` transcript, prompts can be left for `answer`."""

    def __init__(
        self, queue: Queue, conversation_id: str | None = None, root: Transcript | None = None
    ) -> None:
        self.queue, self._conversation_id, self._root = queue, conversation_id, root
        self._granted: set[str] = set()
        self._waiters: dict[str, _Waiter] = {}

    @property
    def grants(self) -> set[str]:
        return set(self._root.history.grants) if self._root else self._granted

    @property
    def can_be_answered_later(self) -> bool:
        return self._root is not None

    @staticmethod
    def answers_on_record(call: ToolCall) -> list[r.PromptAnswered]:
        """What the person has said about this very call, perhaps to an earlier process."""
        run = current_core()
        prompts = run.transcript.history.prompts.values() if run else ()
        return [each.answer for each in prompts if each.answer and each.opened.call_id == call.id]

    async def ask(
        self,
        prompt: Prompt,
        call: ToolCall,
        rules: tuple[str, ...] = (),
        is_granted: Callable[[], bool] = bool,
    ) -> r.PromptAnswered:
        run = current_core()
        opened = r.PromptOpened(
            id=_prompt_id(run, call), call_id=call.id, tool=call.name, arguments=call.arguments, rules=rules
        )
        known = run.transcript.history.prompts.get(opened.id) if run else None
        if known and known.answer:
            return known.answer
        if run and not known:
            run.record(opened)
        waiter = self._waiters[opened.id] = _Waiter(run, opened, Promise(None), is_granted)
        try:
            with awaiting((opened.id,), person=True):
                putting = asyncio.ensure_future(self._put(prompt, waiter))
                try:
                    return await waiter.answer
                finally:
                    if putting.cancel() and run:
                        run.hold_task(putting)
        finally:
            if self._waiters.pop(opened.id, None) and run:
                run.record(r.PromptAnswered(id=opened.id, reply="deny", text="withdrawn"))

    async def _put(self, prompt: Prompt, waiter: _Waiter) -> None:
        run, opened = waiter.run, waiter.opened
        link = run.link if run else None
        try:
            if run:
                await run.save()
            async with self.queue.turn():
                if waiter.answer.done():
                    return
                request = self._request(
                    opened, link.agent_id if link else None, link.agent_type if link else None
                )
                given = await call_back(prompt, request)
                if not (given == "later" and self.can_be_answered_later):
                    self._settle(opened, _read_answer(opened, given), run.record if run else None)
        except Exception as error:
            waiter.answer.fail(error)

    def open_prompts(self) -> list[PermissionRequest]:
        return [self._request(opened, *asker) for opened, _, asker in self._on_record()]

    def answer(self, prompt_id: str, reply: Answer) -> bool:
        """False if no such prompt is open."""
        for opened, transcript, _ in self._on_record():
            if opened.id == prompt_id:
                answer = _read_answer(opened, reply)
                if opened.tool == ASK_USER and reply in ("once", "always"):  # as to "How often?"
                    answer = r.PromptAnswered(id=opened.id, reply="text", text=str(reply))
                self._settle(opened, answer, transcript.record)
                return True
        return False

    def _on_record(self) -> list[tuple[r.PromptOpened, Transcript, tuple[str | None, str | None]]]:
        if self._root is None or self._root.history.open_run is None:
            return []
        askers: list[tuple[Transcript, tuple[str | None, str | None]]] = [(self._root, (None, None))]
        askers += [
            (own, (child.agent_id, child.order.agent_type if child.order else None))
            for child, own in self._root.unsettled_tree()
        ]
        return [
            (prompt.opened, transcript, asker)
            for transcript, asker in askers
            for prompt in transcript.history.prompts.values()
            if prompt.answer is None
        ]

    def _request(
        self, opened: r.PromptOpened, agent_id: str | None, agent_type: str | None
    ) -> PermissionRequest:
        return PermissionRequest(
            opened.tool,
            opened.arguments,
            agent_id,
            agent_type,
            opened.rules,
            opened.id,
            self._conversation_id,
            opened.call_id,
        )

    def _settle(
        self, opened: r.PromptOpened, answer: r.PromptAnswered, record: Callable[[r.Payload], None] | None
    ) -> None:
        if record:
            record(answer)
        if waiter := self._waiters.pop(opened.id, None):
            waiter.answer.resolve(answer)
        if answer.reply != "always":
            return
        for rule in opened.rules:
            if self._root is None:
                self._granted.add(rule)
            elif rule not in self._root.history.grants:
                self._root.record(r.Granted(tool=rule))
        for other in [other for other in self._waiters.values() if other.is_granted()]:
            once = r.PromptAnswered(id=other.opened.id, reply="once")
            self._settle(other.opened, once, other.run.record if other.run else None)


def _prompt_id(run: RunCore | None, call: ToolCall) -> str:
    """The same after a restart. A call may meet several policies, and so several prompts."""
    batch, key = current_batch(), run.transcript.history.call_key(call.id) if run else None
    if batch is None or key is None:
        return current_world().new_id("prompt")
    batch.prompts.append(call.id)
    digest = hashlib.sha256(f"{key}:{batch.prompts.count(call.id)}".encode(errors="replace"))
    return f"prompt-{digest.hexdigest()[:12]}"


def _read_answer(opened: r.PromptOpened, given: object) -> r.PromptAnswered:
    if isinstance(given, Deny) or given is False or given == "deny":
        return r.PromptAnswered(id=opened.id, reply="deny", text=getattr(given, "reason", ""))
    if given is True or given in ("once", "always"):
        return r.PromptAnswered(id=opened.id, reply="always" if given == "always" else "once")
    if opened.tool == ASK_USER and isinstance(given, str):
        return r.PromptAnswered(id=opened.id, reply="text", text=given)
    raise ValueError(f"the prompt answered {given!r}, not 'once', 'always' or 'deny'")
