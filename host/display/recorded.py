"""The tree of a run, from its transcripts. They may be cut short, missing, or still being written."""

import bisect
import itertools
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from retinue.display import text
from retinue.display.recorded_agent import AgentLog
from retinue.display.tree import ROOT, Entry, Node, Span, Turn
from retinue.protocol import Denial
from retinue.protocol.records import Record, SubagentSpawned
from retinue.stores.base import unless_unreadable
from retinue.transcript.children import Delegated, key_of

Lineage = tuple[SubagentSpawned, ...]  # how each agent on the way down was started. The root's is empty.
RecordsOf = Callable[[Lineage], Iterable[Record]]
_COMPARED = 200  # characters, since a denial has only the start of its arguments
_STOPS = {"died": "Stopped, as its process died", "suspended": "Suspended", "asleep": "Fell asleep"}


@dataclass(slots=True)
class Recording:
    """A tree as it was read at the time `now`.

    `skipped` are the agents whose own transcripts were not wanted. `unread` messages wait for the root.
    """

    root: Node
    now: float
    notes: list[str]
    skipped: set[Node]
    unread: list[str]


def read_tree(records_of: RecordsOf, *, live: bool, wanted: Callable[[Node], bool] = bool) -> Recording:
    """Reads a tree, and each child's transcript that is `wanted`. A `live` one is still being written.

    The tree is read level by level. A child's `TranscriptError` only makes a note.
    """
    root, missing, skipped = Node(ROOT), 0, set()
    top = AgentLog(root, records_of(()))
    _set_state(top, live)
    root.label = next((turn.prompt for turn in root.turns if turn.prompt and not turn.rewound), "")
    pending: deque[tuple[Lineage, AgentLog]] = deque([((), top)])
    while pending:
        above, parent = pending.popleft()
        for name, generations in _children_of(parent).items():
            node, records = parent.node.child(name), []
            spawn = next((each.spawn for each in reversed(generations) if each.spawn), None)
            if not wanted(node):
                skipped.add(node)
            elif spawn:
                with unless_unreadable():
                    records = list(records_of((*above, spawn)))
                missing += not records
            if spawn and records:
                pending.append(((*above, spawn), own := AgentLog(node, records)))
                _set_state(own, live)
            _add_parents_record(node, generations, parent, live)
    # Unless the tree sleeps, an agent that has not ended is running now.
    if root.state == "done" or not (root.spans and root.spans[-1].stop == "asleep"):
        for span in (span for node in root.walk() if node.state != "done" for span in node.spans[-1:]):
            span.end = span.stop = None
    _explain_stops(root)
    _mark_denials(root, top.denials)
    unread = [posted.text for posted in top.history.inbox.values()]
    return Recording(root, time.time(), [*_notes(root, missing), *worktree_notes(root)], skipped, unread)


def _mark_denials(root: Node, denials: list[Denial]) -> None:
    denied = {(each.agent_id or ROOT, each.tool, each.arguments[:_COMPARED]) for each in denials}
    for node in root.walk() if denied else ():
        for call in node.calls():
            call.denied = call.failed and (node.name, call.title, call.text[:_COMPARED]) in denied


def _notes(root: Node, missing: int) -> Iterator[str]:
    if root.running:
        yield "It is still running."
    elif root.outcome == "unknown":
        yield "The run has no recorded end, so its process died. `retinue resume` goes on from there."
    elif root.outcome == "suspended":
        yield "The run is suspended. `retinue resume` goes on from there."
    if missing:
        yield (
            f"No transcript could be read for {text.counted(missing, 'agent')}: "
            "each row has what the parent recorded, descendants' spend included."
        )


def worktree_notes(root: Node) -> list[str]:
    """Gives a line for each worktree that is still on disk."""
    return [
        text.line(f"{node.name} has a worktree at {path}, on the branch {node.worktree.get('branch')}", 4096)
        for node in root.walk()
        if node.worktree and os.path.isdir(path := node.worktree.get("path", ""))
    ]


def _children_of(parent: AgentLog) -> dict[str, list[Delegated]]:
    """Gives, by agent id, what the parent recorded each time that it started or continued a child."""
    generations = defaultdict(list)
    for child in parent.history.children.by_key.values():
        generations[child.agent_id].append(child)
    return generations


