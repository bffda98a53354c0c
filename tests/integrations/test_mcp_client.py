import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from retinue import AgentLoop, AgentType, Child, Host, Run, Subagents, System, current_run
from retinue.integrations.mcp import McpTools
from retinue.protocol import QuestionOutcome, StateChanged, ToolCall
from retinue.testing import Scripted

from support.command import EARLY_MCP_SERVER as EARLY
from support.command import wait_until_gone

pytestmark = pytest.mark.sweep
FIXTURE = str(Path(__file__).parents[1] / "support" / "mcp_fixture_server.py")
PROTOCOLS = {"new": "2026-07-28", "old": "2025-11-25"}


def stdio(protocol="new"):
    return {"command": sys.executable, "args": [FIXTURE, "stdio", protocol]}


@pytest.fixture
def http():
    started = []

    def start(protocol="new", transport="http"):
        started.append(
            subprocess.Popen([sys.executable, FIXTURE, transport, protocol], stdout=subprocess.PIPE)
        )
        return {"type": transport, "url": f"http://127.0.0.1:{int(started[-1].stdout.readline())}/mcp"}

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(params=["stdio-new", "stdio-old", "http-new", "http-old"])
def any_server(request, http):
    transport, protocol = request.param.split("-")
    return {"s": (http if transport == "http" else stdio)(protocol)}, PROTOCOLS[protocol]


async def call(tools, name, **arguments):
    name = name if name.startswith("mcp__") else f"mcp__s__{name}"
    [result] = await tools.execute_tool_calls([ToolCall("c", name, json.dumps(arguments))])
    return result


async def ask(tools, name, **arguments):
    result = await call(tools, name, **arguments)
    assert not result.is_error, result.content
    return json.loads(result.content)


