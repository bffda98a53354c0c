"""What the OpenAI and Anthropic backends have in common."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from msgspec.structs import replace

from retinue.backends.base import BackendError
from retinue.backends.prices import Price, Rates
from retinue.backends.reply.finish import meaning
from retinue.backends.reply.reader import Reader
from retinue.backends.request.declarations import Declarations
from retinue.backends.request.encoding import Json, encode
from retinue.backends.request.omissions import Omissions
from retinue.backends.settings import ConfigurationError, Key, Service, resolve
from retinue.backends.transport.endpoint import Endpoint
from retinue.backends.transport.slots import default_connections
from retinue.protocol import Reply, Request

_NOT_OPTIONS = ("model", "messages", "input", "system", "tools", "stream")


class Exchange(NamedTuple):
    """One request, and what reads its answer. A field that is `None` is left out."""

    path: str
    fields: Json
    reader: Reader[Any]


class RemoteBackend(ABC):
    _service: ClassVar[Service]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: Key | None = None,
        max_output_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        price: Sequence[float] | None = None,
        max_connections: int | None = None,
    ) -> None:
        if max_connections is not None and max_connections < 1:
            raise ConfigurationError(f"set max_connections to 1 or more, not {max_connections}")
        if max_output_tokens is not None and max_output_tokens < 1:
            raise ConfigurationError(f"set max_output_tokens to 1 or more, not {max_output_tokens}")
        for header, value in (headers or {}).items():
            if not ((header + value).isascii() and (header + value).isprintable()):
                raise ConfigurationError(f"set the header {header!r} to one line of ASCII")
        self._max_output_tokens = max_output_tokens
        self._options = _checked(options or {})
        settings = resolve(self._service, base_url, api_key)
        self._max_connections = max_connections or default_connections()
        self._endpoint = Endpoint(settings, headers or {}, self._max_connections)
        self._declarations = Declarations(settings.shown_url, strict=settings.official)
        # One server cannot verify what another signed, even when they speak the same protocol.
        self._provider = f"{self._service.prefix}@{settings.host}"
        self._prices: dict[str, Price] = {}
        self._omissions: dict[str, Omissions] = {}
        self._choose(model, price)

    @property
    def name(self) -> str:
        return f"{self._service.prefix}:{self._model}"

    @property
    def model(self) -> str:
        return self._model

    @property
    def priced(self) -> bool:
        """Whether this model has a given or listed price. A provider may report cost even without."""
        return self._price.known

    @property
    def context_window(self) -> int | None:
        """In tokens, if the price list has it. That is read at the first request."""
        return self._price.context_window

    @property
    def local(self) -> bool:
        """Whether the server is on this machine, where it may be slow and serve one request at a time."""
        return self._endpoint.settings.loopback

    @property
    def native_calls(self) -> bool:
        """Whether a tool call always comes as one, and never as text."""
        return self._endpoint.settings.official

    @property
    def secret(self) -> str | None:
        """The key, for transcripts to keep out."""
        return self._endpoint.settings.key

    @property
    def max_connections(self) -> int:
        return self._max_connections

    def with_model(self, name: str, *, price: Sequence[float] | None = None) -> Self:
        """Another model, with the same endpoint, options and connections."""
        sibling: Self = copy.copy(self)
        sibling._choose(name, price)
        return sibling

    def with_effort(self, level: str) -> Self | None:
        """The same model reasoning at that level, from `low` to `max`. None if it has no such option."""
        if (options := self._effort_options(level)) is None:
            return None
        if level not in self._by_effort:  # so that all agents at one level share a throttle
            sibling: Self = copy.copy(self)
            sibling._options, sibling._by_effort = self._options | options, {}
            self._by_effort[level] = sibling
        return self._by_effort[level]

    @abstractmethod
    def _effort_options(self, level: str) -> dict[str, Any] | None: ...

    async def aclose(self) -> None:
        """Closes this event loop's connections, which siblings share. A later request opens new ones."""
        await self._endpoint.aclose()

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        await self._price.load()
        slots = await self._endpoint.take_slot(on_text)
        try:
            return await self._omissions[self._model].send(request, lambda each: self._send(each, on_text))
        finally:
            slots.give_back()

    async def _send(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        path, fields, reader = self._exchange(request)
        body = encode({name: value for name, value in fields.items() if value is not None})
        try:
            await self._endpoint.stream(path, body, reader, on_text)
            return replace(self._finished_reply(reader), spent=self._price.with_cost(reader.spent()))
        except BackendError as error:
            error.spent = self._price.with_cost(reader.spent())
            raise

    def __repr__(self) -> str:
        return f"<{self.name} at {self._endpoint.settings.shown_url}>"

    @abstractmethod
    def _exchange(self, request: Request) -> Exchange: ...

    def _finished_reply(self, reader: Reader[Any]) -> Reply:
        reason = reader.stop_reason
        finish = "transient" if reason is None else meaning(reason)
        if reader.refusal:
            raise self._endpoint.error(f"declined to answer: {reader.refusal}")
        if finish == "declined":
            raise self._endpoint.error(f"declined to answer ({reason})")
        if finish == "overflow":
            raise self._endpoint.error(f"filled the model's context window ({reason})", "overflow")
        if finish != "transient":
            reply = reader.reply(self._provider, capped=finish == "truncated")
            if finish != "unknown" or reply.text.strip() or reply.tool_calls:
                return reply
        what = f"ended its stream without a whole answer ({reason or 'no finish signal'})"
        raise self._endpoint.error(what, "transient", down=False if reason else None)

    def _choose(self, model: str, price: Sequence[float] | None) -> None:
        self._model = model = model.strip()
        if not model:
            raise ConfigurationError(f"the model has no name: set it, as in {self._service.prefix}:NAME")
        self._price = self._prices.setdefault(model, Price(model, self._endpoint.settings.price_lists))
        self._omissions.setdefault(model, Omissions())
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
