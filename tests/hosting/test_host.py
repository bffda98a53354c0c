"""`Host` as an application uses it: options, conversations and models."""

import asyncio
import tempfile
import threading
from pathlib import Path

import pytest

from retinue import AgentType, Catalog, Host, Session, TranscriptError
from retinue.backends import Anthropic, from_spec
from retinue.testing import Scripted

from support.harness import everywhere
from support.model_server import ModelServer
from support.projects import Cast, Pause, agent, background, play, project, send, stop, tool
from support.tool_calls import git, repository


async def test_a_project_runs_a_foreground_a_background_and_an_isolated_agent_continues_one_and_stops_one(
    tmp_path,
):
    project(tmp_path, reader="tools: Read", watcher="", fixer="isolation: worktree")
    root = repository(tmp_path, {"notes.txt": "a tpyo\n"})
    watching = Pause()
    cast = Cast(
        [agent("read", "reader"), background("watch", "watcher"), agent("fix", "fixer")],
        watching.after([send("reader-1", "Which word?"), stop("watcher-2")]),
        read=[
            tool("read_file", path="notes.txt"),
            "One mistake.",
            lambda request: request.messages[3].content.split()[-1],
        ],
        watch=[watching],
        fix=[tool("edit_file", path="notes.txt", old_string="tpyo", new_string="typo"), "Fixed."],
    )
    await play(cast, root, allow=["edit_file"])

    read, watch, fix = (result.content for result in cast.results()[:3])
    assert (
        read.startswith("One mistake.") and watch.startswith("STATUS: started") and fix.startswith("Fixed.")
    )
    ends = {each["task-id"]: each for each in cast.notifications()}
    assert (ends["reader-1"]["result"], ends["watcher-2"]["status"]) == ("tpyo", "killed")
    [fixed] = Path.home().glob(".retinue/worktrees/*/*/notes.txt")
    assert fixed.read_text() == "a typo\n" and git(root, "status", "--porcelain") == ""