async def test_a_model_uses_the_official_git_server(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Plant the tree"], check=True)

    async def model(request):
        if request.messages[-1].role == "tool":
            return request.messages[-1].content
        assert "repo_path" in {t.name: t for t in request.tools}["mcp__git__git_log"].parameters["properties"]
        return [ToolCall("1", "mcp__git__git_log", json.dumps({"repo_path": str(tmp_path)}))]

    async with McpTools({"git": {"command": sys.executable, "args": ["-m", "mcp_server_git"]}}) as tools:
        result = await AgentLoop([Scripted(model)], provider=tools).run("What happened?").result
        refused = await call(tools, "mcp__git__git_log", repo_path=str(tmp_path / "nowhere"))
    assert "Plant the tree" in result.text
    assert refused.is_error


async def test_the_everything_server_elicits_and_returns_more_than_text(everything):
    asked = []

    def person(question):
        asked.append(question)
        return QuestionOutcome("accept", {"name": "Retinue"})

    async with McpTools({"s": everything}, on_elicit=person) as tools:
        image = await call(tools, "get-tiny-image")
        link = await call(tools, "get-resource-links", count=1)
        embedded = await call(tools, "get-resource-reference")
        elicited = await call(tools, "trigger-elicitation-request")
        offered = [spec.name for spec in await tools.tools_for_llm()]
    assert "mcp__s__simulate-research-query" not in offered  # it runs only as a task
    assert "Everything" in tools.instructions
    assert [each.media_type for each in image.attachments] == ["image/png"]
    assert "demo://resource" in link.content
    assert "plaintext resource" in embedded.content
    assert "Name: Retinue" in elicited.content
    assert [(question.server, question.schema["required"]) for question in asked] == [("s", ["name"])]


async def test_progress_keeps_a_long_call_alive(everything):
    async with McpTools({"s": everything}, timeout=1.5) as tools:
        result = await call(tools, "trigger-long-running-operation", duration=2, steps=20)
    assert not result.is_error, result.content


async def test_a_config_as_people_save_it_and_no_key_leaks(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-1")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-2")
    monkeypatch.setenv("PYTHON", sys.executable)
    env = {"KEY": "${ANTHROPIC_API_KEY}", "MODE": "${NOT_SET_ANYWHERE:-plain}", "PORT": 80, "DEBUG": True}
    server = {**stdio(), "type": "Stdio", "command": "${PYTHON}", "env": env, "autoApprove": []}
    path = tmp_path / ".mcp.json"
    path.write_text(json.dumps({"mcpServers": {"s": server}}, indent=2), "utf-8-sig", newline="\r\n")
    async with McpTools.from_config(path) as tools:
        about = await ask(tools, "about")
    assert [about["env"][name] for name in env] == ["made-up-2", "plain", "80", "true"]
    assert not {"OPENAI_API_KEY", "ANTHROPIC_API_KEY"} & set(about["env"])
    assert not psutil.pid_exists(about["pid"])
    assert "not connected" in (await call(tools, "echo")).content


async def test_every_page_is_listed_and_every_name_reaches_its_tool(http):
    async with McpTools({"s": {**http(), "headers": {"X-Team": "blue"}}}) as tools:
        names = [spec.name for spec in await tools.tools_for_llm()]
        assert len(names) == 10
        assert [(await ask(tools, name))["tool"] for name in names[-3:]] == ["a.b", "a_b", "long" * 30]
        assert (await ask(tools, "about"))["headers"]["x-team"] == "blue"
        calls = [
            ToolCall("1", "mcp__s__nothing"),
            ToolCall("2", "mcp__s__echo", "[1]"),
            ToolCall("3", "mcp__s__refuse"),
            ToolCall("4", "mcp__s__echo", ""),
        ]
        results = await tools.execute_tool_calls(calls)
    assert [(r.call_id, r.is_error) for r in results] == [("1", True), ("2", True), ("3", True), ("4", False)]
    assert "not like that" in results[2].content


async def test_a_server_that_dies_fails_its_calls_and_is_started_again():
    async with McpTools({"s": stdio()}) as tools:
        first = (await ask(tools, "about"))["pid"]
        bystander = asyncio.create_task(call(tools, "hang"))
        await ask(tools, "hanging", count=1)
        for result in (await call(tools, "die"), await bystander):
            assert result.is_error
            assert "out of cheese" in result.content
            assert "unknown" in result.content
        assert len(await tools.tools_for_llm()) == 10
        assert (await ask(tools, "about"))["pid"] != first


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_an_http_server_that_dies_gives_error_results(http, protocol):
    async with McpTools({"s": http(protocol)}) as tools:
        died, after = await call(tools, "die"), await call(tools, "echo")
        assert len(await tools.tools_for_llm()) == 10
    assert died.is_error and "was lost" in died.content
    assert after.is_error and "could not connect" in after.content


async def test_a_hang_times_out_and_a_cancel_reaches_the_server():
    async with McpTools({"s": stdio()}, timeout=1.5) as tools:
        result = await call(tools, "hang")
        assert result.is_error and "silent for 1.5 s" in result.content
        await ask(tools, "hanging", count=0)
        waiting = asyncio.create_task(call(tools, "hang"))
        await ask(tools, "hanging", count=1)
        waiting.cancel()
        await ask(tools, "hanging", count=0)
        assert waiting.cancelled()


@pytest.mark.parametrize(
    ("server", "seconds", "cause"),
    [
        ({"command": "no-such-program-here"}, 30, "no-such-program-here"),
        ({"command": sys.executable, "args": ["-c", "exit('no licence')"]}, 30, "no licence"),
        (
            {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]},
            0.2,
            "not answer in 0.2",
        ),
    ],
)
async def test_a_server_that_will_not_start_is_named_and_none_is_left(server, seconds, cause):
    before = set(psutil.Process().children())
    with pytest.raises(ConnectionError, match=f"'bad'.*{cause}"):
        await McpTools({"bad": server, "good": stdio()}, start_timeout=seconds).__aenter__()
    # One that asyncio killed in mid-spawn may not have been reaped yet.
    _, alive = psutil.wait_procs(set(psutil.Process().children()) - before, timeout=1)
    assert alive == []


