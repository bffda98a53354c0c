"""What the agents of one host share, and what those of one conversation do."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from loguru import logger

from retinue.agent_loop.settings import Compact, Limits
from retinue.backends import Backend
from retinue.catalog import Agent, CatalogError, Skill
from retinue.catalog.agent_memory import REMEMBER
from retinue.delegation.pool import Pool
from retinue.hosting.agents.models import Models
from retinue.hosting.agents.project import ON_REQUEST, Project
from retinue.hosting.agents.roster import PLAIN, Roster
from retinue.protocol import Log, ToolSpec
from retinue.protocol.messages import PoolRules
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
    """These are what options may change. `instructions`, `backends` and `budget` are the root's."""

    rules: Rules
    given_rules: Rules  # the application's own, without those of settings files
    instructions: str
    backends: Sequence[Backend]
    budget: Budget | None
    prompt: PermissionHandler | None
    has_own_model: bool = False  # the conversation chose `backends`, so a main agent's model gives way
    is_strangers: bool = False  # anyone may have written its records


@dataclass(frozen=True, kw_only=True)
class Setup:
    """This is what all the conversations of a host share. With no workspace, `project` is `None`.

    `declared` keeps the delegation tools once they are worded.
    """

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
        # A file that cannot be obeyed stops the host, and not its first run.
        self.settings.limit(self.roster.main.agent)
        self.skills_of(self.roster.main.agent)

    @cached_property
    def id(self) -> str:
        """This is drawn on first use, since a server may make one host and then fork its workers."""
        return current_world().new_id("host")

    def new_workflow(self, run: RunCore, by: Starter) -> Workflow:
        tool = TASK if self.dialect == "task" else AGENT
        return Workflow(Delegates(tool, self.roster.kind, self.max_live), run, by)

    def skills_of(self, agent: Agent) -> Sequence[Skill]:
        skills = self.roster.catalog.load_skills(agent)
        for skill in skills:
            if not self.settings.trusts_skill(skill):
                raise CatalogError(
                    f"the skill {skill.name} is a link out of the project, "
                    "so the user must first trust the project"
                )
        return skills


class Tree:
    """The agents of one conversation. `delegating` gives an agent its dialect."""

    def __init__(self, setup: Setup, transcript: Transcript, delegating: Callable[[Any], Provider]) -> None:
        self.setup, self.transcript, self.delegating, self.terms = setup, transcript, delegating, setup.terms
        self.pool = Pool(setup.system, PoolRules(setup.max_live, uses_bus=setup.uses_bus, queues=True))
        self.approvals = Approvals(BrokerQueue(setup.system.port), transcript, setup.id)
        self.facts: dict[str, str] = {}
        self._warned: set[str] = set()

    async def ask_person(self, request: PermissionRequest) -> Answer:
        """Asks through the `on_permission` that the conversation has now."""
        answer: Answer = await call_back(self.terms.prompt or leave_for_later, request)
        return answer

    def read_facts(self) -> dict[str, str]:
        date = datetime.date.fromtimestamp(current_world().now())
        self.facts = {"date": f"Today's date is {date.isoformat()}."}
        if project := self.setup.project:
            facts, problems = project.facts(self.terms.rules)
            self.facts |= facts
            self.warn(*problems)
        return self.facts

    async def project_tool_names(self) -> list[str]:
        project = self.setup.project
        providers = project.tools(project.root, (), self.terms.rules, PLAIN) if project else ()
        return [name for each in providers for name in await names_of(each)]

    async def tool_names(self) -> list[str]:
        """Names every tool that any agent may have. A server that has not started gives patterns."""
        setup = self.setup
        names = [*RUN_BY_DEFAULT, *((*ON_REQUEST, REMEMBER) if setup.project else ())]
        names += await self.project_tool_names() + await names_of(setup.tools) + await names_of(setup.scripts)
        for role in setup.roster.with_own_tools:
            names += await names_of(role.tools) + role.server_patterns()
        return names

    async def check_rules(self) -> None:
        """Warns of each rule that is about no tool, since it leaves open what it was meant to close."""
        if (rules := self.terms.given_rules).unmatched(RUN_BY_DEFAULT):
            unmatched = rules.unmatched(await self.tool_names())
            self.warn(*(f"The rule {rule} matches no tool." for rule in unmatched))

    def warn(self, *warnings: str) -> None:
        """Publishes each warning that this conversation has not had yet."""
        for warning in warnings:
            if warning not in self._warned and (run := current_core()):
                self._warned.add(warning)
                logger.warning("{}", warning)
                run.publish(Log("warning", warning))
