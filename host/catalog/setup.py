"""The part of an agent's file that its host has to carry out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from retinue.catalog import lists
from retinue.catalog.files import CatalogError
from retinue.catalog.keys import Data, canonical
from retinue.catalog.tool_names import ToolLists

EFFORTS = ("low", "medium", "high", "xhigh", "max")
MEMORY_SCOPES = ("user", "project", "local")


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """`hooks`, `mcp_servers` and `permission` are as they were written, with every scalar left as text.

    A call of a tool that `only` names must match one of its rules, and no call may match a rule in `never`.
    `denied_whole` is what stays denied once `never` is enforced.
    """

    permission_mode: str | None = None
    permission: Any = None
    hooks: Any = None
    mcp_servers: Any = None
    effort: str | None = None
    memory: str | None = None
    only: tuple[str, ...] = ()
    never: tuple[str, ...] = ()
    denied_whole: tuple[str, ...] = ()
    plugin_root: Path | None = None

    @property
    def own_servers(self) -> dict[str, Any]:
        """The MCP servers that the file defines, in the form of a `.mcp.json`."""
        return {
            name: entry for each in self._servers() if isinstance(each, dict) for name, entry in each.items()
        }

    @property
    def named_servers(self) -> list[str]:
        """Those that it expects its caller to have."""
        return lists.items([each for each in self._servers() if isinstance(each, str)])

    def _servers(self) -> list[Any]:
        return self.mcp_servers if isinstance(self.mcp_servers, list) else [self.mcp_servers]


def read_setup(values: Mapping[str, Sequence[Data]], tools: ToolLists, plugin_root: Path | None) -> Setup:
    def once(key: str) -> "Data | None":
        given = [value for value in values.get(canonical(key), ()) if not lists.is_blank(value)]
        if any(value != given[0] for value in given):
            raise CatalogError(f"`{key}:` is written twice, with different values; keep one")
        return given[0] if given else None

    def choice(key: str, choices: Sequence[str]) -> str | None:
        words = (str(value).strip().lower() for value in values.get(key, ()))
        return next((word for word in words if word in choices), None)

    mode = once("permissionMode")
    return Setup(
        permission_mode=None if mode is None else str(mode).strip(),
        permission=once("permission"),
        hooks=once("hooks"),
        mcp_servers=once("mcpServers"),
        effort=choice("effort", EFFORTS),
        memory=choice("memory", MEMORY_SCOPES),
        only=tools.only,
        never=tools.never,
        denied_whole=tools.denied_whole,
        plugin_root=plugin_root,
    )
