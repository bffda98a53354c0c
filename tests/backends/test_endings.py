"""When a reply is whole, and when it ends."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue.backends.openai.chat import ChunkReader
from retinue.backends.reply import reader
from retinue.backends.transport import endpoint
from retinue.protocol import ToolCall

from support.asking import all_wires, ask, both_wires, failure_of
from support.model_server import Answer, ModelServer, Raw
from support.model_wire import WIRES

guarantee = pytest.mark.guarantee
chunk = WIRES["openai"].chunk
PING = b": still here\n\n"


def ending(wire, reason, text="Half a sen"):
    events = WIRES[wire].events(Answer(text), finish=True)
    if wire == "openai":
        events[-3] = chunk({}, reason)
    elif wire == "anthropic":
        events[-2]["delta"]["stop_reason"] = reason
    else:
        events[-1]["type"] = "response.incomplete"
        events[-1]["response"] |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return Raw(events)


@guarantee("model.finish")
@pytest.mark.parametrize(
    ("wire", "reason", "kind"),
    [
        ("openai", "MALFORMED_FUNCTION_CALL", "transient"),
        ("openai", "function_call_filter: MALFORMED_FUNCTION_CALL", "transient"),
        ("openai", "insufficient_system_resource", "transient"),
        ("openai", "network_error", "transient"),
        ("openai", "sensitive", "permanent"),
        ("openai", "content_filter: OTHER", "permanent"),
        ("anthropic", "model_context_window_exceeded", "overflow"),
        ("anthropic", "schema_enforcement_failed", "transient"),
        ("anthropic", "refusal", "permanent"),
        ("responses", "content_filter", "permanent"),
        ("responses", "reasoning_deadline_exceeded", "transient"),
        ("responses", None, "transient"),
    ],
)
async def test_a_failed_finish_is_no_answer_and_is_still_billed(wire, reason, kind):
    with ModelServer(ending(wire, reason)) as server:
        error = await failure_of(server.backend(wire))
    assert (error.kind, error.spent.output_tokens) == (kind, 5)
    assert (reason or "incomplete") in str(error)


@guarantee("model.finish")
@pytest.mark.parametrize(
    ("wire", "reason"), [("openai", "model_length"), ("openai", "MAX_TOKENS"), ("anthropic", "pause_turn")]
)
async def test_other_words_for_the_output_cap(wire, reason):
    with ModelServer(ending(wire, reason)) as server:
        assert (await ask(server.backend(wire))).truncated


@guarantee("model.finish")
@both_wires
async def test_an_unknown_reason_needs_something_to_show(wire):
    with ModelServer(ending(wire, "novel", "Noon.")) as server:
        assert (await ask(server.backend(wire))).text == "Noon."
        server.handler = ending(wire, "novel", " ")
        assert (await failure_of(server.backend(wire))).kind == "transient"


async def test_a_gateways_stop_does_not_hide_the_providers_failure():
    last = chunk({"content": "Half"}, "stop")
    last["choices"][0]["native_finish_reason"] = "MALFORMED_FUNCTION_CALL"
    with ModelServer(Raw([last])) as server:
        assert (await failure_of(server.backend())).kind == "transient"


@guarantee("model.cut-off")
@all_wires
@pytest.mark.parametrize("cap", [{"max_output_tokens": 50}, {"options": {"max_tokens": 50}}])
async def test_a_valid_call_that_ends_at_the_cap_is_dropped(wire, cap):
    calls = (
        ToolCall("1", "now"),
        ToolCall("2", "task", '{"prompt": "Delete every file under build/ except"}'),
    )
    with ModelServer(Answer(calls=calls, output_tokens=50)) as server:
        backend = server.backend(wire, **cap)
        cut = await ask(backend)
        server.handler = Answer(calls=calls, output_tokens=49)
        whole = await ask(backend)
    assert (cut.tool_calls, cut.truncated) == (calls[:1], True)
    assert (whole.tool_calls, whole.truncated) == (calls, False)


@guarantee("model.cut-off")
async def test_a_call_that_text_followed_was_complete():
    wire = WIRES["anthropic"]
    *start, delta, stop = wire.events(Answer(calls=[ToolCall("1", "now")], truncated=True), finish=True)
    with ModelServer(Raw([*start, *wire.block(1, {"type": "text", "text": "And"}), delta, stop])) as server:
        reply = await ask(server.backend("anthropic"))
    assert (reply.tool_calls, reply.truncated) == ((ToolCall("1", "now"),), True)


@guarantee("model.bounded")
@all_wires
@pytest.mark.parametrize("last_event", [True, False])
@pytest.mark.parametrize(
    "then",
    [
        {"repeat": PING},
        {"stall": True},
        {"drop": True},
        {"repeat": b"data: {oops\n\n"},
        {"repeat": b"x" * 2**20},
    ],
    ids=["keep-alives", "silence", "a broken connection", "rubbish", "an endless line"],
)
async def test_a_reply_ends_at_its_finish_signal(wire, last_event, then, monkeypatch):
    monkeypatch.setattr(endpoint, "USAGE_SECONDS", 0.05)
    events = WIRES[wire].events(Answer("All of it."), finish=True)
    with ModelServer(Raw(events if last_event or wire == "responses" else events[:-1], **then)) as server:
        reply = await ask(server.backend(wire))
        await server.until(lambda: server.active == 0)
    assert (reply.text, reply.spent.output_tokens) == ("All of it.", 5)


@guarantee("model.bounded")
@all_wires
async def test_an_endless_line_fails_as_such(wire):
    with ModelServer(Raw([b"data: "], repeat=b"x" * 2**20)) as server:
        error = await failure_of(server.backend(wire))
    assert error.kind == "permanent" and "over 16 MiB" in str(error)


@guarantee("model.bounded")
@all_wires
async def test_an_endless_reply_fails_as_such(wire, monkeypatch):
    monkeypatch.setattr(reader, "LONGEST_REPLY", 10_000)
    events = WIRES[wire].events(Answer("x" * 999), finish=False)
    delta = next(event for event in events if "xxx" in json.dumps(event))
    with ModelServer(Raw(events, repeat=delta)) as server:
        error = await failure_of(server.backend(wire))
    assert error.kind == "permanent" and "over 10,000 characters" in str(error)


@guarantee("model.bounded")
@all_wires
async def test_an_endless_error_is_read_only_in_part(wire):
    with ModelServer(Raw([], status=503, repeat=b"x" * 2**18)) as server:
        error = await failure_of(server.backend(wire))
    assert error.kind == "transient" and "503" in str(error)


@guarantee("model.bounded")
@pytest.mark.parametrize(
    ("wire", "ping"),
    [("openai", chunk({"content": ""})), ("responses", PING), ("anthropic", {"type": "ping"})],
)
async def test_keep_alives_alone_do_not_hold_a_request_for_ever(wire, ping, monkeypatch):
    monkeypatch.setattr(endpoint, "LOCAL_KEEP_ALIVE_SECONDS", 0.05)
    with ModelServer(Raw([], repeat=ping)) as server:
        error = await failure_of(server.backend(wire))
    assert error.kind == "transient" and "keep-alives" in str(error)


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 500)), st.booleans())
def test_a_stream_reads_the_same_however_it_is_split(newline, cuts, blank_line_last):
    lines = [
        b'\xef\xbb\xbfdata:{"choices": [{"delta": {"content": "\xc3\xa9 "}}]}\n',
        b": a comment\nevent: ping\ndata: not json\n",
        b'id: 1\ndata: {"choices":\ndata: [{"delta": {"content": "data: [DONE] \\ud83d"}}]}\n',
        b'data: {"choices": [{"delta": {"content": "\\ude00"}, "finish_reason": "stop"}]}\n',
        b"data: [DONE]" + b"\n\n" * blank_line_last,
    ]
    stream = b"\n".join(lines).replace(b"\n", newline)
    places = sorted({0, len(stream), *(cut % len(stream) for cut in cuts)})
    chunks = ChunkReader((), None)
    said = [chunks.feed(stream[start:end]) for start, end in itertools.pairwise(places)]
    assert "".join(said) + chunks.finish() == chunks.reply("").text == "é data: [DONE] 😀"
    assert chunks.ended


def test_one_read_is_one_piece_of_text():
    wire = WIRES["openai"]
    data = b"".join(map(wire.frame, wire.events(Answer("one two three"), finish=False)))
    assert ChunkReader((), None).feed(data) == "one two three"
