"""One provider's server, reached through its SDK: connections, one streamed request, and its errors."""

import asyncio
import importlib
import json
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from retinue.backends import failures
from retinue.backends.base import BackendError
from retinue.backends.loading import load_aside
from retinue.backends.settings import Settings
from retinue.protocol.text import describe, one_line

CONNECT_SECONDS = 10.0
IDLE_CONNECTIONS = 100
_LONGEST_MESSAGE = 500
# Both SDKs insist on a key, and would otherwise look for one that was meant for another server.
_NO_KEY = "none"


@dataclass
class _Connections:
    """Sockets belong to the event loop that opened them, so each loop has a client of its own."""

    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    client: Any = None
    lifetime: AsyncGenerator[None, None] | None = None


class Endpoint:
    def __init__(self, settings: Settings, headers: Mapping[str, str]) -> None:
        self.settings = settings
        self._headers = dict(headers)
        self._connections: dict[asyncio.AbstractEventLoop, _Connections] = {}

    async def stream(
        self, path: str, body: dict[str, Any], on_event: Callable[[Any], None], on_bytes: Callable[[], None]
    ) -> None:
        """Gives `on_event` each event as plain JSON, which costs far less than the SDKs' typed objects."""
        client = await self._client()
        import httpx2

        from retinue.backends.watched import WatchedStream

        sdk = importlib.import_module(self.settings.service.sdk)
        content = json.dumps(body, ensure_ascii=False).encode(errors="replace")  # Lone surrogates.
        stream = None
        try:
            stream = await client.post(
                path, cast_to=object, content=content, stream=True, stream_cls=sdk.AsyncStream[object]
            )
            async with stream:
                response = stream.response
                if (kind := response.headers.get("content-type", "")).startswith("text/html"):
                    raise self.error(f"sent {kind}, not a model's answer: check {self.settings.url_source}")
                response.stream = WatchedStream(response.stream, on_bytes)
                async for event in stream:
                    on_event(event)
        except (sdk.APIConnectionError, httpx2.HTTPError) as error:
            raise self._disconnected(error.__cause__ or error, began=stream is not None) from None
        except sdk.APIError as error:
            if stream is None and isinstance(error, sdk.APIStatusError):
                raise self._refused(error.status_code, error.body, error.response.headers) from None
            reason = failures.explanation(error.body)
            raise self.error(f"failed mid-answer: {reason}", failures.classify(None, error.body)) from None
        except (json.JSONDecodeError, UnicodeDecodeError, msgspec.ValidationError) as error:
            raise self.error(f"sent an unreadable event: {error}", "transient") from None

    async def aclose(self) -> None:
        connections = self._connections.pop(asyncio.get_running_loop(), None)
        if connections is not None and connections.lifetime is not None:
            await connections.lifetime.aclose()

    def error(
        self, what: str, kind: failures.Kind = "permanent", retry_after: float | None = None
    ) -> BackendError:
        message = self.settings.redact(f"{self.settings.shown_url} {what}", *self._headers.values())
        return BackendError(one_line(message, _LONGEST_MESSAGE), kind=kind, retry_after=retry_after)

    def _refused(self, status: int, body: object, headers: Mapping[str, str]) -> BackendError:
        if status == 401:  # The body may quote a part of the key.
            return self.error(f"answered 401: set {self.settings.key_variable} to a key that it accepts")
        advice = f" (check the model's name and {self.settings.url_source})" if status == 404 else ""
        return self.error(
            f"answered {status}{advice}: {failures.explanation(body)}",
            failures.classify(status, body),
            failures.retry_after(headers),
        )

    def _disconnected(self, cause: BaseException, *, began: bool) -> BackendError:
        if began:
            return self.error(f"broke off its answer ({describe(cause)})", "transient")
        advice = f"{self.settings.service.unreachable_advice}, or set {self.settings.url_source}"
        return self.error(f"cannot be reached ({describe(cause)}): {advice}", "transient")

    async def _client(self) -> Any:
        loop = asyncio.get_running_loop()
        connections = self._connections.get(loop)
        if connections is None:
            for other in list(self._connections):
                if other.is_closed():
                    self._connections.pop(other, None)
            connections = self._connections[loop] = _Connections()
        async with connections.opening:
            if connections.client is None:
                connections.client = await load_aside(self._new_client)
                connections.lifetime = _close_with_loop(connections.client)
                await anext(connections.lifetime)
        return connections.client

    def _new_client(self) -> Any:
        import httpx2

        settings = self.settings
        sdk = importlib.import_module(settings.service.sdk)
        client = sdk.AsyncOpenAI if settings.service.sdk == "openai" else sdk.AsyncAnthropic
        credential = "auth_token" if settings.key_variable == "ANTHROPIC_AUTH_TOKEN" else "api_key"
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=IDLE_CONNECTIONS)
        return client(
            base_url=settings.url,
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            default_headers=self._headers,
            http_client=sdk.DefaultAsyncHttpxClient(limits=limits),
            **{credential: settings.key or _NO_KEY},
        )


async def _close_with_loop(client: Any) -> AsyncGenerator[None, None]:
    """`asyncio.run` closes suspended generators as it ends: the last moment to close that loop's sockets."""
    try:
        yield
    finally:
        await client.close()
