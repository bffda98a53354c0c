"""A tree of agents, as events or transcripts tell it. Its texts are raw: whoever shows one makes it inert."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from retinue.protocol import Spent
from retinue.protocol.spend import add_spent

ROOT = "main"
DELEGATING_TOOLS = frozenset({"agent", "task", "task_wait"})


@dataclass(slots=True)
class Span:
    """One run of an agent. It has no `end` while it goes on. If it `crashed`, that is its last record."""

    start: float
    end: float | None = None
    crashed: bool = False


@dataclass(slots=True)
class Step:
    """A stretch of a past run: a model request, tool calls, or a wait for another agent."""

    kind: Literal["model", "tool", "wait"]
    start: float
    end: float
    what: str


@dataclass(slots=True)
class Exchange:
    """A child's question, and what its parent replied. `action` is None if it never did."""

    asked_at: float
    question: str
    answered_at: float | None = None
    action: str | None = None
    answer: str = ""


@dataclass(slots=True)
class Entry:
    """One thing in a conversation. A call's `title` is its tool, and its `text` the arguments."""

    kind: Literal["prompt", "reply", "news", "call", "mark"]
    at: float
    title: str
    text: str = ""
    result: str | None = None
    seconds: float = 0.0
    failed: bool = False


@dataclass(slots=True)
class Turn:
    """What was said in one run, however often that was resumed."""

    start: float
    entries: list[Entry] = field(default_factory=list)
    failure: str = ""

    @property
    def errors(self) -> int:
        return sum(entry.kind == "call" and entry.failed for entry in self.entries)


@dataclass(slots=True, eq=False)
class Node:
    """One agent, through all its runs. `spent` leaves out what the nodes below it account for."""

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
    prompts: list[str] = field(default_factory=list)
    result: str = ""
    worktree: dict[str, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    exchanges: list[Exchange] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)

    @property
    def status(self) -> str:
        """The state, or how it ended if that was not well."""
        if self.state != "done" or self.outcome in (None, "completed"):
            return self.state
        return "interrupted" if self.outcome == "unknown" else str(self.outcome)

    @property
    def trouble(self) -> str:
        """What went wrong with it, in this turn or an earlier one. Empty if nothing did."""
        if self.status == "failed":
            return self.activity or self.result or "no reason was recorded"
        if self.status == "interrupted":
            return "was interrupted, so its outcome is unknown"
        failures = [f"in turn {n}: {turn.failure}" for n, turn in enumerate(self.turns, 1) if turn.failure]
        return failures[-1] if failures else ""

    @property
    def running(self) -> bool:
        return bool(self.spans) and self.spans[-1].end is None

    def seconds(self, now: float) -> float:
        return sum((now if span.end is None else span.end) - span.start for span in self.spans)

    def child(self, name: str) -> "Node":
        if name not in self.children:
            self.children[name] = Node(name, self)
        return self.children[name]

    def walk(self) -> Iterator["Node"]:
        """This node, then each descendant, parents first."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending.extend(reversed(node.children.values()))

    def total(self) -> Spent | None:
        spent = None
        for node in self.walk():
            spent = add_spent(spent, node.spent)
        return spent
