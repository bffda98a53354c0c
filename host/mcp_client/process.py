"""A stdio server's process. The SDK's transport hides it, so could not end it at once, or end its helpers."""

import asyncio
import json
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TextIO

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from retinue.mcp_client.config import ServerConfig
from retinue.processes.ties import ends_with_us
from retinue.system.future import start_task

MAX_MESSAGE_BYTES = 64 * 2**20
_GRACE_SECONDS = 2.0


class _Pipes(asyncio.subprocess.SubprocessStreamProtocol):
    """Tells of the exit itself. `Process.wait` would also wait for any helper that has inherited a pipe."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        super().__init__(MAX_MESSAGE_BYTES, asyncio.get_running_loop())
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._on_exit = on_exit

    def process_exited(self) -> None:
        super().process_exited()
        self._on_exit()
        self.exited.set_result(None)


class ServerProcess:
    """Runs in a process group of its own, of which nothing outlives `transport`."""

    def __init__(self, config: ServerConfig, stderr: TextIO) -> None:
        self._config, self._stderr = config, stderr
        self._group: int | None = None

    def kill(self, number: int = signal.SIGKILL) -> None:
        if self._group is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, number)

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[tuple[Any, Any]]:
        with ends_with_us() as tie:
            with anyio.CancelScope(shield=True):  # or a process could start that nobody knows of
                process, pipes = await asyncio.get_running_loop().subprocess_exec(
                    lambda: _Pipes(self._clear_up),
                    self._config.command,
                    *map(str, self._config.args),
                    # Only PATH, HOME and the like are inherited, so a server gets no key that is not named.
                    env={**get_default_environment(), **self._config.env, **tie.environment},
                    cwd=self._config.cwd or None,
                    stderr=self._stderr,
                    start_new_session=True,
                )
            tie.include_session(group := process.get_pid())
            self._group = group
            if pipes.exited.done():
                self._clear_up()
            assert pipes.stdin and pipes.stdout
            arrivals, incoming = anyio.create_memory_object_stream[SessionMessage]()
            outgoing, departures = anyio.create_memory_object_stream[SessionMessage]()
            reading = start_task(self._read(pipes.stdout, arrivals))
            writing = start_task(_write(pipes.stdin, departures))
            try:
                yield incoming, outgoing
            finally:
                incoming.close()
                outgoing.close()  # closes its stdin, which is how the protocol asks a server to leave
                try:
                    with anyio.CancelScope(shield=True):
                        for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
                            await asyncio.wait([pipes.exited], timeout=_GRACE_SECONDS)
                            self.kill(number)
                finally:
                    self.kill()
                    process.close()
                    reading.cancel()
                    writing.cancel()

    def _clear_up(self) -> None:
        self.kill()
        self._group = None  # its number may be given to another

    async def _read(self, stdout: asyncio.StreamReader, arrivals: ObjectSendStream[SessionMessage]) -> None:
        async with arrivals:
            try:
                while line := await stdout.readline():
                    # Some servers log to stdout. Reading goes on to the end, so that no pipe fills.
                    with suppress(ValueError, RecursionError, anyio.BrokenResourceError):
                        fields = json.loads(line.decode(errors="replace"))
                        message = types.jsonrpc_message_adapter.validate_python(fields, by_name=False)
                        await arrivals.send(SessionMessage(message))
            except ValueError:
                print(f"[a message of over {MAX_MESSAGE_BYTES // 2**20} MiB]", file=self._stderr, flush=True)
                self.kill()


async def _write(stdin: asyncio.StreamWriter, departures: ObjectReceiveStream[SessionMessage]) -> None:
    try:
        async with departures:
            async for each in departures:
                stdin.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
    finally:
        stdin.close()
