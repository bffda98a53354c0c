"""`McpTools`: the tools of MCP servers, as a provider."""

import asyncio
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from loguru import logger

from retinue.backends.loading import load_aside
from retinue.mcp_client import wording
from retinue.mcp_client.config import ServerConfig, check_server, read_servers
from retinue.mcp_client.elicitation import Answerer, OnElicit
from retinue.mcp_client.names import prefix_of
from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.limits import check_positive
from retinue.protocol.text import decode_object
from retinue.tools.base import each_call
from retinue.tools.wording import not_json, unknown_tool

if TYPE_CHECKING:
    from retinue.mcp_client.connection import Connection, Offered


class McpTools:
    """The tools of MCP servers, inside `async with`. `servers` is like `mcpServers` in a `.mcp.json`.

    A server's questions go to `on_elicit`, one at a time. With `ask_parent`, those that a child's call
    caused go to its parent's model instead. `timeout` is for a server's silence during a call, in seconds.
    With `on_left_out`, a server that cannot be used is no error: it is left out, and the function is
    called with a line that says why. So it is for each tool that is left out.
    """

    def __init__(
        self,
        servers: Mapping[str, Mapping[str, Any]],
        *,
        on_elicit: OnElicit | None = None,
        ask_parent: bool = False,
        timeout: float = 300,
        start_timeout: float = 60,
        on_left_out: Callable[[str], object] | None = None,
    ) -> None:
        check_positive(timeout, "timeout")
        check_positive(start_timeout, "start_timeout")
        self._timeout, self._start_timeout = timeout, start_timeout
        self.instructions = ""  # the servers' own, for the system prompt, once they are connected
        self._on_left_out = on_left_out
        self._answerer = Answerer(on_elicit, ask_parent)
        self._servers: dict[str, tuple[str, ServerConfig]] = {}  # by prefix, as are the next two
        self._connections: dict[str, Connection] = {}
        self._offered: dict[str, Offered] = {}  # it outlasts a lost connection
        self._live: set[Connection] = set()  # also those that were replaced, until they have closed
        self._open = False
        for name, entry in servers.items():
            try:
                if config := check_server(entry):
                    if (prefix := prefix_of(name)) in self._servers:
                        raise ValueError(f"it would share {prefix}* with {self._servers[prefix][0]!r}")
                    self._servers[prefix] = (name, config)
            except ValueError as error:
                if on_left_out is None:
                    raise ValueError(f"the MCP server {name!r}: {error}") from None
                on_left_out(f"the MCP server {name!r}: {error}")

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Read a `.mcp.json`. Nothing starts yet. Raises `OSError`, or `ValueError` naming the fault."""
        try:
            return cls(read_servers(path), **options)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    async def __aenter__(self) -> Self:
        """Connect to every server, or raise `ConnectionError` and leave none running."""
        if self._open:
            raise RuntimeError("these MCP servers are already connected")
        self._open = True
        try:
            await load_aside(lambda: importlib.import_module("retinue.mcp_client.connection"))
            for prefix, connection in [(prefix, self._connection(prefix)) for prefix in self._servers]:
                await self._greet(prefix, connection)
        except BaseException:
            await self.__aexit__()
            raise
        self.instructions = "\n\n".join(
            wording.server_instructions(connection.name, prefix, connection.instructions)
            for prefix, connection in self._connections.items()
            if connection.instructions
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        self._connections = {}
        for connection in self._live:
            connection.close()
        try:
            await self._closed()
        except asyncio.CancelledError:  # whoever cancels a shutdown will not wait for a busy server
            for connection in self._live:
                connection.kill()
            await self._closed()
            raise

    async def _closed(self) -> None:
        if self._live:
            await asyncio.wait([connection.task for connection in self._live])

    async def _greet(self, prefix: str, connection: "Connection") -> None:
        try:
            await connection.ready()
        except ConnectionError as error:
            if self._on_left_out is None:
                raise
            del self._connections[prefix]
            self._on_left_out(str(error))
        for tool, why in connection.tools_left_out.items():
            news = f"the tool {tool!r} of the MCP server {connection.name!r}: {why}"
            logger.warning("Left out {}", news)
            if self._on_left_out is not None:
                self._on_left_out(news)

    async def tools_for_llm(self) -> list[ToolSpec]:
        if not self._open:
            raise RuntimeError("McpTools is not connected: use it inside `async with`")
        for prefix, connection in list(self._connections.items()):
            await connection.refresh_tools(self._start_timeout)
            if connection.tools is not None:
                self._offered[prefix] = connection.tools
        return [spec for tools in self._offered.values() for _, spec in tools.values()]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        if self._open and not all(self._prefix_offering(call.name) for call in calls):
            await self.tools_for_llm()
        return await each_call(self._execute, calls)

    def _prefix_offering(self, tool: str) -> str | None:
        return next((prefix for prefix, tools in self._offered.items() if tool in tools), None)

    async def _execute(self, call: ToolCall) -> ToolResult:
        if not self._open:
            return ToolResult(call.id, wording.not_run("its MCP server is not connected"), True)
        if (prefix := self._prefix_offering(call.name)) is None:
            known = [name for tools in self._offered.values() for name in tools]
            return ToolResult(call.id, unknown_tool(call.name, known), True)
        try:
            arguments = decode_object(call.arguments or "{}")
        except (ValueError, RecursionError) as error:
            return ToolResult(call.id, wording.not_run(not_json(error)), True)
        tool, _ = self._offered[prefix][call.name]
        try:
            return await self._connection(prefix).call(call.id, tool, arguments, self._timeout)
        except ConnectionError as error:
            return ToolResult(call.id, wording.not_run(str(error)), True)

    def _connection(self, prefix: str) -> "Connection":
        """Gives a server's connection, which is a new one if the last was lost."""
        from retinue.mcp_client.connection import Connection

        old = self._connections.get(prefix)
        if old and old.usable:
            return old
        new = Connection(*self._servers[prefix], self._answerer, self._start_timeout)
        self._connections[prefix] = new
        self._live.add(new)
        new.task.add_done_callback(lambda _: self._live.discard(new))
        return new
