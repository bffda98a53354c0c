"""Where a provider is, and the key that it takes."""

import ipaddress
import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal
from urllib.parse import unquote, urlsplit

# Shorter keys are stand-ins such as "x", and hiding those would garble a message.
_SHORTEST_SECRET = 8


class ConfigurationError(ValueError):
    """A backend cannot be made. The message is one line that says what to set."""


@dataclass(frozen=True, kw_only=True)
class Service:
    prefix: str
    sdk: Literal["openai", "anthropic"]
    default_url: str
    url_variable: str
    key_variables: tuple[str, ...]
    hosted: bool = True
    """The default endpoint takes a key and charges for requests."""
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
OLLAMA = Service(
    prefix="ollama",
    sdk="openai",
    default_url="http://127.0.0.1:11434/v1",
    url_variable="OLLAMA_HOST",
    key_variables=("OLLAMA_API_KEY",),
    hosted=False,
    unreachable_advice="start `ollama serve`",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    service: Service
    url: str = field(repr=False)
    key: str | None = field(repr=False)
    key_variable: str
    url_source: str
    """What a person changes to get another URL."""

    @cached_property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def shown_url(self) -> str:
        """Without the parts that may hold a secret."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @cached_property
    def first_party(self) -> bool:
        """The provider's own API, in any of its regions."""
        return self.service.hosted and f".{self.host}".endswith(
            f".{urlsplit(self.service.default_url).hostname}"
        )

    @cached_property
    def loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return f".{self.host}".endswith(".localhost")
        return address.is_loopback or address.is_unspecified

    def redact(self, text: str, *more_secrets: str) -> str:
        for secret in (self.key or "", unquote(urlsplit(self.url).password or ""), *more_secrets):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def resolve(service: Service, base_url: str | None, api_key: str | None) -> Settings:
    """Arguments come before the environment. A blank value counts as none."""
    url_source = "the base URL" if base_url else service.url_variable
    url = (base_url or variable(service.url_variable) or service.default_url).strip()
    if service is OLLAMA:
        url = _ollama_url(url)
    if not _is_http_url(url):
        raise ConfigurationError(f"set {url_source} to an http or https URL, such as {service.default_url}")
    key_variable = service.key_variables[0]
    if api_key is None:
        key_variable = next((name for name in service.key_variables if variable(name)), key_variable)
        api_key = variable(key_variable)
    key = api_key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigurationError(f"the API key has characters that no key has: set {key_variable} again")
    settings = Settings(
        service=service,
        url=_without_route(url),
        key=key or None,
        key_variable=key_variable,
        url_source=url_source,
    )
    if settings.first_party and not key:
        raise ConfigurationError(
            f"no API key for {service.prefix}: set {key_variable}, "
            f"or set {service.url_variable} to a server that needs none"
        )
    return settings


def _without_route(url: str) -> str:
    """Azure's portal shows the whole address of a request."""
    base, mark, query = url.partition("?")
    return base.rstrip("/").removesuffix("/chat/completions").removesuffix("/responses") + mark + query


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return valid and url.isprintable() and " " not in url


def _ollama_url(address: str) -> str:
    """Ollama's own tools take `host`, `host:port`, `:port` or a URL, all without `/v1`."""
    if "://" not in address:
        host, slash, path = address.partition("/")
        if host.startswith(":"):
            host = f"127.0.0.1{host}"
        port = "" if ":" in host.rpartition("]")[2] else ":11434"
        address = f"http://{host}{port}{slash}{path}"
    return address.rstrip("/").removesuffix("/v1") + "/v1"
