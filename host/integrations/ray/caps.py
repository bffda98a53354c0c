"""A tree's caps, as the parent reports them and as a worker mirrors them."""

from collections.abc import Callable, Iterator

from retinue.integrations.ray.wire import Caps
from retinue.protocol import AnyEvent
from retinue.protocol.spend import add_spent, spent_beyond
from retinue.runs.budget import Budget, Ledger
from retinue.runs.run import Run
from retinue.runs.subscription import Feed


def capped_ancestors(run: Run) -> Iterator[tuple[Run, Budget]]:
    ancestor = run.parent
    while ancestor is not None:
        budget = ancestor._ledger.budget
        if budget and (budget.max_total_tokens or budget.max_cost):
            yield ancestor, budget
        ancestor = ancestor.parent


def mirror(caps: Caps, below: Ledger) -> None:
    """Chain copies of the ancestors' ledgers above `below`, or bring those copies up to date."""
    for budget, spent in caps:
        copy = below.parent = below.parent or Ledger(budget)
        if spent:  # the copy may be ahead, by spend that is still on its way to the parent
            copy.spent = add_spent(copy.spent, spent_beyond(spent, copy.spent))
        below = copy


class CapWatch(Feed):
    """Tells a capped run's remote descendants when its cap is reached, whoever spent the last of it."""

    __slots__ = ("_run", "listeners")

    def __init__(self, run: Run) -> None:
        super().__init__(1)
        self._run = run
        self.listeners: dict[Callable[[], None], None] = {}

    @classmethod
    def of(cls, run: Run) -> "CapWatch":
        for feed in run._stream.feeds:
            if isinstance(feed, cls) and not feed.cancelled:
                return feed
        watch = cls(run)
        run._stream.feeds += (watch,)
        return watch

    def offer(self, event: AnyEvent) -> None:
        # Every charge below a run is followed by an event on its stream.
        if self._run.exhausted:
            self.cancelled = True
            for listener in self.listeners:
                listener()
