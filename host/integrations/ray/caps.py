"""A tree's caps and its limit on requests, as a worker sees them. The parent holds the real ones."""

import math

from retinue.integrations.ray import wire
from retinue.integrations.ray.line import Line
from retinue.protocol import Spent
from retinue.protocol.spend import add_spent, spent_beyond
from retinue.runs.budget import Budget, Cap, Ledger
from retinue.runs.gate import Gate


class FarCap(Cap):
    """It counts here too, so that a run sees at once when its own spend reaches the cap."""

    def __init__(self, budget: Budget, index: int, line: Line) -> None:
        super().__init__(budget)
        self._index, self._line = index, line

    def catch_up(self, counted: Spent | None) -> None:
        if counted:  # this copy may be ahead, by spend that is still on its way to the parent
            self.counted = add_spent(self.counted, spent_beyond(counted, self.counted))

    async def reserve(self, size: int) -> float:
        """Gives the ticket under which the parent holds the reservation."""
        return await self._line.hold(wire.Reserve(self._index, size))

    def learn(self, size: int, spent: Spent | None) -> None:
        self._line.send(wire.Learned(self._line.key, self._index, size, spent))

    def release(self, reserved: float) -> None:
        self._line.release(int(reserved))


def chain_above(ledger: Ledger, caps: list[FarCap]) -> None:
    for cap in caps:
        ledger.parent = Ledger(None)
        ledger = ledger.parent
        ledger.cap = cap


class FarGate(Gate):
    """Each model request waits here for the parent, which alone knows the tree's spend, stops and limit."""

    def __init__(self, line: Line) -> None:
        super().__init__(math.inf)
        self._line = line
        self._held: list[int] = []

    def try_enter(self) -> bool:
        return False

    async def enter(self, party: object = None) -> None:
        self._held.append(await self._line.hold(wire.Turn()))

    def leave(self) -> None:
        self._line.release(self._held.pop())
