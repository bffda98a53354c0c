"""How many children a run's tree may still start."""

import msgspec

from retinue.delegation import wording
from retinue.delegation.child import Delegation
from retinue.protocol import Denial
from retinue.protocol.messages import PoolRules
from retinue.protocol.records import EXCERPT_LIMIT
from retinue.protocol.text import excerpt
from retinue.runs.core import RunCore

DEFAULT_MAX_AGENTS = 200


class Quota:
    """The default cap is for the whole tree of a `Host`'s run whose budget has no `max_agents`.

    A run that serves an outside parent lasts for a whole session, so there each child is a tree of its own.
    """

    def __init__(self, root: RunCore | None, rules: PoolRules) -> None:
        self.has_defaults, self._started = False, 0
        if root and root.rounds and rules.queues:
            self.has_defaults = all(
                ledger.budget is None or ledger.budget.max_agents is None for ledger in root.ledger.lineage()
            )
            self._started = state.agents if (state := root.transcript.history.run) else 0

    def take(self, run: RunCore, child: Delegation) -> str | None:
        """Count a new child of `run`, or give the reason for refusing it."""
        limit = run.ledger.agent_limit_reached()
        if limit is None and self.has_defaults and self._started >= DEFAULT_MAX_AGENTS:
            limit = DEFAULT_MAX_AGENTS
        if limit is None:
            self.count(run, 1)
            return None
        note_refusal(run, child, refusal := wording.too_many_agents(limit))
        return refusal

    def count(self, run: RunCore, number: int) -> None:
        self._started += number
        run.ledger.count_agents(number)


def note_refusal(run: RunCore, child: Delegation, reason: str) -> None:
    """List a child that a limit refused in the result's `denials`."""
    order = {"agent-type": child.agent_type, "prompt": excerpt(child.prompt, EXCERPT_LIMIT)}
    arguments = msgspec.json.encode(order).decode()
    run.note_denial(Denial(child.tool, arguments, reason, run.link.agent_id if run.link else None))
