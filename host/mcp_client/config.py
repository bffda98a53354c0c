"""Reading the `mcpServers` of a `.mcp.json`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from retinue.catalog.servers import VARIABLE, servers_in, with_variables

MAX_BYTES = 4 * 2**20
_HTTP = ("http", "streamable-http", "streamable_http", "streamablehttp")


class ServerConfig(msgspec.Struct, frozen=True):
    """A server with a `url` is reached over HTTP. Other programs' keys are ignored."""

    type: str = ""
    command: str = ""
    args: list[str | int | float] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    disabled: bool = False


def read_servers(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    with Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    servers = servers_in(document)
    if b"${CLAUDE_PLUGIN_ROOT" in data:  # the file is a plugin's, and stands at its top
        root = os.environ.get("CLAUDE_PLUGIN_ROOT") or str(Path(path).absolute().parent)
        return {name: with_variables(entry, {"CLAUDE_PLUGIN_ROOT": root}) for name, entry in servers.items()}
    return servers


def check_server(entry: Any) -> ServerConfig | None:
    """Gives the entry with its variables filled in, or None if it is disabled."""
    try:
        raw = msgspec.convert(entry, ServerConfig)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    if raw.disabled:
        return None
    kind = raw.type.lower() or ("http" if raw.url and not raw.command else "stdio")
    if kind == "stdio":
        if not (command := _expand(raw.command)):
            raise ValueError('it needs a "command", or a "url" for HTTP')
        return ServerConfig(
            command=command,
            args=[_expand(argument) for argument in raw.args],
            env={name: _expand(value) for name, value in raw.env.items()},
            cwd=_expand(raw.cwd),
        )
    if kind not in (*_HTTP, "sse"):
        raise ValueError(f'its type must be "stdio", "http" (streamable HTTP) or "sse", not {raw.type!r}')
    url = _expand(raw.url)
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise ValueError(f'its "url" must be an http:// or https:// address, not {raw.url!r}')
    headers = {name: _expand(value) for name, value in raw.headers.items()}
    return ServerConfig(type=kind, url=url, headers=headers)


def _expand(value: str | float) -> str:
    def fill(match: re.Match[str]) -> str:
        name, default = match.groups()
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise ValueError(f"the environment variable {name} is not set, and ${{{name}}} has no default")
        return os.environ[name]

    return VARIABLE.sub(fill, value) if isinstance(value, str) else json.dumps(value)
