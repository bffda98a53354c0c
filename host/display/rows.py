"""A tree drawn as rows of a terminal."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from retinue.display import text
from retinue.display.tree import Node
from retinue.protocol import Spent

# In the order in which agents get a row when there are too few.
_STYLES = {
    "asking": "bold magenta",
    "wedged": "bold red",
    "failed": "red",
    "working": "cyan",
    "waiting": "yellow",
    "draining": "blue",
    "starting": "dim",
    "queued": "dim",
    "interrupted": "yellow",
    "suspended": "yellow",
    "cancelled": "yellow",
    "done": "green",
}
_RANKS = {status: rank for rank, status in enumerate(_STYLES)}
_CROWD = 12  # agents; no more than this get a row each
# Under what the progress bar counts each status. Any other is "working".
_COUNTED_AS = {name: name for name in ("queued", "done", "failed", "suspended")}
_COUNTED_AS |= {"cancelled": "failed", "interrupted": "failed"}
_DEEPEST_INDENT = 24
_GAP = "  "


def draw(
    root: Node, now: float, *, width: int, height: int | None = None, unseen: Counter[str] | None = None
) -> list[Text]:
    """Draws a heading, a row for each agent, and the total. `unseen` counts further agents by status.

    On a screen of some `height`, a crowd gets a progress bar, and only those that need attention get rows.
    """
    shown = set(nodes := list(root.walk()))
    counts = Counter(_COUNTED_AS.get(node.status, "working") for node in nodes[1:]) + (unseen or Counter())
    room = math.inf if height is None else min(_CROWD, height - 3)
    if is_crowd := counts.total() > room or bool(unseen):
        shown = _choose(root, [node for node in nodes if node.status not in ("queued", "done")], room)
    table = [["agent", "state", "time", "tokens", "cost", ""]]
    listed = [(indent, node, text.line(node.name)) for indent, node in _indented(root, shown)]
    shared = _shared_starts(name for _, _, name in listed)
    for indent, node, name in listed:
        name = _fitted(indent, name, shared[_kind(name)], max(width * 2 // 5, 12))
        doing = " · ".join(filter(None, (text.line(node.activity), text.line(node.label, 120))))
        table.append([name, text.line(node.status, 12), *_figures(node.seconds(now), node.spent), doing])
    seconds, tokens, cost = _figures(root.seconds(now), root.total())
    at_least = "≥" if cost and any(node.has_unpriced for node in nodes) else ""
    table.append(["total", "", seconds, tokens, at_least + cost, text.counted(len(nodes), "agent")])
    rows = _align(table)
    rows[0].style, rows[-1].style = "dim", "bold"
    if is_crowd and counts:
        rows.insert(-1, _bar(counts, min(20, width // 8)))
    for row in rows:
        row.rstrip()
        row.truncate(width, overflow="ellipsis")
    return rows


def _choose(root: Node, nodes: list[Node], room: float) -> set[Node]:
    """Chooses the agents that most need attention, each with its ancestors."""
    shown = {root}
    for node in sorted(nodes, key=lambda node: _RANKS.get(node.status, 0)):
        if len(shown) >= room:
            break
        lineage: list[Node] = []
        while node not in shown and node.parent is not None:
            lineage.append(node)
            node = node.parent
        if len(shown) + len(lineage) <= room:
            shown.update(lineage)
    return shown


def _indented(root: Node, shown: set[Node]) -> Iterator[tuple[str, Node]]:
    pending = [("", "", root)]
    while pending:
        indent, below, node = pending.pop()
        yield indent[-_DEEPEST_INDENT:], node
        children = [child for child in node.children.values() if child in shown]
        for index, child in enumerate(reversed(children)):
            branch, stem = ("├─ ", "│  ") if index else ("└─ ", "   ")
            pending.append((below + branch, below + stem, child))


def _figures(seconds: float, spent: Spent | None) -> tuple[str, str, str]:
    return text.duration(seconds), text.tokens(spent), text.cost(spent)


def _bar(counts: Counter[str], size: int) -> Text:
    filled = size * (counts["done"] + counts["failed"]) // counts.total()
    names = ["queued", "working", "done", "failed", *(["suspended"] if counts["suspended"] else [])]
    legend = ", ".join(f"{counts[name]:,} {name}" for name in names)
    return Text.assemble(("█" * filled, "green"), ("░" * (size - filled), "dim"), f" {legend}")


def _align(table: list[list[str]]) -> list[Text]:
    widths = [max(cell_len(row[column]) for row in table) for column in range(5)]
    # Room for the longest usual value keeps the columns still from one frame to the next.
    widths[1], widths[2] = max(widths[1], 8), max(widths[2], 5)
    reported = [column for column in (2, 3, 4) if any(row[column] for row in table[1:])]
    rows = []
    for cells in table:
        row = Text(set_cell_size(cells[0], widths[0]) + _GAP, no_wrap=True)
        row.append(cells[1].ljust(widths[1]), style=_STYLES.get(cells[1]))
        row.append("".join(_GAP + cells[column].rjust(widths[column]) for column in reported))
        row.append(_GAP + cells[5])
        rows.append(row)
    return rows


def _kind(name: str) -> str:
    return re.sub(r"-\d+$", "", name)


def _shared_starts(names: Iterable[str]) -> dict[str, int]:
    """Gives, for each kind of agent, the length of its plugin's name or of a start that others share."""
    kinds = sorted(set(map(_kind, names)))
    lengths = {kind: kind.rfind(":") + 1 for kind in kinds}
    for one, other in itertools.pairwise(kinds):
        ends = (found.end() for found in re.finditer(r"[-_:. ]", one))
        words = max((end for end in ends if other.startswith(one[:end])), default=0)
        lengths.update({kind: max(lengths[kind], words) for kind in (one, other)})
    return lengths


def _fitted(indent: str, name: str, shared: int, room: int) -> str:
    """Shortens a name, keeping what tells it from others: its number, and its kind's own words."""
    if cell_len(indent + name) <= room:
        return indent + name
    indent, number = indent[-(room // 2) :], name[len(_kind(name)) :]
    head = Text(indent + ("…" if shared else "") + _kind(name)[shared:])
    head.truncate(max(room - len(number), 1), overflow="ellipsis")
    return head.plain + number
