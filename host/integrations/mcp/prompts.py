"""Permission prompts on their way to an MCP client."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from msgspec.structs import replace

from retinue.integrations.mcp import wording
from retinue.tools.approvals import Answer, PermissionRequest

QueuedPrompt = tuple[str, asyncio.Future[Answer]]


class ClientPrompts:
    """One client's prompts. The newer protocol lets a server ask only in reply to a call, so they queue."""

    def __init__(self, timeout: float, without_keys: Callable[[str], str]) -> None:
        self.timeout, self._without_keys = timeout, without_keys
        self.can_elicit = False
        self.ask_directly: Callable[[str], Awaitable[Answer]] | None = None
        self.queue: list[QueuedPrompt] = []
        self.carriers: set[asyncio.Event] = set()  # one for each call in flight

    async def ask(self, request: PermissionRequest) -> Answer:
        if not self.can_elicit:
            raise RuntimeError(wording.CANNOT_ELICIT)
        # Before the arguments are shortened, which could cut a key in two.
        message = wording.permission_prompt(replace(request, arguments=self._without_keys(request.arguments)))
        try:
            async with asyncio.timeout(self.timeout):
                return await (self.ask_directly or self._ask_through_a_call)(message)
        except TimeoutError:
            raise TimeoutError(wording.unanswered(self.timeout)) from None

    async def _ask_through_a_call(self, message: str) -> Answer:
        prompt: QueuedPrompt = (message, asyncio.get_running_loop().create_future())
        self.queue.append(prompt)
        for carrier in self.carriers:
            carrier.set()
        try:
            return await prompt[1]
        finally:
            if prompt in self.queue:
                self.queue.remove(prompt)


PROMPTS: ContextVar[ClientPrompts] = ContextVar("retinue_mcp_prompts")


async def ask_client(request: PermissionRequest) -> Answer:
    """Ask the person at the MCP client. It is a `prompt` for a `Policy` behind `mcp_server`."""
    if (prompts := PROMPTS.get(None)) is None:
        raise RuntimeError("this work was not started by an MCP client")
    return await prompts.ask(request)
