"""A backend from the text that names it on a command line."""

from retinue.backends.anthropic import Anthropic
from retinue.backends.openai import Ollama, OpenAI
from retinue.backends.settings import ConfigurationError
from retinue.protocol.text import excerpt

_BACKENDS: dict[str, type[OpenAI] | type[Anthropic]] = {
    "openai": OpenAI,
    "anthropic": Anthropic,
    "ollama": Ollama,
}


def from_spec(spec: str, *, base_url: str | None = None) -> OpenAI | Anthropic:
    """`openai:NAME`, `anthropic:NAME` or `ollama:NAME`. Raises `ConfigurationError`."""
    prefix, _, model = spec.partition(":")
    backend = _BACKENDS.get(prefix.strip().lower())
    if backend is None or not model.strip():
        raise ConfigurationError(
            f"{excerpt(spec, 80)!r} names no model: set it to openai:NAME, anthropic:NAME or ollama:NAME"
        )
    return backend(model, base_url=base_url)
