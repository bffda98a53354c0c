"""The keys of an agent's file, carried out by a host."""

import json
from pathlib import Path

import psutil
import pytest

from retinue import Catalog, Host
from retinue.backends import from_spec

from support.agent_files import write_agent
from support.asking import ask
from support.command import EARLY_MCP_SERVER, call, wait_until_gone
from support.model_server import ModelServer
from support.ollama_server import OllamaServer, done, said
from support.projects import Cast, Pause, agent, play, project, tool, write
from support.setups import bash, failed, hook, warnings_of
from support.tool_calls import Recorder, put

LIMITS = {
    "tools: Agent, Bash(git diff:*), Write": [False, True, False],
    "disallowedTools: Bash(rm:*)": [False, True, False],
    "permissionMode: plan": [True, True, True],
    "permission:\n  edit: deny\n  bash:\n    '*': deny\n    git diff*: allow": [False, True, True],
    f"hooks: {json.dumps(hook('PreToolUse', 'exit 2', 'Bash'))}": [True, True, False],
}


@pytest.mark.guarantee("permit.settings")
@pytest.mark.parametrize("workspace", [True, False])
@pytest.mark.parametrize(("header", "refused"), LIMITS.items(), ids=range(len(LIMITS)))
async def test_a_files_limit_binds_the_agent_and_its_descendants_alone(tmp_path, workspace, header, refused):
    write_agent(Path.home() / "crew/held.md", f"description: Held.\n{header}")
    calls = [bash("git diff"), bash("rm x"), write("x")]
    cast = Cast(agent("a", "held"), calls, a=[calls, agent("b")], b=[calls])
    options = {"catalog": Catalog([Path.home() / "crew"]), "tools": Recorder("bash", "write_file")}
    await play(cast, tmp_path, workspace=workspace, allow=["*"], **options)
    assert failed(cast.results("a")[:3]) == failed(cast.results("b")) == refused
    assert not any(failed(cast.results()))


@pytest.mark.guarantee("permit.settings")
@pytest.mark.parametrize("workspace", [True, False])
async def test_a_limit_that_cannot_be_kept_refuses_the_spawn_or_warns(tmp_path, workspace):
    guarded = f"hooks: {json.dumps(hook('PreToolUse', 'exit 2'))}"
    project(tmp_path, broken="permission: sometimes", odd="permissionMode: careful", guarded=guarded)
    cast = Cast([agent("a", "broken"), agent("b", "odd"), agent("c", "guarded")])
    warnings = await warnings_of(cast, tmp_path, workspace=workspace, catalog=Catalog.default(tmp_path))
    assert failed(cast.results()) == [True, False, False] and "broken.md" in cast.results()[0].content
    assert len(warnings) == 2 and "not trusted" in warnings[0] and "'careful' is unknown" in warnings[1]


async def test_no_mode_widens_and_one_denies_what_would_ask(tmp_path):
    project(tmp_path, bold="permissionMode: acceptEdits", shy="permissionMode: dontAsk")
    cast, asked = Cast(agent("a", "bold"), agent("b", "shy"), a=[write("a")], b=[write("b")]), []
    await play(cast, tmp_path, on_permission=lambda request: asked.append(request.agent_type) or "once")
    assert asked == ["bold"] and failed(cast.results("b")) == [True]


@pytest.mark.parametrize("value", ["[]", "{kind: worktree}"])
async def test_an_isolation_that_is_no_word_refuses_the_spawn(tmp_path, value):
    cast = Cast(agent("a", "boxed"))
    await play(cast, project(tmp_path, boxed=f"isolation: {value}"))
    assert failed(cast.results()) == [True] and not cast["a"].requests


async def test_a_memory_outlasts_the_host_and_belongs_to_its_agent(tmp_path):
    project(tmp_path, keeper="memory: project\ntools: Read, Agent")
    first = Cast(agent("a", "keeper"), a=[tool("remember", text="Tabs, not spaces."), agent("b")])
    await play(first, tmp_path, trust=True)
    await play(second := Cast(agent("a", "keeper")), tmp_path, trust=True)
    assert "Tabs, not spaces." in second.instructions("a") and "remember" not in first.tools("b")


async def test_without_a_workspace_there_is_no_memory_and_a_warning(tmp_path):
    catalog, cast = Catalog.default(project(tmp_path, keeper="memory: project")), Cast(agent("a", "keeper"))
    [warning] = await warnings_of(cast, tmp_path, workspace=False, catalog=catalog, trust=True)
    assert "memory" in warning and "remember" not in cast.tools("a")


@pytest.mark.parametrize(
    ("spec", "field", "sent"),
    [
        ("anthropic:opus", "output_config", {"effort": "xhigh"}),
        ("anthropic:claude-sonnet-4-6", "output_config", {"effort": "high"}),
        ("anthropic:claude-haiku-4-5", "output_config", None),
        ("anthropic:claude-sonnet-4-20250514", "output_config", None),
        ("openai-responses:gpt-5", "reasoning", {"effort": "high"}),
        ("openai:o3", "reasoning_effort", "high"),
        ("openai:gpt-4o", "reasoning_effort", None),
    ],
)
async def test_effort_is_the_models_own_option_or_a_warning(tmp_path, monkeypatch, spec, field, sent):
    def model(seen):
        starts = seen.prompt == "go" and not seen.results
        return [call("agent", description="Think", prompt="a", subagent_type="deep")] if starts else "Done."

    with ModelServer(model) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        warnings = await warnings_of(spec, project(tmp_path, deep="effort: xhigh"))
    assert [seen.body.get(field) for seen in server.requests] == [None, sent, None]
    assert ["effort" in warning for warning in warnings] == [True] * (sent is None)


