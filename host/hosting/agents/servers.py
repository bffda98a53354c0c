"""The MCP servers that an agent's file defines, which live as long as each of its runs."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retinue.catalog import Agent
from retinue.catalog.servers import with_variables
from retinue.mcp_client.names import prefix_of
from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.runs.core import RunCore, current_core
from retinue.system.future import start_task

if TYPE_CHECKING:
    from retinue.mcp_client.client import McpTools


def absent_servers(agent: Agent, tools: Sequence[str]) -> list[str]:
    """Warns of each server that the agent's file names, and that gave none of its caller's `tools`."""
    return [
        _goes_without(agent, f"no tool comes from an MCP server named {name!r}")
        for name in agent.setup.named_servers
        if not any(tool.startswith(prefixes([name])) for tool in tools)
    ]


def prefixes(servers: Iterable[str]) -> tuple[str, ...]:
    """Gives what the names of these servers' tools begin with."""
    found = []
    for server in servers:
        with suppress(ValueError):  # no server can have that name, so it has no tools
            found.append(prefix_of(server))
    return tuple(found)


def _goes_without(agent: Agent, why: str) -> str:
    return f"{agent.name} goes on without a part of its mcpServers: {why}"


class AgentServers:
    """An agent's servers start when a run first lists its tools, in `folder` unless they have a `cwd`.

    One that fails is left out, and `warn` is told why.
    """

    def __init__(self, agent: Agent, folder: Path, warn: Callable[[str], object]) -> None:
        self._agent, self._folder, self._warn = agent, folder, warn
        self._tools: McpTools | None = None

    @property
    def instructions(self) -> str:
        return self._tools.instructions if self._tools else ""

    async def tools_for_llm(self) -> Sequence[ToolSpec]:
        return await (await self._connected()).tools_for_llm()

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> Sequence[ToolResult]:
        return await (await self._connected()).execute_tool_calls(calls)

    async def _connected(self) -> "McpTools":
        from retinue.mcp_client.client import McpTools

        if self._tools is None:
            run = current_core()
            assert run is not None
            entries = {name: self._placed(entry) for name, entry in self._agent.setup.own_servers.items()}
            self._tools = tools = await McpTools(entries, on_left_out=self._left_out).__aenter__()
            run.hold_task(start_task(self._close_after(run, tools)))
        return self._tools

    async def _close_after(self, run: RunCore, tools: "McpTools") -> None:
        try:
            await run.result
        finally:
            self._tools = None
            await tools.__aexit__()

    def _left_out(self, why: str) -> None:
        self._warn(_goes_without(self._agent, why))

    def _placed(self, entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry  # `McpTools` says what is wrong with it
        plugin = self._agent.setup.plugin_root
        variables = {"CLAUDE_PLUGIN_ROOT": str(plugin)} if plugin else {}
        return with_variables({"cwd": str(self._folder)} | entry, variables)
