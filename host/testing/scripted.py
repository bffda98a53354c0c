"""A backend that is a Python function."""

import inspect
from collections.abc import Awaitable, Callable, Sequence

from retinue.protocol import Reply, Request, ToolCall

Said = str | Sequence[ToolCall] | Reply


class Scripted:
    """`function(request)`, sync or async, returns text, a list of `ToolCall`, or a `Reply` with usage."""

    free = True  # so a reply with no usage does not make a cap on cost unsafe

    def __init__(
        self, function: Callable[[Request], Said | Awaitable[Said]], *, name: str = "scripted"
    ) -> None:
        self.name = name
        self._function = function

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        given = self._function(request)
        reply = await given if inspect.isawaitable(given) else given
        if isinstance(reply, str):
            reply = Reply(reply)
        elif isinstance(reply, (list, tuple)) and all(isinstance(call, ToolCall) for call in reply):
            reply = Reply("", tuple(reply))
        elif not isinstance(reply, Reply):
            raise TypeError(f"a script must return text, a list of ToolCall or a Reply, not {reply!r}")
        on_text(reply.text)
        return reply
