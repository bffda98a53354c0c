"""A tree drawn as rows of a terminal."""

from collections import Counter
from collections.abc import Iterator

from rich.cells import cell_len
from rich.text import Text

from retinue.display import text
from retinue.display.tree import Node

# In the order in which agents get a row when there are too few.
_STYLES = {
    "asking": "bold magenta",
    "wedged": "bold red",
    "failed": "red",
    "working": "cyan",
    "waiting": "yellow",
    "draining": "blue",
    "starting": "dim",
    "interrupted": "yellow",
    "cancelled": "yellow",
    "done": "green",
}
_RANKS = {status: rank for rank, status in enumerate(_STYLES)}
_FIGURES = ("time", "tokens", "cost")
_DEEPEST_INDENT = 24
_GAP = "  "


def draw(root: Node, now: float, *, width: int, height: int | None = None) -> list[Text]:
    """A heading, a row for each agent that fits, a count of the others, and the total."""
    nodes = list(root.walk())
    shown = _choose(nodes, len(nodes) if height is None or len(nodes) <= height - 2 else height - 3)
    table = [["agent", "state", *_FIGURES, ""]]
    for indent, node in _indented(root, shown):
        seconds, name = text.duration(node.seconds(now)), indent + text.line(node.name, 60)
        table.append([name, text.line(node.status, 12), seconds, *_spend(node), _doing(node)])
    total = root.total()
    table.append(
        [
            "total",
            "",
            text.duration(root.seconds(now)),
            text.tokens(total),
            text.cost(total),
            text.counted(len(nodes), "agent"),
        ]
    )
    rows = _align(table, width)
    rows[0].style, rows[-1].style = "dim", "bold"
    if hidden := Counter(text.line(node.status, 12) for node in nodes if node not in shown):
        counts = ", ".join(f"{count} {status}" for status, count in hidden.most_common())
        rows.insert(-1, Text(f"… {hidden.total()} more: {counts}", style="dim"))
    for row in rows:
        row.rstrip()
        row.truncate(width, overflow="ellipsis")
    return rows


def _choose(nodes: list[Node], room: int) -> set[Node]:
    """The agents that most need attention, each with its ancestors."""
    shown = {nodes[0]}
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


def _spend(node: Node) -> tuple[str, str]:
    return text.tokens(node.spent), text.cost(node.spent)


def _doing(node: Node) -> str:
    return " · ".join(filter(None, (text.line(node.activity), text.line(node.label, 120))))


def _align(table: list[list[str]], width: int) -> list[Text]:
    widths = [max(cell_len(row[column]) for row in table) for column in range(5)]
    # Room for the longest usual value keeps the columns still from one frame to the next.
    widths[0], widths[1], widths[2] = (
        min(widths[0], max(width // 3, 12)),
        max(widths[1], 8),
        max(widths[2], 5),
    )
    reported = [column for column in (2, 3, 4) if any(row[column] for row in table[1:])]
    rows = []
    for cells in table:
        row = Text(_squeezed(cells[0], widths[0]) + _GAP, no_wrap=True)
        row.append(cells[1].ljust(widths[1]), style=_STYLES.get(cells[1]))
        row.append("".join(_GAP + cells[column].rjust(widths[column]) for column in reported))
        row.append(_GAP + cells[5])
        rows.append(row)
    return rows


def _squeezed(name: str, width: int) -> str:
    """Cut in the middle, since the number at its end is what tells one agent from the next."""
    if cell_len(name) > width:
        head = Text(name)
        head.truncate(width - cell_len(name[-4:]), overflow="ellipsis")
        name = head.plain + name[-4:]
    return name + " " * (width - cell_len(name))
