"""What the OpenAI and Anthropic backends have in common."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from retinue.backends.base import BackendError
from retinue.backends.endpoint import Endpoint
from retinue.backends.model_text import well_formed
from retinue.backends.prices import Price
from retinue.backends.settings import ConfigurationError, Service, resolve
from retinue.protocol import Reply, Request, Spent

_NOT_OPTIONS = ("model", "messages", "system", "tools", "stream")


class Reader(ABC):
    """Gathers the events of one stream into a reply."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self.finished = False
        self.stop_reason: str | None = None
        self._on_text = on_text
        self._half_character = ""

    @abstractmethod
    def read(self, event: Any) -> None: ...

    @abstractmethod
    def spent(self) -> Spent | None: ...

    @abstractmethod
    def reply(self, provider: str) -> Reply: ...

    def _say(self, piece: str) -> None:
        piece, self._half_character = self._half_character + piece, ""
        if "\ud800" <= piece[-1:] <= "\udbff":
            piece, self._half_character = piece[:-1], piece[-1]
        self._on_text(well_formed(piece))


class RemoteBackend(ABC):
    _service: ClassVar[Service]
    _path: ClassVar[str]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_output_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if max_output_tokens is not None and max_output_tokens < 1:
            raise ConfigurationError(f"set max_output_tokens to 1 or more, not {max_output_tokens}")
        for header, value in (headers or {}).items():
            if not ((header + value).isascii() and (header + value).isprintable()):
                raise ConfigurationError(f"set the header {header!r} to one line of ASCII")
        self._max_output_tokens = max_output_tokens
        self._options = _checked(options or {})
        self._endpoint = Endpoint(resolve(self._service, base_url, api_key), headers or {})
        # One server cannot verify what another signed, even when they speak the same protocol.
        self._provider = f"{self._service.prefix}@{self._endpoint.settings.host}"
        self._prices: dict[str, Price] = {}
        self._choose(model)

    @property
    def name(self) -> str:
        return f"{self._service.prefix}:{self._model}"

    @property
    def model(self) -> str:
        return self._model

    @property
    def priced(self) -> bool:
        """Whether the price list has this model. A provider may report cost even when it has not."""
        return self._price.known

    @property
    def _key(self) -> str | None:
        """For transcripts, which keep it out."""
        return self._endpoint.settings.key

    def with_model(self, name: str) -> Self:
        """Another model, with the same endpoint, options and connections."""
        sibling = copy.copy(self)
        sibling._choose(name)
        return sibling

    async def aclose(self) -> None:
        """Closes this event loop's connections, which siblings share. A later request opens new ones."""
        await self._endpoint.aclose()

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        await self._price.load()
        body = {key: value for key, value in self._body(request).items() if value is not None}
        reader = self._reader(body, on_text)
        try:
            await self._endpoint.stream(self._path, body, reader.read, lambda: on_text(""))
            if reader.stop_reason in ("refusal", "content_filter"):
                raise self._endpoint.error(f"declined to answer ({reader.stop_reason})")
            if not reader.finished:
                reason = reader.stop_reason or "no finish signal"
                raise self._endpoint.error(f"ended its stream without a whole answer ({reason})", "transient")
        except BackendError as error:
            error.spent = self._with_cost(reader.spent())
            raise
        return replace(reader.reply(self._provider), spent=self._with_cost(reader.spent()))

    def __repr__(self) -> str:
        return f"<{self.name} at {self._endpoint.settings.shown_url}>"

    @abstractmethod
    def _body(self, request: Request) -> dict[str, Any]:
        """A field whose value is `None` is not sent."""

    @abstractmethod
    def _reader(self, body: dict[str, Any], on_text: Callable[[str], None]) -> Reader: ...

    def _choose(self, model: str) -> None:
        self._model = model = model.strip()
        if not model:
            raise ConfigurationError(f"the model has no name: set it, as in {self._service.prefix}:NAME")
        self._price = self._prices.setdefault(model, Price(self._endpoint.settings, model))

    def _with_cost(self, spent: Spent | None) -> Spent | None:
        if spent is None or spent == Spent():
            return None
        return spent if spent.cost is not None else replace(spent, cost=self._price.cost(spent))


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    if taken := [name for name in _NOT_OPTIONS if name in options]:
        raise ConfigurationError(f"remove {', '.join(taken)} from options: the backend fills that in")
    try:
        return dict(json.loads(json.dumps(dict(options), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"set options to JSON values: {error}") from None
