"""One request to a backend, for tests of the backends."""

import pytest

from retinue.backends import BackendError
from retinue.protocol import Message, Request, ToolSpec

both_wires = pytest.mark.parametrize("wire", ["openai", "anthropic"])
all_wires = pytest.mark.parametrize("wire", ["openai", "responses", "anthropic"])

TOOLS = (
    ToolSpec("read_file", "Reads a file.", {"type": "object", "properties": {"path": {"type": "string"}}}),
    ToolSpec("now", "Tells the time.", {}),
)
HELLO = Message("user", "Hello")


async def ask(backend, *messages, tools=TOOLS, on_text=lambda text: None):
    return await backend.complete(Request(messages or (HELLO,), tools), on_text)


async def failure_of(backend, *messages):
    with pytest.raises(BackendError) as caught:
        await ask(backend, *messages)
    assert len(str(caught.value).splitlines()) == 1
    return caught.value


def stored(reply):
    """The reply as the loop would store it, and a result for each of its calls."""
    turn = Message("assistant", reply.text, reply.tool_calls, provider_data=reply.provider_data)
    return turn, *(Message("tool", "done", tool_call_id=call.id) for call in reply.tool_calls)
