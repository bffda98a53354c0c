"""The host's port, which shows the checkers every message that crosses it, and every event."""

import functools
from collections.abc import Callable
from typing import Any

from retinue.protocol import AnyEvent, RunEnded
from retinue.protocol import messages as m
from retinue.runs.core import RunCore
from retinue.system.port import Port
from retinue.testing.rules.checkers import ANY_EVENT, AT_END, AT_REST, CHECKERS
from retinue.testing.rules.facts import Facts, RunFacts


class WatchedPort(Port):
    def __init__(self, report: Callable[[str, str, int], None], new_id: Callable[[], int]) -> None:
        super().__init__()
        self.facts, self._report, self.new_id = Facts(self), report, new_id

    def send(self, receiver: m.Address, message: m.ActorMessage) -> None:
        self._see(message)
        super().send(receiver, message)

    def _handle(self, message: m.ActorMessage) -> None:
        self._see(message)
        super()._handle(message)

    def actor_died(self, address: m.Address) -> None:
        self.facts.deaths.append(address)
        super().actor_died(address)

    def _fail(self, scope: int | None, reason: str) -> None:
        if not (scope is None or self.closed or any(fault.error in reason for fault in self.facts.faults)):
            self.facts.host_errors.append(reason)
        super()._fail(scope, reason)

    def _see(self, message: m.ActorMessage) -> None:
        if self.closed or (isinstance(message, m.Turns) and message.ticket not in self.tickets):
            return  # nobody is shown the turns of a drain that has failed
        scope = self.facts.scopes.get(message.scope)
        if not (scope and scope.failed):
            self._check(type(message), message.scope, message)
        self.facts.learn(message)

    def follow(self, run: RunCore) -> None:
        facts = self.facts.runs[run] = RunFacts(run)
        run.stream.listen(functools.partial(self._see_event, facts))

    def _see_event(self, run: RunFacts, event: AnyEvent) -> None:
        self._check(ANY_EVENT, 0, run, event)
        self._check(type(event), 0, run, event)
        run.seq, run.ended = event.seq, type(event) is RunEnded

    def check_at_rest(self) -> None:
        for key in self.endpoints.keys() & self.facts.scopes.keys():
            if not (self.closed or self.facts.scopes[key].failed):
                self._check(AT_REST, key, self.facts.scopes[key])

    def check_at_end(self) -> None:
        for scope in self.facts.scopes.values():
            if not scope.failed:
                self._check(AT_REST, scope.id, scope)
                self._check(AT_END, scope.id, scope)
        for question in self.facts.questions.values():
            if not question.outcome.done():
                detail = f"the question of {question.child.agent_id} was never resolved"
                self._report("question.swept", detail, question.child.scope.id)

    def _check(self, occasion: object, scope: int, *seen: Any) -> None:
        for rule, checker in CHECKERS.get(occasion, ()):
            for detail in checker(self.facts, *seen):
                self._report(rule, detail, scope)
