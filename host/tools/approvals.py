"""Prompts for the person. An open prompt is a record, so it can be answered by a later process."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from retinue.protocol import Log, ToolCall
from retinue.protocol import messages as m
from retinue.protocol import records as r
from retinue.protocol.limits import check_prompt
from retinue.protocol.names import ASK_USER
from retinue.protocol.value import Value
from retinue.runs.calls import current_batch
from retinue.runs.context import awaiting, call_back
from retinue.runs.core import RunCore, current_core
from retinue.runs.hooks import Deny
from retinue.system.future import Promise, start_task
from retinue.system.port import Port
from retinue.system.world import current_world
from retinue.transcript.run_state import AskedPrompt
from retinue.transcript.transcript import Transcript
from retinue.transcript.waiting import at_work


@dataclass(frozen=True, slots=True)
class Approve:
    """Approves a call with other `arguments`, a mapping or JSON text. They pass the rules and hooks again."""

    arguments: Mapping[str, Any] | str


class Words(str):
    """What a person typed in reply to a question. It is text, even if it reads "always" or "deny"."""


Answer = Literal["once", "always", "deny", "later"] | bool | Deny | Approve | str


class PermissionRequest(Value, frozen=True):
    """This is what a person is asked about. `arguments` is JSON text, as the model wrote it.

    The root run has no agent id or type. `rules` are what the answer "always" would grant. With none, it
    counts as "once". For the tool `ask_user`, the arguments hold the `question` and the answer is text.
    """

    tool: str
    arguments: str
    agent_id: str | None = None
    agent_type: str | None = None
    rules: tuple[str, ...] = ()
    id: str = ""
    conversation_id: str | None = None
    call_id: str = ""


PermissionHandler = Callable[[PermissionRequest], Answer | Awaitable[Answer]]


class Queue(Protocol):
    """Lets one prompt at a time reach the application's callback."""

    def turn(self) -> contextlib.AbstractAsyncContextManager[None]: ...


class BrokerQueue:
    def __init__(self, port: Port) -> None:
        self._port, self._id = port, port.new_id()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        ticket = self._port.new_id()
        try:
            await self._port.request("broker", m.QueuePrompt(self._id, ticket=ticket), True)
            yield
        finally:
            self._port.send("broker", m.UnqueuePrompt(self._id, ticket=ticket))


class LoopQueue:
    """Serves a `Policy` outside a `Host`, which has no broker. It may outlive several event loops."""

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


def leave_for_later(request: PermissionRequest) -> Answer:
    return "later"


class Approvals:
    """Keeps one conversation's prompts and grants. With a `root`, a prompt can be answered by mail.

    `host` tells the prompts that this host's hooks have seen from those of an earlier process.
    """

    def __init__(self, queue: Queue, root: Transcript | None = None, host: str = "") -> None:
        self.queue, self._root, self.host = queue, root, host
        self._granted: set[str] = set()
        self._waiters: dict[str, _Waiter] = {}

    @property
    def conversation_id(self) -> str | None:
        return self._root.writer.conversation if self._root and self._root.writer else None

    @property
    def owner(self) -> str | None:
        return self._root.writer.owner if self._root and self._root.writer else None

    @property
    def grants(self) -> set[str]:
        return set(self._root.history.grants) if self._root else self._granted

    @property
    def can_be_answered_later(self) -> bool:
        return self._root is not None

    @staticmethod
    def on_record(call: ToolCall) -> list[AskedPrompt]:
        """Lists what the person has been asked about this very call, perhaps by an earlier process."""
        run = current_core()
        prompts = run.transcript.history.prompts.values() if run else ()
        return [each for each in prompts if each.opened.call_id == call.id]

    async def ask(
        self, prompt: PermissionHandler, asked: r.PromptOpened, is_granted: Callable[[], bool] = bool
    ) -> tuple[r.PromptOpened, r.PromptAnswered]:
        """Puts a prompt, and gives it with its answer. After a restart that is the earlier prompt."""
        run, batch = current_core(), current_batch()
        id = _prompt_id(run, asked.call_id)
        known = run.transcript.history.prompts.get(id) if run else None
        if run and known and known.answer:
            run.note_wait_is_over()
            return known.opened, known.answer
        opened = known.opened if known else msgspec.structs.replace(asked, id=id, host=self.host)
        if run and not known:
            run.record(opened)
        if run and opened.doubt:
            run.publish(Log("warning", opened.doubt), again=known is not None)
        waiter = self._waiters[id] = _Waiter(run, opened, Promise(None), is_granted)
        try:
            with awaiting((id,), person=True):
                if batch:
                    batch.wake()
                is_left = known and known.is_left and self.can_be_answered_later
                putting = None if is_left else start_task(self._put(prompt, waiter))
                try:
                    return opened, await waiter.answer
                finally:
                    if putting and putting.cancel() and run:
                        run.hold_task(putting)
        finally:
            if self._waiters.pop(id, None) and run:
                run.record(r.PromptAnswered(id=id, reply="withdrawn"))

    async def _put(self, prompt: PermissionHandler, waiter: _Waiter) -> None:
        run, opened = waiter.run, waiter.opened
        link = run.link if run else None
        try:
            if run:
                await run.save()
            async with self.queue.turn():
                if waiter.answer.done():
                    return
                asker = (link.agent_id, link.agent_type) if link else (None, None)
                given = await call_back(prompt, _request(opened, self.conversation_id, asker))
                if isinstance(given, Words) or not (given == "later" and self.can_be_answered_later):
                    self._settle(waiter, _read_answer(opened, given))
                elif run and not waiter.answer.done():
                    run.record(r.PromptLeft(id=opened.id))
                    if activity := run.shared.activity:
                        activity.on_rest()
        except Exception as error:
            waiter.answer.fail(error)

    def _settle(self, waiter: _Waiter, answer: r.PromptAnswered) -> None:
        if waiter.answer.done():  # an answer by mail came first
            return
        if waiter.run:
            waiter.run.record(answer)
        for rule in waiter.opened.rules if answer.reply == "always" else ():
            if self._root is None:
                self._granted.add(rule)
            elif rule not in self._root.history.grants:
                self._root.record(r.Granted(tool=rule))
        self.hear(answer)

    def hear(self, answer: r.PromptAnswered) -> None:
        """Wakes the prompt whose answer has been recorded, and any that its grants now settle."""
        if waiter := self._waiters.pop(answer.id, None):
            waiter.answer.resolve(answer)
        for other in list(self._waiters.values()) if answer.reply == "always" else ():
            if other.is_granted():
                self._settle(other, r.PromptAnswered(id=other.opened.id, reply="once"))


