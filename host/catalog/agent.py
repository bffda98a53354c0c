"""The record of one agent, and how a file becomes one."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from retinue.catalog import frontmatter, keys, lists, tool_names, wording
from retinue.catalog.files import CatalogError, printable_path, read_text
from retinue.catalog.keys import Data, canonical
from retinue.catalog.places import in_project
from retinue.catalog.plugins import Plugin
from retinue.catalog.setup import Setup, read_setup

MAX_NAME_LENGTH = 256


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
        """What to say on spawning an agent whose tool list held only unknown names."""
        if self.tools == () and self.unknown_tools and not (self.setup.only or self.setup.own_servers):
            return wording.no_known_tools(self.name, self.unknown_tools)
        return None


def offers(agent: Agent, tool_name: str) -> bool:
    """As `Agent.allows`, for a caller that also enforces `setup.only` and `setup.never` on each call."""
    setup = agent.setup
    limited = tuple(filter(None, map(tool_names.tool_of, setup.only)))
    denied = setup.denied_whole if setup.never else agent.disallowed + agent.unknown_denials
    return tool_names.permits(tool_name, None if agent.tools is None else agent.tools + limited, denied)


def offers_own(agent: Agent, tool_name: str) -> bool:
    """For a tool of an MCP server that its file defines. It has them all, unless `tools` names some."""
    server = "__".join(tool_name.split("__")[:2])
    chosen = any(f"{entry}__".startswith(f"{server}__") for entry in agent.tools or ())
    return offers(agent if chosen else msgspec.structs.replace(agent, tools=None), tool_name)


def needs_trust(agent: Agent, root: Path) -> bool:
    """Whether the agent's file is the project's, also if it was reached as a plugin or a named folder."""
    if agent.file is None or agent.source == "user":
        return False
    return agent.source == "project" or in_project(agent.file, root)


def read_agent(file: Path, *, source: str, plugin: Plugin | None, bind: Mapping[str, str]) -> Agent:
    fields, body = frontmatter.read(read_text(file))
    values: dict[str, list[Data]] = {}
    kept: dict[str, Data] = {}
    for key, value in fields:
        values.setdefault(canonical(key), []).append(value)
        kept.setdefault(key, value)

    def text(key: str) -> str:
        given = (value for value in values.get(key, ()) if key in keys.PROSE or not lists.is_blank(value))
        texts = (
            value.strip() if isinstance(value, str) else ", ".join(lists.items(value)) for value in given
        )
        return next(filter(None, texts), "")

    if not (description := text("description")):
        raise CatalogError("no description: add a `description:` that says when to use the agent")
    name = " ".join((text("name") or printable_path(file.stem)).split())
    if len(name) > MAX_NAME_LENGTH:
        raise CatalogError(f"the name is longer than the limit of {MAX_NAME_LENGTH} characters")

    grants = [value for value in values.get("tools", ()) if not lists.is_blank(value)]
    tool_lists = tool_names.read_lists(
        grants or values.get("allowedtools", ()), values.get("disallowedtools", ()), bind
    )
    briefed = [
        value
        for briefing in values.get("briefing", ())
        if isinstance(briefing, dict)
        for key, value in briefing.items()
        if canonical(key) == "skills"
    ]
    skills = lists.items(
        [value for value in (*values.get("skills", ()), *briefed) if not lists.is_blank(value)]
    )
    turns = re.fullmatch(r"0*([1-9][0-9]{0,8})(?:\.0+)?", text("maxturns"))
    background = lists.flag(text("background"))
    # A list or a map stays as it was written, so that it is refused like any unknown value.
    odd = [value for value in values.get("isolation", ()) if not isinstance(value, str)]
    isolation = msgspec.json.encode(odd[0]).decode() if odd else text("isolation")
    setup = read_setup(values, tool_lists, plugin.folder if plugin else None)

    had_no_effect = {
        "allowedtools": bool(grants),
        "briefing": not briefed,
        "maxturns": turns is None,
        "background": background is None,
        "effort": setup.effort is None,
        "memory": setup.memory is None,
    }
    known = keys.USED | keys.SETUP
    return Agent(
        name=f"{plugin.name}:{name}" if plugin else name,
        description=description,
        source=source,
        body=plugin.fill_in(body) if plugin else body,
        file=file,
        dir=file.parent,
        frontmatter=kept,
        tools=tool_lists.allowed,
        disallowed=tool_lists.denied,
        unknown_tools=tool_lists.unknown,
        unknown_denials=tool_lists.unknown_denials,
        model=text("model") or None,
        isolation="worktree" if isolation.lower() == "worktree" else isolation or None,
        skills=tuple(dict.fromkeys(skills)),
        max_turns=int(turns[1]) if turns else None,
        background=bool(background),
        ignored_keys=tuple(k for k in kept if had_no_effect.get(canonical(k), canonical(k) not in known)),
        setup=setup,
    )
