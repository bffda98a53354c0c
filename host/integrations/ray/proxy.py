"""The run that stands for a remote child in its parent's process."""

import asyncio
from typing import Any

from msgspec.structs import replace

from retinue.integrations.ray import wire, wording
from retinue.integrations.ray.channel import Channel
from retinue.integrations.ray.oversight import FarPolicies, NearAuthority
from retinue.integrations.ray.placement import Group, NoWorker
from retinue.integrations.ray.steward import Steward, with_output
from retinue.protocol import AnyEvent, Log, RequestEnded, RequestStarted, RunResult, Token
from retinue.protocol.spend import spent_beyond
from retinue.protocol.text import one_line
from retinue.runs.cancel_scope import CANCEL, Stop
from retinue.runs.core import CANCELLED, RunCore
from retinue.runs.hooks import GIVES
from retinue.system.future import Promise
from retinue.tools.policy import Guard
from retinue.tools.rules import IN_FORCE

MAX_RESUMES = 3  # the child itself may be what kills its workers


class BuildFailed(Exception):
    pass


class WorkerLost(Exception):
    pass


class Proxy(RunCore):
    """It ends when the remote run ends, and drains when that has drained. A stop only passes through.

    So a remote child that will not stop is unstoppable, and then wedged, by the parent's usual rules.
    """

    def __init__(
        self, key: int, order: bytes, group: Group, policy: Guard | None, *, resumes: bool, restarted: bool
    ) -> None:
        """With `resumes` it outlives a worker. With `restarted`, an earlier process began the child."""
        super().__init__()
        inherited = self.shared.guard.authorities if isinstance(self.shared.guard, FarPolicies) else ()
        self._authorities = (
            (*inherited, NearAuthority(policy, self.shared.approvals)) if policy else inherited
        )
        self._restarted = restarted
        self._key, self._order, self._group = key, order, group
        self._channel: Channel | None = None  # from its placement until it has drained
        self._signalled = self._steerable = False
        self._remote_result: Promise[RunResult] = Promise(None)
        self._resumes_left = MAX_RESUMES if resumes else 0
        self._steward = Steward(self, self._authorities, self._reply)
        self._caps = self.ledger.caps()
        self._steered: list[str] = []
        self._tokens: list[str] | None = None  # while a request is open
        self._last_text = ""
        # The session's path, or why there is no child.
        self.built: Promise[str | BaseException] = Promise(None)
        self.result.add_done_callback(lambda _: self.built.resolve(asyncio.CancelledError()))
        self.start(self._follow)

    async def _follow(self, _: RunCore) -> RunResult:
        self.stream.begin()
        await self.save()  # the child may have effects, so its parent's record of it is stored first
        loss = None
        while True:
            try:
                result = await self._run_on_a_worker(resumed=self._restarted or loss is not None)
            except WorkerLost as error:
                loss = str(error)
                if not (self._resumes_left and self.built.done()) or self.cancel_scope.stopped:
                    return self._lost(loss)
                self._resumes_left -= 1
                self._remote_result = Promise(None)
                self.publish(Log("warning", f"Its worker is gone ({loss}), so it goes on elsewhere"))
                continue
            if loss and result.reason in ("spawn-failed", "no-prompt"):  # the latter: nothing was on record
                return self._lost(wording.not_resumed(loss, result.detail))
            return result

    def _lost(self, cause: str) -> RunResult:
        self.built.resolve("")
        return RunResult("failed", self._last_text, "worker-lost", detail=wording.lost(cause))

    async def _run_on_a_worker(self, resumed: bool) -> RunResult:
        try:
            channel = await self._group.place()
        except NoWorker as error:
            self.built.resolve(error)
            return RunResult("failed", reason="spawn-failed", detail=str(error))
        if self.cancel_scope.stopped:
            return CANCELLED
        self._channel = channel
        channel.children[self._key] = self
        self.hold()
        for cap in self._caps:
            cap.watchers[self._send_standing] = None
        start = wire.Start(
            self._key,
            self._order,
            resumed,
            budgets=tuple(cap.budget for cap in self._caps),
            counted=self._counted(),
            agents_left=self._agents_left(),
            hooks=tuple(tuple(name for name in GIVES if getattr(each, name)) for each in self.hooks),
            policies=tuple(authority.terms for authority in self._authorities),
            in_force=IN_FORCE.get(),
        )
        self._send(start)
        return await self._remote_result

    # To the worker

    def _send(self, note: wire.Note) -> None:
        if self._channel:
            self._channel.send(note)

    def stop(self, cause: Stop = CANCEL, again: bool = False) -> None:
        if not (self._channel or self._remote_result.done()):
            super().stop(cause, again)
        elif again or not self._signalled:
            self._signalled = True
            self.cancel_scope.stop(cause)
            self._send(wire.Stop(self._key, self.cancel_scope.suspension or CANCEL, again))

    def post(self, text: str, urgent: bool = False) -> bool:
        if not self._steerable or self.cancel_scope.stopped:
            return False
        self._steered.append(text)
        self._send(wire.Steer(self._key, text))
        return True

    def _reply(self, ticket: int, value: Any, fault: str | None) -> None:
        """The worker hears first of a stop or a cap that forbids what it was about to do."""
        if self.cancel_scope.stopped and not self._remote_result.done():
            self.stop()
        if self._caps:
            self._send_standing()
        if agents_left := self._agents_left():
            self._send(agents_left)
        self._send(wire.Return(self._key, ticket, value, fault))

    def _counted(self) -> wire.Counted:
        return tuple(cap.counted for cap in self._caps)

    def _agents_left(self) -> wire.AgentsLeft | None:
        limits = [
            (ledger.budget.max_agents - ledger.agents, ledger.budget.max_agents)
            for ledger in self.ledger.lineage()
            if ledger.budget and ledger.budget.max_agents
        ]
        return wire.AgentsLeft(self._key, *min(limits)) if limits else None

    def _send_standing(self) -> None:
        self._send(wire.Standing(self._key, self._counted()))

    # From the worker

    def receive(self, note: wire.Note) -> None:
        match note:
            case wire.Emitted():
                self._note_text(note.event)
                self.publish(note.event)
            case wire.Charged():
                self.ledger.count_agents(note.agents)
                if note.spent:  # not the run's `charge`: the usage event comes from whichever run spent it
                    self.ledger.charge(note.spent)
            case wire.Denied():
                self.note_denial(note.denial)
            case wire.Call():
                self._steward.serve(note)
            case wire.Release():
                self._steward.release(note.ticket)
            case wire.Learned():
                self._caps[note.cap].learn(note.size, note.spent)
            case wire.Built():
                self._steerable = note.steerable
                self.built.resolve(note.session_path)
            case wire.NotBuilt(fault=None):
                self._remote_result.resolve(CANCELLED)
            case wire.NotBuilt():
                self.built.resolve(BuildFailed(note.fault))
                self._remote_result.resolve(RunResult("failed", reason="spawn-failed", detail=note.fault))
            case wire.Ended():
                self._end(note)
            case wire.Drained():
                self._let_go()

    def lose(self, cause: str) -> None:
        self._steerable = False
        self._steered.clear()
        if self._tokens is not None:
            self.publish(RequestEnded(wording.WORKER_GONE, bool(self._tokens)))
            self._tokens = None
        self._remote_result.fail(WorkerLost(cause))
        self._let_go()

    def _note_text(self, event: AnyEvent) -> None:
        """If the worker is lost, this is all that is left of what the child said."""
        if isinstance(event, RequestStarted):
            self._tokens = []
        elif isinstance(event, Token) and self._tokens is not None:
            self._tokens.append(event.text)
        elif isinstance(event, RequestEnded):
            text, self._tokens = "".join(self._tokens or ()), None
            if text.strip() and not event.error:
                self._last_text = text

    def _end(self, ended: wire.Ended) -> None:
        self._steerable = False
        for message in self._steered[ended.steered :]:
            self.publish(
                Log("warning", f"The run ended before this message reached it: {one_line(message, 200)}")
            )
        if self.link:
            self.link.reviewed = ended.reviewed
        if self._restarted and ended.result.spent:
            self.ledger.carry_over(spent_beyond(ended.result.spent, self.ledger.spent), None, 0)
        # Whatever else it spent has been reported charge by charge.
        self._remote_result.resolve(with_output(self, replace(ended.result, spent=None)))

    def _let_go(self) -> None:
        assert self._channel is not None
        del self._channel.children[self._key]
        self._channel = None
        self._steward.release_all()
        for cap in self._caps:
            del cap.watchers[self._send_standing]
        self.release()
