import asyncio

import pytest

from retinue.protocol import Spent, ToolCall

from support.asking import all_wires, ask, failure_of
from support.model_server import Answer, CutOff, ModelServer, Raw
from support.model_wire import WIRES

chunk = WIRES["openai"].chunk
A, B = '{"path": "a"}', '{"path": "b"}'
READ = "read_file"


def part(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def calling(parts, finish="tool_calls"):
    return Raw([*(chunk({"tool_calls": [each]}) for each in parts), chunk({}, finish)])


@all_wires
async def test_text_calls_and_usage_arrive(wire):
    calls = (ToolCall("one", READ, A), ToolCall("two", READ, B))
    pieces = []
    with ModelServer(Answer("I will look.", calls, "Hm.", input_tokens=100, cached_tokens=60)) as server:
        reply = await ask(server.backend(wire), on_text=pieces.append)
    assert "".join(pieces) == "I will look."
    assert (reply.text, reply.tool_calls, reply.truncated) == ("I will look.", calls, False)
    assert reply.spent == Spent(input_tokens=100, output_tokens=5, cache_read_tokens=60)
    assert server.requests[0].tools == [READ, "now"]


QUIRKS = {
    "interleaved": [part(0, "1", READ), part(1, "2", READ), part(1, arguments=B), part(0, arguments=A)],
    "no index": [part(None, "1", READ, A[:4]), part(arguments=A[4:]), part(None, "2", READ, B)],
    "interleaved by id": [part(None, "1", READ), part(None, "2", READ, B), part(None, "1", None, A)],
    "reused index": [part(0, "1", READ, A), part(0, "2", READ), part(0, arguments=B)],
    "no index or id": [part(name=READ, arguments=A), part(name=READ), part(arguments=B)],
    "empty ids": [part(0, "", READ, A), part(1, "", READ, B)],
    "repeated id": [part(0, "1", READ), part(1, "1", READ), part(0, "1", None, A), part(1, "1", None, B)],
    "repeated id and index": [part(0, "1", READ, A), part(0, "1", READ, B)],
    "index on the first fragment only": [part(0, "1", READ, A), part(1, "2", READ), part(arguments=B)],
    "head on every fragment": [part(0, "1", READ, A[:4]), part(0, "1", READ, A[4:]), part(1, "2", READ, B)],
    "head again at the end": [part(0, "1", READ, A), part(0, "1", READ, ""), part(1, "2", READ, B)],
    "new id on every fragment": [part(0, "1", READ, A[:4]), part(0, "9", "", A[4:]), part(1, "2", READ, B)],
    "name in pieces": [part(0, "1", "read"), part(0, None, "_file", A), part(1, "2", READ, B)],
    "name after the id": [part(0, "1"), part(0, None, READ, A), part(0, "2"), part(0, None, READ, B)],
    "objects": [part(0, "1", READ, {"path": "a"}), part(1, "2", READ, {"path": "b"})],
    "empty fragment": [part(0, "1", READ, A), part(1, "2", READ, B), part(2)],
}


@pytest.mark.guarantee("loop.streams")
@pytest.mark.parametrize("quirk", QUIRKS)
async def test_calls_are_assembled_despite(quirk):
    with ModelServer(calling(QUIRKS[quirk])) as server:
        reply = await ask(server.backend())
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [(READ, A), (READ, B)]


@pytest.mark.guarantee("loop.streams")
@all_wires
async def test_no_arguments_are_an_empty_object(wire):
    with ModelServer([ToolCall("1", "now", ""), ToolCall("2", "now", "")]) as server:
        reply = await ask(server.backend(wire))
    assert reply.tool_calls == (ToolCall("1", "now", "{}"), ToolCall("2", "now", "{}"))


@pytest.mark.guarantee("loop.streams")
@all_wires
@pytest.mark.parametrize("last", ['{"path": "b', "", B])
async def test_the_output_cap_drops_only_the_call_that_it_cut(wire, last):
    calls = [ToolCall("1", READ, A), ToolCall("2", "now", ""), ToolCall("3", READ, last)]
    with ModelServer(Answer("Reading.", calls, truncated=True)) as server:
        reply = await ask(server.backend(wire))
    assert (reply.text, reply.truncated) == ("Reading.", True)
    assert [call.id for call in reply.tool_calls] == ["1", "2"]


@pytest.mark.guarantee("loop.streams")
async def test_a_cut_that_the_server_does_not_admit_shows_in_the_usage():
    broken = ToolCall("1", READ, '{"pa')
    with ModelServer(Answer(calls=[broken], output_tokens=5)) as server:
        cut = await ask(server.backend(max_output_tokens=5))
        miswritten = await ask(server.backend(max_output_tokens=6))
    assert (cut.tool_calls, cut.truncated) == ((), True)
    assert (miswritten.tool_calls, miswritten.truncated) == ((broken,), False)


@all_wires
@pytest.mark.parametrize("clean", [True, False])
async def test_a_stream_without_its_finish_is_transient(wire, clean):
    with ModelServer(CutOff("Half an ans", clean=clean)) as server:
        error = await failure_of(server.backend(wire))
    assert error.kind == "transient"
    assert server.count == 1
    assert (error.spent and error.spent.input_tokens) == (10 if wire == "anthropic" else None)


@all_wires
@pytest.mark.parametrize("data", [b"{not json", b"[1]", b'{"usage": "lots", "response": 1}', b"\xff"])
async def test_an_unreadable_event_is_transient(wire, data):
    with ModelServer(Raw([b"event: message_delta\ndata: " + data + b"\n\n"])) as server:
        error = await failure_of(server.backend(wire))
    assert error.kind == "transient"
    assert "unreadable" in str(error)


@pytest.mark.parametrize(("wire", "ping"), [("openai", b": working\n\n"), ("anthropic", {"type": "ping"})])
async def test_a_ping_is_a_sign_of_life(wire, ping):
    pieces = asyncio.Queue()
    with ModelServer(Raw([ping], stall=True)) as server:
        asking = asyncio.create_task(ask(server.backend(wire), on_text=pieces.put_nowait))
        assert await pieces.get() == ""
        asking.cancel()
        await asyncio.wait([asking])


async def test_a_character_split_between_chunks_is_joined_and_a_lone_half_replaced():
    pieces = []
    events = [chunk({"content": text}) for text in ("a\ud83d", "\ude00", "\udc00b")]
    with ModelServer(Raw([*events, chunk({}, "stop")])) as server:
        reply = await ask(server.backend(), on_text=pieces.append)
    assert reply.text == "".join(pieces) == "a😀\ufffdb"


async def test_a_filtered_answer_is_a_permanent_failure():
    with ModelServer(Raw([chunk({"content": "So"}, "content_filter")])) as server:
        error = await failure_of(server.backend())
    assert error.kind == "permanent"
    assert "content_filter" in str(error)