def test_it_serves_a_program_with_no_event_loop_and_leaves_no_thread(tmp_path):
    cast = Cast(agent("a"), "First.", "Second.")
    before = set(threading.enumerate())
    with Host(cast, root=tmp_path) as host, host.conversation() as chat:
        assert [chat.run(prompt).result.get(10).text for prompt in ("go", "more")] == ["First.", "Second."]
    assert not {thread.name for thread in set(threading.enumerate()) - before} & {
        "retinue-loop",
        "retinue-bus",
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dialect": "tasks"}, "dialect"),
        ({"max_live": 0}, "max_live"),
        ({"max_depth": -1}, "max_depth"),
        ({"max_requests": 0}, "max_requests"),
        ({"root": "no/such/folder"}, "no/such/folder"),
        ({"model": []}, "model"),
        ({"model": None}, "model"),
        ({"allow": ["Bash(git:*"]}, "allow"),
        ({"tools": [len]}, "tools"),
        ({"budget": 1000}, "budget"),
        ({"trust": "false"}, "trust must be True or False"),
        ({"workspace": "0"}, "workspace must be True or False"),
    ],
)
def test_nonsense_is_refused_when_it_is_built(tmp_path, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Host(**{"model": Cast(), "root": tmp_path, **options})


async def test_use_outside_its_block_says_so(tmp_path):
    host = Host(Cast(), root=tmp_path)
    with pytest.raises(RuntimeError, match="with"):
        host.run("go")
    async with host:
        async with host.conversation() as chat:
            pass
        with pytest.raises(RuntimeError, match="closed"):
            chat.run("go")
    with pytest.raises(RuntimeError, match="closed"):
        host.run("go")


@everywhere
async def test_conversations_share_no_history_slots_or_agents(system, tmp_path):
    busy = Pause()
    cast = Cast(
        agent("a", name="ada"), a=[busy], other=[busy.after(send("ada")), agent("b"), busy.releasing()]
    )
    async with Host(cast, root=tmp_path, system=system, max_live=1) as host:
        await asyncio.gather(host.run("go").result, host.run("other").result)
    assert [result.is_error for result in cast.results("other")] == [True, False]


@everywhere
async def test_leaving_a_conversation_stops_its_tree_and_frees_its_transcript(system, tmp_path):
    busy, path = Pause(), tmp_path / "session.jsonl"
    async with Host(Cast(background("a"), a=[busy]), root=tmp_path, system=system) as host:
        async with host.conversation(session=path) as chat:
            run = chat.run("go")
            await busy.reached.wait()
            with pytest.raises(TranscriptError, match="in use"):
                host.conversation(session=path)
        assert run.drained.done() and run.result.get().outcome == "cancelled"
        Session(path).close()


async def test_a_session_can_be_used_again_as_soon_as_its_run_has_a_result(tmp_path):
    async with Host(Cast(agent("a"), "First.", "Second."), root=tmp_path) as host:
        await host.run("go", session=tmp_path / "session.jsonl").result
        assert (await host.run("more", session=tmp_path / "session.jsonl").result).text == "Second."


async def test_with_no_session_nothing_is_left_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    await play(Cast(agent("a"), a=["word " * 5000]), tmp_path)
    assert not list(tmp_path.iterdir())


@everywhere
async def test_an_empty_catalog_leaves_the_workspace_tools_alone(system, tmp_path):
    cast = Cast()
    await play(cast, tmp_path, system, catalog=Catalog([], builtins=False))
    assert "read_file" in cast.tools() and "agent" not in cast.tools()


def delegating(seen):
    """A prompt such as "small > plain" delegates to the agent `small`, with the prompt "plain"."""
    kind, _, rest = seen.prompt.partition(" > ")
    kind, _, model = kind.partition("@")
    if seen.results or kind == "end":
        return "done"
    return [agent(rest, kind, model=model or None)]


@pytest.mark.guarantee("catalog.model")
@pytest.mark.parametrize("wire", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("chain", "models"),
    [
        ("plain > end", ["big", "big"]),
        ("large > end", ["big", "big"]),
        ("small > plain > end", ["big", "tiny", "tiny"]),
        ("plain@haiku > end", ["big", "tiny"]),
        ("small@opus > end", ["big", "big"]),
    ],
)
async def test_each_agent_runs_on_its_own_model_or_its_callers(tmp_path, monkeypatch, wire, chain, models):
    project(tmp_path, plain="", small="model: Haiku", large="model: opus")
    monkeypatch.setenv(f"{wire.upper()}_API_KEY", "test-key")
    with ModelServer(delegating) as server:
        # Both routes name the loopback server, so that no fault in Host can send a request elsewhere.
        monkeypatch.setenv(f"{wire.upper()}_BASE_URL", server.base_url(wire))
        options = {"base_url": server.base_url(wire), "agent_models": {"haiku": f"{wire}:tiny"}}
        await play(f"{wire}:big", tmp_path, prompt=chain, **options)
    assert list({seen.prompt: seen.model for seen in server.requests}.values()) == models
    assert not server.rejected


@pytest.mark.guarantee("catalog.model")
@pytest.mark.parametrize(
    ("own", "other", "path"),
    [
        ("openai", "OpenAI", "/v1/chat/completions"),
        ("openai", "openai-responses", "/v1/responses"),
        ("openai-responses", "openai-chat", "/v1/chat/completions"),
        ("pydantic-ai:anthropic", "pydantic-ai:anthropic", "/v1/messages"),
    ],
)
async def test_another_model_of_the_same_provider_stays_on_the_hosts_endpoint(
    tmp_path, monkeypatch, own, other, path
):
    project(tmp_path, small="model: haiku")
    with ModelServer(delegating) as private, ModelServer() as public:
        for name, value in public.env.items():
            monkeypatch.setenv(name, value)
        url, models = private.base_url(own.rpartition(":")[2]), {"haiku": f"{other}:tiny"}
        await play(f"{own}:big", tmp_path, prompt="small > end", base_url=url, agent_models=models)
    assert [seen.path.partition("?")[0] for seen in private.requests if seen.model == "tiny"] == [path]
    assert not public.requests


@pytest.mark.parametrize(
    ("first", "second", "asked"),
    [
        ("openai:big", "openai:tiny", "openai:tiny"),
        ("pydantic-ai:openai-chat:big", "pydantic-ai:anthropic:spare", "pydantic-ai:anthropic:tiny"),
    ],
)
async def test_a_model_goes_to_the_endpoint_of_the_backend_that_is_most_like_it(
    tmp_path, monkeypatch, first, second, asked
):
    project(tmp_path, small="model: haiku")
    with ModelServer(delegating) as usual, ModelServer() as fallback, ModelServer() as public:
        for name, value in public.env.items():
            monkeypatch.setenv(name, value)
        own = [
            from_spec(spec, base_url=server.base_url("anthropic" if "anthropic" in spec else "openai"))
            for spec, server in ((first, usual), (second, fallback))
        ]
        await play(own, tmp_path, prompt="small > end", agent_models={"haiku": asked})
        for backend in own:
            await backend.aclose()
    assert [seen.model for seen in fallback.requests] == ["tiny"]
    assert not public.requests


@pytest.mark.parametrize("is_the_hosts", [False, True])
async def test_a_conversations_model_replaces_that_of_the_main_agent(is_the_hosts):
    hosts, agents, chosen = (
        Scripted(lambda _, name=name: asyncio.sleep(0, name)) for name in ("host", "agent", "chat")
    )
    lead = AgentType("lead", "Leads.", model=agents)
    async with Host(hosts, workspace=False, agents=[lead], main_agent="lead") as host:
        assert (await host.run("Who?").result).text == "agent"
        async with host.conversation(model=hosts if is_the_hosts else chosen) as chat:
            assert (await chat.run("Who?").result).text == ("host" if is_the_hosts else "chat")


@pytest.mark.guarantee("catalog.model")
async def test_a_resumed_agent_keeps_the_model_that_its_call_chose(tmp_path, monkeypatch):
    cast = Cast(agent("a", model="haiku"), send("general-purpose-1"))
    with ModelServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        await play(cast, tmp_path, agent_models={"haiku": "openai:tiny"})
    assert [seen.model for seen in server.requests] == ["tiny", "tiny"]


@pytest.mark.guarantee("catalog.model")
async def test_an_alias_holds_on_anthropics_own_api(tmp_path):
    class OwnApi(Anthropic):
        first_party = True

    with ModelServer(delegating) as server:
        backend = OwnApi("opus", base_url=server.base_url("anthropic"), api_key="test-key")
        await play(backend, project(tmp_path, small="model: haiku"), prompt="small > end")
        await backend.aclose()
    assert [seen.model.split("-")[1] for seen in server.requests] == ["opus", "haiku", "opus"]
