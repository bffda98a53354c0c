"""The AG-UI endpoint. A request stores what is new in it, and follows the conversation until that rests."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from functools import partial
from urllib.parse import quote

import ag_ui.core as ui
from ag_ui.encoder import EventEncoder
from loguru import logger
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from retinue import protocol as p
from retinue.display import text
from retinue.hosting.conversations import asking
from retinue.hosting.conversations.chat import Chat
from retinue.hosting.conversations.events import stored_events
from retinue.hosting.conversations.runner import SLEEP_AFTER
from retinue.hosting.conversations.stored import StoredConversation
from retinue.hosting.host import Host
from retinue.integrations.asgi import inputs
from retinue.integrations.asgi.guard import OPERATOR, Visitor, visitor_of
from retinue.integrations.asgi.thread import Thread
from retinue.protocol.names import ASK_USER, READING
from retinue.protocol.text import json_object
from retinue.runs.hooks import Deny
from retinue.stores.base import NotFound, Store, Stored, TranscriptError
from retinue.system.future import start_task
from retinue.system.handle import core_of
from retinue.system.threads import on_store_thread
from retinue.tools.approvals import Answer, PermissionRequest, open_prompts
from retinue.tools.rules_syntax import EDITING

MOST_NEW_MESSAGES = 100
# No event says that a tree has come to rest, so a stream looks in the store, soon after any sign of it.
_FIRST_LOOK, _HEARTBEAT = 0.1, 5.0
_AHEAD = 256  # events that are read before a client takes them
_PATIENCE = 2.0  # for how many seconds a prompt is kept back while other agents work, and may ask too
_ON_THE_SERVER = (
    "bash",
    "web_fetch",
    *READING,
    *EDITING,
)  # the tools that reach its shell, files and network
_SCHEMAS = {form: form.model_json_schema() for form in (inputs.Approval, inputs.Reply)}
_encode = EventEncoder().encode
_Rest = tuple[str, list[PermissionRequest], list[p.AnyEvent]]  # a state, and the prompts and events left


class _Stop(inputs.Body):
    thread_id: str
    subagent_run_id: str | None = None


class Agent:
    def __init__(self, host: Host, store: Store, owners_approve: bool | None) -> None:
        self._host, self._store, self._owners_approve = host, store, owners_approve

    async def run(self, request: Request) -> Response:
        given, visitor = ui.RunAgentInput.model_validate_json(await request.body()), visitor_of(request)
        thread = Thread()

        def read() -> str:
            id, stored = self._find(given.thread_id, visitor)
            for event in stored_events(self._store, id) if stored else ():
                thread.replay([event])
            return id

        id = await on_store_thread(read)
        latest = itertools.takewhile(lambda message: message.role == "user", reversed(given.messages))
        new = [
            each for each in latest if isinstance(each, ui.UserMessage) and each.id not in thread.positions
        ]
        if len(new) > MOST_NEW_MESSAGES:
            raise HTTPException(
                422, f"there are {len(new)} new messages, and the limit is {MOST_NEW_MESSAGES}"
            )
        said = [inputs.said(each) for each in reversed(new)]
        async with self._open(id, visitor) as chat:  # leaving it waits until all is stored
            if entries := given.resume:
                await core_of(chat).ask(asking.answer, partial(self._answers, visitor, thread, entries))
            for each in said:
                chat.send(each.text, key=each.key, attachments=each.attachments)
                thread.hear(each.key, each.text, (attachment.name for attachment in each.attachments))
        stream = self._stream(id, visitor, thread, given, look_in=_PATIENCE if said or given.resume else 0.0)
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(stream, media_type="text/event-stream", headers=headers)

    async def stop(self, request: Request) -> Response:
        """Stops a run or a child. Only this does so: a client that goes away may come back."""
        given, visitor = _Stop.model_validate_json(await request.body()), visitor_of(request)
        id, stored = await on_store_thread(self._find, given.thread_id, visitor)
        if stored is None:
            raise NotFound(id)
        async with self._open(id, visitor) as chat:
            child = given.subagent_run_id
            if not await (chat.cancel() if child is None else chat.stop(child.rsplit("@", 1)[0])):
                raise HTTPException(409, "it is not running")
        return Response(status_code=204)

    def _may_answer(self, visitor: Visitor, prompt: PermissionRequest) -> bool:
        if visitor is OPERATOR or prompt.tool == ASK_USER:
            return True
        return prompt.tool not in _ON_THE_SERVER if self._owners_approve is None else self._owners_approve

    def _answers(
        self, visitor: Visitor, thread: Thread, entries: list[ui.ResumeEntry], open: list[PermissionRequest]
    ) -> dict[str, Answer]:
        """Reads a client's answers. It must answer all it was asked, so one that has closed is skipped."""
        prompts = {prompt.id: prompt for prompt in open}
        answers: dict[str, Answer] = {}
        for entry in entries:
            if prompt := prompts.get(entry.interrupt_id):
                if not self._may_answer(visitor, prompt):
                    raise HTTPException(403, "only an operator may approve or deny this call")
                is_resolved = entry.status == "resolved"
                answers[prompt.id] = inputs.answer_to(prompt, entry.payload) if is_resolved else Deny("")
            elif entry.interrupt_id not in thread.prompts:
                raise HTTPException(404, f"there is no interrupt {entry.interrupt_id[:80]!r}")
        return answers

    def _find(self, thread_id: str, visitor: Visitor) -> tuple[str, Stored | None]:
        """Finds a thread, and blocks. New ones have the owner in their ids, so nobody can take another's."""
        inputs.checked_id(thread_id, "a thread's id")
        if not isinstance(visitor, str):
            return thread_id, self._store.find(thread_id)
        id = inputs.checked_id(f"{quote(visitor, '@')}:{thread_id}", "a thread's id, with its owner's,")
        if stored := self._store.find(id):
            if stored.owner != visitor:
                raise NotFound(id)
            return id, stored
        stored = self._store.find(thread_id)  # the application may have made it for this owner
        return (thread_id, stored) if stored and stored.owner == visitor else (id, None)

    @contextlib.asynccontextmanager
    async def _open(self, id: str, visitor: Visitor) -> AsyncIterator[Chat]:
        """Opens a chat without entering it, which would only check the owner, as every use of it does."""
        owner = visitor if isinstance(visitor, str) else None
        async with contextlib.AsyncExitStack() as leaving:
            yield leaving.push_async_exit(self._host.conversation(id=id, owner=owner, keep_running=True))

    async def _stream(
        self, id: str, visitor: Visitor, thread: Thread, given: ui.RunAgentInput, look_in: float
    ) -> AsyncIterator[str]:
        started = ui.RunStartedEvent(
            thread_id=given.thread_id, run_id=given.run_id, protocol_version=ui.PROTOCOL_VERSION
        )
        yield _lines([started, *thread.join()])
        clock = asyncio.get_running_loop().time
        heartbeat_at = clock() + _HEARTBEAT / 2
        try:
            async with (
                self._open(id, visitor) as chat,
                contextlib.aclosing(_follow(chat, thread, look_in)) as news,
            ):
                async for told in news:
                    if told is None and (ending := await self._ending(chat, visitor, thread, given)):
                        yield _lines(ending)
                        return
                    if told or clock() >= heartbeat_at:
                        heartbeat_at = clock() + _HEARTBEAT / 2
                        yield _lines(told) if told else ":\n\n"
        except TranscriptError as error:
            logger.error("The stream of {!r} failed in the store: {}", id, error)
        yield _encode(ui.RunErrorEvent(message="the stream was cut off: connect again", code="reconnect"))

    def _at_rest(self, reader: StoredConversation, visitor: Visitor, after: int) -> _Rest | None:
        """Gives how the conversation rests, or None if there is more to wait for. It blocks."""
        stored = reader.find()
        state, prompts = stored.state if stored else "new", []
        since = stored.asking_since if stored and state != "blocked" else None
        if since is not None and (state == "waiting" or time.time() - since > _PATIENCE):
            prompts = open_prompts(reader.read()[1], reader.id)
            prompts = [each for each in prompts if self._may_answer(visitor, each)]
        if prompts or state in ("new", "idle", "blocked"):
            return state, prompts, list(stored_events(self._store, reader.id, after))
        return None

    async def _ending(
        self, chat: Chat, visitor: Visitor, thread: Thread, given: ui.RunAgentInput
    ) -> list[ui.BaseEvent]:
        """Gives the stream's last events, or none if there is more to wait for."""
        found = await on_store_thread(self._at_rest, core_of(chat).stored, visitor, thread.cursor)
        if found is None:
            return []
        state, prompts, rest = found
        told = thread.replay(rest)
        interrupts = [_interrupt(each, thread) for each in prompts]
        told += thread.leave(interrupts)
        finished, end = ui.RunFinishedEvent(thread_id=given.thread_id, run_id=given.run_id), thread.end
        if state == "blocked":
            return [*told, ui.RunErrorEvent(message="the conversation waits for an operator", code=state)]
        if interrupts:
            finished.outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif end and end.outcome == "failed":
            return [*told, ui.RunErrorEvent(message=end.detail or "the run failed", code=end.reason)]
        elif end and end.outcome == "completed":
            finished.outcome, finished.result = ui.RunFinishedSuccessOutcome(), end.text
        elif state != "new":
            finished.outcome = ui.RunFinishedCancelledOutcome()
        return [*told, finished]


