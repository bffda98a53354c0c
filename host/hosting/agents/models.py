"""The backends of a host: its own, and those that its agents' files ask for."""

from collections.abc import Mapping, Sequence
from typing import Any

from retinue.backends import Anthropic, Backend, from_spec
from retinue.backends.prices import Rates
from retinue.catalog import Agent, Catalog
from retinue.catalog.models import choose_model
from retinue.hosting.agents.wording import MODELS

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
        self._choices: dict[bool, tuple[str, ...]] = {}
        self.aliases = tuple(dict.fromkeys((*MODELS, *self._agent_models)))
        self.own = tuple(
            self._open(each, base_url) if isinstance(each, str) else each for each in listed(model)
        )

    def given(self, model: Model | Sequence[Model]) -> Sequence[Backend]:
        """For a conversation or an agent in code that has a model of its own."""
        return tuple(self._of_spec(each) if isinstance(each, str) else each for each in listed(model))

    def choices(self, callers: Sequence[Backend]) -> tuple[str, ...]:
        """The aliases that would give a child another model than its caller's."""
        anthropic = is_anthropics_own(callers[0])
        if anthropic not in self._choices:
            chosen = (
                choose_model(alias, anthropic=anthropic, agent_models=self._agent_models)
                for alias in self.aliases
            )
            self._choices[anthropic] = tuple(choice.declared or "" for choice in chosen if choice.model)
        return self._choices[anthropic]

    def for_agent(
        self, catalog: Catalog, agent: Agent, override: str | None, callers: Sequence[Backend]
    ) -> Sequence[Backend]:
        anthropic = is_anthropics_own(callers[0])
        choice = catalog.resolve_model(
            agent, override=override, anthropic=anthropic, agent_models=self._agent_models
        )
        if choice.model is None:
            return callers
        return (self._of_spec(choice.model), *callers[1:])

    def _of_spec(self, spec: str) -> Backend:
        if spec not in self._by_spec:
            self._by_spec[spec] = self._find(spec)
        return self._by_spec[spec]

    async def aclose(self) -> None:
        """Backends that the application made are the application's to close."""
        for backend in self._opened:
            await backend.aclose()  # type: ignore[attr-defined]

    def _find(self, spec: str) -> Backend:
        """On the host's own endpoint and key, if it has a backend of that provider."""
        provider, _, name = spec.partition(":")
        for backend in self.own:
            if backend.name.startswith((f"{provider}:", f"{provider}-")) and hasattr(backend, "with_model"):
                priced = {"price": self._prices[spec]} if spec in self._prices else {}
                sibling: Backend = backend.with_model(name, **priced)
                return backend if sibling.name == backend.name else sibling
        return self._open(spec, None)

    def _open(self, spec: str, base_url: str | None) -> Backend:
        self._opened.append(
            from_spec(spec, base_url=base_url, options=self._options, price=self._prices.get(spec))
        )
        return self._opened[-1]


def with_effort(backend: Backend, level: str) -> Backend | None:
    """None if the backend or its model takes no level of reasoning effort."""
    return backend.with_effort(level) if hasattr(backend, "with_effort") else None


def listed(model: Model | Sequence[Model]) -> Sequence[Model]:
    given: Sequence[Model] = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    if not given or not all(isinstance(each, str) or hasattr(each, "complete") for each in given):
        raise ValueError("model must be a spec such as 'openai:NAME', a backend, or a list of those")
    return given


def is_anthropics_own(backend: Backend) -> bool:
    return isinstance(backend, Anthropic) and backend.first_party
