"""Runs the guides' commands, and each of their Python blocks.

A block leaves out its surroundings, which these tests supply. The README's programs and the tutorial have
tests of their own, and Ray's need a cluster.
"""

import ast
import asyncio
import inspect
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import httpx
import msgspec
import pytest
from fastapi import FastAPI
from fastapi.sse import ServerSentEvent

import retinue
from retinue import AgentLoop, AgentType, Child, CompletionBus, Host, Subagents, System, Tools, protocol
from retinue.protocol import ToolCall
from retinue.stores import FileStore
from retinue.testing import Scripted, StoreConformance, simulate, simulate_fleet

from support.model_server import ModelServer

ROOT = Path(__file__).parents[2]
ANSWER = "The agent says: It is all in retry.py."


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def reply(last, tools):
    """A parent delegates once, with whichever tool it has, and a child answers."""
    if last.content == "Look around.":
        return "It is all in retry.py."
    if last.role == "tool" or "retry.py" in last.content:
        return f"The agent says: {last.content}"
    if "task" in tools:
        return [ToolCall("", "task", '{"agent-type": "reviewer", "prompt": "Look around."}')]
    if "agent" in tools:
        return [ToolCall("", "agent", '{"description": "Look", "prompt": "Look around."}')]
    return "Nothing to report."


async def delegating(request):
    return reply(request.messages[-1], [tool.name for tool in request.tools])


model = Scripted(delegating)


def calling(tool, **arguments):
    """A model that makes one call, and repeats its result."""

    async def script(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else [ToolCall("", tool, json.dumps(arguments))]

    return Scripted(script)


def saying(text):
    async def script(request):
        return text

    return Scripted(script)


def read_file(path: str) -> str:
    """Read a file."""
    return "pass"


def find_order(number: int) -> str:
    """Look an order up."""
    return "One teapot."


def spawn(spec):
    return Child(AgentLoop([model]).run(spec.prompt))


@dataclass
class Diagnosis:
    cause: str


SURROUNDINGS = {
    **{name: getattr(module, name) for module in (protocol, retinue) for name in module.__all__},
    **dict.fromkeys(("model", "cheap_model", "fallback"), model),
    **dict.fromkeys(("Diagnosis", "Review"), Diagnosis),
    "types": [AgentType("reviewer", "Reviews a diff.")],
    "database": "the database",
    "FileStore": FileStore,
    "find_order": find_order,
    "read_file": read_file,
    "spawn": spawn,
}


def block_with(page, words):
    [block] = [each for each in blocks_of(page) if words in each]
    return block


def start(page, words, **names):
    """Runs the page's one block that has these words. Gives its names, and what is left to await."""
    names = {"__name__": "guide", **SURROUNDINGS, **names}
    return names, eval(compile(block_with(page, words), page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)


def run(page, words, **names):
    return SimpleNamespace(**start(page, words, **names)[0])


async def run_async(page, words, **names):
    names, rest = start(page, words, **names)
    if inspect.isawaitable(rest):
        await rest
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def in_an_empty_folder(isolated_environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")


@pytest.fixture
def server(in_an_empty_folder, monkeypatch):
    with ModelServer(lambda seen: reply(seen.last, seen.tools)) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
    assert not server.rejected


def test_every_block_is_run_here():
    calls = re.findall(r'\("([\w-]+\.md)",\s+"([^"]+)"', Path(__file__).read_text())
    pages = {path.name for path in (ROOT / "docs").glob("*.md")} - {"tutorial.md", "ray.md"}
    left_out = [
        block
        for page in pages
        for block in blocks_of(page)
        if not any(page == named and words in block for named, words in calls)
    ]
    assert left_out == []


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("host.md", "result.spent"),
        ("daemon.md", "resume_all"),
        ("context.md", "compact="),
        ("tools.md", "stock"),
        ("tracing.md", "trace_run"),
        ("models.md", "careful"),
    ],
)
def test_a_whole_program_prints_the_answer(page, words, server, capsys):
    Path("shot.png").write_bytes((ROOT / "docs/images/timeline.png").read_bytes())
    run(page, words)
    assert ANSWER in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("host.md", "clerk"),
        ("host.md", "redact"),
        ("runs.md", "Budget("),
        ("daemon.md", "prepare="),
        ("delegation.md", "output_retries"),
        ("permissions.md", "Policy("),
        ("sandbox.md", "Sandbox("),
        ("stores.md", "PostgresStore"),
    ],
)
def test_the_options_shown_are_accepted(page, words):
    run(page, words, store=FileStore("state"))


