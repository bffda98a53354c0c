"""An SDK's client, set up for one endpoint. Importing this is slow."""

import base64
import importlib
import socket
import urllib.request
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast
from urllib.parse import parse_qsl, unquote, urlsplit

import aiohttp
import httpx2

from retinue.backends.settings import Settings
from retinue.system.threads import thread_future

LONGEST_ERROR = 2**20
# Both SDKs insist on a key, and would otherwise look for one that was meant for another server.
_NO_KEY = "none"


class Client:
    def __init__(
        self, settings: Settings, headers: Mapping[str, str], connections: int, connect_seconds: float
    ) -> None:
        sdk = importlib.import_module(settings.service.sdk)
        self.refused: type[Any] = sdk.APIStatusError
        self.disconnected = (sdk.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError)
        kind = sdk.AsyncOpenAI if settings.service.sdk == "openai" else sdk.AsyncAnthropic
        credential = "auth_token" if settings.key_variable == "ANTHROPIC_AUTH_TOKEN" else "api_key"
        query = dict(parse_qsl(urlsplit(settings.url).query, keep_blank_values=True))
        # aiohttp costs a third of the CPU, but cannot speak to a SOCKS proxy.
        socks = any(proxy.startswith("socks") for proxy in urllib.request.getproxies().values())
        transport = (
            sdk.DefaultAsyncHttpxClient
            if socks and not settings.loopback
            else _with_own_lookups(sdk.DefaultAioHttpClient)
        )
        self._base = settings.shown_url
        self._sdk = kind(
            base_url=self._base,
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=connect_seconds),
            default_headers={**_further_credentials(settings, query), **headers},
            default_query=query or None,
            http_client=transport(
                limits=httpx2.Limits(max_connections=connections),
                trust_env=not settings.loopback,
                verify=httpx2.create_ssl_context(),
                event_hooks={"response": [_bound_error]},
            ),
            **{credential: settings.key or _NO_KEY},
        )
        # Or the first request finds it out on asyncio's executor.
        self._sdk._platform = importlib.import_module(f"{sdk.__name__}._base_client").get_platform()  # noqa: SLF001

    async def post(self, path: str, body: bytes) -> httpx2.Response:
        """The response, unread: the SDK's typed parameters and events cost several times all the rest."""
        response = await self._sdk.post(self._base + path, cast_to=httpx2.Response, content=body, stream=True)
        return cast(httpx2.Response, response)

    async def close(self) -> None:
        await self._sdk.close()


class _Lookups:
    """An event loop's two, but not on asyncio's executor, which an application's stuck tools can fill."""

    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        return await thread_future(lambda: socket.getaddrinfo(*args, **options))

    async def getnameinfo(self, *args: Any) -> Any:
        return await thread_future(lambda: socket.getnameinfo(*args))


def _with_own_lookups(client: type[Any]) -> type[Any]:
    """The SDKs take no resolver, but their transports take a session."""

    def adapt(transport: Any) -> Any:
        transport.client = lambda: aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=transport.limits.max_connections,
                keepalive_timeout=transport.limits.keepalive_expiry,
                ssl=transport.ssl_context,
                resolver=aiohttp.ThreadedResolver(cast(Any, _Lookups())),
            )
        )
        return transport

    class WithOwnLookups(client):  # type: ignore[misc]
        def _init_transport(self, *args: Any, **options: Any) -> Any:
            return adapt(super()._init_transport(*args, **options))

        def _init_proxy_transport(self, *args: Any, **options: Any) -> Any:
            return adapt(super()._init_proxy_transport(*args, **options))

    return WithOwnLookups


def _further_credentials(settings: Settings, query: Mapping[str, str]) -> dict[str, str]:
    headers = {}
    if "api-version" in query and settings.key and not settings.key.startswith("eyJ"):
        headers["api-key"] = settings.key  # Azure takes only an Entra token as a bearer.
    parts = urlsplit(settings.url)
    if parts.username or parts.password:
        login = unquote(f"{parts.username or ''}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return headers


async def _bound_error(response: httpx2.Response) -> None:
    """The SDKs read an error's body to its end."""
    if not response.is_success:
        response.stream = _Beginning(cast(httpx2.AsyncByteStream, response.stream))


class _Beginning(httpx2.AsyncByteStream):
    def __init__(self, inner: httpx2.AsyncByteStream) -> None:
        self._inner = inner

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for data in self._inner:
            yield data
            if (size := size + len(data)) > LONGEST_ERROR:
                return

    async def aclose(self) -> None:
        await self._inner.aclose()
