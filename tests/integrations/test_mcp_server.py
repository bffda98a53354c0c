import asyncio
import base64
import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import tracemalloc

import pytest
from mcp import Client, StdioServerParameters, stdio_client, types

from retinue import AgentTools, AgentType, Catalog, Deny, Hooks, Host, Policy, Tools
from retinue.integrations.mcp import ask_client, handlers, mcp_server
from retinue.protocol import ToolCall
from retinue.system.handle import core_of
from retinue.testing import Scripted

from support import mcp_served_host
from support.model_media import pdf, png
from support.model_server import ModelServer, Stall

pytestmark = pytest.mark.sweep
both_protocols = pytest.mark.parametrize("mode", ["auto", "legacy"])
ACCEPT = types.ElicitResult(action="accept", content={})
WORKER = AgentType("general-purpose", "Works.")
AGENT = {"agent-id": "general-purpose-1"}


def served(root, mode="auto", person=None):
    command = StdioServerParameters(command=sys.executable, args=[mcp_served_host.__file__, str(root)])
    return Client(stdio_client(command, errlog=sys.stderr), mode=mode, elicitation_callback=person)


async def call(client, tool, arguments, **options):
    result = await client.call_tool(tool, arguments, **options)
    return ("ERROR " if result.is_error else "") + result.content[0].text


def task(prompt, **more):
    return {"description": "a job", "prompt": prompt, **more}


class Person:
    def __init__(self, *answers):
        self.answers, self.prompts, self.asked = list(answers), [], asyncio.Event()

    async def __call__(self, context, params):
        self.prompts.append(params.message)
        self.asked.set()
        return self.answers.pop(0)


@both_protocols
async def test_a_client_delegates_continues_and_answers(tmp_path, mode):
    progress = []

    async def on_progress(count, total, message):
        progress.append(message)

    async with served(tmp_path, mode) as client:
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert names == {"agent", "send_message", "task_wait", "task_answer", "task_stop"}
        assert "task_wait" in client.instructions
        assert "heard hello" in await call(client, "agent", task("hello"), progress_callback=on_progress)
        await call(client, "send_message", {"to": AGENT["agent-id"], "message": "again"})
        assert "again" in await call(client, "task_wait", AGENT)
        assert "Which branch?" in await call(client, "agent", task("ask"))
        await call(client, "task_answer", {"agent-id": "general-purpose-2", "answer": "the main one"})
        assert "the main one" in await call(client, "task_wait", {"agent-id": "general-purpose-2"})
        assert (await call(client, "agent", {"prompt": 3})).startswith("ERROR")
        assert (await call(client, "bash", {})).startswith("ERROR")
        refusal = await call(client, "agent", task("write 1"))
    assert "general-purpose-1: waiting for scripted" in progress
    assert "does not support elicitation" in refusal
    assert not (tmp_path / "0.txt").exists()


@both_protocols
async def test_a_cancelled_call_and_task_stop_each_stop_their_agent(tmp_path, mode):
    working = asyncio.Event()

    async def on_progress(count, total, message):
        working.set()

    async with served(tmp_path, mode) as client:
        hanging = asyncio.create_task(call(client, "agent", task("hang"), progress_callback=on_progress))
        await working.wait()
        hanging.cancel()
        assert (await call(client, "task_wait", AGENT)).startswith("ERROR")
        assert "task_wait" in await call(client, "agent", task("hang", run_in_background=True))
        await call(client, "task_stop", {"agent-id": "general-purpose-2"})
        assert (await call(client, "task_wait", {"agent-id": "general-purpose-2"})).startswith("ERROR")


@both_protocols
async def test_permission_prompts_become_elicitations(tmp_path, mode):
    always = types.ElicitResult(action="accept", content={"always": True})
    person = Person(ACCEPT, types.ElicitResult(action="decline"), types.ElicitResult(action="cancel"), always)
    async with served(tmp_path, mode, person) as client:
        await call(client, "agent", task("write 6"))
    assert sorted(path.stem for path in tmp_path.glob("*.txt")) == ["0", "3", "4", "5"]
    assert len(person.prompts) == 4
    assert all(word in person.prompts[0] for word in ("general-purpose-1", "write_file", "0.txt"))


@both_protocols
async def test_a_background_agent_s_prompt_is_not_lost(tmp_path, mode):
    person = Person(ACCEPT)
    async with served(tmp_path, mode, person) as client:
        await call(client, "agent", task("write 1", run_in_background=True))
        if mode == "legacy":
            await person.asked.wait()  # with no call in flight
        await call(client, "task_wait", AGENT)
    assert len(person.prompts) == 1
    assert (tmp_path / "0.txt").exists()


