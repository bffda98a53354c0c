"""`pydantic-ai:PROVIDER:NAME`: any model that Pydantic AI reaches, one request at a time."""

import asyncio
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from retinue.backends.loading import load_aside, of_this_loop
from retinue.backends.prices import Price, Rates
from retinue.backends.request.omissions import Omissions
from retinue.backends.served import ServedBackend
from retinue.backends.settings import ConfigurationError, Key
from retinue.protocol import Reply, Request
from retinue.transcript.secrets import without_sent


class PydanticAI(ServedBackend):
    """A backend for a model of Pydantic AI.

    `options` are Pydantic AI's model settings. Its provider finds its own key, unless it is given one.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: Key | None = None,
        options: Mapping[str, Any] | None = None,
        price: Sequence[float] | None = None,
    ) -> None:
        self.model = model.strip()
        provider, _, name = self.model.partition(":")
        if not (provider and name):
            raise ConfigurationError("name the provider too, as in pydantic-ai:google:gemini-3.8-flash")
        if callable(api_key):
            raise ConfigurationError("set api_key to text: Pydantic AI's providers take no function")
        if not importlib.util.find_spec("pydantic_ai"):  # it will itself name what the provider needs
            raise ConfigurationError("this model needs: pip install pydantic-ai-slim")
        self.name = self._server_name = f"pydantic-ai:{self.model}"
        self.secret = api_key
        self._given = {key: value for key, value in (("base_url", base_url), ("api_key", api_key)) if value}
        self._options, self._omissions = dict(options or {}), Omissions()
        self._price = Price(name, [{"provider_id": provider.removeprefix("gateway/")}])
        self._price.given = None if price is None else Rates.given(price)
        # A provider's connections belong to the event loop that opened them.
        self._models: dict[asyncio.AbstractEventLoop, Any] = {}
        self._siblings: dict[object, PydanticAI] = {}

    def with_model(self, name: str, *, price: Sequence[float] | None = None) -> "PydanticAI":
        """Give a backend for another `PROVIDER:NAME`. The same provider keeps its endpoint and its key."""
        given = self._given if name.strip().partition(":")[0] == self.model.partition(":")[0] else {}
        sibling = PydanticAI(name, options=self._options, price=price, **given)
        return self._siblings.setdefault((sibling.name, *(price or ())), sibling)

    async def _send(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        if (model := self._models.get(asyncio.get_running_loop())) is None:
            made = await load_aside(self._new_model)
            if (model := of_this_loop(self._models, lambda: made)) is made:
                await model.open()
        reply: Reply = await model.ask(request, on_text)
        return reply

    def _without_secrets(self, text: str) -> str:
        return without_sent(text, "", {}, self.secret or "")

    async def aclose(self) -> None:
        if model := self._models.pop(asyncio.get_running_loop(), None):
            await model.close()
        for sibling in self._siblings.values():
            await sibling.aclose()

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def _new_model(self) -> Any:
        from retinue.backends.pydantic_ai.direct import DirectModel

        return DirectModel(self.name, self.model, self._given, self._options)
