import re
from pathlib import Path

import pytest

from retinue import AgentLoop, Child, CompletionBus, Session, Tools
from retinue.backends import BackendError
from retinue.protocol import Reply

from support.asking import both_wires
from support.harness import Model, call, everywhere, start, subagents, task
from support.model_server import Failure, ModelServer
from support.tool_calls import Recorder

pytestmark = pytest.mark.guarantee("loop.large")
LIMIT = 16_384
LONG = "".join(f"línea {number}\r\n" for number in range(3000))


def named_file(excerpt):
    return Path(re.search(r"the file (\S+)", excerpt)[1])


def window(size):
    """A turn of a model that takes `size` characters."""

    def turn(request):
        if sum(len(message.content) for message in request.messages) > size:
            raise BackendError("too long", kind="overflow")
        return "fits"

    return turn


@pytest.mark.parametrize("size", [LIMIT, LIMIT + 1])
@everywhere
async def test_a_result_over_the_limit_enters_as_an_excerpt(system, size):
    model = Model(call("look"))
    await AgentLoop([model], provider=Recorder(label="é" * size)).run("go").result
    [result] = model.seen("tool")
    assert len(result.content) <= LIMIT
    assert ("excerpt" in result.content) == (size > LIMIT) == (result.content != "é" * size)
    offered = [[tool.name for tool in request.tools] for request in model.requests]
    assert offered == [[], ["read_overflow"] if size > LIMIT else []]


@everywhere
async def test_an_agent_with_tools_has_the_reader_from_the_start_so_that_its_prompt_stays_cached(system):
    def look() -> str:
        """Look."""
        return LONG

    model = Model(call("look"))
    await AgentLoop([model], provider=Tools(look)).run("go").result
    assert [[tool.name for tool in each.tools] for each in model.requests] == [["look", "read_overflow"]] * 2


@everywhere
async def test_the_model_can_read_the_whole_text_and_no_other_file(system, tmp_path):
    def reads(request):
        path = str(named_file(request.messages[-1].content))
        pages = [call("read_overflow", path=path, offset=n) for n in range(0, len(LONG), 12_000)]
        return [*pages, call("read_overflow", path=str(secret)), call("read_overflow", path=path, offset=-1)]

    secret = tmp_path / "result-secret.txt"
    secret.write_text("secret")
    model = Model(call("look"), reads)
    await AgentLoop([model], provider=Recorder(label=LONG), overflow_dir=tmp_path / "big").run("go").result
    excerpt, *pages, outside, negative = model.seen("tool")
    assert named_file(excerpt.content).read_bytes().decode() == LONG
    assert "".join(page.content.rpartition("\n\n[")[0] for page in pages) == LONG
    assert outside.is_error and negative.is_error


@everywhere
async def test_a_delivered_body_is_cut_and_can_be_read_after_a_restart(system, tmp_path):
    provider = subagents(system, lambda spec: Child(start(None, LONG)), background=True)
    with Session(tmp_path / "run.jsonl") as session:
        loop = AgentLoop([Model(task())], provider=provider, bus=CompletionBus(system), session=session)
        await loop.run("go").drained
    [turn] = [message for message in loop.messages[1:] if message.role == "user"]
    assert len(turn.content) <= LIMIT and "worker-1" in turn.content
    path = named_file(turn.content)
    assert path.is_relative_to(tmp_path / "run.jsonl.d")
    with Session(tmp_path / "run.jsonl") as session:
        reading = call("read_overflow", path=str(path), offset=len(LONG) - 12)
        run = start(None, reading, lambda request: request.messages[-1].content, session=session)
        assert "línea 2999" in (await run.result).text


@everywhere
async def test_a_text_that_cannot_be_filed_stays_whole(system, tmp_path):
    (tmp_path / "a file").touch()
    model = Model(call("look"))
    await AgentLoop([model], provider=Recorder(label=LONG), overflow_dir=tmp_path / "a file").run("go").result
    assert model.seen("tool")[0].content == LONG


@everywhere
async def test_on_overflow_the_oldest_results_go_and_stay_gone(system, tmp_path):
    model = Model(*[call("look", n=n) for n in range(8)], *[window(20_000)] * 9)
    with Session(tmp_path / "run.jsonl") as session:
        loop = AgentLoop([model], provider=Recorder(label="x" * 3000), session=session)
        assert (await loop.run("go").result).text == "fits"
    assert ["excerpt" in message.content for message in model.seen("tool")] == [True] * 6 + [False] * 2
    assert [len(message.content) for message in session.messages() if message.role == "tool"] == [3000] * 8
    later = Model()
    with Session(tmp_path / "run.jsonl") as session:
        await AgentLoop([later], session=session).run("again").result
    assert later.seen("tool") == model.seen("tool")


@everywhere
async def test_what_still_does_not_fit_fails_the_run(system):
    turns = Reply("So far.", (call("look"), call("look"))), *[window(50)] * 99
    result = await start(Recorder(label="x" * 1000), *turns).result
    assert (result.outcome, result.reason, result.text) == ("failed", "context-overflow", "So far.")


@both_wires
async def test_a_providers_own_refusal_is_taken_for_an_overflow(wire):
    def handler(seen):
        if sum(map(len, seen.results)) > 1500:
            return Failure(400, "prompt is too long: 9 tokens > 8 maximum", "context_length_exceeded")
        return "fits" if seen.results else [call("look"), call("look")]

    with ModelServer(handler) as server:
        provider = Recorder("look", label="x" * 1000)
        result = await AgentLoop([server.backend(wire)], provider=provider).run("go").result
    assert result.text == "fits" and not server.rejected