def open_prompts(root: Transcript, conversation_id: str) -> list[PermissionRequest]:
    requests = []
    for child, own in at_work(root):
        asker = (child.agent_id, child.order.agent_type if child.order else None) if child else (None, None)
        requests += [_request(each.opened, conversation_id, asker) for each in own.history.open_prompts()]
    return requests


def _request(
    opened: r.PromptOpened, conversation_id: str | None, asker: tuple[str | None, str | None]
) -> PermissionRequest:
    """Makes what the application is shown. `asker` is the agent's id and type."""
    return PermissionRequest(
        opened.tool, opened.arguments, *asker, opened.rules, opened.id, conversation_id, opened.call_id
    )


def given_answer(opened: r.PromptOpened, reply: Answer) -> r.PromptAnswered:
    """Reads a reply to `Chat.answer`. To a question, such as "How often?", even "always" is text."""
    is_text = opened.tool == ASK_USER and reply in ("once", "always")
    return _read_answer(opened, Words(reply) if is_text else reply)


def _prompt_id(run: RunCore | None, call_id: str) -> str:
    """Gives an id that is the same after a restart. A call may meet several policies, and so prompts."""
    batch, key = current_batch(), run.transcript.history.call_key(call_id) if run else None
    if batch is None or key is None:
        return current_world().new_id("prompt")
    batch.prompts.append(call_id)
    digest = hashlib.sha256(f"{key}:{batch.prompts.count(call_id)}".encode(errors="replace"))
    return f"prompt-{digest.hexdigest()[:12]}"


def _read_answer(opened: r.PromptOpened, given: object) -> r.PromptAnswered:
    is_verdict = given in ("once", "always", "deny") and not isinstance(given, Words)
    if opened.tool == ASK_USER and isinstance(given, str) and not is_verdict:
        return r.PromptAnswered(id=opened.id, reply="text", text=str(check_prompt(given, "an answer")))
    if isinstance(given, Deny) or given is False or given == "deny":
        return r.PromptAnswered(id=opened.id, reply="deny", text=getattr(given, "reason", ""))
    if given is True or given in ("once", "always"):
        return r.PromptAnswered(id=opened.id, reply="always" if given == "always" else "once")
    if opened.tool != ASK_USER and isinstance(given, Approve):
        try:
            edited = given.arguments
            text = edited if isinstance(edited, str) else msgspec.json.encode(edited).decode()
            msgspec.json.decode(check_prompt(text, "an edited call"), type=dict)
        except (msgspec.DecodeError, TypeError, RecursionError) as error:
            raise ValueError(f"the arguments of Approve must be one JSON object: {error}") from None
        return r.PromptAnswered(id=opened.id, reply="once", arguments=text)
    raise ValueError(f"the prompt answered {given!r}, not 'once', 'always' or 'deny'")
