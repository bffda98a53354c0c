"""One agent's place in a host's tree, from which its tools and its loop follow."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from retinue.agent_loop.loop import AgentLoop
from retinue.backends import Backend
from retinue.catalog import Agent, Catalog
from retinue.delegation.ask_parent import ask_parent
from retinue.delegation.pool import Pool
from retinue.hosting import wording
from retinue.hosting.assignment import Assignment
from retinue.hosting.dialects import AgentDialect, TaskDialect
from retinue.hosting.models import Models
from retinue.runs.budget import Budget
from retinue.runs.bus import CompletionBus
from retinue.tools import Filtered, Policy, Provider, ToolRegistry, Tools
from retinue.transcript.folders import results_folder
from retinue.transcript.session import Session
from retinue.workspace import Workspace

MAX_ROUNDS = 500


@dataclass(frozen=True, kw_only=True)
class Tree:
    """What all the agents of one conversation share. `instructions` and `budget` are the root's."""

    catalog: Catalog
    models: Models
    pool: Pool
    policy: Policy
    tools: Provider | None
    dialect: str
    max_depth: int
    instructions: str
    memory: str
    budget: Budget | None
    child_budget: Budget | None


@dataclass(eq=False)
class Member:
    """The root has no `agent`. `live` holds its own children, by id, until they have drained."""

    tree: Tree
    session: Session
    backends: Sequence[Backend]
    root: Path
    agent: Agent | None = None
    depth: int = 0
    live: dict[str, Assignment] = field(default_factory=dict)

    def child(self, agent: Agent, agent_id: str, backends: Sequence[Backend], root: Path) -> "Member":
        session = self.session.child(agent_id, meta={"agent-id": agent_id, "agent-type": agent.name})
        return Member(self.tree, session, backends, root, agent, self.depth + 1)

    def new_loop(self) -> AgentLoop:
        tree, agent, pool = self.tree, self.agent, self.tree.pool
        memory = tree.memory if agent is None or agent.memory else ""
        # The pool's limit is the one that users set, so the bus has none of its own.
        bus = CompletionBus(pool.system, max_outstanding=sys.maxsize) if pool.uses_bus else None
        return AgentLoop(
            self.backends,
            provider=self._provider(),
            instructions=wording.instructions(
                agent.body if agent else tree.instructions, agent is not None, self.root, memory
            ),
            system=pool.system,
            bus=bus,
            session=self.session,
            budget=tree.child_budget if agent else tree.budget,
            max_rounds=(agent and agent.max_turns) or MAX_ROUNDS,
        )

    def _provider(self) -> Provider:
        tree = self.tree
        results = [results_folder(self.session.path)] if self.session.path else []
        providers: list[Provider] = [Workspace(self.root, readable=results)]
        if self.depth < tree.max_depth:
            providers.append(
                TaskDialect(self) if tree.dialect == "task" else AgentDialect(self).provider(True)
            )
        if tree.tools:
            providers.append(tree.tools)
        tools: Provider = ToolRegistry(*providers)
        if self.agent:
            tools = ToolRegistry(Tools(ask_parent), Filtered(tools, self.agent.allows))
        return tree.policy.over(tools)
