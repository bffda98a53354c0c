import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from retinue.protocol import Message, ToolCall

from support.asking import HELLO, all_wires, ask, both_wires, failure_of, stored
from support.model_server import Answer, ModelServer, Raw, in_turn
from support.model_wire import WIRES

CALL = ToolCall("1", "now")
TEXTS = st.sampled_from(["", " \n", "words", "lone \ud83d", "😀"])
CALLS = st.builds(
    ToolCall,
    st.sampled_from(["", "a", "a", "call00001", "functions.now:0", "x" * 90, "é\udc00"]),
    st.sampled_from(["now", "", "no such.tool"]),
    st.sampled_from(
        ["{}", "", "[1]", "null", '{"a": ', '{"a": NaN}', '{"a": "\\ud83d"}', "\udc00", "[" * 5000]
    ),
)


@st.composite
def conversations(draw):
    messages = []
    for role in draw(st.lists(st.sampled_from(["system", "user", "assistant"]), min_size=1, max_size=6)):
        calls = draw(st.lists(CALLS, max_size=3)) if role == "assistant" else ()
        messages.append(Message(role, draw(TEXTS), tuple(calls)))
        messages += [Message("tool", draw(TEXTS), (), call.id, draw(st.booleans())) for call in calls]
    return messages


@all_wires
def test_any_stored_conversation_is_accepted_and_loses_nothing(wire):
    def words(messages):
        return "".join(message.content for message in messages).count("words")

    with ModelServer() as server, asyncio.Runner() as runner:
        backend = server.backend(wire)

        @given(conversations())
        def check(messages):
            runner.run(ask(backend, *messages))
            seen = server.requests[-1]
            assert words(seen.messages) == words(messages)
            assert len(seen.results) == sum(message.role == "tool" for message in messages)

        check()


@both_wires
@pytest.mark.parametrize(
    "messages",
    [
        (HELLO, Message("assistant", "", (CALL,)), HELLO),
        (HELLO, Message("tool", "late", tool_call_id="1")),
    ],
)
async def test_unpaired_calls_and_results_are_not_hidden(wire, messages):
    with ModelServer() as server:
        error = await failure_of(server.backend(wire), *messages)
    assert (error.kind, len(server.rejected), server.requests) == ("permanent", 1, [])


@both_wires
async def test_the_model_sees_the_bad_arguments_that_it_wrote(wire):
    turn = Message("assistant", "", (ToolCall("1", "now", "{oops"),))
    with ModelServer() as server:
        await ask(server.backend(wire), HELLO, turn, Message("tool", "Not JSON.", (), "1", True))
    [call] = server.requests[0].messages[1].tool_calls
    assert (call.id, json.loads(call.arguments)) == ("1", {"invalid_arguments": "{oops"})


async def test_thinking_goes_back_in_order_even_when_a_call_gets_another_id():
    wire = WIRES["anthropic"]
    blocks = [
        {"type": "thinking", "thinking": "First", "signature": wire.sign("First")},
        {"type": "text", "text": "One."},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "tool_use", "id": "1", "name": "now", "input": {}},
        {"type": "thinking", "thinking": "", "signature": wire.sign("")},
        {"type": "text", "text": "Two."},
    ]
    start, *end = wire.events(Answer(), finish=True)
    events = [event for index, block in enumerate(blocks) for event in wire.block(index, block)]
    with ModelServer(in_turn(Raw([start, *events, *end]), "Done")) as server:
        backend = server.backend("anthropic")
        reply = await ask(backend)
        await ask(backend, HELLO, *stored(replace(reply, tool_calls=(ToolCall("new", "now"),))))
    blocks[3]["id"] = "new"
    assert server.requests[1].body["messages"][1]["content"] == blocks


