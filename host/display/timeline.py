"""A recorded tree, laid out for the templates that draw it: on a page of its own, or in the console."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple
from urllib.parse import quote

from retinue.display import text
from retinue.display.axis import Axis
from retinue.display.markup import templates
from retinue.display.recorded import Recording
from retinue.display.tree import Entry, Node, Step
from retinue.protocol import Spent
from retinue.protocol.spend import add_spent

_ALL_OPEN_UP_TO = 15  # agents. In a larger tree, a subtree starts open only if something in it failed.
_GROUP = 50  # more siblings than this are listed in groups
_PART = 100  # entries of a conversation
_LARGE = 2000  # entries, past which a browser is given what is folded away only when that is opened
_MOST_BARS = 300
_COSTLIEST = 3


def page(recording: Recording, name: str) -> str:
    """Renders the timeline as one file, with nothing to fetch."""
    return templates.get_template("timeline.html").render(timeline=Timeline(recording), name=name)


@dataclass(frozen=True, slots=True)
class Total:
    """This sums up one or more subtrees. With `has_unpriced`, any cost is only a part."""

    agents: int
    troubled: int
    spent: Spent | None
    has_unpriced: bool
    start: float
    end: float

    def __add__(self, other: "Total") -> "Total":
        return Total(
            self.agents + other.agents,
            self.troubled + other.troubled,
            add_spent(self.spent, other.spent),
            self.has_unpriced or other.has_unpriced,
            min(self.start, other.start),
            max(self.end, other.end),
        )


class Group(NamedTuple):
    """These siblings fold away together. With a `link`, they are drawn on another page."""

    title: str
    nodes: list[Node]
    total: Total
    is_open: bool
    link: str


class Part(NamedTuple):
    """This is a stretch of a conversation. With a `link`, it is drawn on another page."""

    title: str
    entries: list[Entry]
    is_open: bool
    link: str


class Paging(NamedTuple):
    """Lets a tree be drawn a piece at a time. This page has the root's `part`, or else its last.

    `address(agent, first, part)` leads to a part of its conversation, and its children from `first` on.
    """

    address: Callable[[Node, int, int | None], str]
    part: int | None = None


class Problem(NamedTuple):
    link: str
    agent: str
    what: str
    why: str


class Timeline:
    def __init__(self, recording: Recording, paging: Paging | None = None) -> None:
        self.root, self.now, self.notes = recording.root, recording.now, recording.notes
        self.axis = Axis(recording)
        self._nodes, self._paging = list(self.root.walk()), paging
        self._skipped = recording.skipped
        self._totals: dict[Node, Total] = {}
        for node in reversed(self._nodes):
            start = min((span.start for span in node.spans), default=self.now)
            end = max((span.end or self.now for span in node.spans), default=0)
            own = Total(1, int(bool(node.trouble)), node.spent, node.has_unpriced, start, end)
            self._totals[node] = sum((self._totals[child] for child in node.children.values()), own)
        self.total = self._totals[self.root]
        self._entries = {
            node: [entry for turn in node.turns for entry in turn.entries]
            for node in (*self._nodes, self.root.parent)
            if node
        }
        self._places = {entry: place for each in self._entries.values() for place, entry in enumerate(each)}
        self.is_large = len(self._places) > _LARGE and not paging

    def anchor(self, node: Node, call: Entry | None = None) -> str:
        """Names a place inside what folds away, so that a link to it opens all that is around it."""
        agent = quote("/".join(("main", *node.path)), errors="replace")
        return f"{agent}:{self._places[call]}" if call else agent

    def link(self, node: Node, call: Entry | None = None) -> str:
        """Gives the link to an agent or a call, or nothing if no page has it."""
        part = self._places[call] // _PART if call else None
        is_drawn = node in self._totals and node not in self._skipped
        if self._paging and not (is_drawn and part in (None, self._open_part(node))):
            return f"{self._paging.address(node, 0, part)}#{self.anchor(node, call)}"
        return f"#{self.anchor(node, call)}" if is_drawn else ""

    def _open_part(self, node: Node) -> int:
        chosen = self._paging.part if self._paging and node is self.root else None
        return (len(self._entries[node]) - 1) // _PART if chosen is None else chosen

    def parts(self, node: Node) -> Iterator[Part]:
        entries = self._entries[node]
        for number, first in enumerate(range(0, len(entries), _PART)):
            part, is_open = entries[first : first + _PART], number == self._open_part(node)
            link = self._paging.address(node, 0, number) if self._paging and not is_open else ""
            yield Part(f"Entries {first + 1} to {first + len(part)}", part, is_open, link)

    def bars(self, node: Node) -> list[Step]:
        steps = [step for step in node.steps if step.end > step.start]
        if len(steps) <= _MOST_BARS:
            return steps
        return heapq.nlargest(_MOST_BARS, steps, key=lambda step: step.end - step.start)

    def groups(self, node: Node) -> Iterator[Group]:
        first = 0
        for is_skipped, alike in itertools.groupby(node.children.values(), self._skipped.__contains__):
            while nodes := list(itertools.islice(alike, _GROUP)):
                total = reduce(Total.__add__, (self._totals[each] for each in nodes))
                if len(nodes) < len(node.children):
                    title, is_open = f"children {first + 1} to {first + len(nodes)}", False
                else:
                    title = f"{text.counted(total.agents, 'agent')} below"
                    is_open = node is self.root or total.troubled > 0 or self.total.agents <= _ALL_OPEN_UP_TO
                link = self._paging.address(node, first, None) if is_skipped and self._paging else ""
                yield Group(title, nodes, total, is_open, link)
                first += len(nodes)

    def problems(self) -> list[Problem]:
        """Lists the agents that failed, then the calls that were denied, then other errors."""
        agents = [
            Problem(self.link(node), node.name, "failed" if node.status == "failed" else "", node.trouble)
            for node in self._nodes
            if node.trouble
        ]
        calls = [
            (node, call)
            for node in self._nodes
            for call in node.calls()
            if call.failed and not call.child and (call.denied or node.outcome != "cancelled")
        ]
        return agents + [
            Problem(
                self.link(node, call),
                node.name,
                ("was denied " if call.denied else "had an error in ")
                + text.call_summary(call.title, call.text),
                call.result or "",
            )
            for node, call in sorted(calls, key=lambda pair: not pair[1].denied)
        ]

    def costliest(self) -> list[Node]:
        def weight(node: Node) -> tuple[float, int]:
            return (node.spent.cost or 0, node.spent.total_tokens or 0) if node.spent else (0, 0)

        return heapq.nlargest(_COSTLIEST, (node for node in self._nodes if any(weight(node))), key=weight)

    def stops(self) -> list[float]:
        """Gives for how many seconds the tree stood still after each crash or suspend."""
        pairs = itertools.pairwise(self.root.spans)
        return [after.start - (span.end or 0) for span, after in pairs if span.stop in ("died", "suspended")]
