"""A provider, or a host's agents, as an MCP server."""

import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO, cast

from retinue.hosting.host import Host, SessionLike
from retinue.integrations.mcp import wording
from retinue.integrations.mcp.prompts import ask_client
from retinue.runs.context import current_run
from retinue.runs.run import Run
from retinue.system.threads import thread_future
from retinue.tools.base import Provider
from retinue.tools.policy import Prompt

if TYPE_CHECKING:
    from mcp.server import Server


def mcp_server(
    provider: Provider, *, name: str = "retinue", instructions: str | None = None, prompt_timeout: float = 600
) -> "Server[Any]":
    """The SDK's server, for one client. A prompt with no answer in `prompt_timeout` seconds is denied."""
    from importlib.metadata import version

    from mcp.server import Server

    from retinue.integrations.mcp.handlers import Handlers

    if not prompt_timeout > 0:
        raise ValueError(f"prompt_timeout must be positive, not {prompt_timeout!r}")
    handlers = Handlers(provider, prompt_timeout)
    return Server(
        name,
        version=version("retinue"),
        instructions=instructions,
        lifespan=handlers.lifespan,
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
    )


async def serve_stdio(
    provider: Provider, *, name: str = "retinue", instructions: str | None = None, prompt_timeout: float = 600
) -> None:
    """Serve until the client closes stdin. The calls belong to one run, which is the children's parent."""
    server = mcp_server(provider, name=name, instructions=instructions, prompt_timeout=prompt_timeout)
    if current_run():
        await _serve(server)
    else:
        await _see_through(Run.start(lambda: _serve(server)))


async def serve_host(make_host: Callable[[Prompt], Host], *, session: SessionLike | None = None) -> None:
    """Serve a host's agents over stdio. `make_host` gets the `on_permission` to build it with."""
    async with make_host(ask_client) as host, host.conversation(session=session) as chat:
        await _see_through(
            chat._run_external(lambda provider: serve_stdio(provider, instructions=wording.INSTRUCTIONS))
        )


async def _see_through(run: Run) -> None:
    try:
        result = await run.result
    finally:
        run.cancel()
    await run.drained
    if result.outcome == "failed":
        raise RuntimeError(f"the MCP server stopped: {result.detail or result.reason}")


async def _serve(server: "Server[Any]") -> None:
    from mcp.server.stdio import stdio_server

    with _claimed_stdin() as stdin:
        async with stdio_server(stdin=cast(Any, _lines(stdin))) as (read, write):
            await server.run(read, write, server.create_initialization_options())


@contextmanager
def _claimed_stdin() -> Iterator[TextIO]:
    """Meanwhile a subprocess that reads its stdin finds it empty, and cannot eat the client's messages."""
    wire = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    try:
        # Never closed: a thread may still be reading it.
        yield os.fdopen(wire, encoding="utf-8", errors="replace", closefd=False)
    finally:
        os.dup2(wire, 0)


async def _lines(file: TextIO) -> AsyncIterator[str]:
    """The SDK's own reader cannot be cancelled, so Ctrl-C would wait for the client's next line."""
    while line := await thread_future(file.readline):
        yield line