async def _follow(
    chat: Chat, thread: Thread, look_in: float
) -> AsyncGenerator[list[ui.BaseEvent] | None, None]:
    """Yields what the events tell a client, and `None` when it is time to look whether the tree rests."""
    queue, clock = asyncio.Queue[p.AnyEvent | None](_AHEAD), asyncio.get_running_loop().time

    async def read() -> None:
        with contextlib.suppress(TranscriptError, ValueError):  # whoever connects again is told the cause
            async for event in chat.events(str(thread.cursor)):
                await queue.put(event)
        await queue.put(None)

    reading, look_at = start_task(read()), clock() + look_in
    try:
        while True:
            if clock() >= look_at:
                yield None
                look_in = min(max(2 * look_in, _FIRST_LOOK), _HEARTBEAT)
                look_at = clock() + look_in
            try:
                async with asyncio.timeout_at(look_at):
                    events = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            except TimeoutError:
                look_at = clock()
                continue
            if told := thread.replay(filter(None, events)):
                yield told
            if events[-1] is None:
                return
            if thread.end and type(events[-1]) is p.RunEnded:
                look_in, look_at = 0, clock()
            elif thread.may_rest:
                look_in, look_at = 0, min(look_at, clock() + SLEEP_AFTER + _FIRST_LOOK / 2)
    finally:
        reading.cancel()


def _interrupt(prompt: PermissionRequest, thread: Thread) -> ui.Interrupt:
    agent, call = thread.ids_of(prompt.agent_id, prompt.call_id)
    fields, is_question = json_object(prompt.arguments) or {}, prompt.tool == ASK_USER
    wish = f"Allow {text.call_summary(prompt.tool, prompt.arguments)}?"
    return ui.Interrupt(
        id=prompt.id,
        reason="input_required" if is_question else "tool_call",
        message=str(fields.get("question", "")) if is_question else wish,
        tool_call_id=call,
        subagent_run_id=agent,
        response_schema=_SCHEMAS[inputs.form_of(prompt)],
        metadata={"tool": prompt.tool, "arguments": prompt.arguments},
    )


def _lines(events: Iterable[ui.BaseEvent]) -> str:
    return "".join(map(_encode, events))
