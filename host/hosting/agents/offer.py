"""The tools that one agent's children will have, so that it is told of no others."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from retinue.hosting.agents.node import AgentNode
from retinue.hosting.agents.project import ON_REQUEST
from retinue.hosting.agents.roster import FORK, Role
from retinue.protocol.names import DELEGATING, STARTING
from retinue.settings import Settings, SettingsError
from retinue.tools.base import names_of
from retinue.tools.rules import Rules

Names = tuple[str, ...]


class Offer(NamedTuple):
    """The tools that an agent's children can have, without any that its own rules deny.

    A child has the `usual` ones unless its file says otherwise, and `own` has those that a role brings.
    """

    usual: Names
    of_fork: Names
    on_request: Names
    own: tuple[tuple[Role, Names], ...]

    def tools_of(self, role: Role, settings: Settings) -> list[str]:
        if role is FORK:
            return list(self.of_fork)
        try:
            limit = settings.limit(role.agent)
        except SettingsError:  # it cannot be started
            return []
        own = dict(self.own).get(role, ())
        tools = dict.fromkeys((*own, *filter(role.has, self.usual), *filter(role.asks_for, self.on_request)))
        lost = DELEGATING if limit and any(map(limit.hides, STARTING)) else ()
        return [tool for tool in tools if not (limit and limit.hides(tool)) and tool not in lost]


async def make_offer(parent: AgentNode, delegating: Sequence[str], earlier: Offer | None) -> Offer:
    """Works out the offer. It asks the providers of each role only if there is no `earlier` one."""
    tree, setup, rules = parent.tree, parent.tree.setup, parent.rules
    usual = await tree.project_tool_names() if setup.project else []
    usual += delegating if parent.shown_depth + 1 < setup.max_depth else ()
    usual += await names_of(setup.tools)
    own = list(earlier.own if earlier else ())
    for role in () if earlier else setup.roster.with_own_tools:
        patterns = role.server_patterns() if role.servers and setup.settings.trusts(role.agent) else ()
        own.append((role, _shown(rules, *await names_of(role.tools), *patterns)))
    on_request = _shown(rules, *ON_REQUEST) if setup.project else ()
    shown = _shown(rules, *usual)
    return Offer(shown, tuple(filter(parent.role.has, shown)), on_request, tuple(own))


@functools.lru_cache(maxsize=64)
def _shown(rules: Rules, *tools: str) -> Names:
    return tuple(tool for tool in dict.fromkeys(tools) if not rules.hides(tool))
