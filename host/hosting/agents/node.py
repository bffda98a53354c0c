"""One agent's place in a host's tree, from which its tools, its instructions and its loop follow."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from retinue.agent_loop.loop import LoopCore
from retinue.agent_loop.settings import LoopSettings
from retinue.backends import Backend
from retinue.catalog import DEFAULT_AGENT, Agent
from retinue.catalog.agent import offers
from retinue.catalog.agent_memory import REMEMBER, AgentMemory, agent_memory
from retinue.delegation.ask_parent import ask_parent
from retinue.hosting.agents import wording
from retinue.hosting.agents.models import with_effort
from retinue.hosting.agents.project import ON_REQUEST, asks_for
from retinue.hosting.agents.servers import AgentServers, absent_servers, has_tool
from retinue.hosting.agents.toolbox import Toolbox, asking_the_user
from retinue.hosting.agents.tree import Tree
from retinue.hosting.small import toolset as small
from retinue.protocol.names import AGENT, ASK_PARENT, STARTING
from retinue.runs.bus import BusCore
from retinue.tools import Filtered, Provider, Tools
from retinue.tools.base import names_of
from retinue.tools.policy import Guard
from retinue.tools.rules import Rules
from retinue.transcript.transcript import Transcript

_ASK_PARENT = Tools(ask_parent, safe_to_repeat=[ASK_PARENT])
_MAY_REMEMBER = Rules([REMEMBER])


@dataclass(eq=False, slots=True)
class AgentNode:
    """The root's `agent` is the main one, if any. `live` holds its children, by id, until they have drained.

    A fork is a copy of its parent, so it is shown the tools of the depth `shown_depth`. `notes` are further
    paragraphs of its instructions, and `warnings` say what in its file has no effect.
    """

    tree: Tree
    transcript: Transcript
    backends: Sequence[Backend]
    root: Path
    limits: tuple[Rules, ...]  # by which its own file and its ancestors' narrow the conversation's rules
    agent: Agent | None = None
    depth: int = 0
    shown_depth: int = 0
    notes: tuple[str, ...] = ()
    memory: AgentMemory | None = None
    warnings: tuple[str, ...] = ()
    live: dict[str, Any] = field(default_factory=dict)

    @property
    def rules(self) -> Rules:
        return functools.reduce(Rules.narrowed, self.limits, self.tree.terms.rules)

    @property
    def is_fork(self) -> bool:
        return self.depth != self.shown_depth

    @classmethod
    def at_root(cls, tree: Tree) -> "AgentNode":
        setup = tree.setup
        root = cls(tree, tree.transcript, tree.terms.backends, setup.root, ())
        if (main := setup.roster.main) is None:
            return root
        root.notes = tuple(map(wording.skill, setup.skills_of(main)))
        return root.taken_by(main, None)

    def taken_by(self, agent: Agent, model: str | None) -> "AgentNode":
        """This place with the agent's own limits, memory and model. `model` is the call's choice."""
        setup, memory = self.tree.setup, None
        limits = (*self.limits, limit) if (limit := setup.settings.limit(agent)) else self.limits
        warnings = list(setup.settings.warnings_of(agent))
        if setup.project:
            memory = agent_memory(agent, setup.root, trusted=setup.settings.trusted)
        elif agent.setup.memory:
            warnings.append(f"{agent.name} has no memory, since the host has no workspace.")
        coded = setup.roster.coded.get(agent.name)
        if coded and coded.kind.model is not None and model is None:
            backends = setup.models.given(coded.kind.model)
        else:
            backends = setup.models.for_agent(setup.roster.catalog, agent, model, self.backends)
        if level := agent.setup.effort:
            chosen = [with_effort(backend, level) for backend in backends]
            if chosen[0] is None:
                warnings.append(f"The effort of {agent.name} has no effect: {backends[0].name} takes none.")
            backends = [new or old for new, old in zip(chosen, backends, strict=True)]
        return replace(
            self, backends=backends, limits=limits, agent=agent, memory=memory, warnings=(*warnings,)
        )

    @property
    def _is_small(self) -> bool:
        toolset = self.tree.setup.toolset or getattr(self.backends[0], "toolset", None)
        return toolset == "small" and self._code is None

    @property
    def _code(self) -> Callable[..., Any] | None:
        coded = self.tree.setup.roster.coded.get(self.agent.name) if self.agent else None
        return coded.kind.code if coded else None

    @property
    def _may_delegate(self) -> bool:
        setup = self.tree.setup
        is_allowed = self.shown_depth < setup.max_depth and not any(map(self.rules.hides, STARTING))
        return is_allowed and bool(setup.roster.agents)

    @property
    def _reads_files(self) -> bool:
        is_listed = self.agent is None or offers(self.agent, "read_file")
        return bool(self.tree.setup.project) and is_listed and not self.rules.hides("read_file")

    def new_loop(self) -> LoopCore:
        setup = self.tree.setup
        # The pool's limit is the one that users set, so the bus has none of its own.
        bus = BusCore(setup.system, sys.maxsize) if setup.uses_bus and self._code is None else None
        return LoopCore(
            self.loop_settings(), setup.system, bus, self.transcript, None if self.depth else setup.gate
        )

    def loop_settings(self) -> LoopSettings:
        tree, setup, agent = self.tree, self.tree.setup, self.agent
        max_turns = agent and agent.max_turns
        gets_notes = not self._is_small and (not self.depth or agent is None or agent.memory)
        return LoopSettings(
            backends=tuple(self.backends),
            limits=msgspec.structs.replace(setup.limits, max_rounds=max_turns) if max_turns else setup.limits,
            provider=self._small_provider() if self._is_small else self._provider(),
            instructions=self._instructions(),
            budget=setup.child_budget if self.depth else tree.terms.budget,
            hooks=setup.hooks,
            compact=setup.compact,
            facts=None if self.is_fork or self._is_small else self._facts,
            notes_near=setup.project.notes_near(self.root, self.rules)
            if setup.project and gets_notes
            else None,
            asks_first=True,
            code=self._code,
            new_workflow=setup.new_workflow,
            # A small agent reads a long text with `read_file`, where that can reach it.
            reads_long_texts=not (self._is_small and self._reads_files and self.transcript.path),
        )

    def _instructions(self) -> str:
        setup, agent = self.tree.setup, self.agent
        parts = (
            [agent.body, wording.CHILD if self.shown_depth else ""]
            if agent
            else [self.tree.terms.instructions]
        )
        is_ours = agent.builtin if agent else parts[0] == wording.parent(bool(setup.project))
        if is_ours and not (agent or self._may_delegate):
            parts = [wording.ALONE]
        if setup.project and self._is_small:
            leads = not self.shown_depth and self._may_delegate and (not agent or offers(agent, AGENT))
            ours = small.instructions(is_child=not leads) if leads or self._reads_files else ""
            parts = [ours, "" if is_ours else parts[0]]
        elif setup.project:
            parts.append(wording.working_folder(self.root))
        parts += [*self.notes, self.memory.text if self.memory else ""]
        parts += [
            text for each in self._their_tools() if isinstance(text := getattr(each, "instructions", ""), str)
        ]
        return "\n\n".join(part for part in parts if part)

    def _facts(self) -> dict[str, str]:
        if self.agent is None or not self.depth:
            return self.tree.read_facts()
        left_out = (
            "notes" if not self.agent.memory else "",
            "platform" if self.root != self.tree.setup.root else "",
        )
        return {name: text for name, text in self.tree.known_facts().items() if name not in left_out}

    # Tools

    def _their_tools(self) -> list[Provider]:
        """Gives the application's providers: the agent's own, and then the host's."""
        setup, agent = self.tree.setup, self.agent
        coded = setup.roster.coded.get(agent.name) if agent else None
        return [each for each in (coded and coded.tools, setup.tools) if each]

    def _provider(self) -> Guard:
        tree, setup, agent = self.tree, self.tree.setup, self.agent
        theirs, built_in = self._their_tools(), self.project_tools(agent)
        if self._may_delegate:
            built_in += filter(None, (tree.delegating(self), setup.scripts))
        servers = None
        if agent and agent.setup.own_servers and setup.settings.trusts(agent):
            servers = AgentServers(agent, self.root, tree.warn)
            theirs.insert(0, servers)
        if agent and (
            agent.tools is not None or agent.disallowed or agent.unknown_denials or agent.setup.never
        ):
            has = functools.partial(has_tool, agent)
            theirs = [Filtered(each, has) if each in (setup.tools, servers) else each for each in theirs]
            built_in = [Filtered(each, has) for each in built_in]
        if self.shown_depth:
            built_in.append(_ASK_PARENT)
        elif tree.terms.prompt:
            built_in.append(asking_the_user(tree.approvals, tree.ask_person))
        if self.memory:  # it goes first, or an application's tool of that name would run unasked
            theirs.insert(0, Tools(self.memory.remember))
        toolbox = Toolbox(theirs, built_in, self._say_what_is_amiss, servers)
        return self.guarded(toolbox, toolbox.replaces_built_in)

    def guarded(self, tools: Provider, is_impostor: Callable[[str], bool] | None = None) -> Guard:
        tree, project = self.tree, self.tree.setup.project

        def rules() -> Rules:
            return self.rules | _MAY_REMEMBER if self.memory else self.rules

        asking = tree.terms.prompt and tree.ask_person
        return Guard(
            tools,
            rules(),
            self.root,
            asking,
            tree.approvals,
            is_impostor,
            project.shell if project else None,
            rules,
        )

    async def _say_what_is_amiss(self) -> None:
        """Warns of rules and settings that have no effect. A warning is an event, so it needs a run."""
        tree, agent = self.tree, self.agent
        if not self.depth:
            await tree.check_rules(lambda: self.project_tools(None))
            tree.warn(*tree.setup.settings.warnings(), *self.warnings)
        if agent and agent.setup.mcp_servers:
            tree.warn(*absent_servers(agent, await names_of(tree.setup.tools)))

    def _small_provider(self) -> small.SmallTools:
        agents = {
            agent.name: agent.description
            for agent in self.tree.setup.roster.agents
            if not agent.builtin or agent.name == DEFAULT_AGENT
        }
        return small.SmallTools(
            self._provider(),
            is_child=self.shown_depth > 0,
            root=self.root,
            agents=agents,
            theirs=self._their_tools(),
        )

    def project_tools(self, agent: Agent | None) -> list[Provider]:
        if (project := self.tree.setup.project) is None:
            return []
        writer = self.transcript.writer
        long_texts = writer.store.locate(writer.conversation, blob="result-.txt") if writer else None
        # By name only, which an agent knows just for its own.
        readable = [long_texts.with_name("result-*.txt")] if long_texts else []
        readable += [self.memory.folder] if self.memory else []
        named = (
            name for name in ON_REQUEST if self.tree.terms.rules.names_in_allow(name) or asks_for(agent, name)
        )
        return [
            project.workspace(self.root, readable),
            *project.skills(self.rules),
            *map(project.on_request, named),
        ]
