"""One run of an agent from the catalog: its skills, its model, its worktree and its report."""

import asyncio
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from loguru import logger

from retinue.backends import Backend
from retinue.catalog import Agent, CatalogError
from retinue.delegation.child import Delegation
from retinue.delegation.subagents import Child
from retinue.hosting import wording
from retinue.protocol import Deliverable, Log, RunResult
from retinue.protocol.records import AgentEnrolled, SubagentSpawned
from retinue.system.future import Future, Promise
from retinue.transcript.reading import payloads
from retinue.transcript.wording import worktree_kept
from retinue.workspace import Worktree, WorktreeError, create_worktree, release_worktree, reopen_worktree

if TYPE_CHECKING:
    from retinue.hosting.member import Member


class Assignment(Delegation):
    """`terms` are what the call chose, or for a continued agent what its last generation had."""

    def __init__(
        self,
        caller: "Member",
        agent: Agent,
        terms: AgentEnrolled,
        call_id: str,
        tool: str,
        prompt: str,
        background: bool,
    ) -> None:
        super().__init__(
            call_id, tool, agent.name, prompt, terms.label, background, None, terms.agent_id, terms.generation
        )
        self.caller, self.agent, self.terms = caller, agent, terms
        self.gone: Promise[None] = Promise(None)
        self._previous = caller.live.get(terms.agent_id)
        self._unread: list[str] = []
        self._kept: Worktree | None = None  # until there is proof that nothing in it changed

    def tell(self, message: str) -> bool:
        """False if this generation will not read it."""
        admitted = self.key and self.scope.pool.by_id.get(self.agent_id) is self
        if not admitted or self.ending or self.stopped or (self.parent and self.parent._stopping):
            return False
        if self.run:
            return self.run.steer(wording.from_parent(message))
        self._unread.append(message)
        return True

    # Starting

    def spawn(self) -> Child | Awaitable[Child]:
        """What can be refused is refused before the first wait, so that a background call reports it too."""
        caller, agent, tree = self.caller, self.agent, self.caller.tree
        caller.live[self.agent_id] = self
        if agent.isolation not in (None, "worktree"):
            raise CatalogError(wording.bad_isolation(agent))
        isolated = self.terms.isolated or agent.isolation is not None
        if isolated and not any((folder / ".git").exists() for folder in (caller.root, *caller.root.parents)):
            raise WorktreeError(wording.no_repository(caller.root))
        backends = tree.models.for_agent(tree.catalog, agent, self.terms.model, caller.backends)
        prompt = wording.from_parent(self.prompt) if self.generation > 1 else self._briefing(self.prompt)
        if agent.warning and self.parent:
            self.parent.emit(Log("warning", agent.warning))
        self._enrol(agent_id=self.agent_id, isolated=isolated)
        if isolated or self._previous:
            return self._prepare_and_start(backends, prompt)
        return self._start(backends, prompt, caller.root)

    async def _prepare_and_start(self, backends: Sequence[Backend], prompt: str) -> Child:
        if self._previous and not await self._within_grace(self._previous.gone):
            raise TimeoutError(wording.still_working(self.agent_id))
        self._previous = None
        if not self.terms.isolated:
            return self._start(backends, prompt, self.caller.root)
        if self.terms.worktree:
            self._kept = await reopen_worktree(msgspec.convert(self.terms.worktree, Worktree))
        else:
            self._kept = await create_worktree(self.caller.root, self.agent_id)
            self._enrol(worktree=msgspec.to_builtins(self._kept))
        return self._start(backends, prompt, Path(self._kept.root))

    def _start(self, backends: Sequence[Backend], prompt: str, root: Path) -> Child:
        member = self.caller.child(self.agent, self.agent_id, backends, root)
        if self.generation > 1 and not member.session._has_history:
            brief = None if member.session._is_new else self._first_brief()
            if brief is None:
                raise LookupError(wording.no_history(self.agent_id))
            prompt = f"{self._briefing(brief)}\n\n{prompt}"  # it was stopped before its first step
        run = member.new_loop().run(prompt)
        for message in self._unread:
            run.steer(wording.from_parent(message))
        return Child(run, member.session.path or "")

    def _briefing(self, prompt: str) -> str:
        skills = self.caller.tree.catalog.load_skills(self.agent)
        return wording.with_skills(skills, prompt) if skills else prompt

    def _first_brief(self) -> str | None:
        for _, payload in payloads(self.caller.session.records()):
            if isinstance(payload, SubagentSpawned) and payload.agent_id == self.agent_id:
                return payload.prompt if payload.generation == 1 else None
        return None

    def _enrol(self, **changes: Any) -> None:
        self.terms = msgspec.structs.replace(self.terms, **changes)
        if self.parent:
            self.parent._record(self.terms)

    # Ending

    def wrap_up(self, result: RunResult) -> Awaitable[None] | None:
        return self._release(self._kept) if self._kept else None

    async def _release(self, worktree: Worktree) -> None:
        # While a tool may still be writing, nothing can be proved.
        if (self.run is None or await self._within_grace(self.run.drained)) and not await release_worktree(
            worktree
        ):
            self._kept = None
        elif self.parent and self.parent._stopping:  # no result will name it, so the next run is told
            news = wording.orphaned_worktree(self.agent_id, worktree)
            logger.warning("{}", news)
            if bus := self.scope.bus:
                bus.push(Deliverable("worktree", news))

    async def _within_grace(self, future: Future[None]) -> bool:
        try:
            async with asyncio.timeout(self.scope.pool.rules.drain_grace):
                await future
        except TimeoutError:
            return False
        return True

    def word_result(self, result: RunResult) -> str:
        text = super().word_result(result)
        if self.tool == "task":
            return f"{text}\n\n{worktree_kept(self._kept.path, self._kept.branch)}" if self._kept else text
        if self.run is None and not self._kept:
            return text
        return wording.report(text, None if self.agent.one_shot else self.agent_id, result, self._kept)

    def word_turn(self, result: RunResult, text: str) -> tuple[str, str, str]:
        if self.tool == "task":
            return super().word_turn(result, text)
        bare, label = super().word_result(result), self.label or self.prompt
        return wording.notification(bare, self.agent_id, self.call_id, label, result, self._kept)

    def forgotten(self) -> None:
        live, previous, self._previous = self.caller.live, self._previous, None
        if live.get(self.agent_id) is self:
            del live[self.agent_id]
            if previous and not previous.gone.done():
                live[self.agent_id] = previous
        if previous:  # whoever waits for this generation must still wait for that one
            previous.gone.add_done_callback(lambda _: self.gone.resolve(None))
        else:
            self.gone.resolve(None)
