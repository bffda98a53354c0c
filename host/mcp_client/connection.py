"""One connection to one MCP server, on the official SDK."""

import asyncio
import contextvars
import math
import os
import tempfile
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, Literal, TextIO

import anyio
import httpx2
from loguru import logger
from mcp import Client, MCPError, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from retinue.mcp_client import wording
from retinue.mcp_client.config import ServerConfig
from retinue.mcp_client.contents import contents_of, usable_tools
from retinue.mcp_client.elicitation import Answerer, Call, Elicitation
from retinue.mcp_client.names import prefix_of, public_names
from retinue.mcp_client.process import MAX_MESSAGE_BYTES, ServerProcess
from retinue.mcp_client.tokens import without_addresses, without_tokens
from retinue.protocol import Log, ToolResult, ToolSpec
from retinue.protocol.text import describe, one_line
from retinue.system.future import start_task

MAX_PAGES = 1000
MAX_QUESTIONS = 100  # in one call
PAUSE_AFTER_FAILED_LISTING = 60  # seconds, so that a server which hangs does not hold up every round
_CONNECT_SECONDS = 30
_STDERR_KEPT = 2**20
_STDERR_SHOWN = 600
_CALL: contextvars.ContextVar[Call | None] = contextvars.ContextVar("retinue_mcp_call", default=None)
Offered = dict[str, tuple[str, ToolSpec]]  # by the name that a model calls: the server's own, and the spec


