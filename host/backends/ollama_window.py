"""Ollama's window, which its OpenAI and Anthropic routes enforce by silently dropping old messages."""

import asyncio
import re
from typing import Any
from urllib.parse import urlsplit

from retinue.backends.base import BackendError, Refused
from retinue.backends.request.encoding import encode
from retinue.backends.settings import OLLAMA, OLLAMA_PORT, BackendSettings, ConfigurationError, variable
from retinue.backends.transport.endpoint import CONNECT_SECONDS, Endpoint
from retinue.protocol import Request
from retinue.protocol.text import json_object

DEFAULT_WINDOW = 16_384
_LONGEST_USUAL_TOKEN = 4  # characters
_FINGERPRINT = "fp_ollama"
# Its ids on the Responses and Anthropic routes. Some other servers make theirs in the same way.
_LIKE_ITS_IDS = re.compile(r"resp_\d{3,6}|msg_[0-9a-f]{24}")
_UNKNOWN_WINDOW = (
    "is Ollama, which on this route silently drops messages that do not fit. Use ollama:NAME, or set "
    "OLLAMA_CONTEXT_LENGTH or the option num_ctx to the server's window"
)


def chosen_window(option: object) -> int | None:
    source, given = ("num_ctx", option) if option is not None else ("OLLAMA_CONTEXT_LENGTH", None)
    if given is None and not (given := variable(source)):
        return None
    if not re.fullmatch(r"[1-9]\d{0,8}", str(given)):
        raise ConfigurationError(f"set {source} to a number of tokens, such as {DEFAULT_WINDOW}")
    return int(str(given))


def native_url(settings: BackendSettings, route: str) -> str:
    return f"{settings.shown_url.removesuffix('/v1')}/api/{route}"


async def describe(endpoint: Endpoint, settings: BackendSettings, model: str) -> dict[str, Any] | None:
    """Gives what Ollama knows of a model, or None if the answer is another server's."""
    answer = await endpoint.fetch(native_url(settings, "show"), encode({"model": model}))
    shown = json_object(answer.decode(errors="replace")) or {}
    return shown if shown.keys() & {"model_info", "details", "template"} else None


class OllamaGuard:
    """Keeps one model's requests within Ollama's window, if another provider's protocol leads to Ollama.

    Ollama is known by its port before the first request, or else by its first reply.
    """

    def __init__(self, endpoint: Endpoint, settings: BackendSettings, model: str, num_ctx: object) -> None:
        self._endpoint, self._settings, self._model, self._num_ctx = endpoint, settings, model, num_ctx
        self._is_ollama = self._is_other = False
        self.window: int | None = None
        if settings.service is not OLLAMA and urlsplit(settings.url).port == OLLAMA_PORT:
            self._recognise()

    def check(self, request: Request) -> None:
        if not self._is_ollama:
            return
        if self.window is None:
            raise BackendError(_UNKNOWN_WINDOW)
        if sum(len(each.content) for each in request.messages) > self.window * _LONGEST_USUAL_TOKEN:
            raise BackendError("drops messages that do not fit", kind="overflow", window=self.window)

    async def check_reply(self, request: Request, signature: str) -> None:
        """Raises if the reply shows that the server is Ollama, and it may not have read the whole request."""
        if signature == _FINGERPRINT or (_LIKE_ITS_IDS.fullmatch(signature) and await self._confirm()):
            self._recognise()
            self.check(request)

    def _recognise(self) -> None:
        if not self._is_ollama:
            self.window, self._is_ollama = chosen_window(self._num_ctx), True

    async def _confirm(self) -> bool:
        if self._is_ollama or self._is_other or self._settings.official:
            return self._is_ollama
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                self._is_other = await describe(self._endpoint, self._settings, self._model) is None
        except TimeoutError:
            self._is_other = True
        except BackendError as error:
            if error.down or not isinstance(error, Refused):  # it is asked again after the next reply
                return False
            self._is_other = True
        return not self._is_other
