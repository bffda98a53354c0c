"""How many children a run's tree may still start."""

from collections import Counter

import msgspec

from retinue.delegation import wording
from retinue.delegation.child import Delegation
from retinue.protocol import Denial
from retinue.protocol.messages import PoolRules
from retinue.protocol.records import EXCERPT_LIMIT
from retinue.protocol.text import excerpt
from retinue.runs.core import RunCore

DEFAULT_CAPS = {"model": 200, "script": 1000}  # the application's own code has none


class Quota:
    """The default caps are for the whole tree of a `Host`'s run whose budget has no `max_agents`.

    A run that serves an outside parent lasts for a whole session, so there each child is a tree of its own.
    """

    def __init__(self, root: RunCore | None, rules: PoolRules) -> None:
        self.has_defaults, self._started = False, Counter[str]()
        if root and root.rounds and rules.queues:
            self.has_defaults = all(
                ledger.budget is None or ledger.budget.max_agents is None for ledger in root.ledger.lineage()
            )
            if state := root.transcript.history.run:
                self._started.update(model=state.agents - sum(state.agents_by.values()), **state.agents_by)

    def take(self, run: RunCore, child: Delegation) -> str | None:
        """Counts a new child of `run`, or gives the reason for refusing it."""
        limit, default = run.ledger.agent_limit_reached(), DEFAULT_CAPS.get(_starter(child))
        if limit is None and self.has_defaults and default and self._started[_starter(child)] >= default:
            limit = default
        if limit is None:
            self.count(run, child, 1)
            return None
        note_refusal(run, child, refusal := wording.too_many_agents(limit))
        return refusal

    def count(self, run: RunCore, child: Delegation, number: int) -> None:
        self._started[_starter(child)] += number
        run.ledger.count_agents(number)


def _starter(child: Delegation) -> str:
    return child.order.by if child.order else "model"


def note_refusal(run: RunCore, child: Delegation, reason: str) -> None:
    """Lists a child that a limit refused in the result's `denials`."""
    order = {"agent-type": child.agent_type, "prompt": excerpt(child.prompt, EXCERPT_LIMIT)}
    arguments = msgspec.json.encode(order).decode()
    agent_id = run.link.agent_id if run.link else None
    run.note_denial(Denial(child.tool, arguments, reason, agent_id), child.call_id)
