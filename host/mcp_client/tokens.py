"""Keeps the tokens in a server's configuration out of what is said about its failures."""

import itertools
import logging
import re
from urllib.parse import urlsplit

from retinue.mcp_client.config import ServerConfig
from retinue.processes.environment import looks_secret
from retinue.protocol.text import describe
from retinue.transcript.secrets import without_sent

_ADDRESS = re.compile(r"(\b[a-z][a-z\d+]{1,15}://)(?:[^/\s]*@)?([^/?#\s'\"]*)[^\s'\"]*")
_SHORTEST_IN_PATH = 16  # shorter parts of a path are words


def without_addresses(text: str) -> str:
    """Leaves only the host of each address, since any other part may be a token."""
    return _ADDRESS.sub(r"\1\2", text)


def without_tokens(text: str, config: ServerConfig) -> str:
    words = list(map(str, config.args))
    named = [*config.env.items(), *itertools.pairwise(["", *words]), *(w.partition("=")[::2] for w in words)]
    tokens = [str(value) for name, value in named if looks_secret(name, str(value))]
    tokens += [part for part in urlsplit(config.url).path.split("/") if len(part) >= _SHORTEST_IN_PATH]
    return without_sent(text, config.url, config.headers, *tokens)


def _clean(record: logging.LogRecord) -> bool:
    """Takes addresses out of the SDK's logged tracebacks, which Python prints on stderr by default."""
    cause = f": {describe(record.exc_info[1])}" if record.exc_info and record.exc_info[1] else ""
    record.msg, record.args, record.exc_info = without_addresses(record.getMessage() + cause), (), None
    return True


for _transport in ("sse", "streamable_http"):
    logging.getLogger(f"mcp.client.{_transport}").addFilter(_clean)
