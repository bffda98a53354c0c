"""The API keys that must stay out of whatever is stored or printed."""

import os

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


class Secrets:
    """The keys in the providers' environment variables, and any that are given."""

    def __init__(self, *extra_keys: str | None) -> None:
        self._keys: tuple[bytes, ...] = ()
        for key in (*map(os.environ.get, _KEY_VARIABLES), *extra_keys):
            self.add(key)

    def add(self, key: str | None) -> None:
        if key and len(key := key.strip()) >= _SHORTEST_KEY:
            # The longest first, since one key may hold another.
            self._keys = tuple(sorted({*self._keys, key.encode(errors="replace")}, key=len, reverse=True))

    def remove(self, data: bytes) -> bytes:
        for key in self._keys:
            data = data.replace(key, b"[key removed]")
        return data

    def unfinished(self, data: bytes) -> int:
        """How many bytes at the end could be the start of a key. A stream holds them back."""
        longest = 0
        for key in self._keys:
            start = data.find(key[0], max(len(data) - len(key) + 1, 0))
            while start >= 0 and not key.startswith(data[start:]):
                start = data.find(key[0], start + 1)
            if start >= 0:
                longest = max(longest, len(data) - start)
        return longest
