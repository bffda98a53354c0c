"""A guard that cannot look, for want of a file descriptor, must not conclude that all is well."""

import asyncio
import contextlib
import json
import tempfile

import psutil
import pytest

from retinue import Catalog, Host, Policy, Session, Workspace
from retinue.integrations.mcp import McpTools
from retinue.processes import launcher
from retinue.protocol import ToolCall
from retinue.settings import Settings
from retinue.stores.sqlite import in_memory
from retinue.tools.base import execute_safely
from retinue.workspace.private import private_paths

from support.projects import Cast, play, tool
from support.shortage import Shortage, shortages
from support.stores import eventually
from support.tool_calls import call, git, put, repository, succeeds, written

pytestmark = pytest.mark.guarantee("tenant.shortage")

SECRET = "the-planted-secret-0123456789"


async def leaks(new_provider, name, length=1, **arguments):
    """Lists the shortages after which a call, or the next one, shows the secret."""
    found = []
    for shortage in shortages(length):
        provider = new_provider()
        with shortage.lasting():
            [first] = await execute_safely(provider, [ToolCall("c", name, json.dumps(arguments))])
        if SECRET in first.content + (await call(provider, name, **arguments)).content:
            found += shortage.struck or ["none"]
    return found


@pytest.mark.sandbox
async def test_a_command_is_never_shown_what_is_denied(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    root = repository(tmp_path / "project", {"a.txt": "a\n", "app/.env": SECRET})
    git(root, "remote", "add", "origin", f"https://user:{SECRET}@example.invalid/a.git")

    def provider():
        put(root, {"app/new": ""})  # so that the folder is listed again
        (root / "app/new").unlink()
        return Policy(Workspace(root), allow=["Bash"], deny=["Read(.env)"])

    command = "cat a.txt app/.env .git/config; git show HEAD:app/.env"
    assert "a\n" in await succeeds(provider(), "bash", command=command)
    assert await leaks(provider, "bash", command=command) == []
    assert list(scratch.iterdir()) == []


@pytest.mark.sandbox
async def test_a_process_does_not_decide_that_it_can_make_no_sandbox(tmp_path):
    put(tmp_path.home(), {".netrc": SECRET})
    workspace = Workspace(repository(tmp_path / "project", {"a.txt": "a\n"}))

    def provider():
        launcher._working_launcher.cache_clear()
        return Policy(workspace, allow=["Bash"])

    assert await leaks(provider, "bash", length=20, command="cat ~/.netrc") == []


@pytest.mark.parametrize("reader", ["read_file", "grep"])
@pytest.mark.parametrize("name", ["notes.txt", ".git/config"])
async def test_a_file_tool_is_never_shown_a_transcript_or_a_token(tmp_path, reader, name):
    root = repository(tmp_path / "project", {"a.txt": "a\n"})
    git(root, "remote", "add", "origin", f"https://user:{SECRET}@example.invalid/a.git")
    with Session(root / "notes.txt") as session:
        await play(Cast(SECRET), root, session=session)
    arguments = {"path": name} | ({"pattern": "secret"} if reader == "grep" else {})
    assert await leaks(lambda: Workspace(root, hidden=private_paths()), reader, **arguments) == []


async def test_a_search_never_takes_in_what_git_ignores(tmp_path):
    root = repository(tmp_path / "project", {".gitignore": ".env\n", ".env": SECRET})
    assert await leaks(lambda: Workspace(root), "grep", pattern="secret") == []


@pytest.mark.sandbox
async def test_a_pattern_that_leaves_the_root_is_never_let_run_unasked(tmp_path):
    put(tmp_path.home(), {"outside": SECRET})
    root = repository(tmp_path / "project", {"a.txt": "a\n"})
    (root / "link").symlink_to(tmp_path.home() / "outside")
    assert await leaks(lambda: Policy(Workspace(root), allow=["Read"]), "bash", command="cat l*") == []


def test_settings_are_read_whole_or_not_at_all(tmp_path):
    root = repository(tmp_path / "project", {".claude/agents/a.md": "---\nname: a\ndescription: A.\n---\nA."})
    put(root, {".mcp.json": json.dumps({"mcpServers": {"a": {"command": "a"}}})})
    git(root, "config", "core.fsmonitor", "./watch.sh")

    def read():
        settings = Settings(root, Catalog.default(root))
        return settings.question(), [agent.name for agent in settings.catalog.agents]

    whole, partial = read(), []
    assert "watch.sh" in whole[0] and "a" in whole[1]
    for shortage in shortages():
        with shortage.lasting(), contextlib.suppress(OSError):
            partial += shortage.struck if read() != whole else []
    assert partial == []


async def test_a_run_waits_until_it_can_read_the_projects_notes(tmp_path):
    root = repository(tmp_path / "project", {"AGENTS.md": "Be brief.", "app/AGENTS.md": "Use tabs."})
    for shortage in shortages(3):
        cast = Cast(tool("read_file", path="app/a.txt"), "done")
        async with Host(cast, root=root, store=in_memory()) as host:
            with shortage.lasting():
                result = await host.run("go").result
        assert result.text == "done", (result, shortage.struck)
        assert "Be brief." in cast.instructions() and "Use tabs." in repr(cast.root.requests[-1])


async def test_an_mcp_server_that_cannot_be_started_says_so():
    import retinue.mcp_client.connection  # noqa: F401 (so that no import meets the shortage)

    with Shortage(range(10**9)).lasting(), pytest.raises(ConnectionError, match=r"open files|temporary"):
        async with asyncio.timeout(10), McpTools({"a": {"command": "true"}}):
            pass


async def test_a_cancel_ends_a_command_while_no_descriptor_is_free(tmp_path):
    workspace = Workspace(tmp_path, sandbox=False)
    calling = asyncio.create_task(call(workspace, "bash", command="sleep 20 & echo $! > pid; wait"))
    sleeper = psutil.Process(int(await written(tmp_path / "pid")))
    with Shortage(range(10**9)).lasting():
        calling.cancel()
        await asyncio.wait([calling], timeout=10)
    assert calling.cancelled()
    eventually(lambda: not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE)
