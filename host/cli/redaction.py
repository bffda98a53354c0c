"""A run's events without API keys, as its transcript is."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import asdict, replace

from retinue.protocol import AnyEvent, RequestEnded, RunEnded, Subagent, Token
from retinue.runs.run import Run
from retinue.transcript.secrets import Secrets


def events_of(run: Run) -> AsyncIterator[AnyEvent]:
    return without_keys(run.events(), Secrets())


async def without_keys(events: AsyncIterator[AnyEvent], secrets: Secrets) -> AsyncIterator[AnyEvent]:
    redactor = _Redactor(secrets)
    async for event in events:
        for clean in redactor.take(event):
            yield clean


class _Redactor:
    """A key may span tokens, so an ending that could begin one waits for that agent's next token.

    If the reply ends first, it gets a token of its own, and later events are numbered one higher.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held: dict[str, bytes] = {}  # by run id, as is the next
        self._added: Counter[str] = Counter()

    def take(self, event: AnyEvent) -> list[AnyEvent]:
        wrappers: list[Subagent] = []
        while isinstance(event, Subagent):
            wrappers.append(event)
            event = event.inner
        events = []
        if isinstance(event, Token):
            text = self._secrets.remove(self._held.pop(event.run_id, b"") + _encoded(event.text))
            if held := self._secrets.unfinished(text):
                text, self._held[event.run_id] = text[:-held], text[-held:]
            event = replace(event, text=_decoded(text))
        elif isinstance(event, RequestEnded | RunEnded) and (rest := self._held.pop(event.run_id, None)):
            events.append(self._wrapped(Token(_decoded(rest), run_id=event.run_id, seq=event.seq), wrappers))
            self._added.update(each.run_id for each in (*wrappers, event))
        return [*events, self._wrapped(event, wrappers)]

    def _wrapped(self, event: AnyEvent, wrappers: list[Subagent]) -> AnyEvent:
        event = self._cleaned(event)
        for wrapper in reversed(wrappers):
            event = self._cleaned(replace(wrapper, inner=event))
        return event

    def _cleaned(self, event: AnyEvent) -> AnyEvent:
        texts: dict[str, Any] = {
            name: _decoded(self._secrets.remove(_encoded(value)))
            for name, value in asdict(event).items()
            if isinstance(value, str)
        }
        return replace(event, **texts, seq=event.seq + self._added[event.run_id])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decoded(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
