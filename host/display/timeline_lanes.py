"""The timeline's lanes, in subtrees that collapse."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from retinue.display import markup, text
from retinue.display.recorded import Recording
from retinue.display.timeline_axis import Axis
from retinue.display.timeline_talk import talk
from retinue.display.tree import Node, Step
from retinue.protocol import Spent
from retinue.protocol.spend import add_spent

_ALL_OPEN_UP_TO = 15  # agents. In a larger tree, a subtree starts open only if something in it failed.
_GROUP = 50  # more siblings than this are listed in groups
_WIDE_ENOUGH_TO_NAME = 0.07


@dataclass(frozen=True, slots=True)
class _Total:
    agents: int
    troubled: int
    spent: Spent | None
    start: float
    end: float

    def __add__(self, other: "_Total") -> "_Total":
        return _Total(
            self.agents + other.agents,
            self.troubled + other.troubled,
            add_spent(self.spent, other.spent),
            min(self.start, other.start),
            max(self.end, other.end),
        )


class Lanes:
    def __init__(self, recording: Recording) -> None:
        self._root, self._axis = recording.root, Axis(recording)
        self._numbers = {node: number for number, node in enumerate(self._root.walk())}
        self._totals: dict[Node, _Total] = {}
        for node in reversed(self._numbers):
            start = min((span.start for span in node.spans), default=recording.now)
            end = max((span.end or recording.now for span in node.spans), default=0)
            own = _Total(1, bool(node.trouble), node.spent, start, end)
            self._totals[node] = sum((self._totals[child] for child in node.children.values()), own)

    def anchor(self, node: Node) -> str:
        """It lies inside the lane, so a link to it opens the lane and every subtree around it."""
        return f"agent-{self._numbers[node]}"

    def parts(self) -> Iterator[str]:
        kind = "counted" if self._totals[self._root].spent else "uncounted"
        yield f'<main class="{kind}" style="--tick:{self._axis.step / self._axis.length:.3%}">{self._scale()}'
        pending: list[str | tuple[Node, int]] = [(self._root, 0)]
        while pending:
            if isinstance(item := pending.pop(), str):
                yield item
            else:
                yield self._lane(*item)
                pending += reversed(list(self._below(*item)))
        yield "</main>"

    def _below(self, node: Node, depth: int) -> Iterator[str | tuple[Node, int]]:
        children = list(node.children.values())
        for first in range(0, len(children), _GROUP):
            group = children[first : first + _GROUP]
            total = reduce(_Total.__add__, (self._totals[child] for child in group))
            if len(children) > _GROUP:
                title, is_open = f"children {first + 1} to {first + len(group)}", False
            else:
                title = text.counted(total.agents, "agent") + " below"
                is_open = not depth or total.troubled > 0 or len(self._numbers) <= _ALL_OPEN_UP_TO
            yield f'<details class="subtree"{" open" if is_open else ""}>'
            yield self._handle(title, total, depth + 1)
            yield from ((child, depth + 1) for child in group)
            yield "</details>"

    def _handle(self, title: str, total: _Total, depth: int) -> str:
        failed = f'<span class="status bad">{total.troubled} with failures</span>' if total.troubled else ""
        bar = f'<i class="extent" style="{self._axis.place(total.start, total.end)}"></i>'
        return _row(depth, title + failed, bar, "", total.spent)

    def _scale(self) -> str:
        ticks = [
            f'<span class="tick" style="left:{at:.3%}">{label}</span>' for at, label in self._axis.ticks()
        ]
        for at, seconds in self._axis.pauses():
            title = f"Resumed after {text.duration(seconds)}"
            ticks.append(f'<span class="pause" style="left:{at:.3%}" title="{title}">‖</span>')
        track = f'<span class="track">{"".join(ticks)}</span>'
        return f'<div class="row scale"><span></span>{track}{markup.spans(("time", "tokens", "cost"))}</div>'

    def _lane(self, node: Node, depth: int) -> str:
        axis = self._axis
        marks = [f'<i class="run" style="{axis.place(span.start, span.end)}"></i>' for span in node.spans]
        marks += [self._bar(step) for step in node.steps]
        marks += [
            f'<b class="mark" style="left:{axis.seconds(each.asked_at) / axis.length:.3%}" '
            f'title="{markup.line(each.question)}">{number}</b>'
            for number, each in enumerate(node.exchanges, 1)
        ]
        errors = sum(turn.errors for turn in node.turns)
        about = [text.counted(errors, "tool error") if errors else "", node.label if depth else ""]
        who = f"<strong>{markup.line(node.name)}</strong>{markup.status(node)}"
        who += f"<small>{markup.line(' · '.join(filter(None, about)))}</small>"
        row = _row(depth, who, "".join(marks), text.duration(node.seconds(axis.now)), node.spent)
        more = f'<div class="more" id="{self.anchor(node)}">{talk(node)}</div>'
        return f'<details class="lane">{row}{more}</details>\n'

    def _bar(self, step: Step) -> str:
        seconds, what = step.end - step.start, markup.line(step.what)
        words = what if step.kind == "tool" and seconds > self._axis.length * _WIDE_ENOUGH_TO_NAME else ""
        place = self._axis.place(step.start, step.end)
        return f'<i class="{step.kind}" style="{place}" title="{what} ({text.duration(seconds)})">{words}</i>'


def _row(depth: int, who: str, track: str, time: str, spent: Spent | None) -> str:
    figures = "".join(
        f"<span>{markup.line(each)}</span>" for each in (time, text.tokens(spent), text.cost(spent))
    )
    return (
        f'<summary class="row"><span class="who" style="--depth:{min(depth, 8)}">{who}</span>'
        f'<span class="track">{track}</span>{figures}</summary>'
    )