async def test_effort_on_ollama_is_for_the_models_that_think_in_levels():
    with OllamaServer([said("Hi."), done()]) as server:
        await ask(from_spec("ollama:gpt-oss:20b", base_url=server.url).with_effort("low"))
        assert from_spec("ollama:qwen3", base_url=server.url).with_effort("low") is None
    assert server.bodies[-1]["think"] == "low"


SHELF = f"mcpServers:\n  - shelf: {json.dumps(EARLY_MCP_SERVER)}"
PIDS = tool("mcp__shelf__reply")


def processes(result):
    return [psutil.Process(pid) for pid in json.loads(result.content)]


async def test_an_agents_own_server_is_its_alone_and_ends_with_it(tmp_path):
    project(tmp_path, clerk=f"tools: Read, Agent\ndisallowedTools: mcp__shelf__block\n{SHELF}")
    running = []

    def look(request):
        running.extend(processes(request.messages[-1]))
        assert running[0].cwd() == str(tmp_path)
        return agent("b")

    cast = Cast(agent("a", "clerk"), a=[PIDS, look])
    async with Host(cast, root=tmp_path, trust=True, allow=["mcp__shelf"]) as host:
        await host.run("go").drained
        assert len(running) == 2 and not running[0].is_running()
    wait_until_gone(running)
    assert not cast.results()[0].is_error and "Search before you file." in cast.instructions("a")
    assert "mcp__shelf__reply" in cast.tools("a") - cast.tools() - cast.tools("b")
    assert "mcp__shelf__block" not in cast.tools("a")


async def test_leaving_the_host_ends_the_server_of_a_suspended_agent(tmp_path):
    project(tmp_path, clerk=f"tools: mcp__shelf__reply\n{SHELF}")
    cast = Cast(agent("a", "clerk"), a=[PIDS, pause := Pause()])
    async with Host(cast, root=tmp_path, trust=True, allow=["mcp__shelf"]) as host:
        host.run("go", session=Path.home() / "session.jsonl")
        await pause.reached.wait()
        running = processes(cast.results("a")[0])
    assert not running[0].is_running() and cast.tools("a") == {"mcp__shelf__reply", "ask_parent"}


@pytest.mark.guarantee("permit.settings")
async def test_an_untrusted_projects_server_is_neither_started_nor_promised(tmp_path):
    server = {"command": "touch", "args": [str(tmp_path / "ran")]}
    project(tmp_path, clerk=f"tools: Read\nmcpServers: {json.dumps({'shelf': server})}")
    cast = Cast(agent("a", "clerk"))
    [warning] = await warnings_of(cast, tmp_path)
    assert "not trusted" in warning and not (tmp_path / "ran").exists()
    assert "mcp__shelf" not in repr(cast.root.requests[0].tools)


async def test_a_server_that_is_missing_is_warned_of_and_the_agent_goes_on(tmp_path):
    servers = ["here, absent", {"gone": {"command": "${CLAUDE_PLUGIN_ROOT}/server"}}]
    write_agent(tmp_path / "kit/agents/clerk.md", f"description: Files.\nmcpServers: {json.dumps(servers)}")
    put(tmp_path, {"project/a.txt": ""})
    options = {"catalog": Catalog(plugins=[tmp_path / "kit"]), "tools": Recorder("mcp__here__find")}
    warnings = await warnings_of(cast := Cast(agent("a", "clerk")), tmp_path / "project", **options)
    assert failed(cast.results()) == [False] and len(warnings) == 2
    assert "'absent'" in "".join(warnings) and str(tmp_path / "kit/server") in "".join(warnings)


async def test_a_main_agent_has_its_own_server_in_every_run(tmp_path):
    project(tmp_path, clerk=f"tools: Read\n{SHELF}")
    cast = Cast(PIDS, "One.", PIDS, "Two.")
    options = {"trust": True, "allow": ["mcp__shelf"], "main_agent": "clerk"}
    async with Host(cast, root=tmp_path, **options) as host, host.conversation() as chat:
        assert [(await chat.run("go").result).text for _ in range(2)] == ["One.", "Two."]
    assert failed(cast.results()) == [False, False]


async def test_a_main_agent_warns_of_its_keys_but_not_of_rules_for_its_children(tmp_path):
    project(tmp_path, lead="tools: Agent\neffort: low")
    [warning] = await warnings_of(Cast(), tmp_path, main_agent="lead", allow=["Bash(git diff:*)"])
    assert "effort" in warning


@pytest.mark.parametrize("header", ["permission: sometimes", "skills: absent"])
def test_a_main_agent_whose_file_cannot_be_obeyed_stops_the_host(tmp_path, header):
    with pytest.raises(ValueError, match="lead"):
        Host(Cast(), root=project(tmp_path, lead=header), main_agent="lead")
