"""The MCP servers that a `.mcp.json`, a plugin or an agent's file defines."""

import re
from collections.abc import Mapping
from typing import Any

VARIABLE = re.compile(r"\$\{(\w+)(?::-([^${}]*))?\}")


def servers_in(document: object) -> dict[str, Any]:
    """Gives the entries, which stand under `mcpServers`, or by themselves as plugins often write them."""
    if isinstance(document, dict):
        if isinstance(servers := document.get("mcpServers"), dict):
            return servers
        servers = {name: entry for name, entry in document.items() if name != "$schema"}
        if servers and all(isinstance(e, dict) and ("command" in e or "url" in e) for e in servers.values()):
            return servers
    raise ValueError('it has no "mcpServers" object')


def with_variables(entry: Any, variables: Mapping[str, str]) -> Any:
    """Fills these in where the entry writes `${NAME}`, and sets them for the program that it starts."""
    entry = _filled_in(entry, variables)
    if variables and isinstance(entry, dict) and isinstance(own := entry.get("env", {}), dict):
        return {**entry, "env": {**variables, **own}}
    return entry


def _filled_in(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled_in(each, variables) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled_in(each, variables) for each in value]
    if isinstance(value, str):
        return VARIABLE.sub(lambda written: variables.get(written[1], written[0]), value)
    return value