class Connection:
    """The SDK's client lives in a task of its own, so that its failure cancels none of the callers'."""

    def __init__(self, name: str, config: ServerConfig, answerer: Answerer, start_timeout: float) -> None:
        self.name, self._config, self._answerer = name, config, answerer
        self.tools: Offered | None = None
        self.tools_left_out: dict[str, str] = {}  # with the reason
        self.instructions = ""
        self.usable = True
        self._process: ServerProcess | None = None
        self._changes = self._changes_listed = 0  # to its tools
        self._next_listing = 0.0  # the earliest time for one
        self._listing = asyncio.Lock()
        self._calls: list[Call] = []
        self._turn: asyncio.Lock | None = None
        self._stderr: TextIO | None = None
        self._failure: str | None = None
        self._client: Client | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        # Not `task.cancel()`: that would break into the SDK's shutdown, and leave the server running.
        self._starting = anyio.CancelScope(deadline=anyio.current_time() + start_timeout)
        self.task = start_task(self._live(start_timeout), context=contextvars.Context())

    async def ready(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            cause = self._failure or "it was closed"
            raise ConnectionError(f"could not connect to the MCP server {self.name!r}: {cause}")
        return self._client

    def close(self) -> None:
        if not self._settled.is_set() and not self._closing.is_set():
            self._starting.cancel()
            self._settled.set()
        self.usable = False
        self._closing.set()

    def kill(self) -> None:
        """Ends the server after `close`, when there is no time to let it leave by itself."""
        if self._process:
            self._process.kill()
        self._starting.cancel()

    async def refresh_tools(self, timeout: float) -> None:
        """Lists the tools again if they have changed. Until a server can say, it keeps those that it had."""
        async with self._listing:
            is_due = self._changes > self._changes_listed and anyio.current_time() >= self._next_listing
            if is_due and self.usable and self._client:
                try:
                    async with asyncio.timeout(timeout):
                        await self._list_tools(self._client)
                except Exception as error:
                    self._next_listing = anyio.current_time() + PAUSE_AFTER_FAILED_LISTING
                    logger.warning("{} did not list its tools: {}", self.name, self._cause(error))

    async def call(self, call_id: str, tool: str, arguments: dict[str, Any], timeout: float) -> ToolResult:
        client = await self.ready()
        deadline = asyncio.timeout(None)
        call = Call(deadline, timeout, self._turn)

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            call.restart_deadline()

        token = _CALL.set(call)
        try:
            async with deadline:
                await call.take_turn()
                self._calls.append(call)
                result = await client.call_tool(tool, arguments, progress_callback=on_progress)
            text, attachments = contents_of(result)
            text = without_tokens(text, self._config) if result.is_error else text
            return ToolResult(call_id, text, result.is_error, attachments)
        except Exception as error:
            if deadline.expired():
                return ToolResult(call_id, wording.silent(self.name, timeout), True)
            if self.usable and not isinstance(error, ConnectionClosedError | SessionNotFoundError):
                return ToolResult(call_id, wording.failed(self.name, self._cause(error)), True)
            self.usable = False
            cause = self._failure or self._explain(self._cause(error))
            return ToolResult(call_id, wording.lost(self.name, cause), True)
        finally:
            _CALL.reset(token)
            call.end()
            self._calls = [other for other in self._calls if other is not call]
            if not self.usable and not self._calls:
                self.close()
            elif self._stderr and os.fstat(self._stderr.fileno()).st_size > _STDERR_KEPT:
                self._stderr.truncate(0)

    async def _live(self, start_timeout: float) -> None:
        # In a file, a server's chatter stays off the terminal and can still explain its death.
        try:
            self._stderr = tempfile.TemporaryFile("a+", encoding="utf-8")  # noqa: SIM115 (errors quote it)
            with self._starting:
                await self._connect_until_closed(self._stderr)
            if self._starting.cancelled_caught and not self._closing.is_set():
                self._failure = self._explain(f"it did not answer in {start_timeout:g} s")
        except Exception as error:
            self._failure = self._explain(self._cause(error))
        finally:
            if self._stderr:
                self._stderr.close()
            self.usable, self._client, self._stderr = False, None, None
            self._settled.set()

    async def _connect_until_closed(self, stderr: TextIO) -> None:
        async with AsyncExitStack() as stack:
            client = await self._connect(stack, stderr)
            self.instructions = (client.instructions or "").strip()
            await self._list_tools(client)
            self._starting.deadline = math.inf
            # The older protocol does not say which call a question belongs to.
            if self._answerer.ask_parent and client.protocol_version not in MODERN_PROTOCOL_VERSIONS:
                self._turn = asyncio.Lock()
            self._client = client
            self._settled.set()
            await self._closing.wait()

    async def _connect(self, stack: AsyncExitStack, stderr: TextIO) -> Client:
        if self._config.type != "sse":  # which only the older protocol has
            try:
                return await stack.enter_async_context(await self._new_client(stack, stderr, "auto"))
            except Exception as error:
                # Servers on early SDKs exit when they are asked which versions they speak.
                if self._config.url or not isinstance(_first(error), ConnectionClosedError):
                    raise
                stderr.truncate(0)
        return await stack.enter_async_context(await self._new_client(stack, stderr, "legacy"))

    async def _new_client(
        self, stack: AsyncExitStack, stderr: TextIO, mode: Literal["auto", "legacy"]
    ) -> Client:
        config, answerer = self._config, self._answerer
        transport: AbstractAsyncContextManager[Any]
        if config.type == "sse":
            transport = sse_client(
                config.url,
                config.headers,
                timeout=_CONNECT_SECONDS,
                sse_read_timeout=math.inf,  # the stream is silent between calls
                max_sse_event_size=MAX_MESSAGE_BYTES,
            )
        elif config.url:
            timeout = httpx2.Timeout(_CONNECT_SECONDS, read=None)
            http = httpx2.AsyncClient(headers=config.headers, timeout=timeout)
            transport = streamable_http_client(
                config.url,
                http_client=await stack.enter_async_context(http),
                keep_open_on_network_error=True,
                max_sse_event_size=MAX_MESSAGE_BYTES,
            )
        else:
            self._process = ServerProcess(config, stderr)
            transport = self._process.transport()
        return Client(
            transport,
            mode=mode,
            cache=None,
            middleware=[self._sift_tools],
            message_handler=self._on_message,
            elicitation_callback=self._on_question if answerer.on_elicit or answerer.ask_parent else None,
            elicitation_capabilities=types.ElicitationCapability(form=types.FormElicitationCapability()),
            input_required_max_rounds=MAX_QUESTIONS,
        )

    async def _sift_tools(self, message: Any, call_next: Any) -> dict[str, Any]:
        """Takes faulty tools out of a list, since the SDK would refuse the whole list for one of them."""
        result: dict[str, Any] = await call_next(message)
        if message.method == "tools/list":
            result, left_out = usable_tools(result, message.context.protocol_version)
            self.tools_left_out |= left_out
        return result

    async def _list_tools(self, client: Client) -> None:
        changes, tools, cursor = self._changes, dict[str, types.Tool](), None
        for _ in range(MAX_PAGES) if client.server_capabilities.tools is not None else ():
            page = await client.list_tools(cursor=cursor)
            tools |= {tool.name: tool for tool in page.tools}
            if not (cursor := page.next_cursor):
                break
        if cursor:
            raise ValueError(f"its list of tools has more than {MAX_PAGES} pages")
        names = public_names(prefix_of(self.name), tools)
        self.tools = {names[own]: (own, _spec(names[own], tool)) for own, tool in tools.items()}
        self._changes_listed = changes

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changes += 1

    async def _on_question(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        assert isinstance(params, types.ElicitRequestFormParams)  # the SDK refuses undeclared modes
        known = _CALL.get()  # only in the newer protocol
        suspects = (
            [known] if known else [call for call in self._calls if not call.questions] or self._calls[:]
        )
        question = Elicitation(self.name, params.message, params.requested_schema)
        try:
            outcome = await self._answerer.answer(question, suspects)
            content = outcome.content if outcome.action == "accept" else None
            return types.ElicitResult(action=outcome.action, content=content)
        except Exception as error:
            message = f"A question from the MCP server {self.name!r} was cancelled: {describe(error)}"
            logger.error("{}", message)
            for run in {call.run for call in suspects if call.run}:
                run.emit(Log("error", message))
            return types.ElicitResult(action="cancel")

    def _cause(self, error: BaseException) -> str:
        error = _first(error)
        cause = error.message if isinstance(error, MCPError) else describe(error)
        if isinstance(error.__cause__, httpx2.RequestError):
            cause += f": {describe(error.__cause__)}"
        return one_line(without_tokens(without_addresses(cause), self._config), 2000)

    def _explain(self, cause: str) -> str:
        if self._stderr is None:
            return cause
        file = self._stderr.fileno()
        os.lseek(file, max(0, os.fstat(file).st_size - _STDERR_KEPT), os.SEEK_SET)
        printed = without_tokens(os.read(file, _STDERR_KEPT).decode(errors="replace"), self._config)
        words = one_line(printed[-_STDERR_SHOWN:], _STDERR_SHOWN)
        return f"{cause}; its last output: {words}" if words else cause


def _spec(name: str, tool: types.Tool) -> ToolSpec:
    schema = {"type": "object", "properties": {}, **tool.input_schema}
    return ToolSpec(name, tool.description or tool.title or tool.name, schema)


def _first(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
