"""The record of one agent, and how a file becomes one."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from retinue.catalog import frontmatter, tool_names
from retinue.catalog.fields import SETUP, USED, Fields, canonical, flag, items
from retinue.catalog.files import CatalogError, printable_path, read_text
from retinue.catalog.places import in_project
from retinue.catalog.plugins import Plugin
from retinue.protocol.text import one_line

MAX_NAME_LENGTH = 256
EFFORTS = ("low", "medium", "high", "xhigh", "max")
MEMORY_SCOPES = ("user", "project", "local")


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """The part of an agent's file that its host has to carry out.

    `hooks`, `mcp_servers` and `permission` are as they were written, with every scalar left as text.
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
        """Gives the MCP servers that the file defines, in the form of a `.mcp.json`."""
        return {
            name: entry for each in self._servers() if isinstance(each, dict) for name, entry in each.items()
        }

    @property
    def named_servers(self) -> list[str]:
        """Gives the names of the MCP servers that it expects its caller to have."""
        return items([each for each in self._servers() if isinstance(each, str)])

    def _servers(self) -> list[Any]:
        return self.mcp_servers if isinstance(self.mcp_servers, list) else [self.mcp_servers]


class Agent(msgspec.Struct, frozen=True, kw_only=True):
    """An agent's definition. `tools` is None for all of the caller's; ask `allows` about any one tool."""

    name: str
    description: str
    source: str
    body: str
    file: Path | None = None
    dir: Path | None = None
    frontmatter: Mapping[str, Any] = {}
    tools: tuple[str, ...] | None = None
    disallowed: tuple[str, ...] = ()
    unknown_tools: tuple[str, ...] = ()
    # Denied names that are not Retinue's. The application may have such a tool, so they still deny.
    unknown_denials: tuple[str, ...] = ()
    model: str | None = None
    isolation: str | None = None
    skills: tuple[str, ...] = ()
    max_turns: int | None = None
    background: bool = False
    ignored_keys: tuple[str, ...] = ()
    builtin: bool = False
    one_shot: bool = False
    memory: bool = True
    setup: Setup = Setup()

    def allows(self, tool_name: str) -> bool:
        """Whether this agent may have one of its caller's tools, whatever the arguments."""
        return tool_names.permits(tool_name, self.tools, self.disallowed + self.unknown_denials)

    @property
    def warning(self) -> str | None:
        """Gives what to say on spawning an agent whose tool list held only unknown names."""
        if self.tools == () and self.unknown_tools and not (self.setup.only or self.setup.own_servers):
            names = one_line(", ".join(self.unknown_tools), 500)
            return f"Agent {self.name!r} has no tools, because these names are unknown: {names}"
        return None


def offers(agent: Agent, tool_name: str) -> bool:
    """Like `Agent.allows`, for a caller that also enforces `setup.only` and `setup.never` on each call."""
    setup = agent.setup
    limited = tuple(filter(None, map(tool_names.tool_of, setup.only)))
    denied = setup.denied_whole if setup.never else agent.disallowed + agent.unknown_denials
    return tool_names.permits(tool_name, None if agent.tools is None else agent.tools + limited, denied)


def offers_own(agent: Agent, tool_name: str) -> bool:
    """Whether it may have a tool of a server that its file defines. It has all, unless `tools` names some."""
    server = "__".join(tool_name.split("__")[:2])
    chosen = any(f"{entry}__".startswith(f"{server}__") for entry in agent.tools or ())
    return offers(agent if chosen else msgspec.structs.replace(agent, tools=None), tool_name)


def needs_trust(agent: Agent, root: Path) -> bool:
    """Whether the agent's file is the project's, also if it was reached as a plugin or a named folder."""
    if agent.file is None or agent.source == "user":
        return False
    return agent.source == "project" or in_project(agent.file, root)


def read_agent(file: Path, *, source: str, plugin: Plugin | None, bind: Mapping[str, str]) -> Agent:
    written, body = frontmatter.read(read_text(file))
    fields = Fields(written)
    if not (description := fields.text("description")):
        raise CatalogError("no description: add a `description:` that says when to use the agent")
    name = " ".join((fields.text("name") or printable_path(file.stem)).split())
    if len(name) > MAX_NAME_LENGTH:
        raise CatalogError(f"the name is longer than the limit of {MAX_NAME_LENGTH} characters")

    grants = fields.all("tools")
    tools = tool_names.read_lists(grants or fields.all("allowedtools"), fields.all("disallowedtools"), bind)
    briefing = Fields(
        field for each in fields.all("briefing") if isinstance(each, dict) for field in each.items()
    )
    turns = re.fullmatch(r"0*([1-9][0-9]{0,8})(?:\.0+)?", fields.text("maxturns"))
    background = flag(fields.text("background"))
    # A list or a map stays as it was written, so that it is refused like any unknown value.
    odd = [value for value in fields.all("isolation") if not isinstance(value, str)]
    isolation = msgspec.json.encode(odd[0]).decode() if odd else fields.text("isolation")
    mode = _only_value(fields, "permissionMode")
    setup = Setup(
        permission_mode=None if mode is None else str(mode).strip(),
        permission=_only_value(fields, "permission"),
        hooks=_only_value(fields, "hooks"),
        mcp_servers=_only_value(fields, "mcpServers"),
        effort=effort if (effort := fields.text("effort").lower()) in EFFORTS else None,
        memory=scope if (scope := fields.text("memory").lower()) in MEMORY_SCOPES else None,
        only=tools.only,
        never=tools.never,
        denied_whole=tools.denied_whole,
        plugin_root=plugin.folder if plugin else None,
    )
    had_no_effect = {
        "allowedtools": bool(grants),
        "briefing": "skills" not in briefing,
        "maxturns": turns is None,
        "background": background is None,
        "effort": setup.effort is None,
        "memory": setup.memory is None,
    }
    used = {key for key in USED | SETUP if not had_no_effect.get(key)}
    return Agent(
        name=f"{plugin.name}:{name}" if plugin else name,
        description=description,
        source=source,
        body=plugin.fill_in(body) if plugin else body,
        file=file,
        dir=file.parent,
        frontmatter=fields.as_written,
        tools=tools.allowed,
        disallowed=tools.denied,
        unknown_tools=tools.unknown,
        unknown_denials=tools.unknown_denials,
        model=fields.text("model") or None,
        isolation="worktree" if isolation.lower() == "worktree" else isolation or None,
        skills=tuple(dict.fromkeys(items([*fields.all("skills"), *briefing.all("skills")]))),
        max_turns=int(turns[1]) if turns else None,
        background=bool(background),
        ignored_keys=tuple(key for key in fields.as_written if canonical(key) not in used),
        setup=setup,
    )


def _only_value(fields: Fields, key: str) -> Any:
    given = fields.all(canonical(key))
    if any(value != given[0] for value in given):
        raise CatalogError(f"`{key}:` is written twice, with different values; keep one")
    return given[0] if given else None
