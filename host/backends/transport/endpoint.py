"""One provider's server, reached through its SDK: connections, one streamed request, and its errors."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from retinue.backends.base import BackendError
from retinue.backends.loading import load_aside, of_this_loop
from retinue.backends.reply import failures
from retinue.backends.reply.reader import LONGEST_REPLY, Reader
from retinue.backends.reply.sse import LONGEST_EVENT
from retinue.backends.settings import BackendSettings, checked_key
from retinue.backends.transport.slots import Slots
from retinue.protocol.text import describe
from retinue.runs.context import call_back
from retinue.transcript.secrets import without_sent

if TYPE_CHECKING:
    from httpx2 import Response

    from retinue.backends.transport.client import Client

CONNECT_SECONDS = 10.0
USAGE_SECONDS = 2.0  # the wait for usage, which may follow the finish signal
END_SECONDS = 0.1  # the wait for the end of the body, without which the connection cannot be used again
KEEP_ALIVE_SECONDS = 1800.0
LOCAL_KEEP_ALIVE_SECONDS = 6 * 3600.0


@dataclass
class _Connections:
    """Sockets belong to the event loop that opened them, so each loop has a client of its own."""

    slots: Slots
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    client: "Client | None" = None
    lifetime: AsyncGenerator[None, None] | None = None


class Endpoint:
    def __init__(self, settings: BackendSettings, headers: Mapping[str, str], max_connections: int) -> None:
        self._settings, self._headers, self._max_connections = settings, dict(headers), max_connections
        self._latest_key = ""  # from the application's function
        self._connections: dict[asyncio.AbstractEventLoop, _Connections] = {}

    def without_secrets(self, text: str) -> str:
        return without_sent(
            text, self._settings.url, self._headers, self._settings.key or "", self._latest_key
        )

    async def stream(
        self, path: str, body: bytes, reader: Reader[Any], on_text: Callable[[str], None]
    ) -> None:
        """Streams one reply into `reader`. A fault after the finish signal does not void that reply."""
        slots = self._of_this_loop().slots
        await slots.take(on_text)
        try:
            async with self._post(path, body) as response:
                if (kind := response.headers.get("content-type", "")).startswith("text/html"):
                    raise BackendError(
                        f"sent {kind}, not a model's answer: check {self._settings.url_source}"
                    )
                await self._read(response, reader, on_text)
        except BackendError:
            if reader.stop_reason is None or reader.size > LONGEST_REPLY:
                raise
        finally:
            slots.give_back()

    async def fetch(self, path: str, body: bytes) -> bytes:
        """Posts a request whose answer is not streamed."""
        answer = bytearray()
        async with self._post(path, body) as response:
            async for data in response.aiter_bytes():
                answer += data
                if len(answer) > LONGEST_EVENT:
                    break
        return bytes(answer)

    async def aclose(self) -> None:
        connections = self._connections.pop(asyncio.get_running_loop(), None)
        if connections is not None and connections.lifetime is not None:
            await connections.lifetime.aclose()

    @asynccontextmanager
    async def _post(self, path: str, body: bytes) -> AsyncIterator["Response"]:
        client = self._of_this_loop().client or await self._open()
        if function := self._settings.key_function:
            try:
                key = await call_back(function)
            except Exception as error:  # Its text may hold a secret.
                what = f"got no key: the api_key function raised {type(error).__name__}"
                raise BackendError(what, kind="transient") from error
            self._latest_key = checked_key(key, "what the api_key function returns")
            client.use_key(self._latest_key)
        try:
            response = await client.post(path, body)
        except client.refused as error:
            raise self._refused(error.status_code, error.body, error.response.headers) from None
        except client.disconnected as error:
            advice = f"{self._settings.service.unreachable_advice}, or set {self._settings.url_source}"
            raise BackendError(
                f"cannot be reached ({_first_cause(error)}): {advice}", kind="transient"
            ) from None
        try:
            yield response
        except (TimeoutError, *client.disconnected) as error:
            raise BackendError(f"broke off its answer ({_first_cause(error)})", kind="transient") from None
        finally:
            await response.aclose()

    async def _read(self, response: "Response", reader: Reader[Any], on_text: Callable[[str], None]) -> None:
        """Raises `TimeoutError` if the server holds the connection open after its finish signal."""
        now = asyncio.get_running_loop().time
        patience = LOCAL_KEEP_ALIVE_SECONDS if self._settings.loopback else KEEP_ALIVE_SECONDS
        grew_at = now()
        async with asyncio.timeout(None) as grace, aclosing(response.aiter_bytes()) as reads:
            async for data in reads:
                if reader.ended:
                    continue
                size = reader.size
                on_text(reader.feed(data))
                if grew := reader.size > size:
                    grew_at = now()
                if reader.ended:
                    grace.reschedule(now() + END_SECONDS)
                elif reader.stop_reason is not None:
                    if grew or grace.when() is None:
                        grace.reschedule(now() + USAGE_SECONDS)
                elif now() - grew_at > patience:
                    raise BackendError(f"sent nothing but keep-alives for {patience:g} s", kind="transient")
        if not reader.ended and (text := reader.finish()):
            on_text(text)

    def _refused(self, status: int, body: object, headers: Mapping[str, str]) -> BackendError:
        advice = f" (check the model's name and {self._settings.url_source})" if status == 404 else ""
        reason = failures.explanation(body)
        if status == 401:  # The body may quote a part of the key.
            reason = f"set {self._settings.key_variable} to a key that it accepts"
        return failures.refused(f"answered {status}{advice}: {reason}", status, body, headers)

    def _of_this_loop(self) -> _Connections:
        return of_this_loop(self._connections, lambda: _Connections(Slots(self._max_connections)))

    async def _open(self) -> "Client":
        connections = self._of_this_loop()
        async with connections.opening:
            if connections.client is None:
                connections.client = await load_aside(self._new_client)
                connections.lifetime = _close_with_loop(connections.client)
                # If the client were collected along with a dropped backend, aiohttp would call it unclosed.
                weakref.finalize(connections.lifetime, lambda client: None, connections.client)
                await anext(connections.lifetime)
        return connections.client

    def _new_client(self) -> "Client":
        from retinue.backends.transport.client import Client

        return Client(self._settings, self._headers, self._max_connections, CONNECT_SECONDS)


def _first_cause(error: BaseException) -> str:
    """Names the root of an error, since the layers above it call a refused certificate a timeout."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return describe(error)


async def _close_with_loop(client: "Client") -> AsyncGenerator[None, None]:
    """Closes the client as `asyncio.run` ends, which is when that closes suspended generators."""
    try:
        yield
    finally:
        await client.close()