async def test_the_person_is_asked_in_the_calling_run_and_off_its_clock(any_server):
    servers, protocol = any_server
    shown, withdrawn = asyncio.Event(), asyncio.Event()

    async def person(question):
        if question.message == "raise":
            raise OSError("no terminal")
        if question.message == "stall":
            shown.set()
            try:
                await asyncio.Event().wait()
            finally:
                withdrawn.set()
        return QuestionOutcome("accept", {"colour": current_run().id})

    async def body():
        return (await ask(tools, "ask", message="Which?"))["content"]["colour"]

    async with McpTools(servers, on_elicit=person) as tools:
        assert (await ask(tools, "about"))["protocol"] == protocol
        run = Run.start(body)
        states = [event.state async for event in run.events() if isinstance(event, StateChanged)]
        assert (await run.result).text == run.id
        assert states == ["waiting", "working"]
        assert (await ask(tools, "ask", message="raise"))["action"] == "cancel"
        stalled = asyncio.create_task(call(tools, "ask", message="stall"))
        await shown.wait()
        stalled.cancel()
        await withdrawn.wait()


async def test_a_slow_person_is_not_a_silent_server():
    async def person(question):
        await asyncio.sleep(1.2)
        return QuestionOutcome("decline")

    async with McpTools({"s": stdio("old")}, on_elicit=person, timeout=1) as tools:
        assert (await ask(tools, "ask", message="Which?"))["action"] == "decline"


async def test_children_that_share_a_server_each_ask_their_parent(any_server):
    def spawn(spec):
        async def child():
            return (await ask(tools, "ask", message=f"Colour of {spec.agent_id}?"))["content"]["colour"]

        return Child(Run.start(child))

    async def parent(name, **arguments):
        [result] = await subagents.execute_tool_calls([ToolCall("p", name, json.dumps(arguments))])
        return result.content

    async with System() as system, McpTools(any_server[0], ask_parent=True) as tools:
        subagents = Subagents(system, types=[AgentType("w", "Works.")], spawn=spawn)
        tasks = [json.dumps({"agent-type": "w", "prompt": f"job {n}"}) for n in range(4)]
        await subagents.execute_tool_calls([ToolCall(text, "task", text) for text in tasks])
        left = {f"w-{n}" for n in range(1, 5)}
        while left:
            await ask(tools, "echo")  # the parent can use the server while a child waits for it
            for question in await subagents.pending_questions():
                [subject] = re.findall(r"w-\d", question.message)
                assert subject == question.agent_id
                await parent("task_wait", **{"agent-id": subject})
                await parent("task_answer", **{"agent-id": subject, "fields": {"colour": f"{subject} red"}})
                left.remove(subject)
        for n in range(1, 5):
            assert await parent("task_wait", **{"agent-id": f"w-{n}"}) == f"w-{n} red"


async def test_a_question_that_any_of_several_runs_may_have_caused_names_none():
    askers = []

    async def person(question):
        askers.append(current_run())
        return QuestionOutcome("accept", {"colour": "red"})

    async with McpTools({"s": stdio("old")}, on_elicit=person) as tools:
        bystander = Run.start(lambda: call(tools, "hang"))
        await ask(tools, "hanging", count=1)
        assert (await ask(tools, "ask", message="Which?"))["content"] == {"colour": "red"}
        bystander.cancel()
    assert askers == [None]


async def test_a_tool_that_a_server_adds_is_listed():
    async with McpTools({"s": stdio("old")}) as tools:
        await ask(tools, "echo", add="fresh")
        assert "mcp__s__fresh" in [spec.name for spec in await tools.tools_for_llm()]


@pytest.mark.parametrize(("pause", "is_listed"), [(0, True), (3600, False)])
async def test_a_list_of_tools_that_failed_is_asked_for_again_after_a_pause(pause, is_listed, monkeypatch):
    monkeypatch.setattr("retinue.mcp_client.connection.PAUSE_AFTER_FAILED_LISTING", pause)
    async with McpTools({"s": stdio("old")}) as tools:
        before = await tools.tools_for_llm()
        await ask(tools, "echo", add="not yet")
        assert await tools.tools_for_llm() == before
        assert ("mcp__s__at_last" in [spec.name for spec in await tools.tools_for_llm()]) == is_listed


