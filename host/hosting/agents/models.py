"""The backends of a host: its own, and those that its agents' files ask for."""

from collections.abc import Mapping, Sequence
from typing import Any

from retinue.backends import Anthropic, Backend, from_spec
from retinue.backends.prices import Rates
from retinue.catalog.models import ALIASES, choose_model

Model = str | Backend


class Models:
    def __init__(
        self,
        model: Model | Sequence[Model],
        base_url: str | None,
        agent_models: Mapping[str, str] | None,
        options: Mapping[str, Any] | None,
        prices: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        self._prices = dict(prices or {})
        for price in self._prices.values():
            Rates.given(price)  # refuses a bad one now
        self._opened: list[Backend] = []
        self._by_spec: dict[str, Backend] = {}  # so that all agents on one model share its throttle
        self._agent_models, self._options = dict(agent_models or {}), options
        self.aliases = tuple(dict.fromkeys((*ALIASES, *self._agent_models)))
        self._choices = {
            anthropic: tuple(alias for alias in self.aliases if self._spec_of(alias, anthropic))
            for anthropic in (True, False)
        }
        self.own = tuple(
            self._open(each, base_url) if isinstance(each, str) else each for each in listed(model)
        )

    def given(self, model: Model | Sequence[Model]) -> Sequence[Backend]:
        """Gives the backends of a conversation, or of an agent in code, that has a model of its own."""
        return tuple(self._of_spec(each) if isinstance(each, str) else each for each in listed(model))

    def choices(self, callers: Sequence[Backend]) -> tuple[str, ...]:
        """Lists the aliases that would give a child another model than its caller's."""
        return self._choices[is_anthropics_own(callers[0])]

    def named(self, name: str, callers: Sequence[Backend]) -> Sequence[Backend]:
        """Gives the backends for the `model` of a file or a call, or the caller's if that cannot be had."""
        spec = self._spec_of(name, is_anthropics_own(callers[0]))
        return (self._of_spec(spec), *callers[1:]) if spec else callers

    def _spec_of(self, name: str, anthropic: bool) -> str | None:
        return choose_model(name, anthropic=anthropic, agent_models=self._agent_models).model

    def _of_spec(self, spec: str) -> Backend:
        if spec not in self._by_spec:
            self._by_spec[spec] = self._find(spec)
        return self._by_spec[spec]

    async def aclose(self) -> None:
        """Closes the backends that it opened. The application must close those that it made itself."""
        for backend in self._opened:
            await backend.aclose()  # type: ignore[attr-defined]

    def _find(self, spec: str) -> Backend:
        """Makes the backend of a spec, on the host's own endpoint and key if that has the same provider."""
        prefix, _, name = spec.partition(":")
        provider, changes = prefix.strip().lower(), dict[str, Any]()
        if provider in ("openai-chat", "openai-responses"):
            provider, changes["api"] = provider.split("-")
        if spec in self._prices:
            changes["price"] = self._prices[spec]
        for backend in sorted(self.own, key=lambda each: -_likeness(each.name.partition(":")[2], name)):
            if backend.name.startswith((f"{provider}:", f"{provider}-")) and hasattr(backend, "with_model"):
                sibling: Backend = backend.with_model(name, **changes)
                return backend if sibling.name == backend.name else sibling
        return self._open(spec, None)

    def _open(self, spec: str, base_url: str | None) -> Backend:
        self._opened.append(
            from_spec(spec, base_url=base_url, options=self._options, price=self._prices.get(spec))
        )
        return self._opened[-1]


def _likeness(model: str, other: str) -> int:
    """Ranks the same model first, and then one that begins alike, as those of a Pydantic AI provider do."""
    return (model == other.strip()) + (model.partition(":")[0] == other.strip().partition(":")[0])


def listed(model: Model | Sequence[Model]) -> Sequence[Model]:
    given: Sequence[Model] = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    if not given or not all(isinstance(each, str) or hasattr(each, "complete") for each in given):
        raise ValueError("model must be a spec such as 'openai:NAME', a backend, or a list of those")
    return given


def is_anthropics_own(backend: Backend) -> bool:
    return isinstance(backend, Anthropic) and backend.first_party
