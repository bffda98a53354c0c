"""A provider behind the official SDK's server."""

import asyncio
import base64
import contextlib
import contextvars
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
from mcp import types
from mcp.server import ServerRequestContext
from mcp.server.session import ServerSession
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from retinue.integrations.foreign_calls import execute
from retinue.integrations.mcp import wording
from retinue.integrations.mcp.prompts import PROMPTS, ClientPrompts
from retinue.protocol import AgentChanged, AnyEvent, RequestStarted, Subagent, ToolCall, ToolStarted
from retinue.protocol.attachments import PDF, Attachment
from retinue.protocol.text import one_line
from retinue.runs.core import CURRENT, RunCore, current_core
from retinue.system.future import start_task
from retinue.tools.approvals import Answer
from retinue.tools.base import Provider
from retinue.transcript.secrets import Secrets

HEARTBEAT = 15.0  # clients give up on a call that shows no progress, commonly after 60 s
MAX_PROMPTS = 10  # the official clients give up on a call that needs input more often
_GRACE = 5.0
_NEVER_CARRY = ("task_stop", "task_answer")  # they return at once, and no prompt should hold them up
_KEY = "permission"
_Reply = types.CallToolResult | types.InputRequiredResult


class Job:
    """The work behind a client's tool call, which may outlast several of its requests.

    It listens to the serving run, if there is one, for `news` of the agent that the call is about.
    """

    def __init__(self, provider: Provider, tool: str, arguments: dict[str, Any]) -> None:
        self.tool, self._id = tool, f"mcp-{uuid.uuid4().hex}"
        self.agent_id = str(arguments.get("agent-id", ""))
        self.news: deque[str] = deque(maxlen=32)
        self.changed = asyncio.Event()
        self.reports = self.prompts = 0
        self.began, run = asyncio.get_running_loop().time(), current_core()
        call = ToolCall(self._id, tool, msgspec.json.encode(arguments).decode())
        self.task = start_task(execute(run, provider, [call]))
        self.task.add_done_callback(lambda _: self.changed.set())
        if run:
            run.stream.listen(self._hear, from_start=False)
            self.task.add_done_callback(lambda _: run.stream.unlisten(self._hear))

    def _hear(self, event: AnyEvent) -> None:
        if isinstance(event, Subagent | AgentChanged):
            if event.call_id == self._id:
                self.agent_id = event.agent_id
            if event.agent_id == self.agent_id and (line := _progress(event, self.agent_id)):
                self.news.append(one_line(line, 200))
                self.changed.set()


def _progress(event: AnyEvent, agent_id: str) -> str | None:
    match event:
        case Subagent():
            return _progress(event.inner, event.agent_id)
        case AgentChanged():
            return f"{event.agent_id}: {event.state}"
        case ToolStarted():
            return f"{agent_id}: using {event.name}"
        case RequestStarted():
            return f"{agent_id}: waiting for {event.model}"
    return None


