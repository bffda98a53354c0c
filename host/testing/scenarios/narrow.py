"""A model with a small window."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from retinue.agent_loop.wording import SUMMARISE
from retinue.backends.base import Backend, BackendError
from retinue.protocol import Reply, Request
from retinue.transcript.history import size_of
from retinue.transcript.reading import encode

_CHARACTERS_PER_TOKEN = 3
_ASKS_FOR_A_SUMMARY = SUMMARISE.partition("{")[0]


@dataclass(frozen=True, slots=True)
class Window:
    """`room` is in characters, beside instructions and tools. If not `is_told`, only a refusal shows it."""

    room: int
    is_told: bool
    summarise: Callable[[], Awaitable[Reply]]


class Narrow:
    name = "narrow"

    def __init__(self, model: Backend, window: Window) -> None:
        self._model, self._window = model, window
        self.context_window: int | None = None

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        if request.messages[0].content.startswith(_ASKS_FOR_A_SUMMARY):
            return await self._window.summarise()
        instructions = sum(size_of(each) for each in request.messages if each.role == "system")
        if self._window.is_told:
            fixed = instructions + len(encode(request.tools))
            tokens = (fixed + self._window.room) // _CHARACTERS_PER_TOKEN
            self.context_window = max(tokens, self.context_window or 0)  # agents differ in their tools
        if sum(map(size_of, request.messages)) - instructions > self._window.room:
            raise BackendError("the request is too long", kind="overflow")
        return await self._model.complete(request, on_text)
