"""Caps on what a run and its descendants may spend, and the ledger that counts it."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real

from msgspec import Struct

from retinue.protocol import Spent
from retinue.protocol.limits import check_at_least
from retinue.protocol.spend import add_spent

_OUTPUT_ALLOWED_FOR = 4000  # tokens, until a reply has been longer
_CHARACTERS_PER_TOKEN = 4
_ALL = 1 + 1e-9  # of a budget, allowing for rounding


@dataclass(frozen=True, kw_only=True, slots=True)
class Budget:
    """A budget's tokens, US dollars and agents cover a run's tree. `max_seconds` is its own working time."""

    max_total_tokens: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None
    max_agents: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_total_tokens", "max_cost", "max_seconds", "max_agents"):
            value = getattr(self, name)
            if isinstance(value, Decimal | Real):  # it is stored, and a record has only int and float
                value = int(value) if isinstance(value, Integral) else float(value)
                object.__setattr__(self, name, value)
            if value is not None:
                check_at_least(value, name, 0)


class Cap:
    """Tracks what is left of a budget, less what requests in flight have reserved, as fractions of it."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.counted: Spent | None = None
        self.watchers: dict[Callable[[], object], None] = {}  # told of each charge once it is reached
        self.unpriced: str | None = None  # why the cost cannot be counted
        self._reserved = 0.0
        self._in_flight = 0
        self._last = (0.0, 1)  # what the last request cost, and its size
        self._longest_output = _OUTPUT_ALLOWED_FOR
        self._dearest_token: float | None = None
        self._replies = 0
        self._first_in_line, self._released = asyncio.Lock(), asyncio.Event()

    def count(self, spent: Spent) -> None:
        self.counted = add_spent(self.counted, spent)
        if spent.cost is None and spent.total_tokens:
            self.note_unpriced("a model")
        if self.watchers and self.reached():
            for watcher in self.watchers:
                watcher()

    def note_unpriced(self, model: str) -> None:
        if self.budget.max_cost is not None and not self.unpriced:
            self.unpriced = (
                f"max-cost: {model} has no known price or reports no usage, so the cap cannot be kept. Give "
                "it a price with --price SPEC=IN,OUT, the host's prices= or the backend's price="
            )

    def reached(self) -> str | None:
        budget, spent = self.budget, self.counted or Spent()
        tokens, cost = spent.total_tokens or 0, spent.cost or 0.0
        if budget.max_seconds == 0:
            return "max-seconds: the cap is 0"
        if budget.max_total_tokens is not None and tokens >= budget.max_total_tokens:
            return f"max-total-tokens: {tokens} tokens spent, and the cap is {budget.max_total_tokens}"
        if budget.max_cost is not None and cost >= budget.max_cost:
            return f"max-cost: ${cost:.4f} spent, and the cap is ${budget.max_cost:g}"
        return self.unpriced

    async def reserve(self, size: int) -> float:
        """Waits for room for a request of `size` characters. One may always go, so the cap can be reached."""
        async with self._first_in_line:
            while (
                self._in_flight
                and self._fraction(self.counted) + self._reserved + self._estimate(size) > _ALL
            ):
                self._released.clear()
                await self._released.wait()
            estimate = self._estimate(size)
            self._in_flight += 1
            self._reserved += estimate
            return estimate

    def learn(self, size: int, spent: Spent | None) -> None:
        self._replies += 1
        if spent is None:
            return
        self._last = (self._fraction(spent), max(1, size))
        self._longest_output = max(self._longest_output, spent.output_tokens or 0)
        if spent.cost:
            tokens = spent.total_tokens or size // _CHARACTERS_PER_TOKEN + 1
            self._dearest_token = max(self._dearest_token or 0, spent.cost / tokens)

    def release(self, reserved: float) -> None:
        self._in_flight -= 1
        self._reserved -= reserved
        self._released.set()

    def _estimate(self, size: int) -> float:
        """Guesses high, since a cheap request says little of the next: a short reply may start long ones."""
        tokens = size // _CHARACTERS_PER_TOKEN + self._longest_output
        guess = self._fraction(Spent(input_tokens=tokens, cost=tokens * (self._dearest_token or 0)))
        if self.budget.max_cost and self._dearest_token is None:
            # It could cost anything. Each reply that was free lets one more go at once.
            guess = max(guess, 1 / max(1, self._replies))
        return max(guess, self._last[0] * max(1, size / self._last[1]))

    def _fraction(self, spent: Spent | None) -> float:
        if spent is None:
            return 0
        tokens, cost = self.budget.max_total_tokens, self.budget.max_cost
        return max(
            (spent.total_tokens or 0) / tokens if tokens else 0, (spent.cost or 0) / cost if cost else 0
        )


class Ledger(Struct, eq=False):
    """Usage is charged up the ancestors as it arrives, so a cap also sees children that are still running.

    It goes on counting after its run's result, since a stopped descendant may yet get a reply.
    """

    parent: "Ledger | None" = None
    budget: Budget | None = None
    cap: Cap | None = None
    spent: Spent | None = None
    agents: int = 0
    on_charge: Callable[[Spent], object] | None = None

    def limit_to(self, budget: Budget | None, so_far: Spent | None = None) -> None:
        """Sets the budget. A run that had no cap until now starts with `so_far` counted against it."""
        self.budget = budget
        if budget is None or (budget.max_total_tokens is budget.max_cost is None and budget.max_seconds != 0):
            self.cap = None
        elif self.cap:
            self.cap.budget, self.cap.unpriced = budget, None
        else:
            self.cap = Cap(budget)
            self.cap.counted = so_far

    def carry_over(self, spent: Spent | None, budgeted: Spent | None, agents: int) -> None:
        """Adds what was spent and started before a restart. The ancestors carry over their own."""
        self.spent, self.agents = add_spent(self.spent, spent), self.agents + agents
        if self.cap:
            self.cap.counted = add_spent(self.cap.counted, budgeted)

    def lineage(self) -> Iterator["Ledger"]:
        ledger: Ledger | None = self
        while ledger is not None:
            yield ledger
            ledger = ledger.parent

    def caps(self) -> list[Cap]:
        above = self.parent.caps() if self.parent else []
        return [self.cap, *above] if self.cap else above

    def charge(self, spent: Spent) -> None:
        self.spent = spent if self.spent is None else self.spent + spent
        if self.cap:
            self.cap.count(spent)
        if self.on_charge:
            self.on_charge(spent)
        if self.parent:
            self.parent.charge(spent)

    def exhausted(self) -> str | None:
        """Says which cap has been reached, here or above, if any has."""
        return (self.cap and self.cap.reached()) or (self.parent.exhausted() if self.parent else None)

    def agent_limit_reached(self) -> int | None:
        if self.budget and (most := self.budget.max_agents) is not None and self.agents >= most:
            return most
        return self.parent.agent_limit_reached() if self.parent else None

    def count_agents(self, number: int) -> None:
        self.agents += number
        if self.parent:
            self.parent.count_agents(number)
