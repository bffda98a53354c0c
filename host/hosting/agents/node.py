"""One agent's place in a host's tree, from which its tools, its instructions and its loop follow."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from retinue.agent_loop.loop import LoopCore
from retinue.agent_loop.settings import LoopSettings
from retinue.backends import Backend
from retinue.catalog.agent_memory import REMEMBER, AgentMemory, agent_memory
from retinue.delegation.ask_parent import ask_parent
from retinue.hosting.agents import wording
from retinue.hosting.agents.full_names import with_full_name
from retinue.hosting.agents.roster import FORK, PLAIN, Role
from retinue.hosting.agents.servers import AgentServers, absent_servers
from retinue.hosting.agents.toolbox import Toolbox, asking_the_user
from retinue.hosting.agents.tree import Tree
from retinue.hosting.small import wording as small
from retinue.hosting.small.toolset import SmallTools
from retinue.protocol.names import AGENT, ASK_PARENT, STARTING
from retinue.runs.bus import BusCore
from retinue.tools import Provider, Tools
from retinue.tools.base import names_of
from retinue.tools.policy import Guard
from retinue.tools.rules import Rules
from retinue.transcript.transcript import Transcript

_ASK_PARENT = Tools(ask_parent, safe_to_repeat=[ASK_PARENT])
_MAY_REMEMBER = Rules([REMEMBER])
_narrowed = functools.lru_cache(maxsize=64)(functools.partial(functools.reduce, Rules.narrowed))


@dataclass(eq=False, slots=True)
class AgentNode:
    """One agent of a conversation. `live` holds its children, by id, until they have drained.

    A fork is a copy of its parent, so it is shown the tools of the depth `shown_depth`. `notes` are further
    paragraphs of its instructions, and `warnings` say what in its file has no effect.
    """

    tree: Tree
    transcript: Transcript
    role: Role
    backends: Sequence[Backend]
    root: Path
    notes: tuple[str, ...]
    limits: tuple[Rules, ...] = ()  # by which its own file and its ancestors' narrow the conversation's rules
    depth: int = 0
    shown_depth: int = 0
    memory: AgentMemory | None = None
    warnings: tuple[str, ...] = ()
    live: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def at_root(cls, tree: Tree) -> Self:
        setup, role = tree.setup, tree.setup.roster.main
        notes = tuple(map(wording.skill, setup.skills_of(role.agent)))
        node = cls(tree, tree.transcript, role, tree.terms.backends, setup.root, notes)
        if role is not PLAIN:
            node._take_up_role(tree.terms.backends if tree.terms.has_own_model else None)
        return node

    def child(self, role: Role, transcript: Transcript, model: str | None) -> "AgentNode":
        """Makes the node of a child. `model` is what the call chose, if anything."""
        tree, depth = self.tree, self.depth + 1
        if role is FORK:
            return replace(self, transcript=transcript, depth=depth, live={})
        notes = () if self.root is tree.setup.root else self.notes  # those of a worktree
        node = AgentNode(tree, transcript, role, self.backends, self.root, notes, self.limits, depth, depth)
        node._take_up_role(tree.setup.models.named(model, self.backends) if model else None)
        tree.warn(*node.warnings)
        return node

    def _take_up_role(self, chosen: Sequence[Backend] | None) -> None:
        """Adds the role's limit and memory to what it has from its caller. `chosen` replaces its model."""
        setup, agent = self.tree.setup, self.role.agent
        if limit := setup.settings.limit(agent):
            self.limits += (limit,)
        self.warnings = setup.settings.warnings_of(agent)
        if agent.setup.memory and setup.project:
            self.memory = agent_memory(agent, setup.root, trusted=setup.settings.trusted)
        elif agent.setup.memory:
            self.warnings += (f"{agent.name} has no memory, since the host has no workspace.",)
        self._choose_backends(chosen or self._declared_backends())

    def _declared_backends(self) -> Sequence[Backend]:
        models, in_code, in_file = self.tree.setup.models, self.role.model, self.role.agent.model
        if in_code is not None:
            return models.given(in_code)
        return models.named(in_file, self.backends) if in_file else self.backends

    def _choose_backends(self, usual: Sequence[Backend]) -> None:
        """Sets its backends, at the role's effort where they take one."""
        self.backends, agent = usual, self.role.agent
        if level := agent.setup.effort:
            chosen = [each.with_effort(level) if hasattr(each, "with_effort") else None for each in usual]
            if chosen[0] is None:
                self.warnings += (f"The effort of {agent.name} has no effect: {usual[0].name} takes none.",)
            self.backends = [new or old for new, old in zip(chosen, usual, strict=True)]

    @property
    def rules(self) -> Rules:
        return _narrowed(self.limits, self.tree.terms.rules) if self.limits else self.tree.terms.rules

    @property
    def is_fork(self) -> bool:
        return self.depth != self.shown_depth

    # Its loop

    def new_loop(self) -> LoopCore:
        setup = self.tree.setup
        # The pool's limit is the one that users set, so the bus has none of its own.
        bus = BusCore(setup.system, sys.maxsize) if setup.uses_bus and self.role.code is None else None
        return LoopCore(
            self.loop_settings(), setup.system, bus, self.transcript, None if self.depth else setup.gate
        )

    def loop_settings(self) -> LoopSettings:
        setup, role, rules = self.tree.setup, self.role, self.rules
        project, max_turns = setup.project, role.agent.max_turns
        toolset = setup.toolset or getattr(self.backends[0], "toolset", None)
        is_small = toolset == "small" and role.code is None
        delegates = self.shown_depth < setup.max_depth and not any(map(rules.hides, STARTING))
        delegates = delegates and bool(setup.roster.roles)
        # A small agent reads a long text with `read_file`, where that can reach it.
        reads_files = is_small and bool(project) and role.has("read_file") and not rules.hides("read_file")
        gets_notes = not is_small and (not self.depth or role.agent.memory)
        theirs = [each for each in (role.tools, setup.tools) if each]
        provider: Provider = self._provider(delegates)
        if is_small:
            provider = SmallTools(
                provider,
                is_child=self.shown_depth > 0,
                root=self.root,
                agents=setup.roster.agents,
                theirs=theirs,
            )
        return LoopSettings(
            backends=tuple(self.backends),
            limits=msgspec.structs.replace(setup.limits, max_rounds=max_turns) if max_turns else setup.limits,
            provider=provider,
            instructions=self._instructions(theirs, delegates, is_small, reads_files),
            budget=setup.child_budget if self.depth else self.tree.terms.budget,
            hooks=setup.hooks,
            compact=setup.compact,
            facts=None if self.is_fork or is_small else self._facts,
            notes_near=project.notes_near(self.root, rules) if project and gets_notes else None,
            asks_first=True,
            code=role.code,
            new_workflow=setup.new_workflow,
            reads_long_texts=not (reads_files and self.transcript.path),
        )

    def _instructions(
        self, theirs: list[Provider], delegates: bool, is_small: bool, reads_files: bool
    ) -> str:
        project, role = self.tree.setup.project, self.role
        body, is_ours, given = role.agent.body, role.agent.builtin, self.tree.terms.instructions
        if role is PLAIN:
            body = given
            if (is_ours := body == wording.parent(bool(project))) and not delegates:
                body = wording.ALONE
        if project and is_small:
            leads = delegates and not self.shown_depth and role.has(AGENT)
            parts = [small.PARENT if leads else small.CHILD if reads_files else "", "" if is_ours else body]
        else:
            parts = [body, wording.CHILD if self.shown_depth else ""]
            parts.append(f"Your working folder is {self.root}." if project else "")
        if role is not PLAIN and not self.shown_depth and given != wording.parent(bool(project)):
            parts.insert(1, given)
        parts += [*self.notes, self.memory.text if self.memory else ""]
        parts += [text for each in theirs if isinstance(text := getattr(each, "instructions", ""), str)]
        return "\n\n".join(filter(None, parts))

    def _facts(self) -> dict[str, str]:
        """Gives the date and the project's notes. A child gets the root's reading, to spare the disk."""
        facts = dict(self.tree.facts if self.depth and self.tree.facts else self.tree.read_facts())
        if self.depth and not self.role.agent.memory:
            facts.pop("notes", None)
        if self.root is not self.tree.setup.root:
            facts.pop("platform", None)
        return facts

    # Its tools

    def _provider(self, delegates: bool) -> Guard:
        tree, setup, role = self.tree, self.tree.setup, self.role
        is_served = role.servers and setup.settings.trusts(role.agent)
        servers = AgentServers(role.agent, self.root, tree.warn) if is_served else None
        theirs = [
            self.memory and Tools(self.memory.remember),  # first, or another of that name would run unasked
            servers and role.narrowed(servers),
            role.tools,
            setup.tools and role.narrowed(setup.tools),
        ]
        built_in = list(
            setup.project.tools(self.root, self._readable(), self.rules, role) if setup.project else ()
        )
        if delegates:
            built_in += filter(None, (tree.delegating(self), setup.scripts))
        built_in = list(map(role.narrowed, built_in))
        if self.shown_depth:
            built_in.append(_ASK_PARENT)
        elif tree.terms.prompt:
            built_in.append(asking_the_user(tree.approvals, tree.ask_person))
        return self.guarded(Toolbox(list(filter(None, theirs)), built_in, self._say_what_is_amiss, servers))

    def _readable(self) -> tuple[Path, ...]:
        """Lists what it may read outside its root: its memory, and long texts, whose names only it knows."""
        writer = self.transcript.writer
        long_text = writer.store.locate(writer.conversation, blob="result-.txt") if writer else None
        places = (long_text and long_text.with_name("result-*.txt"), self.memory and self.memory.folder)
        return tuple(filter(None, places))

    def guarded(self, tools: Provider) -> Guard:
        tree, project = self.tree, self.tree.setup.project
        toolbox = tools if isinstance(tools, Toolbox) else None

        def rules() -> Rules:
            return self.rules | _MAY_REMEMBER if self.memory else self.rules

        asking, shell = tree.terms.prompt and tree.ask_person, project.shell if project else None
        is_impostor = toolbox.replaces_built_in if toolbox else None
        expand = functools.partial(with_full_name, tree.setup, toolbox)
        return Guard(tools, rules(), self.root, asking, tree.approvals, is_impostor, shell, rules, expand)

    async def _say_what_is_amiss(self) -> None:
        """Warns of rules and settings that have no effect. A warning is an event, so it needs a run."""
        tree, agent = self.tree, self.role.agent
        if not self.depth:
            await tree.check_rules()
            tree.warn(*tree.setup.settings.warnings(), *self.warnings)
        if agent.setup.mcp_servers:
            tree.warn(*absent_servers(agent, await names_of(tree.setup.tools)))
