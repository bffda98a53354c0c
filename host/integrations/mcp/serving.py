"""A provider, or a host's agents, as an MCP server."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from retinue.hosting.conversations.options import Given
from retinue.hosting.host import Host, SessionLike
from retinue.integrations.mcp import wording
from retinue.integrations.mcp.prompts import ask_client
from retinue.protocol.limits import check_positive
from retinue.runs.context import current_run
from retinue.runs.run import Run, run_of
from retinue.system.handle import core_of
from retinue.system.threads import thread_future
from retinue.tools.approvals import PermissionHandler
from retinue.tools.base import Provider

if TYPE_CHECKING:
    from mcp.server import Server


def mcp_server(
    provider: Provider, *, name: str = "retinue", instructions: str | None = None, prompt_timeout: float = 600
) -> "Server[Any]":
    """Make the SDK's server, for one client. A prompt unanswered for `prompt_timeout` seconds is denied."""
    from importlib.metadata import version

    from mcp.server import Server

    from retinue.integrations.mcp.handlers import Handlers

    check_positive(prompt_timeout, "prompt_timeout")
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
        await _run_to_end(Run.start(lambda: _serve(server)))


async def serve_host(
    make_host: Callable[[PermissionHandler], Host],
    *,
    session: SessionLike | None = None,
    id: str | None = None,
) -> None:
    """Serve a host's agents over stdio. `make_host` gets the `on_permission` to build it with."""
    async with make_host(ask_client) as host, host.conversation(session=session, id=id) as chat:
        core_of(chat).give(Given(is_strangers=True), None)
        serve = partial(serve_stdio, instructions=wording.INSTRUCTIONS)
        await _run_to_end(run_of(core_of(chat).borrow().runner.serve(serve)))


async def _run_to_end(run: Run) -> None:
    try:
        result = await run.result
    finally:
        run.cancel()
    await run.drained
    if result.outcome == "failed":
        raise RuntimeError(f"the MCP server stopped: {result.detail or result.reason}")


async def _serve(server: "Server[Any]") -> None:
    from mcp.server.stdio import stdio_server

    with _claimed_stdio() as pipes:
        async with stdio_server(cast(Any, pipes), cast(Any, pipes)) as (read, write):
            await server.run(read, write, server.create_initialization_options())


@contextmanager
def _claimed_stdio() -> Iterator["_Pipes"]:
    """Makes stdin empty and stdout stderr for a while, so that no `print` spoils the messages."""
    wires = os.dup(0), os.dup(1)  # never closed: a thread may still be using one
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    try:
        yield _Pipes(*wires)
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        for descriptor, wire in enumerate(wires):
            os.dup2(wire, descriptor)


class _Pipes:
    """Stdio whose reads and writes can be cancelled. With the SDK's, Ctrl-C would wait for the client."""

    def __init__(self, stdin: int, stdout: int) -> None:
        self._stdin = os.fdopen(stdin, encoding="utf-8", errors="replace", closefd=False)
        self._stdout = stdout

    async def __aiter__(self) -> AsyncIterator[str]:
        while line := await thread_future(self._stdin.readline):
            yield line

    async def write(self, text: str) -> None:
        rest = memoryview(text.encode())
        while rest:
            rest = rest[await thread_future(partial(os.write, self._stdout, rest)) :]

    async def flush(self) -> None:
        pass