async def test_an_agent_may_ask_more_often_than_one_call_can_carry(tmp_path):
    person = Person(*[ACCEPT] * 23)
    async with served(tmp_path, person=person) as client:
        assert "task_wait" in await call(client, "agent", task("write 23"))
        assert "STATUS: interim" in await call(client, "task_wait", AGENT)
        assert "22.txt" in await call(client, "task_wait", AGENT)
    assert len(list(tmp_path.glob("*.txt"))) == 23


@pytest.mark.parametrize("how", ["close", "interrupt"])
def test_the_server_ends_with_its_input_or_on_an_interrupt(tmp_path, how):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, mcp_served_host.__file__, tmp_path],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as server:
        os.write(server.stdin.fileno(), b'not json\n{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        assert server.stdout.readline()
        if how == "close":
            server.stdin.close()
        else:
            server.send_signal(signal.SIGINT)
        assert server.wait(20) == (0 if how == "close" else -signal.SIGINT)


@both_protocols
async def test_agent_tools_are_served_with_a_heartbeat(tmp_path, mode, monkeypatch):
    monkeypatch.setattr(handlers, "HEARTBEAT", 0.01)
    beat = asyncio.Event()

    async def on_spawn(agent, call, context):
        await beat.wait()
        return f"{agent.name} did {call.prompt}", False

    async def on_progress(count, total, message):
        beat.set()

    async with Client(mcp_server(AgentTools(Catalog.default(tmp_path), on_spawn)), mode=mode) as client:
        answer = await call(client, "agent", task("it", subagent_type="Plan"), progress_callback=on_progress)
    assert answer == "Plan did it"


@contextlib.asynccontextmanager
async def client_of(host):
    """As `serve_host` does, without the pipes."""
    connected, leave = asyncio.Queue(), asyncio.Event()

    async def serve(provider):
        async with Client(mcp_server(provider)) as client:
            connected.put_nowait(client)
            await leave.wait()

    async with host, host.conversation() as chat:
        run = core_of(chat).borrow().runner.serve(serve)
        try:
            yield await connected.get(), run
        finally:
            leave.set()
            await run.drained


@pytest.mark.guarantee("hook.once")
async def test_hooks_see_the_client_s_calls_and_each_answer_once(tmp_path):
    seen = []

    def before_tool(call):
        seen.append(call.name)
        return Deny("Not that.") if "forbidden" in call.arguments else None

    def child_ended(child, result):
        seen.append((child.agent_id, result.text))
        return "[removed]"

    hooks = Hooks(
        before_tool=before_tool, after_tool=lambda call, result: f"{result.content}!", child_ended=child_ended
    )
    async with client_of(Host(Scripted(mcp_served_host.model), root=tmp_path, hooks=hooks)) as (client, run):
        refusal = await call(client, "agent", task("forbidden"))
        answers = [await call(client, "agent", task("secret")), await call(client, "task_wait", AGENT)]
    assert refusal.startswith("ERROR") and "Not that." in refusal
    assert all(each.startswith("[removed]") and each.endswith("!") for each in answers)
    assert seen == ["agent", "agent", ("general-purpose-1", "heard secret"), "task_wait"]
    assert [denial.reason for denial in run.denials] == ["Not that."]


@both_protocols
async def test_the_serve_command_sends_no_key(tmp_path, mode):
    key, progress = "sk-test-0123456789abcdef", []

    def model(seen):
        if len(seen.results) == 2:
            return f"It is {key}."
        # The prompt shows 8,000 characters, which would end inside the second key.
        arguments = json.dumps({"path": "a.txt", "content": key.ljust(7955) + key})
        return [ToolCall("w", "write_file", arguments) if seen.results else ToolCall("k", key, "{}")]

    async def on_progress(count, total, message):
        progress.append(message)

    person = Person(ACCEPT)
    with ModelServer(model) as server:
        command = StdioServerParameters(
            command=sys.executable,
            args=["-m", "retinue", "serve", "--model", "openai:test"],
            env=server.env | {"OPENAI_API_KEY": key},
            cwd=tmp_path,
        )
        async with Client(stdio_client(command, sys.stderr), mode=mode, elicitation_callback=person) as c:
            answer = await call(c, "agent", task("Find the key."), progress_callback=on_progress)
    assert answer.startswith("It is [key removed].")
    assert person.prompts[0].count("[key removed]") == 2
    assert "general-purpose-1: using [key removed]" in progress
    assert key[:8] not in "".join([answer, *person.prompts, *progress])


async def test_a_server_keeps_nothing_of_old_calls(monkeypatch):
    """What is kept up to a bound gets a small one, so that it has stopped growing before the count."""
    for bound in (
        "actors.composer.ANSWERS_KEPT",
        "protocol.briefs.BRIEFS_TALLIED",
        "runs.stream.BACKLOG",
    ):
        monkeypatch.setattr(f"retinue.{bound}", 8)

    async def model(request):
        return "x" * 10_000

    async def held_after(calls):
        for _ in range(calls):
            assert (await call(client, "agent", task(f"job {next(numbers)}"))).startswith("xxx")
        await run.save()
        run.transcript.checkpoint()  # which would otherwise come at any point of the count
        await run.save()
        for _ in range(1000):  # asyncio keeps cancelled timers until there are many
            asyncio.get_running_loop().call_later(60, print).cancel()
        await asyncio.sleep(0)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(gc.get_objects())

    numbers = iter(range(1000))
    async with client_of(Host(Scripted(model), workspace=False, agents=[WORKER])) as (client, run):
        await held_after(5)
        tracemalloc.start()
        try:
            before, after = await held_after(40), await held_after(100)
        finally:
            tracemalloc.stop()
    assert after[0] - before[0] < 100 * 500, "bytes"
    assert after[1] - before[1] < 100, "objects"


def deploying(times, outcomes):
    async def deploy() -> str:
        """Deploy."""
        return "deployed"

    async def release() -> str:
        """Deploy, with permission."""
        try:
            for _ in range(times):
                [result] = await guarded.execute_tool_calls([ToolCall("1", "deploy")])
                outcomes.put_nowait(result.content)
            await (asyncio.sleep(0) if times > 1 else asyncio.Event().wait())
        finally:
            outcomes.put_nowait("ended")
        return "released"

    guarded = Policy(Tools(deploy), on_permission=ask_client)
    return Tools(release)


async def test_without_task_wait_the_eleventh_prompt_of_a_call_is_denied():
    outcomes = asyncio.Queue()
    async with Client(mcp_server(deploying(11, outcomes)), elicitation_callback=Person(*[ACCEPT] * 10)) as c:
        assert await call(c, "release", {}) == "released"
    assert [outcomes.get_nowait() for _ in range(10)] == ["deployed"] * 10
    assert "no more prompts" in outcomes.get_nowait()


async def test_a_client_that_never_comes_back_with_the_answer_ends_the_work():
    outcomes = asyncio.Queue()
    server = mcp_server(deploying(1, outcomes), prompt_timeout=0.05)
    async with Client(server, elicitation_callback=Person()) as client:
        asked = await client.session.call_tool("release", {}, allow_input_required=True)
        while (outcome := await outcomes.get()) != "ended":
            assert "Permission denied" in outcome
        late = {"request_state": asked.request_state, "input_responses": {"permission": ACCEPT}}
        assert "waited too long" in await call(client, "release", {}, **late)


@both_protocols
async def test_the_serve_command_with_several_agents_that_ask_at_once(tmp_path, mode):
    def model(seen):
        if seen.prompt.endswith("hang"):
            return Stall("")
        arguments = json.dumps({"path": f"{seen.prompt.split()[-1]}.txt", "content": "x"})
        return "written" if seen.results else [ToolCall("w", "write_file", arguments)]

    person = Person(*[ACCEPT] * 5)
    with ModelServer(model) as server:
        command = StdioServerParameters(
            command=sys.executable,
            args=["-m", "retinue", "serve", "--model", "openai:test", "--session", "s.jsonl"],
            env=server.env,
            cwd=tmp_path,
        )
        async with Client(
            stdio_client(command, sys.stderr), mode=mode, elicitation_callback=person
        ) as client:
            await call(client, "agent", task("hang", run_in_background=True))
            answers = await asyncio.gather(*(call(client, "agent", task(f"file {n}")) for n in range(5)))
    assert all(answer.startswith("written") for answer in answers)
    assert len(person.prompts) == len(list(tmp_path.glob("*.txt"))) == 5
    records = [json.loads(line) for line in (tmp_path / "s.jsonl").read_text().splitlines()]
    outcomes = [record["payload"]["outcome"] for record in records if record["type"] == "run-ended"]
    assert outcomes == ["completed"]  # it left in order, although an agent was still running


@pytest.mark.guarantee("media.whole")
async def test_a_tools_pictures_and_documents_reach_the_client():
    def scan() -> list:
        return ["Two files.", png(), pdf()]

    async with Client(mcp_server(Tools(scan))) as client:
        text, picture, document = (await client.call_tool("scan", {})).content
    assert (text.text, picture.mime_type) == ("Two files.", "image/png")
    assert document.resource.mime_type == "application/pdf"
    assert [base64.b64decode(each) for each in (picture.data, document.resource.blob)] == [png(), pdf()]
