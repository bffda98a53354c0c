"""Where a provider is, and the key that it takes."""

import importlib.util
import ipaddress
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal
from urllib.parse import urlsplit

Key = str | Callable[[], str | Awaitable[str]]


class ConfigurationError(ValueError):
    """A backend cannot be made. The message is one line that says what to set."""


@dataclass(frozen=True, kw_only=True)
class Service:
    """A kind of provider. With no `default_url`, the SDK finds its cloud's address and credentials."""

    prefix: str
    sdk: Literal["openai", "anthropic"]
    default_url: str
    url_variable: str
    key_variables: tuple[str, ...]
    hosted: bool = True
    """The default endpoint takes a key and charges for requests."""
    price_list: str | None = None
    """A cloud's name in genai-prices. Any other service is priced by its address."""
    required_variables: tuple[str, ...] = ()
    required_module: str | None = None
    unreachable_advice: str = "check the network or start the server"


OPENAI = Service(
    prefix="openai",
    sdk="openai",
    default_url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_variables=("OPENAI_API_KEY",),
)
ANTHROPIC = Service(
    prefix="anthropic",
    sdk="anthropic",
    default_url="https://api.anthropic.com",
    url_variable="ANTHROPIC_BASE_URL",
    key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
)
AZURE = Service(
    prefix="azure",
    sdk="openai",
    default_url="https://RESOURCE.openai.azure.com",
    url_variable="AZURE_OPENAI_ENDPOINT",
    key_variables=("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY"),
    price_list="azure",
)
BEDROCK = Service(
    prefix="bedrock",
    sdk="anthropic",
    default_url="",
    url_variable="ANTHROPIC_BEDROCK_BASE_URL",
    key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
    price_list="aws",
    required_module="boto3",
)
VERTEX = Service(
    prefix="vertex",
    sdk="anthropic",
    default_url="",
    url_variable="ANTHROPIC_VERTEX_BASE_URL",
    key_variables=(),
    price_list="google",
    required_variables=("CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID"),
    required_module="google.auth",
)
OLLAMA_PORT = 11434
OLLAMA = Service(
    prefix="ollama",
    sdk="openai",
    default_url=f"http://127.0.0.1:{OLLAMA_PORT}/v1",
    url_variable="OLLAMA_HOST",
    key_variables=("OLLAMA_API_KEY",),
    hosted=False,
    unreachable_advice="start `ollama serve`",
)


@dataclass(frozen=True, kw_only=True)
class BackendSettings:
    """One backend's address and key.

    `url_source` is what a person changes to get another URL. `route` is the end of the URL as it was given,
    if that named one of OpenAI's protocols.
    """

    service: Service
    url: str = field(repr=False)
    key: str | None = field(repr=False)
    key_function: Callable[[], str | Awaitable[str]] | None = field(repr=False)
    key_variable: str
    url_source: str
    route: str

    @cached_property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @cached_property
    def shown_url(self) -> str:
        """Gives the URL without the parts that may hold a secret."""
        parts = urlsplit(self.url)
        shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        return shown if self.url else self.service.prefix

    @cached_property
    def first_party(self) -> bool:
        """Whether this is the provider's own API, in any of its regions."""
        own = urlsplit(self.service.default_url).hostname
        return self.service in (OPENAI, ANTHROPIC) and f".{self.host}".endswith(f".{own}")

    @cached_property
    def official(self) -> bool:
        """Whether this is the provider's own API, or a cloud's copy of it."""
        return self.first_party or self.service.price_list is not None

    @cached_property
    def loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return f".{self.host}".endswith(".localhost")
        return address.is_loopback or address.is_unspecified

    @property
    def price_lists(self) -> list[dict[str, str]]:
        """Says where genai-prices is to look. An address that it lacks may be a gateway to the provider."""
        if self.service.price_list:
            return [{"provider_id": self.service.price_list}]
        urls = (self.shown_url, self.service.default_url) if self.service.hosted else ()
        return [{"provider_api_url": url} for url in urls]


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def resolve(service: Service, base_url: str | None, api_key: Key | None) -> BackendSettings:
    """Works out the settings. Arguments come before the environment, and a blank value counts as none."""
    _check_cloud(service)
    url_source = "the base URL" if base_url else service.url_variable
    url = (base_url or variable(service.url_variable) or service.default_url).strip()
    if service is OLLAMA:
        url = _ollama_url(url)
    if (url and not _is_http_url(url)) or url == AZURE.default_url:
        example = service.default_url or "https://gateway.example"
        raise ConfigurationError(f"set {url_source} to an http or https URL, such as {example}")
    base, mark, query = url.partition("?")
    # Azure's portal shows the whole address of a request.
    route = next(
        (each for each in ("/chat/completions", "/responses") if base.rstrip("/").endswith(each)), ""
    )
    base = base.rstrip("/").removesuffix(route)
    if service is AZURE and not urlsplit(base).path:
        base += "/openai" if "api-version=20" in query else "/openai/v1"
    key_variable = next((name for name in service.key_variables if name.endswith("KEY")), "api_key")
    if callable(api_key):
        key_variable = "api_key"
    elif api_key is None:
        key_variable = next((name for name in service.key_variables if variable(name)), key_variable)
        api_key = variable(key_variable) if key_variable in service.key_variables else ""
    settings = BackendSettings(
        service=service,
        url=base + mark + query,
        key=None if callable(api_key) else checked_key(api_key, key_variable) or None,
        key_function=api_key if callable(api_key) else None,
        key_variable=key_variable,
        url_source=url_source,
        route=route,
    )
    if (settings.first_party or service is AZURE) and not (settings.key or settings.key_function):
        other = (
            "pass api_key" if service is AZURE else f"set {service.url_variable} to a server that needs none"
        )
        raise ConfigurationError(f"no API key for {service.prefix}: set {key_variable}, or {other}")
    return settings


def checked_key(key: object, source: str) -> str:
    if not (isinstance(key, str) and key.isascii() and key.strip().isprintable()):
        raise ConfigurationError(f"the API key has characters that no key has: set {source} again")
    return key.strip()


def _check_cloud(service: Service) -> None:
    if missing := [name for name in service.required_variables if not variable(name)]:
        raise ConfigurationError(f"for {service.prefix}, set {' and '.join(missing)}")
    module = service.required_module
    if module and not all(map(importlib.util.find_spec, (module.partition(".")[0], module))):
        raise ConfigurationError(f"this model needs: pip install 'anthropic[{service.prefix}]'")


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return valid and url.isprintable() and " " not in url


def _ollama_url(address: str) -> str:
    """Reads `host`, `host:port`, `:port` or a URL without `/v1`, as Ollama's own tools do."""
    if "://" not in address:
        host, slash, path = address.partition("/")
        if host.startswith(":"):
            host = f"127.0.0.1{host}"
        port = "" if ":" in host.rpartition("]")[2] else f":{OLLAMA_PORT}"
        address = f"http://{host}{port}{slash}{path}"
    return address.rstrip("/").removesuffix("/v1") + "/v1"
