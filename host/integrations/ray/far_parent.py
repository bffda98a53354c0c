"""The parent of a worker's child, which is in another process."""

from retinue.integrations.ray import wire
from retinue.integrations.ray.caps import FarCap, FarGate, chain_above
from retinue.integrations.ray.line import Line
from retinue.protocol import AnyEvent, Log, RunEnded, RunStarted, Subagent, Token
from retinue.protocol.text import describe
from retinue.runs.core import RunCore

TOKEN_LINGER = 0.02


class FarParent(RunCore):
    """It has no body. Its stream, ledger and gate, which a child attaches to, lead down the line."""

    def __init__(self, line: Line, start: wire.Start) -> None:
        super().__init__(gate=FarGate(line))
        self._line, self.ledger = line, line.unreported
        self._caps = [FarCap(budget, index, line) for index, budget in enumerate(start.budgets)]
        chain_above(self.ledger, self._caps)
        self.catch_up(start.counted)
        self.stream.backlog = None
        self.stream.listen(self._relay)

    def catch_up(self, counted: wire.Counted) -> None:
        for cap, spent in zip(self._caps, counted, strict=True):
            cap.catch_up(spent)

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
