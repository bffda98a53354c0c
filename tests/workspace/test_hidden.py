import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from retinue import Policy, Session, ToolRegistry, Workspace
from retinue.workspace import limits, searching
from retinue.workspace.private import private_paths

from support.tool_calls import call, fails, put, succeeds

PRIVATE = (
    "state/a/log",
    ".retinue/sessions/x",
    ".retinue/trusted/x",
    ".claude/settings.json",
    "app/.retinue/settings.local.json",
    "chat.log.d/results/other.txt",
    "chat.log.lock",
)


@pytest.fixture
def root(tmp_path):
    with Session(tmp_path / "chat.log", meta={"word": "needle"}):
        pass
    put(tmp_path, dict.fromkeys([*PRIVATE, "open.jsonl", "open.d/a", "uv.lock"], "needle"))
    (tmp_path / "link").symlink_to("chat.log")
    (tmp_path / "door").symlink_to("state")
    return tmp_path


@pytest.mark.guarantee("store.private")
@pytest.mark.parametrize("path", [*PRIVATE, "chat.log", "link", "door/a/log", "app/../state/new", "STATE/a"])
async def test_no_file_tool_touches_a_private_path(root, path):
    workspace = Workspace(root, hidden=private_paths(root / "state"))
    for tool, arguments in {
        "read_file": {},
        "list_files": {},
        "glob": {"pattern": "*"},
        "grep": {"pattern": "needle"},
        "write_file": {"content": ""},
        "edit_file": {"old_string": "needle", "new_string": "x"},
    }.items():
        assert "kept from the file tools" in await fails(workspace, tool, path=path, **arguments)


@pytest.mark.guarantee("store.private")
async def test_searches_leave_private_paths_out(root):
    workspace = Workspace(root, hidden=private_paths(root / "state"))
    visible = ["open.d/a", "open.jsonl", "uv.lock"]
    assert (await succeeds(workspace, "glob", pattern="**/*")).split() == visible
    assert (await succeeds(workspace, "grep", pattern="needle", files_only=True)).split() == visible
    listed = await succeeds(workspace, "list_files")
    assert listed.split() == [".claude/", ".retinue/", "app/", "open.d/", "open.jsonl", "uv.lock"]


@pytest.mark.guarantee("store.private")
async def test_an_agents_own_results_can_be_read_but_not_changed(root):
    results = root / "chat.log.d/results"
    (results / "out").symlink_to(root / "chat.log")
    workspace = Workspace(root, readable=[results], hidden=private_paths())
    assert await succeeds(workspace, "read_file", path=f"{results}/other.txt") == "1\tneedle"
    found = await succeeds(workspace, "grep", pattern="needle", path=str(results), files_only=True)
    assert found == "chat.log.d/results/other.txt"
    await fails(workspace, "write_file", path=f"{results}/other.txt", content="")
    await fails(workspace, "read_file", path=f"{results}/out")


@pytest.mark.guarantee("permit.arguments")
async def test_a_search_shows_no_denied_path_and_reads_none_that_would_ask(tmp_path):
    put(tmp_path, dict.fromkeys([".env", "keys/a", "diary", "open"], "needle"))
    (tmp_path / "link").symlink_to(".env")
    workspace = Workspace(tmp_path)
    policy = Policy(
        ToolRegistry(workspace), deny="Read(./.env),Read(keys/)", ask="Read(diary)", root=tmp_path
    )
    assert await succeeds(policy, "grep", pattern="needle") == "open:1:needle"
    assert await succeeds(policy, "glob", pattern="**/*") == "diary\nopen"
    await fails(policy, "glob", pattern=".env")
    assert await succeeds(workspace, "glob", pattern=".env") == ".env"


@pytest.mark.guarantee("tenant.fair")
async def test_slow_searches_hold_up_only_their_own_conversation(tmp_path, monkeypatch):
    put(tmp_path, {"f": "needle"})
    loop, stuck, go_on, match = (
        asyncio.get_running_loop(),
        asyncio.Queue(),
        threading.Event(),
        searching.Search._match,
    )

    def slow_match(search, files, query, *rest):
        if query.pattern != "slow":
            return match(search, files, query, *rest)
        loop.call_soon_threadsafe(stuck.put_nowait, None)
        go_on.wait()
        return [], True

    monkeypatch.setattr(searching.Search, "_match", slow_match)
    busy = Workspace(tmp_path)
    slow = asyncio.gather(
        *(call(busy, "grep", pattern="slow") for _ in range(limits.SEARCHES_IN_PROCESS + 1))
    )
    try:
        for _ in range(limits.SEARCHES_AT_ONCE):
            await stuck.get()
        assert await succeeds(Workspace(tmp_path), "grep", pattern="needle") == "f:1:needle"
        assert stuck.empty()
    finally:
        go_on.set()
        await slow


async def test_no_tool_needs_the_default_executor(tmp_path):
    closed = ThreadPoolExecutor()
    closed.shutdown()
    asyncio.get_running_loop().set_default_executor(closed)
    workspace = Workspace(tmp_path)
    await succeeds(workspace, "write_file", path="f", content="a")
    await succeeds(workspace, "edit_file", path="f", old_string="a", new_string="b")
    await succeeds(workspace, "read_file", path="f")
    await succeeds(workspace, "list_files")
    await succeeds(workspace, "glob", pattern="*")
    await succeeds(workspace, "grep", pattern="b")
    await succeeds(workspace, "bash", command="true")
