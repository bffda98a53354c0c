"""`write_file` replaces only what the agent has seen."""

import pytest

from retinue import Workspace

from support.projects import Cast, agent, play, tool, write
from support.tool_calls import call, fails, put, succeeds

pytestmark = pytest.mark.guarantee("edit.fresh")
READ = tool("read_file", path="a.txt")


async def test_a_file_that_was_never_read_or_has_changed_since_is_not_replaced(tmp_path):
    put(tmp_path, {"a.txt": "one"})
    workspace, file = Workspace(tmp_path), tmp_path / "a.txt"
    await fails(workspace, "read_file", path="a.txt", offset=9)
    assert "not read it" in await fails(workspace, "write_file", path="a.txt", content="mine")
    await succeeds(workspace, "read_file", path="./a.txt")
    file.write_text("two")
    await succeeds(workspace, "edit_file", path="a.txt", old_string="t", new_string="T")
    assert "has changed" in await fails(workspace, "write_file", path="a.txt", content="mine")
    assert file.read_text() == "Two"


async def test_its_own_changes_need_no_further_reading(tmp_path):
    put(tmp_path, {"a.txt": "one", "empty": "", "wide.txt": "o\0n\0e\0"})
    workspace = Workspace(tmp_path)
    await succeeds(workspace, "read_file", path="a.txt")
    await call(workspace, "read_file", path="wide.txt")  # it can see no more of a binary file than this
    await succeeds(workspace, "edit_file", path="a.txt", old_string="one", new_string="two")
    (tmp_path / "a.txt").touch()
    for path in ("a.txt", "empty", "wide.txt", "new") * 2:
        await succeeds(workspace, "write_file", path=path, content=f"{path} {(tmp_path / path).exists()}")


async def test_what_another_agent_has_read_does_not_count(tmp_path):
    put(tmp_path, {"a.txt": "old"})
    await play(cast := Cast(READ, agent("a"), a=[write("a.txt")]), tmp_path, allow=["Write"])
    assert cast.results("a")[0].is_error and (tmp_path / "a.txt").read_text() == "old"


async def test_what_it_has_read_still_counts_after_a_restart(tmp_path):
    put(root := tmp_path / "project", {"a.txt": "old"})
    await play(Cast(READ), root, session=tmp_path / "session.jsonl")
    await play(Cast(write("a.txt")), root, session=tmp_path / "session.jsonl", allow=["Write"])
    assert (root / "a.txt").read_text() == "new\n"
