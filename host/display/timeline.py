"""A recorded run as one page of HTML, with no script and nothing to fetch."""

import bisect
import html
import itertools
import math
from collections.abc import Iterator
from datetime import UTC, datetime

from retinue.display import text
from retinue.display.recorded import Recording
from retinue.display.timeline_style import STYLE
from retinue.display.tree import Exchange, Node, Step
from retinue.protocol.text import excerpt

LONGEST_TEXT = 20_000
_TONES = {"done": "good", "failed": "bad", "interrupted": "warn", "cancelled": "warn"}
_LEGEND = {"model": "model request", "tool": "tool", "wait": "waiting for another agent"}
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
_TICKS = 7
_WIDE_ENOUGH_TO_NAME = 0.07


class _Axis:
    """Time in which some agent was running. The pause before a resume, which may be days, is left out."""

    def __init__(self, recording: Recording) -> None:
        self.now = recording.now
        spans = sorted(
            (span.start, self.now if span.end is None else span.end)
            for node in recording.root.walk()
            for span in node.spans
        )
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in spans or [(self.now, self.now)]:
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(max(start, end))
        lengths = (end - start for start, end in zip(self._starts, self._ends, strict=True))
        self._before = list(itertools.accumulate(lengths, initial=0.0))
        self.length = max(self._before[-1], 0.001)

    def seconds(self, at: float) -> float:
        index = max(bisect.bisect_right(self._starts, at) - 1, 0)
        return self._before[index] + max(min(at, self._ends[index]) - self._starts[index], 0)

    def place(self, start: float, end: float | None) -> str:
        left, right = self.seconds(start), self.seconds(self.now if end is None else end)
        return f"left:{left / self.length:.3%};width:{max(right - left, 0) / self.length:.3%}"

    def ticks(self) -> Iterator[tuple[float, str]]:
        least = self.length / _TICKS
        if least < 1:
            unit = 10 ** math.floor(math.log10(least))
            step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        else:
            step = next((each for each in _ROUND_SECONDS if each >= least), math.ceil(least / 3600) * 3600)
        for count in range(int(self.length * 0.96 / step) + 1):
            at = count * step
            yield at / self.length, f"{at:g}s" if at < 60 else text.duration(at)

    def pauses(self) -> Iterator[tuple[float, float]]:
        for index in range(1, len(self._starts)):
            yield self._before[index] / self.length, self._starts[index] - self._ends[index - 1]


def page(recording: Recording, name: str) -> str:
    root, axis = recording.root, _Axis(recording)
    nodes = list(root.walk())
    total, asked = root.total(), sum(len(node.exchanges) for node in nodes)
    facts = [
        text.duration(root.seconds(axis.now)),
        text.counted(len(nodes), "agent"),
        text.counted(asked, "question") if asked else "",
        text.tokens(total) and f"{text.tokens(total)} tokens",
        text.cost(total),
    ]
    numbers = itertools.count(1)
    depths: dict[Node | None, int] = {None: -1}
    lanes = []
    for node in nodes:
        depths[node] = depths[node.parent] + 1
        lanes.append(_lane(node, depths[node], axis, [(next(numbers), each) for each in node.exchanges]))
    keys = "".join(f'<span><i class="{kind}"></i>{meaning}</span>' for kind, meaning in _LEGEND.items())
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_line(name)} · Retinue</title>
<style>{STYLE}</style>
</head>
<body>
<header>
<p class="source">Retinue · {_line(name)}{_began(root)}</p>
<h1>{_line(root.label or name, 240)}</h1>
<p class="facts">{_status(root)}{"".join(f"<span>{html.escape(fact)}</span>" for fact in facts if fact)}</p>
{"".join(f'<p class="note">{_line(note, 500)}</p>' for note in recording.notes)}
</header>
<main class="{"counted" if total else "uncounted"}">
{_scale(axis)}
{"".join(lanes)}
</main>
<p class="legend">{keys}<span><b class="mark">?</b>question</span>
<span class="hint">Click a lane for its task and its answer.</span></p>
{_section("Answer" if root.status == "done" else "Last text", root.result)}
</body>
</html>
"""


def _scale(axis: _Axis) -> str:
    ticks = "".join(f'<span class="tick" style="left:{at:.3%}">{label}</span>' for at, label in axis.ticks())
    pauses = "".join(
        f'<span class="pause" style="left:{at:.3%}" title="Resumed after {text.duration(seconds)}">‖</span>'
        for at, seconds in axis.pauses()
    )
    figures = "<span>time</span><span>tokens</span><span>cost</span>"
    return f'<div class="row scale"><span></span><span class="track">{ticks}{pauses}</span>{figures}</div>'


def _lane(node: Node, depth: int, axis: _Axis, exchanges: list[tuple[int, Exchange]]) -> str:
    marks = [f'<i class="rule" style="left:{at:.3%}"></i>' for at, _ in axis.ticks()]
    marks += [f'<i class="rule gap" style="left:{at:.3%}"></i>' for at, _ in axis.pauses()]
    marks += [f'<i class="run" style="{axis.place(span.start, span.end)}"></i>' for span in node.spans]
    marks += [_bar(step, axis) for step in node.steps]
    marks += [
        f'<b class="mark" style="left:{axis.seconds(each.asked_at) / axis.length:.3%}" '
        f'title="{_line(each.question)}">{number}</b>'
        for number, each in exchanges
    ]
    figures = (text.duration(node.seconds(axis.now)), text.tokens(node.spent), text.cost(node.spent))
    label = f"<small>{_line(node.label)}</small>" if node.parent and node.label else ""
    return f"""<div class="lane"><details><summary class="row">
