"""A tree of agents, as events or transcripts tell it. Its texts are raw: whoever shows one makes it inert."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from retinue.protocol import Spent
from retinue.protocol.spend import add_spent

ROOT = "main"
DELEGATING_TOOLS = frozenset({"agent", "task", "task_wait"})


@dataclass(slots=True)
class Span:
    """A stretch in which an agent ran. It has no `end` yet, or a `stop` if it left its run unfinished."""

    start: float
    end: float | None = None
    stop: Literal["died", "suspended", "asleep"] | None = None
    detail: str = ""


@dataclass(slots=True)
class Step:
    """This is a stretch of a past run: a model request, tool calls, or a wait for another agent."""

    kind: Literal["model", "tool", "wait"]
    start: float
    end: float
    what: str


@dataclass(slots=True)
class Exchange:
    """This is a child's question, and what its parent replied. `action` is None if it never did."""

    asked_at: float
    question: str
    answered_at: float | None = None
    action: str | None = None
    answer: str = ""


@dataclass(slots=True, eq=False)
class Entry:
    """This is one thing in a conversation. A call's `title` is its tool, and its `text` the arguments.

    A call `ran` from one time to another, and may have started a `child`.
    """

    kind: Literal["prompt", "reply", "news", "call", "mark"]
    at: float
    title: str
    text: str = ""
    result: str | None = None
    ran: tuple[float, float] = (0, 0)
    failed: bool = False
    denied: bool = False
    child: "Node | None" = None


@dataclass(slots=True)
class Turn:
    """This is one prompt and all that came of it. `place` counts the messages before it."""

    start: float
    place: int = 0
    prompt: str = ""
    entries: list[Entry] = field(default_factory=list)
    answer: str = ""
    outcome: str | None = None
    failure: str = ""
    rewound: bool = False


@dataclass(slots=True, eq=False)
class Node:
    """This is one agent, through all its runs. `spent` leaves out what the nodes below it account for."""

    name: str
    parent: "Node | None" = None
    label: str = ""
    state: str = "starting"
    outcome: str | None = None
    activity: str = ""
    spent: Spent | None = None
    spans: list[Span] = field(default_factory=list)
    children: dict[str, "Node"] = field(default_factory=dict)
    # Only a transcript fills these in.
    is_read: bool = False  # or else all that is known of it is what its parent recorded
    started_by: Entry | None = None
    has_unpriced: bool = False  # some of its tokens have no cost
    worktree: dict[str, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    exchanges: list[Exchange] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)

    @property
    def status(self) -> str:
        """Gives the state, or the outcome if the agent has ended badly."""
        if self.state != "done" or self.outcome in (None, "completed"):
            return self.state
        return "interrupted" if self.outcome == "unknown" else str(self.outcome)

    @property
    def trouble(self) -> str:
        """Says what went wrong with it, in this turn or an earlier one. It is empty if nothing did."""
        if self.status == "failed":
            return self.activity or "no reason was recorded"
        if self.status == "interrupted":
            return "was interrupted, so its outcome is unknown"
        failures = [f"in turn {n}: {turn.failure}" for n, turn in enumerate(self.turns, 1) if turn.failure]
        return failures[-1] if failures else ""

    @property
    def running(self) -> bool:
        return bool(self.spans) and self.spans[-1].end is None

    @property
    def path(self) -> tuple[str, ...]:
        """Gives the names on the way down to it. The root's path is empty."""
        return (*self.parent.path, self.name) if self.parent else ()

    def charge(self, spent: Spent | None) -> None:
        self.spent = add_spent(self.spent, spent)
        self.has_unpriced |= bool(spent and spent.total_tokens and spent.cost is None)

    def calls(self) -> Iterator[Entry]:
        return (entry for turn in self.turns for entry in turn.entries if entry.kind == "call")

    def seconds(self, now: float, since: float = -math.inf) -> float:
        """Gives for how long it ran between two times."""
        first = max(bisect.bisect_right(self.spans, since, key=lambda span: span.start) - 1, 0)
        within = itertools.takewhile(lambda span: span.start < now, itertools.islice(self.spans, first, None))
        ends = ((max(span.start, since), now if span.end is None else min(span.end, now)) for span in within)
        return sum(max(end - start, 0) for start, end in ends)

    def child(self, name: str) -> "Node":
        if name not in self.children:
            self.children[name] = Node(name, self)
        return self.children[name]

    def walk(self) -> Iterator["Node"]:
        """Yields this node and then each descendant, parents first."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending.extend(reversed(node.children.values()))

    def total(self) -> Spent | None:
        spent = None
        for node in self.walk():
            spent = add_spent(spent, node.spent)
        return spent
