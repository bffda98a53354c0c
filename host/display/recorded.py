"""The tree of a run, from its transcripts. They may be cut short, missing, or still being written."""

import bisect
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from retinue.display import text
from retinue.display.recorded_agent import Entries, Hearsay, Reader, entries_in
from retinue.display.tree import ROOT, Node
from retinue.protocol.records import Record, SubagentSpawned
from retinue.protocol.spend import add_spent
from retinue.stores.base import TranscriptError

Lineage = tuple[SubagentSpawned, ...]  # how each agent on the way down was started. The root's is empty.
RecordsOf = Callable[[Lineage], list[Record]]


@dataclass(slots=True)
class Recording:
    root: Node
    now: float
    notes: list[str]


def read_tree(records_of: RecordsOf, *, live: bool) -> Recording:
    """`live` says that the tree is being written. A child's `TranscriptError` only makes a note."""
    root = Node(ROOT)
    pending: list[tuple[Lineage, Node, Hearsay]] = []

    def read(lineage: Lineage, node: Node, entries: Entries) -> None:
        pending.extend((lineage, child, said) for child, said in Reader(node, live).read(entries).items())

    read((), root, list(entries_in(records_of(()))))
    missing = 0
    while pending:
        above, node, said = pending.pop()
        if said.spawned and (entries := _read_child(records_of, (*above, said.spawned))):
            read((*above, said.spawned), node, entries)
        elif node.prompts:
            missing += 1
        _complete(node, said, live)
    _stretch_crashed_runs(root)

    notes = []
    if root.running:
        notes.append("It is still running.")
    elif root.outcome == "unknown":
        notes.append("The run has no recorded end, so its process died. `retinue resume` goes on from there.")
    elif root.outcome == "suspended":
        notes.append("The run is suspended. `retinue resume` goes on from there.")
    if missing:
        notes.append(
            f"No transcript could be read for {text.counted(missing, 'agent')}: "
            "each row has what the parent recorded, descendants' spend included."
        )
    return Recording(root, time.time(), [*notes, *worktree_notes(root)])


def worktree_notes(root: Node) -> list[str]:
    """A line for each worktree that is still on disk."""
    return [
        text.line(
            f"{node.name} has a worktree at {folder}, on the branch {node.worktree.get('branch')}", 4096
        )
        for node in root.walk()
        if os.path.isdir(folder := node.worktree.get("path", ""))
    ]


def _read_child(records_of: RecordsOf, lineage: Lineage) -> Entries:
    try:
        return list(entries_in(records_of(lineage)))
    except TranscriptError:
        return []


def _complete(node: Node, said: Hearsay, live: bool) -> None:
    if not node.spans:
        node.spans = list(said.spans.values())
        for spent in said.spent.values():
            node.spent = add_spent(node.spent, spent)
        node.state, node.outcome = ("working", None) if live else ("done", "unknown")
    if said.outcome or (node.running and not live):
        node.state, node.outcome = "done", said.outcome or "unknown"
        if node.outcome != "failed":
            node.activity = ""
    # Only the root records a suspend, which holds for all that were at work below it.
    if node.outcome == "unknown" and not said.outcome and node.parent and node.parent.outcome == "suspended":
        node.state, node.outcome = "done", "suspended"
    for span in node.spans if node.state == "done" else node.spans[:-1]:
        if span.end is None:
            span.end = span.start
    if node.running and node.exchanges and node.exchanges[-1].action is None:
        node.state, node.activity = "asking", node.exchanges[-1].question


def _stretch_crashed_runs(root: Node) -> None:
    """A parent that died while it waited was alive for as long as its children wrote."""
    for node in reversed(list(root.walk())):
        ends = sorted(span.end or 0 for child in node.children.values() for span in child.spans)
        for index, span in enumerate(node.spans):
            following = node.spans[index + 1].start if index + 1 < len(node.spans) else math.inf
            if span.crashed and span.end is not None and (earlier := bisect.bisect_left(ends, following)):
                span.end = max(span.end, ends[earlier - 1])
