"""Shows the checkers what happens, and keeps the first breach."""

import functools
from dataclasses import dataclass
from typing import Any

from retinue.protocol import AnyEvent, RunEnded
from retinue.protocol import messages as m
from retinue.runs.core import RunCore
from retinue.system.port import Port
from retinue.testing.rules.checkers import ANY_EVENT, AT_END, AT_REST, CHECKERS
from retinue.testing.rules.facts import Facts, RunFacts


@dataclass(frozen=True, slots=True)
class Breach:
    """`scope` is the run scope, pool or bus that it is about, or 0."""

    rule: str
    detail: str
    scope: int = 0


class Watch:
    """A breach is kept and not raised, since the code that is being watched would catch it."""

    def __init__(self, port: Port) -> None:
        self.facts = Facts(port)
        self.breach: Breach | None = None

    def report(self, rule: str, detail: str, scope: int = 0) -> None:
        self.breach = self.breach or Breach(rule, detail, scope)

    def see(self, message: m.ActorMessage) -> None:
        if isinstance(message, m.Turns) and message.ticket not in self.facts.port.tickets:
            return  # its drain has failed, so nobody is shown these
        scope = self.facts.scopes.get(message.scope)
        if not (scope and scope.failed):
            self._check(type(message), message.scope, message)
        self.facts.learn(message)

    def follow(self, run: RunCore) -> None:
        facts = self.facts.runs[run] = RunFacts(run)
        run.stream.listen(functools.partial(self.see_event, facts))

    def see_event(self, run: RunFacts, event: AnyEvent) -> None:
        self._check(ANY_EVENT, 0, run, event)
        self._check(type(event), 0, run, event)
        run.seq, run.ended = event.seq, type(event) is RunEnded

    def at_rest(self) -> None:
        if self.facts.port.closed:
            return
        for key in self.facts.port.endpoints.keys() & self.facts.scopes.keys():
            if not self.facts.scopes[key].failed:
                self._check(AT_REST, key, self.facts.scopes[key])

    def at_end(self) -> None:
        for scope in self.facts.scopes.values():
            if not scope.failed:
                self._check(AT_REST, scope.id, scope)
                self._check(AT_END, scope.id, scope)
        for question in self.facts.questions.values():
            if not question.outcome.done():
                detail = f"the question of {question.child.agent_id} was never resolved"
                self.report("question.swept", detail, question.child.scope.id)

    def _check(self, occasion: object, scope: int, *seen: Any) -> None:
        for rule, checker in CHECKERS.get(occasion, ()):
            if detail := checker(self.facts, *seen):
                self.report(rule, detail, scope)