def test_a_catalog_reads_what_it_is_pointed_at():
    Path("solo.md").write_text("---\ndescription: Works alone.\n---\nWork.")
    assert run("agent-files.md", "Catalog").catalog.find("kit:solo").description == "Works alone."


async def test_a_conversation_gives_a_typed_answer():
    async with Host(saying('{"cause": "rounding"}')) as host:
        names = await run_async("host.md", "Triage this", host=host)
    assert names.result.output == Diagnosis("rounding")


async def test_runs(capsys):
    async def search(query):
        return query

    async with Host(model) as host:
        assert ANSWER in (await run_async("runs.md", "run.events()", host=host)).result.text
    assert capsys.readouterr().out.endswith("run-ended\n")
    assert (await run("runs.md", "AgentLoop(").run.result).outcome == "completed"
    result = await run("runs.md", "research", search=search).child.run.result
    assert (result.text, result.spent.cost) == ("Nothing new.", 0.01)


async def test_children_of_your_own():
    assert (await run_async("delegation.md", "def spawn")).result.text == ANSWER
    async with System() as system:
        names = run("delegation.md", "background=True", system=system)
        assert "It is all in retry.py." in (await names.run.result).text
        bus = CompletionBus(system)
        await run_async("delegation.md", "build-17", bus=bus, log="It passed.")
        assert [each.body for each in await bus.drain()] == ["It passed."]
        await run_async("transcripts.md", "Session(", system=system)
    assert "retry.py" in Path("review.jsonl.d/reviewer-1.jsonl").read_text()


async def test_a_backend_of_your_own():
    async def generate(messages, tools, on_piece):
        return "Made in house."

    backend = run("models.md", "InHouse", generate=generate).InHouse()
    assert (await AgentLoop([backend]).run("Hello.").result).text == "Made in house."


def test_a_store_of_your_own():
    names = run("stores.md", "StoreConformance", MyStore=FileStore, empty_database=lambda: "state")
    assert issubclass(names.TestMyStore, StoreConformance)
    assert names.TestMyStore().make_store().conversations() == []


async def test_a_service_waits_for_a_late_result_and_keeps_a_schedule():
    callbacks = asyncio.Queue()
    ci = SimpleNamespace(start=lambda ref, callback: callbacks.put(callback))
    tools = Tools(run("service.md", "start_build", ci=ci, timedelta=timedelta).start_build)
    builder = calling("start_build", ref="main")
    names = run("service.md", "post_message", model=builder, tools=tools, PostgresStore=FileStore, dsn="db")
    reading = block_with("service.md", "chat.events")
    async with names.host as host, host.conversation(id="ticket-1", owner="ada", keep_running=True) as chat:
        await names.post_message("ada", "ticket-1", "Build it.", "request-1")
        stream = {"chat": chat, "last_event_id": None, "msgspec": msgspec, "ServerSentEvent": ServerSentEvent}
        exec("async def events():\n" + re.sub("(?m)^", "    ", reading), stream)
        async for sent in stream["events"]():
            event = json.loads(sent.raw_data)
            if event["type"] == "state" and (prompts := await chat.prompts()):
                await chat.answer(prompts[0].id, "once")
                assert await chat.settle((await callbacks.get()).rpartition("/")[2], "It passed.")
            if event["type"] == "run-ended":
                break
        assert event["text"] == "It passed."
        await run_async("service.md", "chat.schedule", chat=chat)
        assert [each.key for each in await chat.schedules()] == ["daily"]


async def test_the_web_application_lets_in_only_those_who_are_logged_in():
    async def user_of(request):
        name = request.headers.get("x-user")
        return name and SimpleNamespace(id=name, is_staff=name == "grace")

    api, sessions = FastAPI(), SimpleNamespace(user_of=user_of)
    names = run("web.md", "asgi.app", api=api, sessions=sessions, store=FileStore("state"))
    async with names.host, httpx.AsyncClient(transport=httpx.ASGITransport(api)) as browser:
        visits = [browser.get("http://shop/agents/", headers=each) for each in ({}, {"x-user": "grace"})]
        assert [(await each).status_code for each in visits] == [401, 200]


