"""The templates of the timeline and the console. Whatever they are given as text stays text."""

import base64
import contextlib
import hashlib
import json
from datetime import UTC

import jinja2
import msgspec

from retinue.display import calls, text
from retinue.protocol.text import excerpt

LONGEST_TEXT = 20_000


def _shown(value: object) -> object:
    """Makes plain text inert. Markup that a template has made is not a plain `str`, and stays."""
    return text.inert(value) if type(value) is str else value


def _cut(words: str) -> str:
    return excerpt(words.strip("\n"), LONGEST_TEXT)


def _editable(arguments: str) -> str:
    """Spells out invisible characters as JSON does, so that an edit leaves them as they were."""
    with contextlib.suppress(ValueError, RecursionError):
        arguments = msgspec.json.format(arguments)
    return "".join(
        char if char.isprintable() or char == "\n" else json.dumps(char)[1:-1] for char in arguments
    )


def _nested(markup: str) -> str:
    """Escapes markup so that it cannot end the `noscript` that it is in. unfold.js undoes this."""
    return str(markup).replace("<\\", "<\\\\").replace("</noscript", "<\\/noscript")


def script_hash(name: str) -> str:
    """Gives the hash by which a content security policy lets this one script run."""
    digest = hashlib.sha256(templates.get_template(name).render().encode()).digest()
    return f"sha256-{base64.b64encode(digest).decode()}"


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("retinue.display"),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals.update(readable=calls.readable, call_summary=text.call_summary, script_hash=script_hash)
templates.filters.update(
    date=lambda at: text.date(at, UTC),
    cut=_cut,
    nested=_nested,
    editable=_editable,
    line=text.line,
    revealed=text.revealed,
    duration=text.duration,
    tokens=text.tokens,
    cost=text.cost,
    spend=text.spend,
    counted=text.counted,
)
