"""One agent's conversation, written out as plain text."""

import textwrap
from collections.abc import Iterator

from retinue.display import text
from retinue.display.tree import Node


def as_text(node: Node, now: float) -> Iterator[str]:
    """Writes out all of it. What an agent or a tool wrote is indented, so it cannot pose as a heading."""
    parent = f", started by {text.line(node.parent.name)}" if node.parent else ""
    figures = text.figures(node.seconds(now), node.spent)
    yield f"{text.line(node.name)}{parent}: {text.line(node.status)} ({figures})"
    if not node.is_read:
        yield "\nIt has no transcript of its own. This is what its parent recorded."
    for number, turn in enumerate(node.turns, 1):
        yield f"\n== Turn {number}{', taken back' if turn.rewound else ''} =="
        for entry in turn.entries:
            title = f"Call {entry.title}" if entry.kind == "call" else entry.title
            yield f"\n[{text.duration(entry.at - turn.start)}] {text.line(title)}"
            yield from _indented(entry.text)
            if entry.result is not None:
                took = text.duration(node.seconds(entry.ran[1], entry.ran[0]))
                yield f"  {'Error' if entry.failed else 'Result'} after {took}"
                yield from _indented(entry.result)
            elif entry.kind == "call":
                yield "  No result"


def _indented(words: str) -> Iterator[str]:
    if words.strip():
        yield textwrap.indent(text.inert(words).strip("\n"), "    ")
