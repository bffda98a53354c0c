"""Keeps the tokens in a server's configuration out of what is said about its failures."""

import itertools
import logging
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from retinue.mcp_client.config import ServerConfig
from retinue.processes.environment import looks_secret
from retinue.protocol.text import describe

_ADDRESS = re.compile(r"(\b[a-z][a-z\d+]{1,15}://)(?:[^/\s]*@)?([^/?#\s'\"]*)[^\s'\"]*")
_SHORTEST_TOKEN = 8
_SHORTEST_IN_PATH = 16  # shorter parts of a path are words


def without_addresses(text: str) -> str:
    """Leaves only the host of each address, since any other part may be a token."""
    return _ADDRESS.sub(r"\1\2", text)


def without_tokens(text: str, config: ServerConfig) -> str:
    """A server may repeat what it was sent, as in "the key abc is not valid"."""
    url, words = urlsplit(config.url), list(map(str, config.args))
    named = [*config.env.items(), *itertools.pairwise(["", *words]), *(w.partition("=")[::2] for w in words)]
    tokens = [str(value) for name, value in named if looks_secret(name, str(value))]
    tokens += [unquote(url.username or ""), unquote(url.password or ""), *dict(parse_qsl(url.query)).values()]
    tokens += [part for part in url.path.split("/") if len(part) >= _SHORTEST_IN_PATH]
    tokens += [part for value in config.headers.values() for part in value.split()]
    for token in sorted(tokens, key=len, reverse=True):
        if len(token) >= _SHORTEST_TOKEN:
            text = text.replace(token, "[secret removed]")
    return text


def _clean(record: logging.LogRecord) -> bool:
    """The SDK logs tracebacks that hold whole addresses, and Python prints those on stderr by default."""
    cause = f": {describe(record.exc_info[1])}" if record.exc_info and record.exc_info[1] else ""
    record.msg, record.args, record.exc_info = without_addresses(record.getMessage() + cause), (), None
    return True


for _transport in ("sse", "streamable_http"):
    logging.getLogger(f"mcp.client.{_transport}").addFilter(_clean)
