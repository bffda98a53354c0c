"""What one agent's file restricts, and what it wants to run."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from retinue.catalog.agent import Agent
from retinue.settings.files import SettingsError, reading
from retinue.settings.hook_entries import CommandHook, read_hooks
from retinue.settings.permissions import agent_limit
from retinue.tools.rules import Rules


class AgentTerms(NamedTuple):
    """The limit and the hooks of an agent's file. `refusal` says why the agent cannot be started."""

    limit: Rules | None = None
    hooks: tuple[CommandHook, ...] = ()
    warnings: tuple[str, ...] = ()
    refusal: str | None = None


def read_terms(agent: Agent, root: Path, project: Path, bind: Mapping[str, str]) -> AgentTerms:
    setup, warnings = agent.setup, list[str]()
    try:
        with reading(agent.file or agent.name, warnings.append) as warn:
            limit = agent_limit(setup, root, project, warn)
            hooks = read_hooks(setup.hooks, project, warn, setup.plugin_root, "SubagentStop")
    except SettingsError as error:
        return AgentTerms(refusal=str(error))
    return AgentTerms(limit and limit.binding(bind), tuple(hooks), tuple(warnings))


def wanted_by(agent: Agent, terms: AgentTerms) -> Iterator[str]:
    """Lists all in an agent's file that needs trust, in words for a person."""
    yield from (str(hook) for hook in terms.hooks if not hook.absent)
    if agent.setup.own_servers:
        yield starts(agent.setup.own_servers)
    if agent.setup.memory:
        yield f"reads and writes a memory of the scope {agent.setup.memory}"


def starts(servers: Mapping[str, Any]) -> str:
    return f"starts MCP servers: {json.dumps(servers, sort_keys=True, ensure_ascii=False)}"
