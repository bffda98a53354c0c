"""Ollama's official client, with the two requests that the backend makes. Importing it is slow."""

import contextlib
import functools
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, cast

import httpx
import ollama

from retinue.backends.reply.sse import LONGEST_EVENT

Refused = ollama.ResponseError
Disconnected = (httpx.HTTPError, ConnectionError)


class LineTooLong(Exception):
    pass


class Client(ollama.AsyncClient):
    """`chat` cannot say `truncate`, and drops the nested parts of a schema, so bodies go as they are."""

    def __init__(self, url: str, headers: dict[str, str], *, connect_seconds: float, proxied: bool) -> None:
        super().__init__(
            url,
            headers=headers,
            timeout=httpx.Timeout(None, connect=connect_seconds),
            verify=certificates(),
            trust_env=proxied,
            event_hooks={"response": [_bound]},
        )

    async def describe(self, model: str) -> dict[str, Any]:
        return await self._request(dict, "POST", "/api/show", json={"model": model})

    @contextlib.asynccontextmanager
    async def chunks(self, body: bytes) -> AsyncIterator[AsyncIterator[dict[str, Any]]]:
        stream = await self._request(dict, "POST", "/api/chat", content=body, stream=True)
        async with contextlib.aclosing(cast(AsyncGenerator[dict[str, Any], None], stream)) as chunks:
            yield chunks


@functools.cache
def certificates() -> ssl.SSLContext:
    """Reading them is most of what a new client costs."""
    return httpx.create_ssl_context()


async def _bound(response: httpx.Response) -> None:
    response.stream = _BoundedLines(cast(httpx.AsyncByteStream, response.stream))


class _BoundedLines(httpx.AsyncByteStream):
    def __init__(self, inner: httpx.AsyncByteStream) -> None:
        self._inner = inner

    async def __aiter__(self) -> AsyncIterator[bytes]:
        line = 0
        async for data in self._inner:
            line = len(data) - data.rfind(b"\n") if b"\n" in data else line + len(data)
            if line > LONGEST_EVENT:
                raise LineTooLong
            yield data

    async def aclose(self) -> None:
        await self._inner.aclose()
