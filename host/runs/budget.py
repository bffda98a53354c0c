"""Caps on what a run and its descendants may spend, and the ledger that counts it."""

from dataclasses import dataclass

from retinue.protocol import Spent


@dataclass(frozen=True, kw_only=True, slots=True)
class Budget:
    """Tokens and US dollars cover a run's whole tree. `max_seconds` is the run's own working time."""

    max_total_tokens: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_total_tokens", "max_cost", "max_seconds"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be positive, not {value!r}")


class Ledger:
    """Usage is charged up the ancestors as it arrives, so a cap also sees children that are still running."""

    __slots__ = ("budget", "closed", "parent", "spent")

    def __init__(self, budget: Budget | None) -> None:
        self.budget = budget
        self.parent: Ledger | None = None
        self.spent: Spent | None = None
        self.closed = False

    def charge(self, spent: Spent) -> None:
        ledger: Ledger | None = self
        while ledger is not None and not ledger.closed:
            ledger.spent = spent if ledger.spent is None else ledger.spent + spent
            ledger = ledger.parent

    def exhausted(self) -> str | None:
        """Which cap has been reached, here or above."""
        ledger: Ledger | None = self
        while ledger is not None:
            budget, spent = ledger.budget, ledger.spent
            if budget and spent:
                tokens, cost = spent.total_tokens or 0, spent.cost or 0.0
                if budget.max_total_tokens and tokens >= budget.max_total_tokens:
                    return (
                        f"max-total-tokens: {tokens} tokens spent, and the cap is {budget.max_total_tokens}"
                    )
                if budget.max_cost and cost >= budget.max_cost:
                    return f"max-cost: ${cost:.4f} spent, and the cap is ${budget.max_cost:g}"
            ledger = ledger.parent
        return None