async def test_claude_gets_back_only_thinking_whose_past_is_unchanged():
    def thinking_sent():
        turns = server.requests[-1].body["messages"]
        return [turn["content"][0]["type"] == "thinking" for turn in turns if turn["role"] == "assistant"]

    with ModelServer(Answer("", [ToolCall("", "now")], thinking="Hm")) as server:
        backend = server.backend("anthropic", "sonnet")
        messages = [Message("system", "Be brief."), HELLO]
        for _ in range(3):
            messages += stored(await ask(backend, *messages))
        assert thinking_sent() == [True, True]
        messages[3] = replace(messages[3], content="(elided)")
        for _ in range(2):
            messages += stored(await ask(backend, *messages))
        assert thinking_sent() == [True, False, False, True]
        await ask(backend, *messages, tools=())
        assert thinking_sent() == [False] * 5


async def test_reasoning_and_extra_content_go_back():
    chunk = WIRES["openai"].chunk
    extra = {"google": {"thought_signature": "abc"}}
    detail = {"type": "reasoning.text", "index": 0}
    events = [
        chunk({"reasoning_content": "Let me ", "reasoning_details": [{**detail, "text": "Let me "}]}),
        chunk(
            {"reasoning_content": "see", "reasoning_details": [{**detail, "text": "see", "signature": "s"}]}
        ),
        chunk({"tool_calls": [{"id": "1", "function": {"name": "now"}, "extra_content": extra}]}, "stop"),
    ]
    with ModelServer(in_turn(Raw(events), "Done")) as server:
        backend = server.backend()
        await ask(backend, HELLO, *stored(await ask(backend)))
    sent = server.requests[1].body["messages"][1]
    assert sent["reasoning_content"] == "Let me see"
    assert sent["reasoning_details"] == [{**detail, "text": "Let me see", "signature": "s"}]
    assert sent["tool_calls"][0]["extra_content"] == extra


@all_wires
@pytest.mark.parametrize("second", ["openai", "responses", "anthropic"])
async def test_thinking_goes_only_to_the_provider_that_wrote_it(wire, second):
    with ModelServer(Answer("", [CALL], thinking="private")) as server:
        await ask(server.backend(second), HELLO, *stored(await ask(server.backend(wire))))
    assert ("private" in json.dumps(server.requests[1].body)) == (wire == second)


@both_wires
async def test_a_thinking_budget_waits_out_tool_use_that_began_without_it(wire):
    options = {"thinking": {"type": "enabled", "budget_tokens": 2000}}
    with ModelServer(Answer("", [CALL], thinking="Hm")) as server:
        turn = stored(await ask(server.backend(wire)))
        backend = server.backend("anthropic", options=options)
        await ask(backend, HELLO, *turn)
        await ask(backend, HELLO, *turn, Message("assistant", "Noon."), HELLO)
    assert ["thinking" in seen.body for seen in server.requests[1:]] == [wire == "anthropic", True]


@pytest.mark.parametrize("cache", [True, False])
async def test_cache_marks_cover_the_instructions_and_the_last_two_requests(cache):
    said = [Message(role, str(n)) for n, role in enumerate(["user", "assistant"] * 3)][:-1]
    with ModelServer() as server:
        await ask(server.backend("anthropic", cache=cache), Message("system", "Be brief."), *said)
    body = server.requests[0].body
    blocks = [*body["system"], *(block for turn in body["messages"] for block in turn["content"])]
    marked = [block["text"] for block in blocks if "cache_control" in block]
    assert marked == (["Be brief.", "2", "4"] if cache else [])


@both_wires
async def test_options_and_headers_are_sent(wire):
    options = {"temperature": 0, "stream_options": None, "tool_choice": "auto"}
    with ModelServer() as server:
        backend = server.backend(wire, max_output_tokens=99, options=options, headers={"X-Team": "blue"})
        await ask(backend, tools=())
    [seen] = server.requests
    assert (seen.body["temperature"], seen.body["max_tokens"], seen.headers["x-team"]) == (0, 99, "blue")
    assert not {"stream_options", "tools", "tool_choice"} & seen.body.keys()
