"""The loop with the providers' own SDKs, against a loopback server that refuses what they would."""

import asyncio
import time

import pytest

from retinue import AgentLoop, Child, System, Tools
from retinue.protocol import ToolCall

from support.asking import both_wires
from support.harness import call, events_of, forever, of_type, subagents, task
from support.model_server import Answer, CutOff, Failure, ModelServer, Raw, Stall, in_turn
from support.model_wire import WIRES

guarantee = pytest.mark.guarantee
AT_ONCE = {"retry-after": "0"}


async def read(path: str = "default") -> str:
    """Read a file."""
    return f"text of {path}"


@guarantee("loop.retry")
@both_wires
async def test_transient_statuses_are_retried_by_the_loop_alone_then_the_next_backend(wire):
    failures = in_turn(*(Failure(status, headers=AT_ONCE) for status in (500, 429, 503, 529, 408)))
    with ModelServer(failures) as down, ModelServer("spare") as up:
        result = await AgentLoop([down.backend(wire), up.backend(wire)]).run("go").result
    assert (result.text, down.count, up.count) == ("spare", 5, 1)


@guarantee("loop.retry")
@both_wires
async def test_retry_after_is_waited_for(wire):
    times, replies = [], in_turn(Failure(429, headers={"retry-after": "0.7"}), "ok")
    with ModelServer(lambda seen: times.append(time.monotonic()) or replies(seen)) as server:
        assert (await AgentLoop([server.backend(wire)]).run("go").result).text == "ok"
    assert times[1] - times[0] >= 0.7


@guarantee("loop.retry")
@both_wires
@pytest.mark.parametrize("status", [400, 401, 403, 404, 422])
async def test_other_client_errors_are_not_retried(wire, status):
    with ModelServer(Failure(status, "not for you")) as server:
        result = await AgentLoop([server.backend(wire)]).run("go").result
    assert (result.reason, server.count) == ("model-error", 1)
    assert str(status) in result.detail


@guarantee("loop.retry")
@both_wires
@pytest.mark.parametrize(
    "fault", [CutOff("half an"), CutOff("half an", clean=True), Stall("half an")], ids=repr
)
async def test_a_broken_stream_is_discarded_and_retried(wire, fault):
    with ModelServer(in_turn("warm", fault, "whole")) as server:
        backend = server.backend(wire)
        await AgentLoop([backend]).run("load the SDK").result
        loop = AgentLoop([backend], request_timeout=1)
        events = await events_of(loop.run("go"))
        await server.until(lambda: server.active == 0)
    assert of_type(events, "request-ended")[0].discarded
    assert [message.content for message in loop.messages] == ["go", "whole"]


@guarantee("loop.streams")
@pytest.mark.parametrize(("index", "id"), [(None, None), (0, ""), (0, "same")])
async def test_calls_from_a_sloppy_server_run_and_go_back_well_formed(index, id):
    chunk = WIRES["openai"].chunk
    functions = [{"name": "read", "arguments": arguments} for arguments in ('{"path": "a"}', '{"path": "b"}')]
    parts = [chunk({"tool_calls": [{"index": index, "id": id, "function": each}]}) for each in functions]
    turn = Raw([*parts, chunk({}, "tool_calls")])
    with ModelServer(in_turn(turn, turn, "done")) as server:
        result = await AgentLoop([server.backend()], provider=Tools(read)).run("go").result
    assert result.text == "done" and not server.rejected
    assert server.requests[-1].results == ["text of a", "text of b"] * 2
    assert len({m.tool_call_id for m in server.requests[-1].messages if m.role == "tool"}) == 4


@guarantee("loop.streams")
@both_wires
async def test_no_arguments_and_a_call_cut_off_by_the_output_cap(wire):
    broken = ToolCall("2", "read", '{"path": "b')
    turns = [
        Answer(calls=calls, truncated=True) for calls in ([ToolCall("1", "read", "{}"), broken], [broken])
    ]
    with ModelServer(in_turn(*turns, [ToolCall("3", "read", "")], "done")) as server:
        loop = AgentLoop([server.backend(wire)], provider=Tools(read))
        assert (await loop.run("go").result).text == "done"
    assert not server.rejected
    assert server.requests[-1].results == ["text of default"] * 2
    assert [each.arguments for message in loop.messages for each in message.tool_calls] == ["{}"] * 2


@guarantee("loop.well-formed")
@both_wires
async def test_a_conversation_with_every_kind_of_mishap_is_still_accepted(wire):
    asked = asyncio.Event()

    async def hang() -> None:
        """Never return."""
        asked.set()
        await forever()

    turns = "", "", [ToolCall("1", "read", "{oops")], [call("hang"), call("read")], "done"
    with ModelServer(in_turn(*turns)) as server:
        loop = AgentLoop([server.backend(wire)], provider=Tools(read, hang))
        assert (await loop.run("one").result).outcome == "completed"
        run = loop.run("two")
        await asked.wait()
        run.steer("and this")
        run.cancel()
        assert (await loop.run("three").result).text == "done"
    assert not server.rejected


@guarantee("cancel.cascade")
@both_wires
async def test_a_cancel_hangs_up_on_the_childrens_requests(wire):
    with ModelServer(lambda seen: [task("a"), task("b")] if seen.prompt == "go" else Stall("Hm")) as server:
        backend = server.backend(wire)
        async with System() as system:
            provider = subagents(system, lambda spec: Child(AgentLoop([backend]).run(spec.prompt)))
            run = AgentLoop([backend], provider=provider).run("go")
            await server.until(lambda: server.count == 3)
            run.cancel()
            await run.drained
            await server.until(lambda: server.active == 0)
    assert server.count == 3
