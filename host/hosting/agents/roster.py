"""The agent types that a host can start: those in code, those in files, and `fork`."""

import difflib
import functools
import inspect
from collections.abc import Iterable

from retinue.catalog import Agent, Catalog
from retinue.catalog.agent import offers, offers_own
from retinue.delegation.subagents import AgentType, by_name, format_of
from retinue.hosting.agents import wording
from retinue.hosting.agents.servers import prefixes
from retinue.protocol.names import STARTING
from retinue.protocol.text import one_line
from retinue.tools import Filtered, Provider, ToolRegistry, Tools
from retinue.tools.repair import match_name
from retinue.tools.rules_syntax import our_spelling
from retinue.workflows.workflow import Kind


class Role:
    """This is an agent type, with what is the same for all agents of that type.

    Only a type in code, which comes with its `kind`, has `code`, a `model`, `tools` or an `answer_format`.
    """

    def __init__(self, agent: Agent, kind: AgentType | None = None) -> None:
        self.agent, self.name = agent, agent.name
        self.code = kind.code if kind else None
        self.model = kind.model if kind else None
        self.tools = _own_tools(kind) if kind else None
        self.answer_format = format_of(kind) if kind else None
        self.servers = agent.setup.own_servers
        self._server_prefixes = prefixes([*self.servers, *agent.setup.named_servers])
        self.has = functools.lru_cache(maxsize=1024)(self._has)

    def _has(self, tool: str) -> bool:
        """Whether its file lets it have a tool, by its `tools` or by its `mcpServers`."""
        return (offers_own if tool.startswith(self._server_prefixes) else offers)(self.agent, tool)

    def asks_for(self, tool: str) -> bool:
        return self.agent.tools is not None and self.has(tool)

    def narrowed(self, provider: Provider) -> Provider:
        """Gives the part of a provider that it may have."""
        agent = self.agent
        has_all = agent.tools is None and not (agent.disallowed or agent.unknown_denials)
        return provider if has_all else Filtered(provider, self.has)

    def server_patterns(self) -> list[str]:
        """Names the tools of its own servers, as far as that can be done before they start."""
        patterns = []
        for prefix in prefixes(self.servers):
            patterns += [tool for tool in self.agent.tools or () if tool.startswith(prefix)] or [f"{prefix}*"]
        return patterns


FORK = Role(Agent(name="fork", description=wording.FORK, source="built-in", body="", builtin=True))
PLAIN = Role(Agent(name="", description="", source="built-in", body=""))  # a root that is of no type


class Roster:
    """An agent in code takes the place of a file of its name. `main` is the role of each root."""

    def __init__(self, catalog: Catalog, in_code: Iterable[AgentType], main: str | None = None) -> None:
        self.catalog = catalog
        self.roles = {name: Role(_as_agent(kind), kind) for name, kind in by_name(in_code).items()}
        for agent in catalog.agents:
            self.roles.setdefault(agent.name, Role(agent))
        if any(agent.builtin for agent in catalog.agents):
            self.roles.setdefault(FORK.name, FORK)
        self.agents = [role.agent for role in self.roles.values()]
        self.with_own_tools = [role for role in self.roles.values() if role.tools or role.servers]
        self.main = PLAIN if main is None else self._require(main, "agent {!r} to be the main one")
        if self.main.agent.isolation is not None:
            raise ValueError(f"{self.main.name} asks for isolation, which the main agent cannot have")

    def find(self, name: str) -> Role | None:
        return self.roles.get(match_name(name, self.roles) or "")

    def kind(self, name: str) -> Kind:
        """Finds a type for code that delegates."""
        role = self._require(name, "agent type {!r}")
        return Kind(role.name, role.answer_format)

    def _require(self, name: str, wanted: str) -> Role:
        """Finds a role or raises. `fork` does not count, since here there is no conversation to copy."""
        if (role := self.find(name)) and role is not FORK:
            return role
        others = [each.name for each in self.roles.values() if each is not FORK]
        nearest = ", ".join(difflib.get_close_matches(name[:80], others, cutoff=0)) or "none"
        raise ValueError(f"there is no {wanted.format(one_line(name, 80))}: the nearest are {nearest}")


def _as_agent(kind: AgentType) -> Agent:
    written = [tool for tool in kind.tools or () if isinstance(tool, str)]
    names = None if kind.tools is None else tuple(dict.fromkeys([*written, *map(our_spelling, written)]))
    if kind.code is not None:
        if not inspect.iscoroutinefunction(kind.code):
            raise TypeError(f"the code of {kind.name!r} must be an `async def code(run, prompt)`")
        names = names if names is None else (*names, *STARTING)  # its list is of what it may `call`
    return Agent(
        name=kind.name,
        description=kind.description,
        source="code",
        body=kind.instructions,
        tools=names,
        one_shot=kind.code is not None,
    )


def _own_tools(kind: AgentType) -> Provider | None:
    if isinstance(kind.tools, str) or hasattr(kind.tools, "tools_for_llm"):
        raise TypeError(f"the tools of {kind.name!r} must be a list")
    given = [tool for tool in kind.tools or () if not isinstance(tool, str)]
    providers = [tool for tool in given if hasattr(tool, "tools_for_llm")]
    functions = [tool for tool in given if tool not in providers]
    return ToolRegistry(Tools(*functions), *providers) if given else None
