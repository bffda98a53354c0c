"""What the agents of one host share, and what those of one conversation do."""

import datetime
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from loguru import logger

from retinue.agent_loop.settings import Compact, Limits
from retinue.backends import Backend
from retinue.catalog import Agent, CatalogError, Skill
from retinue.catalog.agent_memory import REMEMBER
from retinue.delegation.pool import Pool
from retinue.hosting.agents import wording
from retinue.hosting.agents.models import Models
from retinue.hosting.agents.project import ON_REQUEST, Project
from retinue.hosting.agents.roster import Roster
from retinue.hosting.agents.servers import server_patterns
from retinue.protocol import Log, ToolSpec
from retinue.protocol.names import AGENT, TASK
from retinue.protocol.records import Starter
from retinue.runs.budget import Budget
from retinue.runs.context import call_back
from retinue.runs.core import RunCore, current_core
from retinue.runs.gate import Gate
from retinue.runs.hooks import Hooks
from retinue.settings import Settings
from retinue.system.core import SystemCore
from retinue.system.world import current_world
from retinue.tools import Provider
from retinue.tools.approvals import (
    Answer,
    Approvals,
    BrokerQueue,
    PermissionHandler,
    PermissionRequest,
    leave_for_later,
)
from retinue.tools.base import names_of
from retinue.tools.rules import RUN_BY_DEFAULT, Rules
from retinue.transcript.transcript import Transcript
from retinue.workflows.workflow import Delegates, Workflow


class Terms(NamedTuple):
    """What a conversation's options may change. `instructions`, `backends` and `budget` are the root's."""

    rules: Rules
    given_rules: Rules  # the application's own, without those of settings files
    instructions: str
    backends: Sequence[Backend]
    budget: Budget | None
    prompt: PermissionHandler | None


@dataclass(frozen=True, kw_only=True)
class Setup:
    """`project` is `None` for a host with no workspace.

    `declared` keeps the delegation tools once they are worded.
    """

    id: str
    terms: Terms
    system: SystemCore
    root: Path
    settings: Settings
    project: Project | None
    roster: Roster
    models: Models
    tools: Provider | None
    dialect: str
    toolset: str | None  # with none, each agent has the one that its model asks for
    uses_bus: bool
    max_live: int
    scripts: Provider | None  # the tool `workflow`, if models may write scripts
    max_depth: int
    limits: Limits
    gate: Gate | None
    hooks: tuple[Hooks, ...]
    compact: Compact
    child_budget: Budget | None
    declared: dict[object, Sequence[ToolSpec]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.scripts and not self.roster.agents:
            raise ValueError(
                "scripts need agents to start: give agents, or catalog=Catalog() for the built-ins"
            )

    def new_workflow(self, run: RunCore, by: Starter) -> Workflow:
        tool = TASK if self.dialect == "task" else AGENT
        return Workflow(Delegates(tool, self.roster.kind, self.max_live), run, by)

    def skills_of(self, agent: Agent) -> Sequence[Skill]:
        skills = self.roster.catalog.load_skills(agent)
        for skill in skills:
            if not self.settings.trusts_skill(skill):
                raise CatalogError(wording.skill_not_trusted(skill))
        return skills


@dataclass(kw_only=True, eq=False)
class Tree:
    """`delegating` gives an agent its dialect."""

    setup: Setup
    transcript: Transcript
    pool: Pool
    approvals: Approvals
    terms: Terms
    delegating: Callable[[Any], Provider]
    project_tool_names: tuple[str, ...] | None = None  # the same for all its agents, and costly to find
    _facts: dict[str, str] | None = None
    _warned: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, setup: Setup, transcript: Transcript, delegating: Callable[[Any], Provider]) -> "Tree":
        pool = Pool(setup.system, uses_bus=setup.uses_bus, max_live=setup.max_live, queues=True)
        approvals = Approvals(BrokerQueue(setup.system.port), transcript, setup.id)
        return cls(
            setup=setup,
            transcript=transcript,
            pool=pool,
            approvals=approvals,
            terms=setup.terms,
            delegating=delegating,
        )

    async def ask_person(self, request: PermissionRequest) -> Answer:
        """Asks through the `on_permission` that the conversation has now."""
        answer: Answer = await call_back(self.terms.prompt or leave_for_later, request)
        return answer

    def read_facts(self) -> dict[str, str]:
        date = datetime.date.fromtimestamp(current_world().now())
        self._facts = {"date": wording.today(date.isoformat())}
        if project := self.setup.project:
            facts, problems = project.facts(self.terms.rules)
            self._facts |= facts
            self.warn(*problems)
        return self._facts

    def known_facts(self) -> dict[str, str]:
        """Gives the facts as the root last read them, which spares each child the disk."""
        return self._facts or self.read_facts()

    def _names_known_unasked(self) -> list[str]:
        names = [*RUN_BY_DEFAULT, *((*ON_REQUEST, REMEMBER) if self.setup.project else ())]
        return names + [
            pattern for agent in self.setup.roster.with_servers for pattern in server_patterns(agent)
        ]

    async def tool_names(self, project_tools: Iterable[Provider]) -> list[str]:
        """Of every tool that any agent may have. Those of a server that has not started are patterns."""
        setup, names = self.setup, self._names_known_unasked()
        for provider in (
            *project_tools,
            setup.tools,
            setup.scripts,
            *(coded.tools for coded in setup.roster.coded.values()),
        ):
            names += await names_of(provider)
        return names

    async def check_rules(self, project_tools: Callable[[], Iterable[Provider]]) -> None:
        """A rule that is about no tool leaves open what it was meant to close."""
        if (rules := self.terms.given_rules).unmatched(self._names_known_unasked()):
            unmatched = rules.unmatched(await self.tool_names(project_tools()))
            self.warn(*(f"The rule {rule} matches no tool." for rule in unmatched))

    def warn(self, *warnings: str) -> None:
        """Publishes each warning that this conversation has not had yet."""
        for warning in warnings:
            if warning not in self._warned and (run := current_core()):
                self._warned.add(warning)
                logger.warning("{}", warning)
                run.publish(Log("warning", warning))
