"""One provider's server, reached through its SDK: connections, one streamed request, and its errors."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from retinue.backends.base import BackendError
from retinue.backends.loading import load_aside, of_this_loop
from retinue.backends.reply.reader import LONGEST_REPLY, Reader
from retinue.backends.reply.sse import LONGEST_EVENT, Reported, StreamFault, TooLarge
from retinue.backends.settings import BackendSettings, checked_key
from retinue.backends.transport import failures
from retinue.backends.transport.slots import Slots
from retinue.protocol.text import describe, one_line
from retinue.runs.context import call_back

if TYPE_CHECKING:
    from httpx2 import Response

    from retinue.backends.transport.client import Client

CONNECT_SECONDS = 10.0
USAGE_SECONDS = 2.0  # the wait for usage, which may follow the finish signal
END_SECONDS = 0.1  # the wait for the end of the body, without which the connection cannot be used again
KEEP_ALIVE_SECONDS = 1800.0
LOCAL_KEEP_ALIVE_SECONDS = 6 * 3600.0
_LONGEST_MESSAGE = 500


@dataclass
class _Connections:
    """Sockets belong to the event loop that opened them, so each loop has a client of its own."""

    slots: Slots
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    client: "Client | None" = None
    lifetime: AsyncGenerator[None, None] | None = None


class Endpoint:
    def __init__(self, settings: BackendSettings, headers: Mapping[str, str], max_connections: int) -> None:
        self.settings = settings
        self._max_connections = max_connections
        self._headers = dict(headers)
        self._latest_key = ""  # from the application's function
        self._connections: dict[asyncio.AbstractEventLoop, _Connections] = {}

    async def take_slot(self, on_text: Callable[[str], None]) -> Slots:
        """The caller gives it back."""
        slots = self._of_this_loop().slots
        await slots.take(on_text)
        return slots

    async def stream(
        self, path: str, body: bytes, reader: Reader[Any], on_text: Callable[[str], None]
    ) -> None:
        client, response = await self._post(path, body)
        try:
            if (kind := response.headers.get("content-type", "")).startswith("text/html"):
                raise self.error(f"sent {kind}, not a model's answer: check {self.settings.url_source}")
            await self._read(response, reader, on_text)
        except (StreamFault, TimeoutError, *client.disconnected) as fault:
            if reader.stop_reason is None or reader.size > LONGEST_REPLY:
                raise self._broken(fault) from None
        finally:
            await response.aclose()

    async def fetch(self, path: str, body: bytes) -> bytes:
        """For an answer that is not streamed."""
        client, response = await self._post(path, body)
        answer = bytearray()
        try:
            async for data in response.aiter_bytes():
                answer += data
                if len(answer) > LONGEST_EVENT:
                    break
        except client.disconnected as fault:
            raise self._broken(fault) from None
        finally:
            await response.aclose()
        return bytes(answer)

    async def aclose(self) -> None:
        connections = self._connections.pop(asyncio.get_running_loop(), None)
        if connections is not None and connections.lifetime is not None:
            await connections.lifetime.aclose()

    def error(
        self, what: str, kind: failures.Kind = "permanent", *, down: bool | None = None
    ) -> BackendError:
        return BackendError(self._line(what), kind=kind, down=down)

    def _line(self, what: str) -> str:
        secrets = (self._latest_key, *self._headers.values())
        return one_line(self.settings.redact(f"{self.settings.shown_url} {what}", *secrets), _LONGEST_MESSAGE)

    async def _post(self, path: str, body: bytes) -> tuple["Client", "Response"]:
        client = self._of_this_loop().client or await self._open()
        if function := self.settings.key_function:
            try:
                key = await call_back(function)
            except Exception as error:  # Its text may hold a secret.
                what = f"got no key: the api_key function raised {type(error).__name__}"
                raise self.error(what, "transient") from error
            self._latest_key = checked_key(key, "what the api_key function returns")
            client.use_key(self._latest_key)
        try:
            return client, await client.post(path, body)
        except client.refused as error:
            raise self._refused(error.status_code, error.body, error.response.headers) from None
        except client.disconnected as error:
            advice = f"{self.settings.service.unreachable_advice}, or set {self.settings.url_source}"
            raise self.error(f"cannot be reached ({_first_cause(error)}): {advice}", "transient") from None

    async def _read(self, response: "Response", reader: Reader[Any], on_text: Callable[[str], None]) -> None:
        """Raises `TimeoutError` if the server holds the connection open after its finish signal."""
        now = asyncio.get_running_loop().time
        patience = LOCAL_KEEP_ALIVE_SECONDS if self.settings.loopback else KEEP_ALIVE_SECONDS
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
                    raise self.error(f"sent nothing but keep-alives for {patience:g} s", "transient")
        if not reader.ended and (text := reader.finish()):
            on_text(text)

    def _refused(self, status: int, body: object, headers: Mapping[str, str]) -> BackendError:
        advice = f" (check the model's name and {self.settings.url_source})" if status == 404 else ""
        reason = failures.explanation(body)
        if status == 401:  # The body may quote a part of the key.
            reason = f"set {self.settings.key_variable} to a key that it accepts"
        return failures.refused(self._line(f"answered {status}{advice}: {reason}"), status, body, headers)

    def _broken(self, fault: BaseException) -> BackendError:
        if isinstance(fault, Reported):
            what = f"failed mid-answer: {failures.explanation(fault.body)}"
            return failures.refused(self._line(what), None, fault.body)
        if isinstance(fault, StreamFault):
            kind: failures.Kind = "permanent" if isinstance(fault, TooLarge) else "transient"
            return self.error(str(fault), kind, down=False)
        return self.error(f"broke off its answer ({_first_cause(fault)})", "transient")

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

        return Client(self.settings, self._headers, self._max_connections, CONNECT_SECONDS)


def _first_cause(error: BaseException) -> str:
    """The layers above it rename an error, and call a refused certificate a timeout."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return describe(error)


async def _close_with_loop(client: "Client") -> AsyncGenerator[None, None]:
    """`asyncio.run` closes suspended generators as it ends: the last moment to close that loop's sockets."""
    try:
        yield
    finally:
        await client.close()
