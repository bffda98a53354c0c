"""Text from models, files and servers, made safe to show, and figures made short."""

import re
from datetime import datetime, tzinfo

from retinue.protocol import Compacted, Spent
from retinue.protocol.text import excerpt, json_object

# C0 and C1 controls but tab and newline, line separators, the bidi controls, and lone surrogates.
_ACTIVE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_TELLING_ARGUMENTS = ("command", "pattern", "path", "question", "description", "label", "to", "agent-id")


def inert(text: str) -> str:
    """Spells out whatever a terminal would obey, as in `\\x1b`."""
    return _ACTIVE.sub(lambda match: _spelled(match[0]), text.replace("\r\n", "\n"))


def revealed(text: str) -> str:
    """Spells out invisible characters too, for text that a person must approve."""
    return "".join(char if char.isprintable() or char in "\n\t" else _spelled(char) for char in text)


def line(text: str, limit: int = 200) -> str:
    return excerpt(inert(" ".join(text.strip()[: limit * 8].split())), limit)


def call_summary(name: str, arguments: str) -> str:
    """Names the tool and the argument that says most, as in `grep retry`."""
    fields = json_object(arguments) or {}
    values = [*map(fields.get, _TELLING_ARGUMENTS), *fields.values()]
    telling = next((value for value in values if isinstance(value, str) and value), "")
    return f"{line(name, 80)} {line(telling, 120)}".rstrip()


def duration(seconds: float) -> str:
    if seconds < 0.095:
        return f"{max(seconds, 0) * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    if seconds >= 2 * 86_400:
        return "{}d{:02}h".format(*divmod(int(seconds // 3600), 24))
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def date(at: float, zone: tzinfo | None = None) -> str:
    """Gives the minute in local time, or in a zone that it then names."""
    try:
        return f"{datetime.fromtimestamp(at, zone):%Y-%m-%d %H:%M %Z}".rstrip()
    except (ValueError, OverflowError, OSError):  # as for a timeout that stands for "never"
        return "a distant date"


def tokens(spent: Spent | None) -> str:
    """Gives a short count, or nothing if nobody reported any, which is not the same as zero."""
    count = spent.total_tokens if spent else None
    if count is None:
        return ""
    if count < 1000:
        return str(count)
    return f"{count / 1e3:.1f}k" if count < 999_950 else f"{count / 1e6:.2f}M"


def cost(spent: Spent | None) -> str:
    if spent is None or spent.cost is None:
        return ""
    if 0 < spent.cost < 0.00005:
        return "<$0.0001"
    return f"${spent.cost:.4f}" if spent.cost < 1 else f"${spent.cost:.2f}"


def spend(spent: Spent | None) -> str:
    counted = tokens(spent)
    return ", ".join(filter(None, (counted and f"{counted} tokens", cost(spent))))


def figures(seconds: float, spent: Spent | None) -> str:
    return ", ".join(filter(None, (duration(seconds), spend(spent))))


def failure(reason: str | None, detail: str | None) -> str:
    return f"failed ({line(reason or 'error')}): {line(detail or 'no more is known', 2000)}"


def compaction(event: Compacted) -> str:
    return f"shortened its conversation from {event.before:,} to {event.after:,} characters ({event.step})"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _spelled(char: str) -> str:
    return char.encode("unicode_escape").decode()
