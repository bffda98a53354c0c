"""The run that stands for a remote child in its parent's process."""

import asyncio
from typing import Any

from msgspec.structs import replace

from retinue.integrations.ray import wire
from retinue.integrations.ray.placement import Group, NoWorker
from retinue.integrations.ray.policies import Inherited, share
from retinue.integrations.ray.services import Services, with_output
from retinue.protocol import AnyEvent, Log, RequestEnded, RequestStarted, RunResult, Spent, Token
from retinue.protocol.spend import spent_beyond
from retinue.protocol.text import one_line
from retinue.runs.cancel_scope import CANCEL, Stop
from retinue.runs.core import CANCELLED, RunCore
from retinue.runs.hooks import GIVES
from retinue.system.future import Promise
from retinue.tools.policy import Guard
from retinue.tools.rules import IN_FORCE

MAX_RESUMES = 3  # the child itself may be what kills its workers
_LOST = (
    "its worker is gone ({}), so its outcome is unknown. It was not run again, and may have "
    "done part or all of its job: check before you repeat it"
)


class BuildFailed(Exception):
    pass


class WorkerLost(Exception):
    pass


class Proxy(RunCore):
    """A run that ends when the remote one ends, and drains when that has. A stop only passes through.

    So a remote child that will not stop is unstoppable, and then wedged, by the parent's usual rules.
    """

    def __init__(
        self, order: bytes, group: Group, policy: Guard | None, *, resumes: bool, restarted: bool
    ) -> None:
        """With `resumes` it outlives a worker. With `restarted`, an earlier process began the child."""
        super().__init__()
        inherited = self.shared.guard.policies if isinstance(self.shared.guard, Inherited) else ()
        self._policies = [*inherited, share(policy, self.shared.approvals)] if policy else inherited
        self._order, self._group, self._restarted = order, group, restarted
        self._child: wire.Child | None = None  # from its placement until it has drained
        self._signalled = self._steerable = False
        self._remote_result: Promise[RunResult] = Promise(None)
        self._resumes_left = MAX_RESUMES if resumes else 0
        self._caps = self.ledger.caps()
        self._steered: list[str] = []
        self._tokens: list[str] | None = None  # while a request is open
        self._last_text = ""  # if the worker is lost, this is all that is left of what the child said
        self._services = services = Services(self, self._policies, self._reply)
        self.on_request, self.on_release, self.on_denied = services.serve, services.release, self.note_denial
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
                return self._lost(f"{loss}; it could not go on elsewhere: {result.detail}")
            return result

    def _lost(self, cause: str) -> RunResult:
        self.built.resolve("")
        return RunResult("failed", self._last_text, "worker-lost", detail=_LOST.format(cause))

    async def _run_on_a_worker(self, resumed: bool) -> RunResult:
        try:
            worker = await self._group.place()
        except NoWorker as error:
            return self._not_built(error)
        if self.cancel_scope.stopped:
            return CANCELLED
        start = wire.Start(
            self._order,
            resumed,
            budgets=[cap.budget for cap in self._caps],
            standing=self._standing(),
            hooks=[[name for name in GIVES if getattr(each, name)] for each in self.hooks],
            policies=[policy.terms for policy in self._policies],
            in_force=IN_FORCE.get(),
        )
        self._child = worker.admit(self)
        self.hold()
        for cap in self._caps:
            cap.watchers[self._send_standing] = None
        self._child.start(start)
        return await self._remote_result

    def _not_built(self, error: Exception) -> RunResult:
        self.built.resolve(error)
        return RunResult("failed", reason="spawn-failed", detail=str(error))

    # To the worker

    def stop(self, cause: Stop = CANCEL, again: bool = False) -> None:
        if not (self._child or self._remote_result.done()):
            super().stop(cause, again)
        elif again or not self._signalled:
            self._signalled = True
            self.cancel_scope.stop(cause)
            if self._child:
                self._child.stop(self.cancel_scope.suspension or CANCEL, again)

    def post(self, text: str, urgent: bool = False) -> bool:
        if not (self._child and self._steerable) or self.cancel_scope.stopped:
            return False
        self._steered.append(text)
        self._child.steer(text)
        return True

    def _reply(self, ticket: int, value: Any, fault: str | None) -> None:
        """Answers a request, after telling the worker of any stop or cap that forbids what it would do."""
        if self.cancel_scope.stopped and not self._remote_result.done():
            self.stop()
        self._send_standing()
        if self._child:
            self._child.answer(ticket, value, fault)

    def _send_standing(self) -> None:
        if self._child and any(standing := self._standing()):
            self._child.catch_up(standing)

    def _standing(self) -> wire.Standing:
        limits = [
            (ledger.budget.max_agents - ledger.agents, ledger.budget.max_agents)
            for ledger in self.ledger.lineage()
            if ledger.budget and ledger.budget.max_agents is not None
        ]
        return wire.Standing(tuple(cap.counted for cap in self._caps), min(limits, default=None))

    # From the worker

    def on_built(self, session_path: str, steerable: bool) -> None:
        self._steerable = steerable
        self.built.resolve(session_path)

    def on_not_built(self, fault: str | None) -> None:
        self._remote_result.resolve(CANCELLED if fault is None else self._not_built(BuildFailed(fault)))

    def on_event(self, event: AnyEvent) -> None:
        if isinstance(event, RequestStarted):
            self._tokens = []
        elif isinstance(event, Token) and self._tokens is not None:
            self._tokens.append(event.text)
        elif isinstance(event, RequestEnded):
            text, self._tokens = "".join(self._tokens or ()), None
            if text.strip() and not event.error:
                self._last_text = text
        self.publish(event)

    def on_charged(self, spent: Spent | None, agents: int) -> None:
        self.ledger.count_agents(agents)
        if spent:  # not the run's `charge`: the usage event comes from whichever run spent it
            self.ledger.charge(spent)

    def on_priced(self, cap: int, size: int, spent: Spent | None) -> None:
        self._caps[cap].learn(size, spent)

    def on_ended(self, result: RunResult, steered: int, reviewed: bool) -> None:
        """`steered` counts the messages that the run took. With `reviewed`, the hooks have seen its end."""
        self._steerable = False
        for message in self._steered[steered:]:
            late = f"The run ended before this message reached it: {one_line(message, 200)}"
            self.publish(Log("warning", late))
        if self.link:
            self.link.reviewed = reviewed
        if self._restarted and result.spent:
            self.ledger.carry_over(spent_beyond(result.spent, self.ledger.spent), None, 0)
        # Whatever else it spent has been reported charge by charge.
        self._remote_result.resolve(with_output(self, replace(result, spent=None)))

    def on_lost(self, cause: str) -> None:
        self._steerable = False
        self._steered.clear()
        if self._tokens is not None:
            self.on_event(RequestEnded("its worker is gone", bool(self._tokens)))
        self._remote_result.fail(WorkerLost(cause))
        self.on_drained()

    def on_drained(self) -> None:
        self._child = None
        self._services.release_all()
        for cap in self._caps:
            del cap.watchers[self._send_standing]
        self.release()
