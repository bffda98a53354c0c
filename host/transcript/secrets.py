"""The keys and tokens that must stay out of whatever is stored, printed or told to a model."""

import os
from collections.abc import Mapping
from urllib.parse import parse_qsl, unquote, urlsplit

_KEY_VARIABLES = (
    "OPENAI_API_KEY",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "OLLAMA_API_KEY",
    "AZURE_OPENAI_API_KEY",
    "AZURE_OPENAI_AD_TOKEN",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
_SHORTEST_KEY = 16  # shorter values are placeholders for local servers, and would match ordinary text
_SHORTEST_SENT = 8  # an error is short, so there a false match does little harm


class Secrets:
    """Knows the keys in the providers' environment variables, and any that are given."""

    def __init__(self, *given: str | None, shortest: int = _SHORTEST_KEY) -> None:
        self._keys: tuple[bytes, ...] = ()
        for name in _KEY_VARIABLES:
            self.add(os.environ.get(name))
        for key in given:
            self.add(key, shortest)

    def add(self, key: str | None, shortest: int = _SHORTEST_KEY) -> None:
        if key and len(key := key.strip()) >= shortest:
            # The longest first, since one key may hold another.
            self._keys = tuple(sorted({*self._keys, key.encode(errors="replace")}, key=len, reverse=True))

    def remove(self, data: bytes) -> bytes:
        for key in self._keys:
            data = data.replace(key, b"[key removed]")
        return data

    def clean(self, text: str) -> str:
        """Removes the keys from a text, and any lone surrogate, which can be neither stored nor sent."""
        return self.remove(text.encode(errors="replace")).decode()

    def unfinished(self, data: bytes) -> int:
        """Counts the bytes at the end that could be the start of a key. A stream holds them back."""
        longest = 0
        for key in self._keys:
            start = data.find(key[0], max(len(data) - len(key) + 1, 0))
            while start >= 0 and not key.startswith(data[start:]):
                start = data.find(key[0], start + 1)
            if start >= 0:
                longest = max(longest, len(data) - start)
        return longest


def without_sent(text: str, url: str, headers: Mapping[str, str], *more: str) -> str:
    """Cleans a server's error, which may repeat what it was sent, as in "the key abc is not valid"."""
    parts = urlsplit(url)
    sent = [unquote(parts.username or ""), unquote(parts.password or "")]
    sent += [value for name, value in parse_qsl(parts.query) if name != "api-version"]
    sent += [part for value in headers.values() for part in (value, *value.split())]
    return Secrets(*sent, *more, shortest=_SHORTEST_SENT).clean(text)
