"""What opens under an agent's lane: its questions, and its conversation turn by turn."""

from retinue.display import markup, text
from retinue.display.tree import Entry, Exchange, Node, Turn


def talk(node: Node) -> str:
    asked = "".join(_exchange(number, each, node) for number, each in enumerate(node.exchanges, 1))
    if not node.turns:  # all that is known is what its parent recorded
        tasks = "".join(markup.section("Task", prompt) for prompt in node.prompts)
        return asked + tasks + markup.section("Answer" if node.status == "done" else "Last text", node.result)
    if len(node.turns) == 1:
        return asked + _entries(node.turns[0])
    return asked + "".join(
        markup.fold("turn", _heading(number, turn), _entries(turn), is_open=number == len(node.turns))
        for number, turn in enumerate(node.turns, 1)
    )


def _heading(number: int, turn: Turn) -> str:
    prompt = next((entry.text for entry in turn.entries if entry.kind in ("prompt", "news")), "")
    calls = sum(entry.kind == "call" for entry in turn.entries)
    figures = [
        text.counted(calls, "call") if calls else "",
        text.counted(turn.errors, "error") if turn.errors else "",
    ]
    failed = '<b class="bad">failed</b>' if turn.failure else ""
    return (
        f'<b>Turn {number}</b>{failed}<span class="gist">{markup.line(prompt, 140)}</span>'
        f"<small>{', '.join(filter(None, figures))}</small>"
    )


def _entries(turn: Turn) -> str:
    return "".join(map(_entry, turn.entries))


def _entry(entry: Entry) -> str:
    kind = f"entry is-{entry.kind}{' failed' if entry.failed else ''}"
    title, gist, body, aside = entry.title, entry.text, markup.block(entry.text), ""
    if entry.kind == "call":
        title, gist = text.call_summary(entry.title, entry.text), entry.result or ""
        body += markup.block(gist)
        aside = "no result" if entry.result is None else text.duration(entry.seconds)
        aside = f"error, {aside}" if entry.failed else aside
    summary = f'<b>{markup.line(title, 90)}</b><span class="gist">{markup.line(gist, 140)}</span>'
    summary += f"<small>{aside}</small>"
    return markup.fold(kind, summary, body) if body else f'<p class="{kind}">{summary}</p>'


def _exchange(number: int, exchange: Exchange, asker: Node) -> str:
    parent = markup.line(asker.parent.name if asker.parent else "")
    if exchange.answered_at is None:
        reply = "No answer yet" if asker.running else "Never answered"
    else:
        verb = {"accept": "answered", "decline": "declined"}.get(exchange.action or "", "cancelled it")
        reply = f"{parent} {verb} after {text.duration(exchange.answered_at - exchange.asked_at)}"
    return f"""<div class="exchange"><b class="mark">{number}</b><div>
<p>{markup.lines(exchange.question)}</p>
<p><em>{reply}{":" if exchange.answer else "."}</em> {markup.lines(exchange.answer)}</p></div></div>"""
