"""A run's events without API keys, as its transcript is."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import asdict, replace

from retinue.protocol import AnyEvent, RequestEnded, RunEnded, Subagent, Token
from retinue.transcript.secrets import Secrets

_EXACT = ("utf-8", "surrogatepass")


async def without_keys(events: AsyncIterator[AnyEvent], secrets: Secrets) -> AsyncIterator[AnyEvent]:
    """Removes keys. One may span tokens, so an ending that could begin one waits for the next token.

    If the reply ends first, it gets a token of its own, and later events are numbered one higher.
    """
    held: dict[str, bytes] = {}  # by run id, as is the next
    added: Counter[str] = Counter()

    def cleaned(event: AnyEvent, *wrappers: Subagent) -> AnyEvent:
        texts: dict[str, Any] = {
            name: secrets.remove(value.encode(*_EXACT)).decode(*_EXACT)
            for name, value in asdict(event).items()
            if isinstance(value, str)
        }
        event = replace(event, **texts, seq=event.seq + added[event.run_id])
        return cleaned(replace(wrappers[-1], inner=event), *wrappers[:-1]) if wrappers else event

    async for event in events:
        wrappers: list[Subagent] = []
        while isinstance(event, Subagent):
            wrappers.append(event)
            event = event.inner
        if isinstance(event, Token):
            text = secrets.remove(held.pop(event.run_id, b"") + event.text.encode(*_EXACT))
            if size := secrets.unfinished(text):
                text, held[event.run_id] = text[:-size], text[-size:]
            event = replace(event, text=text.decode(*_EXACT))
        elif isinstance(event, RequestEnded | RunEnded) and (rest := held.pop(event.run_id, None)):
            yield cleaned(Token(rest.decode(*_EXACT), run_id=event.run_id, seq=event.seq), *wrappers)
            added.update(each.run_id for each in (*wrappers, event))
        yield cleaned(event, *wrappers)
