"""A recorded run as one page of HTML, with no script and nothing to fetch."""

from collections.abc import Iterable
from datetime import UTC, datetime

from retinue.display import markup, text
from retinue.display.recorded import Recording
from retinue.display.timeline_lanes import Lanes
from retinue.display.timeline_style import STYLE
from retinue.display.tree import Node

_LEGEND = {"model": "model request", "tool": "tool", "wait": "waiting"}
_FAILURES_IN_VIEW = 5
_COSTLIEST = 3


def page(recording: Recording, name: str) -> str:
    root, lanes = recording.root, Lanes(recording)
    nodes = list(root.walk())
    troubled = [node for node in nodes if node.trouble]
    total, asked = root.total(), sum(len(node.exchanges) for node in nodes)
    errors = sum(turn.errors for node in nodes for turn in node.turns)
    facts = [
        text.cost(total),
        text.tokens(total) and f"{text.tokens(total)} tokens",
        text.duration(root.seconds(recording.now)),
        text.counted(len(nodes), "agent"),
        text.counted(asked, "question") if asked else "",
        text.counted(errors, "tool error") if errors else "",
    ]
    keys = "".join(f'<span><i class="{kind}"></i>{meaning}</span>' for kind, meaning in _LEGEND.items())
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{markup.line(name)} · Retinue</title>
<style>{STYLE}</style>
</head>
<body>
<header>
<p class="source">Retinue · {markup.line(name)}{_began(root)}</p>
<h1>{markup.line(root.label or name, 240)}</h1>
<p class="facts">{_verdict(root, troubled)}{markup.spans(facts)}</p>
{"".join(f'<p class="note">{markup.line(note, 500)}</p>' for note in recording.notes)}
<div class="lead">
{markup.section("Answer" if root.status == "done" else "Last text", root.result)}
<aside>{_failures(troubled, lanes)}{_costliest(nodes, lanes)}</aside>
</div>
</header>
<p class="legend">{keys}<span><b class="mark">?</b>question</span>
<span class="hint">Click an agent for its calls and results.</span></p>
{"".join(lanes.parts())}
</body>
</html>
"""


def _verdict(root: Node, troubled: list[Node]) -> str:
    if root.status != "done" or not troubled:
        return markup.status(root)
    return f'<span class="status warn">done, with failures in {text.counted(len(troubled), "agent")}</span>'


def _failures(troubled: list[Node], lanes: Lanes) -> str:
    if not troubled:
        return ""
    first, rest = troubled[:_FAILURES_IN_VIEW], troubled[_FAILURES_IN_VIEW:]
    listed = _links(((node, node.trouble) for node in first), lanes)
    if rest:
        more = _links(((node, node.trouble) for node in rest), lanes)
        listed += f"<details><summary>{len(rest)} more</summary>{more}</details>"
    return f'<section><h2 class="bad">Failures</h2>{listed}</section>'


def _costliest(nodes: list[Node], lanes: Lanes) -> str:
    def weight(node: Node) -> tuple[float, int]:
        return (node.spent.cost or 0, node.spent.total_tokens or 0) if node.spent else (0, 0)

    top = sorted((node for node in nodes if any(weight(node))), key=weight, reverse=True)[:_COSTLIEST]
    listed = _links(((node, text.spend(node.spent)) for node in top), lanes)
    return f"<section><h2>Spent most</h2>{listed}</section>" if len(top) > 1 else ""


def _links(items: Iterable[tuple[Node, str]], lanes: Lanes) -> str:
    rows = (
        f'<li><a href="#{lanes.anchor(node)}">{markup.line(node.name)}</a> {markup.line(words)}</li>'
        for node, words in items
    )
    return f"<ul>{''.join(rows)}</ul>"


def _began(root: Node) -> str:
    try:
        return f" · {datetime.fromtimestamp(root.spans[0].start, UTC):%Y-%m-%d %H:%M} UTC"
    except (IndexError, ValueError, OverflowError, OSError):
        return ""
