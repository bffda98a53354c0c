"""The model is tiny, so these assert the form of what it says, never the content."""

import asyncio

import pytest

from retinue.backends import Anthropic, BackendError, OpenAI, from_spec
from retinue.protocol import Message, ToolCall

from support.asking import ask, failure_of

pytestmark = pytest.mark.timeout(300)

STORY = Message("user", "Write a long story about a lighthouse.")


async def test_text_streams_with_usage(make_backend, kind):
    pieces = []
    reply = await ask(make_backend(16), STORY, tools=(), on_text=pieces.append)
    assert reply.text == "".join(pieces)
    assert sum(map(bool, pieces)) > 1
    assert reply.truncated
    assert reply.spent.input_tokens > 0
    assert (reply.spent.output_tokens, reply.spent.cost) == (16, 0 if kind in ("local", "ollama") else None)


async def test_an_untidy_conversation_is_accepted(make_backend):
    calls = (ToolCall("functions.now:0", "now", "{oops"), ToolCall("", "now", "[]"))
    reply = await ask(
        make_backend(4),
        Message("user", "Hello \ud83d"),
        Message("assistant", ""),
        Message("user", "What time is it?"),
        Message("assistant", "", calls),
        *(Message("tool", "", tool_call_id=call.id, is_error=True) for call in calls),
        Message("user", "Never mind."),
    )
    assert reply.spent.output_tokens > 0


async def test_context_overflow_is_recognised(make_backend, kind):
    if kind == "responses":
        pytest.skip("on its OpenAI routes Ollama drops what does not fit")
    # The last message fits, so a server could hide the overflow by dropping the first.
    messages = Message("user", "word " * 9000), Message("assistant", "Yes."), Message("user", "Hello")
    assert (await failure_of(make_backend(), *messages)).kind == "overflow"


@pytest.mark.parametrize("kind", ["ollama"], indirect=True)
async def test_a_reply_that_fills_ollamas_window_is_an_overflow(kind):
    backend = from_spec("ollama:smollm2", options={"num_ctx": 64, "temperature": 0})
    with pytest.raises(BackendError) as caught:
        await ask(backend, STORY, tools=())
    assert (caught.value.kind, caught.value.window) == ("overflow", 64)
    assert caught.value.spent.output_tokens > 0


@pytest.mark.parametrize("kind", ["ollama"], indirect=True)
@pytest.mark.parametrize("route", ["chat", "responses", "anthropic"])
async def test_ollama_is_recognised_by_its_replies(kind, route, monkeypatch):
    def backend(**options):
        settings = {"max_output_tokens": 4, "options": options}
        if route == "anthropic":
            return Anthropic("smollm2", base_url="http://127.0.0.1:11434", **settings)
        return OpenAI("smollm2", base_url="http://127.0.0.1:11434/v1", api=route, **settings)

    monkeypatch.setattr("retinue.backends.ollama_window.OLLAMA_PORT", 1)
    assert "Use ollama:NAME" in str(await failure_of(backend()))
    assert (await ask(bounded := backend(num_ctx=2048), STORY, tools=())).text
    assert bounded.context_window == 2048


async def test_the_backend_works_on_after_a_cancel(make_backend):
    backend, heard = make_backend(32), asyncio.Event()
    asking = asyncio.create_task(ask(backend, STORY, tools=(), on_text=lambda text: text and heard.set()))
    await heard.wait()
    asking.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asking
    assert (await ask(backend, STORY, tools=())).text
