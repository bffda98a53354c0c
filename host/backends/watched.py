"""Signs of life below the SDKs, which swallow pings and comments: all that a thinking model may send."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx2


class WatchedStream(httpx2.AsyncByteStream):
    def __init__(self, inner: httpx2.AsyncByteStream, on_bytes: Callable[[], None]) -> None:
        self._inner = inner
        self._on_bytes = on_bytes

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._chunks = aiter(self._inner)
        return self

    async def __anext__(self) -> bytes:
        chunk = await anext(self._chunks)
        self._on_bytes()
        return chunk

    async def aclose(self) -> None:
        await self._inner.aclose()

    def __getattr__(self, name: str) -> Any:
        """Anthropic's SDK keeps its tracing on the stream."""
        return getattr(self._inner, name)
