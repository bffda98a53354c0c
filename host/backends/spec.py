"""A backend from the text that names it on a command line."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from retinue.backends.anthropic import Anthropic, Bedrock, Vertex
from retinue.backends.local.backend import Local
from retinue.backends.ollama import Ollama
from retinue.backends.openai.backend import Azure, OpenAI
from retinue.backends.pydantic_ai.backend import PydanticAI
from retinue.backends.settings import ConfigurationError, Key
from retinue.protocol.text import excerpt


def _local(model: str, *, base_url: str | None, api_key: Key | None, **settings: Any) -> Local:
    if base_url or api_key:
        raise ConfigurationError("a local: model has no endpoint: remove the base URL and the key")
    return Local(model, **settings)


_BACKENDS: dict[str, Callable[..., OpenAI | Anthropic | Ollama | Local | PydanticAI]] = {
    "openai": OpenAI,
    "openai-responses": partial(OpenAI, api="responses"),
    "openai-chat": partial(OpenAI, api="chat"),
    "anthropic": Anthropic,
    "azure": Azure,
    "bedrock": Bedrock,
    "vertex": Vertex,
    "ollama": Ollama,
    "local": _local,
    "pydantic-ai": PydanticAI,
}


def from_spec(
    spec: str,
    *,
    base_url: str | None = None,
    api_key: Key | None = None,
    options: Mapping[str, Any] | None = None,
    price: Sequence[float] | None = None,
) -> OpenAI | Anthropic | Ollama | Local | PydanticAI:
    """Make the backend of a spec such as `openai:NAME`, or raise `ConfigurationError`.

    `api_key` may be a function, sync or async, which is called for each request. `options` are further
    fields of each request. `price` is US dollars for a million tokens of input and of output, and
    optionally of cache reads and cache writes.
    """
    prefix, _, model = spec.partition(":")
    backend = _BACKENDS.get(prefix.strip().lower())
    if backend is None or not model.strip():
        known = ", ".join(f"{each}:NAME" for each in _BACKENDS)
        raise ConfigurationError(f"{excerpt(spec, 80)!r} names no model: set it to one of {known}")
    return backend(model, base_url=base_url, api_key=api_key, options=options, price=price)