def _set_state(own: AgentLog, live: bool) -> None:
    """Sets an agent's state, outcome and activity from its own transcript."""
    node, run = own.node, own.history.run
    node.state = "done"
    if run and run.closed:
        node.outcome = "suspended" if run.closed.reason == "suspended" else run.closed.outcome
        node.activity = node.turns[-1].failure if node.outcome == "failed" else ""
    elif run and live and not run.suspended:
        node.state, node.activity = own.doing()
    elif run:
        node.outcome = "suspended" if run.suspended or run.waiting else "unknown"


def _add_parents_record(node: Node, generations: list[Delegated], parent: AgentLog, live: bool) -> None:
    """Adds what a parent recorded of a child, for whatever the child's transcript cannot tell."""
    last = generations[-1]
    node.label = next((each.order.label for each in generations if each.order and each.order.label), "")
    node.worktree = (last.terms and last.terms.worktree) or {}
    if not node.spans:
        node.state, node.outcome = "queued" if last.is_queued else "working", None
        if not live:
            node.state, node.outcome = "done", "unknown"
        node.spent = parent.spent_late.get(node.name)
        for each in generations:
            _add_turn_from_parent(node, each, parent.settled_at.get(key_of(node.name, each.generation)))
    if last.settled:
        node.state, node.outcome = "done", last.settled.outcome
        node.activity = (node.activity or last.settled.result) if node.outcome == "failed" else ""
    elif node.outcome in (None, "unknown") and parent.node.outcome in ("suspended", "cancelled"):
        node.state, node.outcome, node.activity = "done", parent.node.outcome, ""  # only the root records it
    elif node.state != "done" and last.asked and not last.asked.answer:
        node.state, node.activity = "asking", last.asked.question.message


def _add_turn_from_parent(node: Node, child: Delegated, end: float | None) -> None:
    prompt = (child.order and child.order.prompt) or ""
    node.turns.append(turn := Turn(child.since, 0, prompt, [Entry("prompt", child.since, "Prompt", prompt)]))
    node.spans.append(Span(child.since, end) if end else Span(child.since, child.since, "died"))
    if child.settled and end:
        turn.answer, turn.outcome = child.settled.result, child.settled.outcome
        turn.entries.append(Entry("reply", end, "Reply", turn.answer))
        node.charge(child.settled.spent)


def _explain_stops(root: Node) -> None:
    """Gives each unfinished run its true end and the reason, and marks that in the conversation."""
    nodes = list(root.walk())
    for node in reversed(nodes):  # a parent that died while it waited was alive as long as its children wrote
        ends = sorted(span.end or 0 for child in node.children.values() for span in child.spans)
        for span, resumed in _stops(node):
            if span.stop == "died" and (earlier := bisect.bisect_left(ends, resumed)):
                span.end = max(span.end or 0, ends[earlier - 1])
    for node in nodes:
        for span, resumed in _stops(node):
            if node.parent and span.stop == "died":  # it stopped when its parent did, and for that reason
                begun = bisect.bisect_right(node.parent.spans, span.start, key=lambda each: each.start)
                around = node.parent.spans[max(begun - 1, 0)]
                if around.stop and around.end and (span.end or 0) <= around.end < resumed:
                    span.end, span.stop = around.end, around.stop
            assert span.stop and span.end is not None
            _mark(node, Entry("mark", span.end, _STOPS[span.stop], span.detail))
            if resumed < math.inf:
                _mark(node, Entry("mark", resumed, f"Resumed after {text.duration(resumed - span.end)}"))


def _stops(node: Node) -> list[tuple[Span, float]]:
    """Lists each span that left its run unfinished, and when the next began."""
    starts = itertools.chain((span.start for span in node.spans[1:]), [math.inf])
    return [(span, start) for span, start in zip(node.spans, starts, strict=False) if span.stop]


def _mark(node: Node, mark: Entry) -> None:
    if place := bisect.bisect_right(node.turns, mark.at, key=lambda turn: turn.start):
        bisect.insort(node.turns[place - 1].entries, mark, key=lambda entry: entry.at)