async def test_a_fan_out_from_code():
    Path("a.py").write_text("pass")
    agents = {"reviewer": AgentType("reviewer", "Reviews."), "writer": AgentType("writer", "Writes.")}
    names = await run_async("workflows.md", "async def audit", model=saying("All is well."), **agents)
    assert names.result.text == "All is well."


async def test_a_models_own_script():
    Path("a.py").write_text("pass")
    script = block_with("workflows.md", "log(")
    agents = [AgentType("reviewer", "Reviews.", model=saying("It has a bug."))]
    async with Host(
        calling("workflow", script=script), agents=agents, scripts=True, allow=["workflow"]
    ) as host:
        assert (await host.run("Review.").result).text == '["It has a bug."]'


@pytest.mark.sweep
async def test_mcp(server):
    git = {"command": sys.executable, "args": ["-m", "mcp_server_git"]}
    Path(".mcp.json").write_text(json.dumps({"mcpServers": {"git": git}}))
    assert ANSWER in (await run_async("mcp.md", "McpTools")).result.text
    assert "mcp__git__git_log" in server.requests[0].tools
    on_elicit = run("mcp.md", "on_elicit", input=lambda message: "Ada").on_elicit
    assert on_elicit(SimpleNamespace(message="Who?")).content == {"name": "Ada"}


@pytest.mark.sweep
async def test_other_frameworks():
    from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def respond(messages, info):
        heard = messages[-1].parts[-1]
        last = protocol.Message("tool" if heard.part_kind == "tool-return" else "user", heard.content)
        said = reply(last, [tool.name for tool in info.function_tools])
        part = TextPart(said) if isinstance(said, str) else ToolCallPart("task", said[0].arguments)
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, cost=Decimal("0.01")))

    def new_agent(model_name=None, **options):
        return Agent(FunctionModel(respond), **options)

    spawn = run("frameworks.md", "def spawn", reviewer=new_agent()).spawn
    async with System() as system:
        subagents = Subagents(system, types=SURROUNDINGS["types"], spawn=spawn)
        names = await run_async("frameworks.md", "ProviderToolset", Agent=new_agent, subagents=subagents)
    assert names.result.text == ANSWER, names.result.detail


def test_simulations():
    charges = []

    async def charge() -> str:
        """Charge the card."""
        charges.append(1)
        return "Paid."

    names = run("simulation.md", "any_moment", pytest=pytest, parent_model=delegating, locks=set())
    names.test_some_orderings(seed=1)
    names.test_every_ordering()
    paying = {"model": calling("charge"), "tools": Tools(charge), "charges": charges, "seed": 1}
    run("simulation.md", "crashes=", simulate=simulate, **paying)
    assert charges.pop()
    run("simulation.md", "simulate_fleet", simulate_fleet=simulate_fleet, **paying)
    assert charges == [1]


def commands_of(page):
    """Its lines of shell that call `retinue`, apart from those that need a terminal."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return re.findall(r"^(?:git diff \| )?retinue (?!chat).*", "".join(blocks), re.MULTILINE)


@pytest.mark.sweep
@pytest.mark.timeout(180)
@pytest.mark.parametrize("page", ["command.md", "permissions.md", "sandbox.md", "mcp.md", "watching.md"])
def test_the_commands_of_a_guide_succeed(page, server, tmp_path, monkeypatch):
    def respond(seen):
        if "JSON Schema" in str(seen.messages):
            return "{}"
        if "Explore" in seen.last.content and seen.last.role == "user":
            job = {"description": "Look", "prompt": "Look around.", "subagent_type": "Explore"}
            return [ToolCall("", "agent", json.dumps(job))] * 3
        return reply(seen.last, seen.tools)

    def shell(line):
        script = f'retinue() {{ {sys.executable} -m retinue "$@"; }}; {line}'
        done = subprocess.run(["bash", "-c", script], cwd=project, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"

    server.handler, project = respond, tmp_path / "project"
    files = {
        "kit/commands/review-pr.md": "Review $1.",
        "project/verdict.json": "{}",
        "project/.mcp.json": '{"mcpServers": {}}',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("RETINUE_MODEL", "anthropic:sonnet")
    shell("git init -q")
    if page == "watching.md":
        shell("retinue run Explore --session SESSION")
    assert commands_of(page)
    for line in commands_of(page):
        shell(line)
