"""One agent's conversation: read from its records, and written out as plain text."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from retinue.display import text
from retinue.display.tree import Entry, Node, Turn
from retinue.protocol import Message
from retinue.protocol.records import RunClosed

_REPLIES = {"once": "You allowed it once", "always": "You allowed it from then on", "deny": "You denied it"}


class Dialogue:
    def __init__(self, turns: list[Turn]) -> None:
        self._turns = turns
        self._unanswered: dict[str, Entry] = {}

    def open_turn(self, at: float) -> None:
        self._turns.append(Turn(at))

    def close_turn(self, end: RunClosed, at: float) -> None:
        if end.outcome == "failed":
            self._add(Entry("mark", at, f"Failed ({end.reason or 'error'})", end.detail or "", failed=True))
            self._turns[-1].failure = end.detail or end.reason or "no reason was recorded"
        elif end.outcome == "cancelled" and end.reason != "suspended":
            self._add(Entry("mark", at, "Cancelled"))

    def add_message(self, message: Message, at: float) -> None:
        if call := self._unanswered.pop(message.tool_call_id or "", None):
            call.result, call.failed, call.seconds = message.content, message.is_error, max(at - call.at, 0)
        elif message.role == "assistant":
            if message.content.strip():
                self._add(Entry("reply", at, "Reply", message.content))
            for made in message.tool_calls:
                self._unanswered[made.id] = self._add(Entry("call", at, made.name, made.arguments))
        elif message.origin or message.role != "user":
            sender = (message.origin.agent_id or message.origin.kind) if message.origin else message.role
            self._add(Entry("news", at, f"From {sender}", message.content, failed=message.is_error))
        else:
            self._add(Entry("prompt", at, "Prompt", message.content))

    def add_mark(self, kind: str, fields: Mapping[str, Any], at: float) -> None:
        """Any other kind of record than those that a reader should hear of is passed over."""
        if mark := _worded(kind, fields):
            self._add(Entry("mark", at, mark[0], str(fields.get(mark[1]) or "")))

    def _add(self, entry: Entry) -> Entry:
        if not self._turns:
            self.open_turn(entry.at)
        self._turns[-1].entries.append(entry)
        return entry


def _worded(kind: str, fields: Mapping[str, Any]) -> tuple[str, str] | None:
    """A mark's title, and the field that holds its text."""
    earlier = f"the first {fields['before']} messages" if "before" in fields else "earlier messages"
    match kind:
        case "summary":
            return f"Summarised {earlier}" if fields.get(
                "text"
            ) else f"Cut {earlier}, with no summary", "text"
        case "shrunk" | "elided":
            return f"Shrank the long results in {earlier}", ""
        case "rewind":
            return f"Took back the last {text.counted(fields.get('turns', 1), 'turn')}", ""
        case "prompt" if fields.get("tool") == "ask_user":
            return "Asked you a question", "arguments"
        case "prompt":
            return f"Asked you to approve {fields.get('tool', 'a call')}", "arguments"
        case "prompt-answered":
            return _REPLIES.get(str(fields.get("reply")), "You answered"), "text"
        case "run-suspended":
            return "Suspended", "detail"
        case "run-resumed":
            return "Resumed", ""
    return None


def as_text(node: Node, now: float) -> Iterator[str]:
    """Nothing is cut. What an agent or a tool wrote is indented, so it cannot pose as a heading."""
    parent = f", started by {text.line(node.parent.name)}" if node.parent else ""
    figures = text.figures(node.seconds(now), node.spent)
    yield f"{text.line(node.name)}{parent}: {text.line(node.status)} ({figures})"
    for number, turn in enumerate(node.turns, 1):
        yield f"\n== Turn {number} =="
        for entry in turn.entries:
            title = f"Call {entry.title}" if entry.kind == "call" else entry.title
            yield f"\n[{text.duration(entry.at - turn.start)}] {text.line(title)}"
            yield from _indented(entry.text)
            if entry.result is not None:
                yield f"  {'Error' if entry.failed else 'Result'} after {text.duration(entry.seconds)}"
                yield from _indented(entry.result)
            elif entry.kind == "call":
                yield "  No result"
    if not node.turns:
        yield "\nIt has no transcript of its own. This is what its parent recorded."
        for title, words in [*(("Prompt", prompt) for prompt in node.prompts), ("Answer", node.result)]:
            yield f"\n{title}"
            yield from _indented(words)


def _indented(words: str) -> Iterator[str]:
    if words.strip():
        yield textwrap.indent(text.inert(words).strip("\n"), "    ")
