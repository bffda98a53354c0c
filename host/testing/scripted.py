"""A backend that is a Python function."""

from collections.abc import Awaitable, Callable, Sequence

from retinue.protocol import Reply, Request, ToolCall


class Scripted:
    """The async `function(request)` returns text, a list of `ToolCall`, or a whole `Reply` with usage."""

    free = True  # so a reply with no usage does not make a cap on cost unsafe

    def __init__(
        self,
        function: Callable[[Request], Awaitable[str | Sequence[ToolCall] | Reply]],
        *,
        name: str = "scripted",
    ) -> None:
        self.name = name
        self._function = function

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        reply = await self._function(request)
        if isinstance(reply, str):
            reply = Reply(reply)
        elif isinstance(reply, (list, tuple)) and all(isinstance(call, ToolCall) for call in reply):
            reply = Reply("", tuple(reply))
        elif not isinstance(reply, Reply):
            raise TypeError(f"a script must return text, a list of ToolCall or a Reply, not {reply!r}")
        on_text(reply.text)
        return reply
