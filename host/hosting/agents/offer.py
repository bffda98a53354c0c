"""The tools that one agent's children will have, so that it is told of no others."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from retinue.catalog import Agent
from retinue.hosting.agents.node import AgentNode
from retinue.hosting.agents.project import ON_REQUEST, asks_for
from retinue.hosting.agents.roster import FORK
from retinue.hosting.agents.servers import has_tool, server_patterns
from retinue.protocol.names import DELEGATING, STARTING
from retinue.settings import Settings, SettingsError
from retinue.tools.base import names_of

Names = tuple[str, ...]


class Offer(NamedTuple):
    """It holds no tool that the parent's rules deny. `own` pairs an agent's name with a tool of its own."""

    built_in: Names
    on_request: Names
    own: tuple[tuple[str, str], ...]
    of_application: Names = ()
    of_fork: Names = ()

    @property
    def usual(self) -> Names:
        """Those that a child has unless its file says otherwise."""
        return tuple(dict.fromkeys((*self.built_in, *self.of_application)))

    def tools_of(self, agent: Agent, settings: Settings) -> list[str]:
        if agent is FORK:
            return list(self.of_fork)
        try:
            limit = settings.limit(agent)
        except SettingsError:  # it cannot be started
            return []
        tools = [tool for owner, tool in self.own if owner == agent.name]
        tools += [tool for tool in self.usual if has_tool(agent, tool)]
        tools += [tool for tool in self.on_request if asks_for(agent, tool)]
        lost = DELEGATING if limit and any(map(limit.hides, STARTING)) else ()
        return [
            tool for tool in dict.fromkeys(tools) if not (limit and limit.hides(tool)) and tool not in lost
        ]


async def make_offer(parent: AgentNode, delegating: Sequence[str], earlier: Offer | None) -> Offer:
    """Only the application's tools can have changed since an `earlier` one."""
    offer = earlier or await _lasting_part(parent, delegating)
    offer = offer._replace(of_application=_shown(parent, await names_of(parent.tree.setup.tools)))
    copied = (tool for tool in offer.usual if parent.agent is None or has_tool(parent.agent, tool))
    return offer._replace(of_fork=tuple(copied))


async def _lasting_part(parent: AgentNode, delegating: Sequence[str]) -> Offer:
    tree, setup, roster = parent.tree, parent.tree.setup, parent.tree.setup.roster
    if tree.project_tool_names is None:
        names = [name for each in parent.project_tools(None) for name in await names_of(each)]
        tree.project_tool_names = tuple(names)
    built_in = list(tree.project_tool_names)
    built_in += delegating if parent.shown_depth + 1 < setup.max_depth else ()
    own = {name: await names_of(coded.tools) for name, coded in roster.coded.items()}
    own |= {each.name: server_patterns(each) for each in roster.with_servers if setup.settings.trusts(each)}
    return Offer(
        _shown(parent, built_in),
        _shown(parent, ON_REQUEST if setup.project else ()),
        tuple((name, tool) for name, tools in own.items() for tool in _shown(parent, tools)),
    )


def _shown(parent: AgentNode, tools: Iterable[str]) -> Names:
    return tuple(tool for tool in tools if not parent.rules.hides(tool))
