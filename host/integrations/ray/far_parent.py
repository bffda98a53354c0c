"""The parent of a worker's child, which is in another process."""

from retinue.integrations.ray import wire
from retinue.integrations.ray.caps import FarCap, FarGate, chain_above
from retinue.integrations.ray.line import Line
from retinue.integrations.ray.oversight import FarAuthority, FarPolicies, far_hooks
from retinue.protocol import AnyEvent, Log, RunEnded, RunStarted, Subagent, Token
from retinue.protocol.records import CallDenied, Payload
from retinue.protocol.text import describe
from retinue.runs.budget import Budget, Ledger
from retinue.runs.core import RunCore

TOKEN_LINGER = 0.02


class FarParent(RunCore):
    """It has no body. What a child takes from it leads down the line: stream, ledger, gate, hooks, rules."""

    def __init__(self, line: Line, start: wire.Start) -> None:
        hooks = tuple(far_hooks(line, index, names) for index, names in enumerate(start.hooks))
        super().__init__(gate=FarGate(line), hooks=hooks)
        if start.policies:
            self.shared.guard = FarPolicies([FarAuthority(line, *each) for each in enumerate(start.policies)])
        self._line, self.ledger = line, line.unreported
        self._caps = [FarCap(budget, index, line) for index, budget in enumerate(start.budgets)]
        self._headcount = self.ledger.parent = Ledger(None)
        chain_above(self._headcount, self._caps)
        if start.agents_left:
            self.limit_agents(start.agents_left)
        self.catch_up(start.counted)
        self.stream.backlog = None
        self.stream.listen(self._relay)

    def catch_up(self, counted: wire.Counted) -> None:
        for cap, spent in zip(self._caps, counted, strict=True):
            cap.catch_up(spent)

    def limit_agents(self, note: wire.AgentsLeft) -> None:
        self._headcount.limit_to(Budget(max_agents=note.limit))
        self._headcount.agents = note.limit - note.left + self.ledger.agents

    def record(self, payload: Payload) -> None:
        if isinstance(payload, CallDenied):  # the top of a tree records the denials of all
            self._line.send(wire.Denied(self._line.key, payload.denial))

    def _relay(self, event: AnyEvent) -> None:
        innermost = event = event.inner if isinstance(event, Subagent) else event
        if isinstance(event, RunStarted | RunEnded):  # the proxy has its own
            return
        while isinstance(innermost, Subagent):
            innermost = innermost.inner
        line = self._line
        try:
            line.send(wire.Emitted(line.key, event), TOKEN_LINGER if isinstance(innermost, Token) else 0)
        except Exception as error:
            dropped = Log("error", f"A {innermost.type} event could not be sent: {describe(error)}")
            line.send(wire.Emitted(line.key, dropped))
