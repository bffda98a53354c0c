"""One run of one of a host's agents: its skills, its model, its worktree and its report."""

import asyncio
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from loguru import logger

from retinue.agent_loop.opening import Plan
from retinue.agent_loop.recovery import kept_worktree
from retinue.catalog import CatalogError
from retinue.delegation.child import Delegation
from retinue.delegation.report import Spec
from retinue.hosting.agents import wording
from retinue.hosting.agents.node import AgentNode
from retinue.hosting.agents.roster import FORK, Role
from retinue.protocol import Deliverable, Log, Message, RunResult
from retinue.protocol import records as r
from retinue.protocol.names import TASK
from retinue.runs.run import Run, run_of
from retinue.system.future import Future, Promise
from retinue.system.world import current_world
from retinue.transcript.transcript import Transcript
from retinue.transcript.wording import worktree_kept
from retinue.workspace import Worktree, WorktreeError, release_worktree, reopen_worktree
from retinue.workspace.handoff import hand_over
from retinue.workspace.worktree_wording import in_worktree
from retinue.workspace.worktrees import plan_worktree, require_own


class _Started(NamedTuple):
    run: Run
    session_path: Path | str


class Assignment(Delegation):
    """One generation of a host's agent. Its `terms` are the call's choices, or the last generation's."""

    def __init__(self, caller: AgentNode, role: Role, call_id: str, spec: Spec) -> None:
        super().__init__(call_id, spec, role.answer_format)
        terms = spec.terms or r.AgentEnrolled(agent_id="", agent_type=role.name, label=spec.label)
        self.caller, self.role, self.agent_type = caller, role, role.name
        self.terms = msgspec.structs.replace(terms, agent_type=role.name, generation=spec.generation)
        self.gone: Promise[None] = Promise(None)
        self.has_no_tools = False
        self.folder = caller.root
        self.transcript: Transcript | None = None
        self._previous: Assignment | None = caller.live.get(terms.agent_id)
        self._kept: Worktree | None = None  # until there is proof that nothing in it changed
        self._handoff = ""

    def tell(self, message: str) -> bool:
        """Leaves a message for the agent. Gives False if this generation will not read it."""
        if not (self.transcript and self.admitted) or self.ending or self.cancel_scope.stopped:
            return False
        text = wording.FROM_PARENT + message
        if self.run:
            return self.run.post(text)
        self.transcript.record(r.Posted(id=current_world().new_id("message"), text=text))
        return True

    # Starting

    def spawn(self) -> _Started | Awaitable[_Started]:
        """Builds the child. It refuses before its first wait, so a background call can report that too."""
        caller, agent = self.caller, self.role.agent
        caller.live[self.agent_id] = self
        if agent.isolation not in (None, "worktree"):
            raise CatalogError(
                f"the file of {agent.name} asks for isolation {agent.isolation!r}, and only `worktree` exists"
            )
        isolated = self.terms.isolated or agent.isolation is not None
        if isolated and not (caller.tree.setup.project and _in_repository(caller.root)):
            raise WorktreeError(f"a worktree needs a git repository, and {caller.root} is not in one")
        if isolated and not caller.tree.setup.settings.trusts_git:
            raise WorktreeError(wording.GIT_NOT_TRUSTED)
        transcript = caller.transcript.child(
            self.agent_id, {"agent-id": self.agent_id, "agent-type": agent.name}
        )
        if agent.warning and self.parent:
            self.parent.publish(Log("warning", agent.warning))
        node = caller.child(self.role, transcript, self.terms.model)
        brief = wording.FROM_PARENT + self.prompt if self.generation > 1 else self._briefing(self.prompt)
        self.transcript = transcript
        if self.is_new_agent:
            self._begin_transcript(transcript)
        if self.earlier is None:
            self._enrol(agent_id=self.agent_id, isolated=isolated)
        if isolated or self.slot or self._previous or not transcript.loaded:
            return self._prepare_and_start(node, brief)
        return self._start(node, brief)

    def _begin_transcript(self, transcript: Transcript) -> None:
        transcript.begin()
        if self.role is FORK:
            history = self.caller.transcript.history
            results = (
                Message("tool", wording.FORKED_RESULT, tool_call_id=call_id) for call_id in history.calls
            )
            transcript.record(r.Briefed(facts=history.facts or {}))
            transcript.record(r.Forked(messages=(*history.view(), *results)))

    async def _prepare_and_start(self, node: AgentNode, brief: str) -> _Started:
        if self._previous and not await self._within_grace(self._previous.gone):
            raise TimeoutError(f"the last run of {self.agent_id} has not stopped yet")
        self._previous = None
        await node.transcript.open()
        await self.wait_for_slot()
        if self.terms.isolated:
            if not self.terms.worktree:
                self._enrol(
                    worktree=msgspec.to_builtins(await plan_worktree(self.caller.root, self.agent_id))
                )
                assert self.parent is not None
                await self.parent.save()  # or a crash could leave one that no transcript names
            elif self.caller.tree.terms.is_strangers:
                await require_own(msgspec.convert(self.terms.worktree, Worktree), self.caller.root)
            self._kept = msgspec.convert(self.terms.worktree, Worktree)
            self._kept = await reopen_worktree(self._kept)
            node.root, node.notes = Path(self._kept.root), (in_worktree(self._kept),)
        return self._start(node, brief)

    def _start(self, node: AgentNode, brief: str) -> _Started:
        self.folder = node.root
        if self.earlier and self.caller.transcript.of_unsettled(self.earlier):
            plan = Plan("resume")
        else:
            if self.generation > 1 and not node.transcript.history.length:
                # It was stopped before its first step.
                brief = f"{self._briefing(self._first_brief())}\n\n{brief}"
            attachments = (self.order and self.order.attachments) or self.attachments
            plan = Plan("new", (Message("user", brief, attachments=attachments),))
        return _Started(run_of(node.new_loop().start(plan)), node.transcript.path or "")

    def _briefing(self, prompt: str) -> str:
        if self.role is FORK:
            return wording.FORKED + prompt
        skills = self.caller.tree.setup.skills_of(self.role.agent)
        return "\n\n".join([*map(wording.skill, skills), "Your task:", prompt]) if skills else prompt

    def _first_brief(self) -> str:
        first = self.caller.transcript.history.children.get(self.agent_id, 1)
        if first and first.order and first.order.prompt:
            return first.order.prompt
        raise LookupError(wording.NO_HISTORY.format(self.agent_id))

    def _enrol(self, **changes: Any) -> None:
        self.terms = msgspec.structs.replace(self.terms, **changes)
        if self.parent:
            self.parent.record(self.terms)

    # Ending

    @property
    def has_wrap_up(self) -> bool:
        return self._kept is not None

    async def wrap_up(self) -> None:
        if (worktree := self._kept) is None:
            return
        # While a tool may still be writing, nothing can be proved.
        if self.run is None or await self._within_grace(self.run.drained):
            if not await release_worktree(worktree):
                self._kept = None
                return
            self._handoff = await hand_over(worktree)
        if self.parent and self.parent.cancel_scope.stopped:
            # No result will name it, so the next run is told.
            news = wording.ORPHANED_WORKTREE.format(self.agent_id, self._worktree_words())
            logger.warning("{}", news)
            self.home.push(Deliverable("worktree", news))

    async def _within_grace(self, future: Future[None]) -> bool:
        try:
            async with asyncio.timeout(self.home.rules.drain_grace):
                await future
        except TimeoutError:
            return False
        return True

    def _worktree_words(self) -> str:
        if self._kept:
            return self._handoff or worktree_kept(self._kept.path, self._kept.branch)
        # One that ends before it has resumed has not opened its worktree again.
        return (kept_worktree(self.earlier) or "") if self.earlier and self.run is None else ""

    def remarks(self) -> list[str]:
        no_tools = wording.HAD_NO_TOOLS.format(self.role.name) if self.has_no_tools else ""
        return list(filter(None, (no_tools, self._worktree_words())))

    def word_result(self, result: RunResult) -> str:
        text = super().word_result(result)
        if self.tool == TASK:
            return "\n\n".join([text, *self.remarks()])
        if self.run is None and not self._worktree_words():
            return text
        return wording.report(
            text, None if self.role.agent.one_shot else self.agent_id, result, self.remarks()
        )

    def word_turn(self, result: RunResult, text: str) -> tuple[str, str, str]:
        if self.tool == TASK:
            return super().word_turn(result, text)
        bare, label = super().word_result(result), self.label or self.prompt
        return wording.notification(
            bare, self.agent_id, self.call_id, label, result, self._kept, self.remarks()
        )

    def forgotten(self) -> None:
        live, previous, self._previous = self.caller.live, self._previous, None
        self.transcript = None
        if live.get(self.agent_id) is self:
            del live[self.agent_id]
            if previous and not previous.gone.done():
                live[self.agent_id] = previous
        if previous:  # whoever waits for this generation must still wait for that one
            previous.gone.add_done_callback(lambda _: self.gone.resolve(None))
        else:
            self.gone.resolve(None)


def _in_repository(root: Path) -> bool:
    return any((folder / ".git").exists() for folder in (root, *root.parents))
