"""The HTTP client that an SDK is given. It runs on aiohttp, which costs a third of httpx's CPU."""

import functools
import socket
import urllib.request
from collections.abc import AsyncIterator
from typing import Any, cast

import aiohttp
import httpx2

from retinue.system.threads import thread_future

LONGEST_ERROR = 2**20
_IDLE_SECONDS = 5


def http_client(connections: int, connect_seconds: float, *, proxied: bool) -> httpx2.AsyncClient:
    proxies = urllib.request.getproxies() if proxied else {}
    if any(proxy.startswith("socks") for proxy in proxies.values()):  # which aiohttp cannot speak
        return httpx2.AsyncClient(limits=httpx2.Limits(max_connections=connections), follow_redirects=True)
    transport = _Transport(connect_seconds, proxies)
    return httpx2.AsyncClient(transport=transport, follow_redirects=True, trust_env=False)


class _Transport(httpx2.AsyncBaseTransport):
    """Replaces the SDKs' own aiohttp transport, which takes no resolver and reads error bodies whole."""

    def __init__(self, connect_seconds: float, proxies: dict[str, str]) -> None:
        self._timeout = aiohttp.ClientTimeout(sock_connect=connect_seconds)
        self._proxies, self._certificates = proxies, httpx2.create_ssl_context()
        self._session: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        session = self._session = self._session or self._new_session()
        response = await session.request(
            request.method,
            str(request.url),
            headers=request.headers.multi_items(),
            data=request.content,
            allow_redirects=False,
            proxy=self._proxy_for(request.url),
        )
        return httpx2.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _new_session(self) -> aiohttp.ClientSession:
        resolver = aiohttp.ThreadedResolver(cast(Any, _Lookups()))
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._certificates, resolver=resolver
        )
        return aiohttp.ClientSession(
            connector=connector,
            timeout=self._timeout,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def _proxy_for(self, url: httpx2.URL) -> str | None:
        proxy = self._proxies and (self._proxies.get(url.scheme) or self._proxies.get("all"))
        if not proxy or _is_exempt(url.netloc.decode(), self._proxies.get("no", "")):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"


@functools.lru_cache(maxsize=64)
def _is_exempt(host: str, exemptions: str) -> bool:
    return bool(exemptions and urllib.request.proxy_bypass(host))


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        while data := await self._response.content.readany():
            yield data
            if self._response.status >= 300 and (size := size + len(data)) > LONGEST_ERROR:
                return

    async def aclose(self) -> None:
        self._response.release()


class _Lookups:
    """Looks names up as a loop does, but not on its executor, which an application's tools can fill."""

    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        return await thread_future(lambda: socket.getaddrinfo(*args, **options))

    async def getnameinfo(self, *args: Any) -> Any:
        return await thread_future(lambda: socket.getnameinfo(*args))
