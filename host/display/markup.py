"""Pieces of the timeline page. Whatever is passed as text stays text."""

import html
from collections.abc import Iterable

from retinue.display import text
from retinue.display.tree import Node
from retinue.protocol.text import excerpt

LONGEST_TEXT = 20_000
_TONES = {"done": "good", "failed": "bad", "interrupted": "warn", "cancelled": "warn", "suspended": "warn"}


def line(raw: str, limit: int = 200) -> str:
    return html.escape(text.line(raw, limit))


def lines(raw: str) -> str:
    return html.escape(text.inert(excerpt(raw.strip(), LONGEST_TEXT)))


def block(raw: str) -> str:
    return f"<pre>{lines(raw)}</pre>" if raw.strip() else ""


def section(heading: str, body: str) -> str:
    return f"<section><h2>{heading}</h2>{block(body)}</section>" if body.strip() else ""


def spans(words: Iterable[str]) -> str:
    return "".join(f"<span>{line(each)}</span>" for each in words if each)


def status(node: Node) -> str:
    return f'<span class="status {_TONES.get(node.status, "busy")}">{line(node.status)}</span>'


def fold(kind: str, summary: str, body: str, *, is_open: bool = False) -> str:
    return f'<details class="{kind}"{" open" if is_open else ""}><summary>{summary}</summary>{body}</details>'
