"""A fan-out as a progress bar and counts, since nobody can read a row for each of 2,000 agents."""

from collections import Counter

from rich.text import Text

CROWD = 12  # agents; no more than this get a row each
_BAR = 20
_GROUPS = {
    "queued": "queued",
    "done": "done",
    "failed": "failed",
    "cancelled": "failed",
    "interrupted": "failed",
    "suspended": "suspended",
}


def group_of(status: str) -> str:
    return _GROUPS.get(status, "working")


def bar(groups: Counter[str], width: int) -> Text:
    ended, total, size = groups["done"] + groups["failed"], groups.total(), min(_BAR, width // 8)
    filled = size * ended // total
    names = ["queued", "working", "done", "failed", *(["suspended"] if groups["suspended"] else [])]
    counts = ", ".join(f"{groups[name]:,} {name}" for name in names)
    return Text.assemble(("█" * filled, "green"), ("░" * (size - filled), "dim"), f" {counts}")
