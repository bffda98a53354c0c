"""What the OpenAI and Anthropic backends have in common."""

import copy
import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypedDict, Unpack

from msgspec.structs import replace

from retinue.backends.base import BackendError
from retinue.backends.ollama_window import OllamaGuard
from retinue.backends.prices import Price, Rates
from retinue.backends.reply.reader import Reader
from retinue.backends.request.declarations import Declarations
from retinue.backends.request.encoding import Json, encode
from retinue.backends.request.omissions import Omissions
from retinue.backends.served import ServedBackend
from retinue.backends.settings import ConfigurationError, Key, Service, resolve
from retinue.backends.transport.endpoint import Endpoint
from retinue.backends.transport.slots import default_connections
from retinue.protocol import Reply, Request

_NOT_OPTIONS = ("model", "messages", "input", "system", "tools", "stream")
# The levels of effort that differ from model to model, each with the one that all have.
COMMON_EFFORT = {"xhigh": "high", "max": "high"}


class Keywords(TypedDict, total=False):
    base_url: str | None
    api_key: Key | None
    max_output_tokens: int | None
    options: Mapping[str, Any] | None
    headers: Mapping[str, str] | None
    price: Sequence[float] | None
    max_connections: int | None


class Exchange(NamedTuple):
    """This is one request, and what reads its answer. A field that is `None` is left out."""

    path: str
    fields: Json
    reader: Reader[Any]


class RemoteBackend(ServedBackend):
    """A backend that asks a server through its provider's SDK.

    `secret` is its key, for transcripts to keep out. With `native_calls`, a call never comes as text. A
    `local` server is on this machine, where it may be slow and serve one request at a time.
    """

    _service: ClassVar[Service]

    def __init__(self, model: str, **given: Unpack[Keywords]) -> None:
        if unknown := sorted(given.keys() - Keywords.__optional_keys__):
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        self._max_output_tokens, connections = given.get("max_output_tokens"), given.get("max_connections")
        for name, count in ("max_connections", connections), ("max_output_tokens", self._max_output_tokens):
            if count is not None and count < 1:
                raise ConfigurationError(f"set {name} to 1 or more, not {count}")
        for header, value in (headers := given.get("headers") or {}).items():
            if not ((header + value).isascii() and (header + value).isprintable()):
                raise ConfigurationError(f"set the header {header!r} to one line of ASCII")
        self._options = _checked(given.get("options") or {})
        self._settings = settings = resolve(self._service, given.get("base_url"), given.get("api_key"))
        self.local, self.native_calls, self.secret = settings.loopback, settings.official, settings.key
        self.max_connections, self._server_name = connections or default_connections(), settings.shown_url
        self._endpoint = Endpoint(settings, headers, self.max_connections)
        self._declarations = Declarations(settings.shown_url, strict=settings.official)
        # One server cannot verify what another signed, even when they speak the same protocol.
        self._provider = f"{self._service.prefix}@{settings.host}"
        self._by_model: dict[str, tuple[Price, Omissions, OllamaGuard]] = {}
        self._choose(model, given.get("price"))

    @property
    def name(self) -> str:
        return f"{self._service.prefix}:{self.model}"

    @property
    def context_window(self) -> int | None:
        return self._ollama.window or super().context_window

    def with_model(self, name: str, *, price: Sequence[float] | None = None) -> Self:
        """Give a backend for another model, with the same endpoint, options and connections."""
        sibling: Self = copy.copy(self)
        sibling._choose(name, price)
        return sibling

    def with_effort(self, level: str) -> Self | None:
        """Give the same model at that effort, from `low` to `max`, or None if it has no such option."""
        if (options := self._effort_options(level)) is None:
            return None
        if level not in self._by_effort:  # so that all agents at one level share what its 429s teach
            sibling: Self = copy.copy(self)
            sibling._options, sibling._by_effort = self._options | options, {}
            self._by_effort[level] = sibling
        return self._by_effort[level]

    @abstractmethod
    def _effort_options(self, level: str) -> dict[str, Any] | None: ...

    async def aclose(self) -> None:
        """Closes this event loop's connections, which siblings share. A later request opens new ones."""
        await self._endpoint.aclose()

    async def _send(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        self._ollama.check(request)
        path, fields, reader = self._exchange(request)
        if not fields["tools"]:
            fields |= dict.fromkeys(("tools", "tool_choice", "parallel_tool_calls"))
        fields |= {"model": self.model, "stream": True}
        body = encode({name: value for name, value in fields.items() if value is not None})
        try:
            await self._endpoint.stream(path, body, reader, on_text)
            await self._ollama.check_reply(request, reader.signature)
            return replace(reader.reply(self._provider), spent=reader.spent)
        except BackendError as error:
            error.spent = reader.spent
            raise

    def _without_secrets(self, text: str) -> str:
        return self._endpoint.without_secrets(text)

    def __repr__(self) -> str:
        return f"<{self.name} at {self._server_name}>"

    @abstractmethod
    def _exchange(self, request: Request) -> Exchange: ...

    def _choose(self, model: str, price: Sequence[float] | None) -> None:
        self.model = model = model.strip()
        if not model:
            raise ConfigurationError(f"the model has no name: set it, as in {self._service.prefix}:NAME")
        guard = OllamaGuard(self._endpoint, self._settings, model, self._options.get("num_ctx"))
        new = Price(model, self._settings.price_lists), Omissions(), guard
        self._price, self._omissions, self._ollama = self._by_model.setdefault(model, new)
        self._by_effort: dict[str, Self] = {}
        if price is not None:
            self._price.given = Rates.given(price)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    if taken := [name for name in _NOT_OPTIONS if name in options]:
        raise ConfigurationError(f"remove {', '.join(taken)} from options: the backend fills that in")
    try:
        return dict(json.loads(json.dumps(dict(options), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"set options to JSON values: {error}") from None