class Handlers:
    """One client's calls. In the newer protocol a prompt is a call's reply, and the client calls again."""

    def __init__(self, provider: Provider, prompt_timeout: float) -> None:
        self._provider = provider
        self._secrets = Secrets()
        self._run: RunCore | None = None
        self._prompts = ClientPrompts(prompt_timeout, self._without_keys)
        self._tasks: set[asyncio.Task[Any]] = set()
        # By request state: the client is to come back with an answer, before the timer ends the job.
        self._asking: dict[str, tuple[Job, asyncio.Future[Answer], asyncio.TimerHandle]] = {}
        self._handed_on: dict[str, Job] = {}  # by agent id: the client is to come back with `task_wait`

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        self._run = current_core()  # a handler has the context of whichever task brought its request
        try:
            yield
        finally:
            for state in list(self._asking):
                self._expire(state)
            self._handed_on.clear()
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_GRACE)

    async def list_tools(self, context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[
                types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters)
                for spec in await self._provider.tools_for_llm()
            ]
        )

    async def call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> _Reply:
        self._note_abilities(context.session)
        job = self._start(params) if params.request_state is None else self._resume(params)
        if job is None:
            return _result(wording.EXPIRED, True)
        self._prompts.carriers.add(job.changed)
        try:
            return await self._attend(job, context.session)
        except BaseException:
            job.task.cancel()
            raise
        finally:
            self._prompts.carriers.discard(job.changed)

    def _without_keys(self, text: str) -> str:
        """Takes out of a text the keys that the transcript is kept free of."""
        writer = self._run.transcript.writer if self._run else None
        return (writer.secrets if writer else self._secrets).clean(text)

    def _note_abilities(self, session: ServerSession) -> None:
        modes = session.client_capabilities.elicitation if session.client_capabilities else None
        self._prompts.can_elicit = modes is not None and (modes.form is not None or modes.url is None)
        is_modern = session.protocol_version in MODERN_PROTOCOL_VERSIONS
        self._prompts.ask_directly = None if is_modern else partial(_elicit, session)

    def _start(self, params: types.CallToolRequestParams) -> Job:
        arguments = params.arguments or {}
        if params.name == "task_wait" and (job := self._handed_on.pop(str(arguments.get("agent-id")), None)):
            job.prompts = 0
            return job
        context = contextvars.copy_context()
        context.run(PROMPTS.set, self._prompts)
        context.run(CURRENT.set, self._run or current_core())
        job = context.run(Job, self._provider, params.name, arguments)
        self._tasks.add(job.task)
        job.task.add_done_callback(self._tasks.discard)
        return job

    def _resume(self, params: types.CallToolRequestParams) -> Job | None:
        if params.request_state not in self._asking:
            return None
        job, answer, expiry = self._asking.pop(params.request_state)
        expiry.cancel()
        if not answer.done():
            answer.set_result(_answer_in((params.input_responses or {}).get(_KEY)))
        return job

    async def _attend(self, job: Job, session: ServerSession) -> _Reply:
        while True:
            job.changed.clear()
            while job.news:
                job.reports += 1
                await session.report_progress(job.reports, message=self._without_keys(job.news.popleft()))
            if job.task.done():
                if job.task.cancelled():
                    return _result(wording.CANCELLED, True)
                [result] = job.task.result()
                return _result(self._without_keys(result.content), result.is_error, result.attachments)
            if self._prompts.queue and job.tool not in _NEVER_CARRY:
                if job.prompts < MAX_PROMPTS:
                    return self._carry_prompt(job)
                if job.agent_id and await self._offers_task_wait():
                    self._handed_on[job.agent_id] = job
                    return _result(wording.wait_again(job.agent_id), False)
                if self._prompts.queue and not (answer := self._prompts.queue.pop(0)[1]).done():
                    answer.set_exception(RuntimeError(wording.TOO_MANY_PROMPTS))
                continue
            try:
                async with asyncio.timeout(HEARTBEAT):
                    await job.changed.wait()
            except TimeoutError:
                job.news.append(f"Still working after {asyncio.get_running_loop().time() - job.began:.0f} s")

    def _carry_prompt(self, job: Job) -> types.InputRequiredResult:
        (message, answer), state = self._prompts.queue.pop(0), uuid.uuid4().hex
        job.prompts += 1
        # No request is in flight now, so a client that gives up has no way to say so.
        expiry = asyncio.get_running_loop().call_later(self._prompts.timeout, self._expire, state)
        self._asking[state] = job, answer, expiry
        form = types.ElicitRequestFormParams(message=message, requested_schema=wording.PERMISSION_FORM)
        return types.InputRequiredResult(
            input_requests={_KEY: types.ElicitRequest(params=form)}, request_state=state
        )

    def _expire(self, state: str) -> None:
        job, _, expiry = self._asking.pop(state)
        expiry.cancel()
        job.task.cancel()

    async def _offers_task_wait(self) -> bool:
        return any(spec.name == "task_wait" for spec in await self._provider.tools_for_llm())


async def _elicit(session: ServerSession, message: str) -> Answer:
    return _answer_in(await session.elicit_form(message, wording.PERMISSION_FORM))


def _answer_in(response: object) -> Answer:
    if not isinstance(response, types.ElicitResult) or response.action != "accept":
        return "deny"
    return "always" if (response.content or {}).get("always") is True else "once"


def _result(text: str, is_error: bool, attachments: Iterable[Attachment] = ()) -> types.CallToolResult:
    content = [types.TextContent(text=text), *map(_attached, attachments)]
    return types.CallToolResult(content=content, is_error=is_error)


def _attached(attachment: Attachment) -> types.ContentBlock:
    data, media_type = base64.b64encode(attachment.data).decode(), attachment.media_type
    if media_type != PDF:
        return types.ImageContent(data=data, mime_type=media_type)
    uri = f"attachment:{quote(attachment.name)}"
    return types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri, mime_type=PDF, blob=data))