<span class="who" style="--depth:{min(depth, 8)}">
<strong>{_line(node.name)}</strong>{_status(node)}{label}</span>
<span class="track">{"".join(marks)}</span>
{"".join(f"<span>{html.escape(figure) or '·'}</span>" for figure in figures)}</summary>
<div class="more">{"".join(_section("Task", prompt) for prompt in node.prompts)}
{_section("Why it failed", node.activity if node.status == "failed" else "")}
{_section("Answer" if node.status == "done" else "Last text", node.result)}</div></details>
{"".join(_exchange(number, each, node) for number, each in exchanges)}</div>
"""


def _bar(step: Step, axis: _Axis) -> str:
    seconds = step.end - step.start
    words = _line(step.what) if step.kind == "tool" and seconds > axis.length * _WIDE_ENOUGH_TO_NAME else ""
    title = f"{_line(step.what)} ({text.duration(seconds)})"
    return f'<i class="{step.kind}" style="{axis.place(step.start, step.end)}" title="{title}">{words}</i>'


def _exchange(number: int, exchange: Exchange, asker: Node) -> str:
    parent = _line(asker.parent.name if asker.parent else "")
    if exchange.answered_at is None:
        reply = "No answer yet" if asker.running else "Never answered"
    else:
        verb = {"accept": "answered", "decline": "declined"}.get(exchange.action or "", "cancelled it")
        reply = f"{parent} {verb} after {text.duration(exchange.answered_at - exchange.asked_at)}"
    return f"""<div class="exchange"><b class="mark">{number}</b><div>
<p>{_text(exchange.question)}</p>
<p><em>{reply}{":" if exchange.answer else "."}</em> {_text(exchange.answer)}</p></div></div>"""


def _began(root: Node) -> str:
    try:
        return f" · {datetime.fromtimestamp(root.spans[0].start, UTC):%Y-%m-%d %H:%M} UTC"
    except (IndexError, ValueError, OverflowError, OSError):
        return ""


def _status(node: Node) -> str:
    return f'<span class="status {_TONES.get(node.status, "busy")}">{_line(node.status)}</span>'


def _section(heading: str, body: str) -> str:
    return f"<section><h2>{heading}</h2><pre>{_text(body)}</pre></section>" if body.strip() else ""


def _line(raw: str, limit: int = 200) -> str:
    return html.escape(text.line(raw, limit))


def _text(raw: str) -> str:
    return html.escape(text.inert(excerpt(raw.strip(), LONGEST_TEXT)))
