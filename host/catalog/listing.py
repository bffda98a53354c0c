"""Agents or skills, listed for a model within a size. What a list leaves out can be searched for."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from retinue.catalog.agent import Agent
from retinue.catalog.tool_names import tool_of
from retinue.protocol.text import one_line

# In characters.
ROOT_SIZE, CHILD_SIZE, SEARCH_SIZE = 36_000, 4_000, 3_000
_SHORTEST, _LONGEST = 60, 1_000
_MOST_MATCHES = 15
_HOW_TO_SEARCH = ".\nTo search them all, give a few keywords in place of a name."


def list_agents(
    agents: Sequence[Agent], available: Collection[str], size: int, tools_of: Callable[[Agent], Sequence[str]]
) -> str:
    """Lists agents. A child has the `available` tools, unless its file narrows them or adds its own."""
    # Built-ins go first where not all fit, since a catalog has them last.
    crowded = len(agents) * _SHORTEST * 2 > size
    ordered = sorted(agents, key=lambda agent: crowded and not agent.builtin)
    tools = {agent.name: f" (Tools: {_tools(agent, available, tools_of(agent))})" for agent in ordered}
    return listing({agent.name: agent.description for agent in ordered}, size, tools)


def find_agents(agents: Sequence[Agent], words: str) -> str:
    """Words the reply to a name that no agent has."""
    return search({agent.name: agent.description for agent in agents}, words)


def listing(described: Mapping[str, str], size: int, tools: Mapping[str, str] | None = None) -> str:
    """Lists entries in `size` characters. To fit, it cuts descriptions, then drops them, then drops names."""
    heads = {name: (f"- {name}: ", tools[name] if tools else "") for name in described}
    room = size - sum(len(head) + len(tail) + 1 for head, tail in heads.values())
    share = min(_LONGEST, room // max(1, len(described)))
    if share >= _SHORTEST:
        return "\n".join(
            head + one_line(described[name], share) + tail for name, (head, tail) in heads.items()
        )

    names: list[str] = []
    room = size - len(f", and {len(described)} more{_HOW_TO_SEARCH}")
    for name in described:
        room -= len(name) + len(", ")
        if room < 0:
            break
        names.append(name)
    if left_out := len(described) - len(names):
        names.append(f"and {left_out} more")
    return ", ".join(names) + _HOW_TO_SEARCH


def search(described: Mapping[str, str], words: str) -> str:
    """Lists the entries that best fit some words, or else all of them."""
    wanted = set(re.findall(r"[^\W_]{2,}", words[:200].lower()))

    def score(name: str) -> int:
        in_name, in_description = name.lower(), described[name].lower()
        return sum(3 * (word in in_name) + (word in in_description) for word in wanted)

    best = sorted(filter(score, described), key=lambda name: (-score(name), len(name)))[:_MOST_MATCHES]
    few = len(described) <= _MOST_MATCHES
    return listing(described if few or not best else {name: described[name] for name in best}, SEARCH_SIZE)


def _tools(agent: Agent, available: Collection[str], has: Sequence[str]) -> str:
    def some(tools: Iterable[str]) -> str:
        return one_line(", ".join(tools), 300)

    never, only = agent.setup.never, agent.setup.only
    if not has:
        return "none"
    if agent.tools is not None:
        listed = some(
            entry for tool in has for entry in [rule for rule in only if tool_of(rule) == tool] or [tool]
        )
        return f"{listed}; never {some(never)}" if never else listed
    lacks = [*(tool for tool in available if tool not in has), *never]
    listed = f"All tools except {some(lacks)}" if lacks else "*"
    also = [tool for tool in has if tool not in available]
    return f"{listed}; also {some(also)}" if also else listed
