"""The agents that a host can start: those in code, those in files, and `fork`."""

import difflib
import inspect
from collections.abc import Iterable
from typing import NamedTuple

from retinue.catalog import Agent, Catalog
from retinue.delegation.subagents import AgentType, by_name, format_of
from retinue.hosting.agents import wording
from retinue.protocol.names import STARTING
from retinue.protocol.text import one_line
from retinue.runs.answer_format import AnswerFormat
from retinue.tools import Provider, ToolRegistry, Tools
from retinue.tools.repair import match_name
from retinue.workflows.workflow import Kind

FORK = Agent(name="fork", description=wording.FORK, source="built-in", body="", builtin=True)


class Coded(NamedTuple):
    """What an agent in code has that no file can give."""

    kind: AgentType
    tools: Provider | None
    answer_format: AnswerFormat | None


class Roster:
    """An agent in code takes the place of a file of its name. `main` is the one that each root is."""

    def __init__(self, catalog: Catalog, in_code: Iterable[AgentType], main: str | None = None) -> None:
        self.catalog = catalog
        self.coded = {
            name: Coded(kind, _own_tools(kind), format_of(kind)) for name, kind in by_name(in_code).items()
        }
        self._by_name = {name: _as_agent(coded.kind) for name, coded in self.coded.items()}
        forks = [FORK] if any(agent.builtin for agent in catalog.agents) else []
        for agent in (*catalog.agents, *forks):
            self._by_name.setdefault(agent.name, agent)
        self.agents = tuple(self._by_name.values())
        self.with_servers = [agent for agent in self.agents if agent.setup.own_servers]
        self.main = None if main is None else self._as_main(main)

    def _as_main(self, name: str) -> Agent:
        if (agent := self.find(name)) is None or agent is FORK:
            raise ValueError(f"there is no agent {name!r} to be the main one: {self._nearest(name)}")
        if agent.isolation is not None:
            raise ValueError(f"{agent.name} asks for isolation, which the main agent cannot have")
        return agent

    def kind(self, name: str) -> Kind:
        """For code that delegates. It has no conversation to `fork`."""
        if (agent := self.find(name)) is None or agent is FORK:
            raise ValueError(f"there is no agent type {one_line(name, 80)!r}: {self._nearest(name[:80])}")
        return Kind(agent.name, coded.answer_format if (coded := self.coded.get(agent.name)) else None)

    def _nearest(self, name: str) -> str:
        others = [each.name for each in self.agents if each is not FORK]
        return f"the nearest are {', '.join(difflib.get_close_matches(name, others, cutoff=0)) or 'none'}"

    def find(self, name: str) -> Agent | None:
        return self._by_name.get(match_name(name, self._by_name) or "")


def _as_agent(kind: AgentType) -> Agent:
    names = None if kind.tools is None else tuple(tool for tool in kind.tools if isinstance(tool, str))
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
