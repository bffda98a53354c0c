"""An official SDK's client, set up for one endpoint. Importing this is slow."""

import asyncio
import base64
import contextlib
import importlib
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import parse_qsl, unquote, urlsplit

import aiohttp
import httpx2
import msgspec

from retinue.backends.settings import BackendSettings
from retinue.backends.transport.http import http_client

# The SDKs insist on a key, and would otherwise look for one that was meant for another server.
_NO_KEY = "none"
# The SDKs describe this machine in these headers. No server needs them, and each header is copied many times.
_ABOUT_THE_MACHINE = ("Lang", "Package-Version", "OS", "Arch", "Runtime", "Runtime-Version", "Async")


class Client:
    """Posts requests through an SDK. It is made on a thread with no event loop, then used on one loop."""

    def __init__(
        self, settings: BackendSettings, headers: Mapping[str, str], connections: int, connect_seconds: float
    ) -> None:
        sdk = importlib.import_module(settings.service.sdk)
        self.refused: type[Any] = sdk.APIStatusError
        self.disconnected = (sdk.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError)
        self._settings, self._token = settings, settings.key or _NO_KEY
        query = dict(parse_qsl(urlsplit(settings.url).query, keep_blank_values=True))
        self._options: dict[str, Any] = {"params": query} if query else {}
        name, own = self._kind(sdk, query)
        self._credentials = own.keys() & {"api_key", "auth_token", "access_token"}
        left_out = {f"X-Stainless-{what}": sdk.omit for what in _ABOUT_THE_MACHINE}
        self._sdk = getattr(sdk, name)(
            base_url=settings.shown_url if settings.url else None,
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=connect_seconds),
            default_headers={**left_out, **_login(settings.url), **headers},
            http_client=http_client(connections, connect_seconds, proxied=not settings.loopback),
            **own,
        )
        # A client's first request waits for asyncio's executor, which an application's stuck tools can fill.
        # This one gets that over with here, and is never sent, since its body is not JSON.
        with contextlib.suppress(Exception):
            asyncio.run(self._sdk.post("/", cast_to=httpx2.Response, body={"": object()}))

    def _kind(self, sdk: Any, query: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
        """Gives the SDK's class for this service, and the arguments that only it takes."""
        settings, prefix = self._settings, self._settings.service.prefix
        has_key = bool(settings.key or settings.key_function)
        if prefix == "bedrock":
            # With any middleware, the SDK turns AWS's binary frames into server-sent events.
            own = {"api_key": self._token if has_key else None, "middleware": [_pass_on]}
            return "AsyncAnthropicBedrock", own | {"open_telemetry": False}
        if prefix == "vertex":
            own = {"access_token": self._token if has_key else None}
            return "AsyncAnthropicVertex", own | {"open_telemetry": False}
        if prefix == "anthropic":
            credential = "auth_token" if settings.key_variable == "ANTHROPIC_AUTH_TOKEN" else "api_key"
            return "AsyncAnthropic", {credential: self._token, "open_telemetry": False}
        if prefix != "azure" and "api-version" not in query:
            return "AsyncOpenAI", {"api_key": self._token}
        self._options = {"params": {"api-version": sdk.omit, **query}}  # The v1 API takes no version.
        if settings.key_function or self._token.startswith("eyJ") or "AD_TOKEN" in settings.key_variable:
            return "AsyncAzureOpenAI", {"api_version": "v1", "azure_ad_token_provider": lambda: self._token}
        return "AsyncAzureOpenAI", {"api_version": "v1", "api_key": self._token}

    def use_key(self, key: str) -> None:
        self._token = key
        for name in self._credentials:
            setattr(self._sdk, name, key)

    async def post(self, path: str, body: bytes) -> httpx2.Response:
        """Gives the response unread, as the SDK's typed parameters and events cost more than all the rest."""
        sent: dict[str, Any] = {"content": body}
        if not self._settings.service.default_url:  # a cloud's client moves the model's name into the path
            sent = {"body": msgspec.json.decode(body)}
        elif path.startswith("/"):  # the SDK would join them at the cost of parsing both twice
            path = self._settings.shown_url + path
        response = await self._sdk.post(
            path, cast_to=httpx2.Response, options=self._options, stream=True, **sent
        )
        return cast(httpx2.Response, response)

    async def close(self) -> None:
        await self._sdk.close()


async def _pass_on(request: Any, call_next: Any) -> Any:
    return await call_next(request)


def _login(url: str) -> dict[str, str]:
    parts = urlsplit(url)
    if not (parts.username or parts.password):
        return {}
    login = unquote(f"{parts.username or ''}:{parts.password or ''}")
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