async def test_a_cancel_does_not_lose_the_news_of_a_new_tool():
    async with McpTools({"s": stdio("old")}) as tools:
        await ask(tools, "echo", add="fresh")
        listing = asyncio.create_task(tools.tools_for_llm())
        await asyncio.sleep(0)
        assert listing.cancel()
        assert "mcp__s__fresh" in [spec.name for spec in await tools.tools_for_llm()]


async def test_an_agent_file_selects_a_server_s_tools(tmp_path):
    folder = tmp_path / ".retinue" / "agents"
    folder.mkdir(parents=True)
    (folder / "user.md").write_text("---\ndescription: Uses it.\ntools: mcp__a, mcp__a_b__echo\n---\nGo.")
    offered = set()

    async def model(request):
        if request.messages[-1].role == "tool":
            return request.messages[-1].content
        if "lead" in request.messages[-1].content:
            return [ToolCall("1", "agent", '{"description": "d", "prompt": "p", "subagent_type": "user"}')]
        offered.update(tool.name for tool in request.tools)
        return [ToolCall("2", "mcp__a_b__echo", '{"word": "marco"}')]

    async with (
        McpTools({"a": stdio(), "a__b": stdio()}) as tools,
        Host(Scripted(model), root=tmp_path, tools=tools, allow=["mcp__*"]) as host,
    ):
        assert "marco" in (await host.run("lead").result).text
    assert {name for name in offered if name.startswith("mcp__a_b")} == {"mcp__a_b__echo"}
    assert sum(name.startswith("mcp__a__") for name in offered) == 10


async def test_a_server_on_the_old_sse_transport(http):
    async with McpTools({"s": {**http("old", "sse"), "headers": {"X-Team": "blue"}}}) as tools:
        assert (await ask(tools, "about"))["headers"]["x-team"] == "blue"
        assert "was lost" in (await call(tools, "die")).content


async def test_an_early_server_connects_and_its_faulty_tools_are_named_and_left_out():
    told = []
    async with McpTools({"s": EARLY}, on_left_out=told.append) as tools:
        assert [spec.name for spec in await tools.tools_for_llm()] == ["mcp__s__reply", "mcp__s__block"]
    assert tools.instructions == "The MCP server 's' says of its tools (mcp__s__*):\nSearch before you file."
    assert len(told) == 2
    assert re.search("'shapeless'.*'s': inputSchema.type", told[0]) and re.search("'queued'.*task", told[1])


async def test_on_request_a_server_that_cannot_be_used_is_left_out():
    servers = {
        "gone": {"command": "no-such-program"},
        "unset": {"command": "${NOT_SET_ANYWHERE}"},
        "s": EARLY,
    }
    told = []
    async with McpTools(servers, on_left_out=told.append) as tools:
        assert {spec.name.split("__")[1] for spec in await tools.tools_for_llm()} == {"s"}
    assert re.search("'unset'.*NOT_SET_ANYWHERE", told[0]) and re.search("'gone'.*no-such-program", told[1])


async def test_structured_content_reaches_the_model_once():
    cases = [
        (["Found 2 issues."], {"issues": [7, 9]}, 'Found 2 issues.\n{"issues":[7,9]}'),
        (['{"a": 1, "b": 2}'], {"b": 2, "a": 1}, '{"a": 1, "b": 2}'),
        (["plain"], {"result": "plain"}, "plain"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        ([], {"issues": []}, '{"issues":[]}'),
    ]
    async with McpTools({"s": EARLY}) as tools:
        for texts, structured, expected in cases:
            content = [{"type": "text", "text": text} for text in texts]
            result = await call(tools, "reply", content=content, structuredContent=structured)
            assert result.content == expected


async def test_a_server_s_helper_ends_with_it():
    async with McpTools({"s": EARLY}) as tools:
        family = [psutil.Process(pid) for pid in await ask(tools, "reply")]
    await asyncio.to_thread(wait_until_gone, family)
