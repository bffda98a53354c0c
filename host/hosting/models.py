"""The backends of a host: its own, and those that its agents' files ask for."""

from collections.abc import Mapping, Sequence

from retinue.backends import Anthropic, Backend, from_spec
from retinue.catalog import Agent, Catalog

Model = str | Backend


class Models:
    def __init__(
        self, model: Model | Sequence[Model], base_url: str | None, agent_models: Mapping[str, str] | None
    ) -> None:
        given: Sequence[Model] = (
            model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
        )
        if not given or not all(isinstance(each, str) or hasattr(each, "complete") for each in given):
            raise ValueError("model must be a spec such as 'openai:NAME', a backend, or a list of those")
        self._opened: list[Backend] = []
        self._by_spec: dict[str, Backend] = {}  # so that all agents on one model share its throttle
        self._agent_models = dict(agent_models or {})
        self.own = tuple(self._open(each, base_url) if isinstance(each, str) else each for each in given)

    def for_agent(
        self, catalog: Catalog, agent: Agent, override: str | None, callers: Sequence[Backend]
    ) -> Sequence[Backend]:
        anthropic = isinstance(callers[0], Anthropic) and callers[0].first_party
        choice = catalog.resolve_model(
            agent, override=override, anthropic=anthropic, agent_models=self._agent_models
        )
        if choice.model is None:
            return callers
        if choice.model not in self._by_spec:
            self._by_spec[choice.model] = self._find(choice.model)
        return (self._by_spec[choice.model], *callers[1:])

    async def aclose(self) -> None:
        """Backends that the application made are the application's to close."""
        for backend in self._opened:
            await backend.aclose()  # type: ignore[attr-defined]

    def _find(self, spec: str) -> Backend:
        """On the host's own endpoint and key, if it has a backend of that provider."""
        provider, _, name = spec.partition(":")
        for backend in self.own:
            if backend.name.startswith(f"{provider}:") and hasattr(backend, "with_model"):
                sibling: Backend = backend.with_model(name)
                return backend if sibling.name == backend.name else sibling
        return self._open(spec, None)

    def _open(self, spec: str, base_url: str | None) -> Backend:
        self._opened.append(from_spec(spec, base_url=base_url))
        return self._opened[-1]
