import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from retinue.workspace import (
    Workspace,
    Worktree,
    WorktreeError,
    release_worktree,
    reopen_worktree,
)

from support.tool_calls import commit, git, new_worktree, put, repository, succeeds, written

pytestmark = pytest.mark.guarantee("agent.worktree")


@pytest.fixture
def repo(tmp_path):
    return repository(tmp_path / "my repo", {"a.txt": "a\n", "sub/b.txt": "b\n", ".gitignore": "*.log\n"})


def assert_no_trace(repo):
    assert git(repo, "branch", "--list", "retinue*") == ""
    assert len(git(repo, "worktree", "list").splitlines()) == 1
    assert not list(Path.home().glob(".retinue/worktrees/*/[!.]*"))
    assert git(repo, "status", "--porcelain", "--ignored") == ""


def intercept_git(monkeypatch, folder, word, action):
    """Runs a line of shell before each git command that has `word` among its arguments."""
    script = f'#!/bin/sh\ncase " $* " in *" {word} "*) {action};; esac\nexec {shutil.which("git")} "$@"\n'
    put(folder, {"bin/git": script})
    (folder / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")


async def test_twenty_at_once(repo):
    worktrees = await asyncio.gather(*(new_worktree(repo, "same") for _ in range(20)))
    assert len({worktree.path for worktree in worktrees}) == 20
    assert all(Path(worktree.root, "a.txt").read_text() == "a\n" for worktree in worktrees)
    assert await asyncio.gather(*map(release_worktree, worktrees)) == [False] * 20
    assert_no_trace(repo)


async def test_the_parent_sees_nothing_of_its_childs_work(repo):
    worktree = await new_worktree(repo, "writer")
    await succeeds(Workspace(worktree.root), "write_file", path="new.txt", content="needle")
    assert await succeeds(Workspace(worktree.root), "grep", pattern="needle") == "new.txt:1:needle"
    assert "No matches" in await succeeds(Workspace(repo), "grep", pattern="needle")
    assert git(repo, "status", "--porcelain", "--ignored") == ""


async def test_it_starts_at_the_callers_head_and_folder_at_any_depth(repo):
    git(repo, "switch", "-qc", "retinue")
    feature = commit(repo, {"sub/b.txt": "feature\n"})
    child = await new_worktree(repo / "sub", "child")
    assert (child.base, Path(child.root, "b.txt").read_text()) == (feature, "feature\n")
    further = commit(Path(child.root), {"b.txt": "further\n"})
    grandchild = await new_worktree(child.root, "grandchild")
    assert (grandchild.base, Path(grandchild.root, "b.txt").read_text()) == (further, "further\n")
    assert Path(grandchild.path).parent == Path(child.path).parent
    assert not await release_worktree(grandchild)


async def test_a_root_that_is_not_committed_exists_all_the_same(repo):
    (repo / "fresh").mkdir()
    worktree = await new_worktree(repo / "fresh", "child")
    assert os.listdir(worktree.root) == []
    assert not await release_worktree(worktree)


@pytest.mark.parametrize(
    "change",
    [
        "echo x > a.txt",
        "rm a.txt",
        "echo x > new.txt",
        "echo x > report.log",
        "git commit --allow-empty -m x",
        "git switch --detach && git commit --allow-empty -m x && git switch -",
        "git update-index --assume-unchanged a.txt && echo x > a.txt",
        "git update-index --skip-worktree a.txt && echo x > a.txt",
        "rm .git",
    ],
)
async def test_any_change_keeps_it(repo, change):
    for key, value in [
        ("status.showUntrackedFiles", "no"),
        ("user.name", "T"),
        ("user.email", "t@example.com"),
    ]:
        git(repo, "config", key, value)
    worktree = await new_worktree(repo, "child")
    subprocess.run(change, shell=True, cwd=worktree.path, check=True, capture_output=True)
    assert await release_worktree(worktree)
    assert Path(worktree.path, "sub/b.txt").exists() and git(repo, "branch", "--list", worktree.branch)


async def test_a_file_in_a_submodules_empty_folder_keeps_it(repo):
    repository(repo / "library", {"c.txt": "c"})
    commit(repo, {})
    assert not await release_worktree(await new_worktree(repo, "idle"))
    worktree = await new_worktree(repo, "child")
    put(Path(worktree.root), {"library/new.txt": "work"})
    assert await release_worktree(worktree)


async def test_resuming(repo):
    stored = msgspec.json.encode(await new_worktree(repo, "child"))
    worktree = msgspec.json.decode(stored, type=Worktree)
    root = Path(worktree.root)
    assert [await release_worktree(worktree), await release_worktree(worktree)] == [False, False]
    await reopen_worktree(worktree)
    commit(root, {"done.txt": "done"})
    put(root, {"draft.txt": "draft"})
    await reopen_worktree(worktree)
    assert (root / "draft.txt").exists()
    shutil.rmtree(root)
    assert await release_worktree(worktree)
    await reopen_worktree(worktree)
    assert (root / "done.txt").exists() and await release_worktree(worktree)


@pytest.mark.parametrize("name", ["../../up", "--force", "a b\n@{1}.lock", "", "名前", "x" * 1000])
async def test_any_name_is_safe(repo, name):
    worktree = await new_worktree(repo, name)
    assert Path(worktree.path).parents[1] == Path.home() / ".retinue/worktrees"
    assert git(worktree.path, "branch", "--show-current") == worktree.branch


async def test_without_a_repository_a_commit_or_git(tmp_path, monkeypatch):
    with pytest.raises(WorktreeError, match="needs a git repository"):
        await new_worktree(tmp_path, "child")
    git(tmp_path, "init", "-q")
    with pytest.raises(WorktreeError, match="no commit"):
        await new_worktree(tmp_path, "child")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(WorktreeError, match="git could not be run"):
        await new_worktree(tmp_path, "child")


async def test_neither_hooks_nor_a_hooks_variables_have_a_say(repo, tmp_path, monkeypatch):
    other = repository(tmp_path / "other", {"other.txt": ""})
    put(repo, {".git/hooks/reference-transaction": "#!/bin/sh\nexit 1\n"})
    (repo / ".git/hooks/reference-transaction").chmod(0o755)
    monkeypatch.setenv("GIT_DIR", str(other / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(other / ".git/index"))
    worktree = await new_worktree(repo, "child")
    assert Path(worktree.root, "a.txt").exists() and not await release_worktree(worktree)


@pytest.mark.parametrize("step", ["--no-track", "add", "reset"])
async def test_a_failing_git_leaves_nothing_half_made(repo, tmp_path, monkeypatch, step):
    intercept_git(monkeypatch, tmp_path, step, "echo disk on fire >&2; exit 1")
    with pytest.raises(WorktreeError, match="disk on fire"):
        await new_worktree(repo, "child")
    assert_no_trace(repo)


@pytest.mark.parametrize("step", ["status", "rev-list", "remove"])
async def test_a_failing_git_keeps_it(repo, tmp_path, monkeypatch, step):
    worktree = await new_worktree(repo, "child")
    intercept_git(monkeypatch, tmp_path, step, "exit 1")
    assert await release_worktree(worktree)
    assert Path(worktree.root, "a.txt").exists()


async def cancel_at(step, work, folder, monkeypatch):
    hold = f"echo > {folder}/reached; until [ -e {folder}/go ]; do sleep 0.01; done"
    intercept_git(monkeypatch, folder, step, hold)
    task = asyncio.create_task(work)
    await written(folder / "reached")
    task.cancel()
    await asyncio.sleep(0)
    (folder / "go").touch()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("step", ["--show-toplevel", "--no-track", "add", "reset"])
async def test_a_cancelled_create_leaves_nothing(repo, tmp_path, monkeypatch, step):
    await cancel_at(step, new_worktree(repo, "child"), tmp_path, monkeypatch)
    assert_no_trace(repo)


async def test_a_cancelled_release_finishes(repo, tmp_path, monkeypatch):
    await cancel_at("remove", release_worktree(await new_worktree(repo, "child")), tmp_path, monkeypatch)
    assert_no_trace(repo)


async def test_a_cancelled_reopen_spares_the_branch(repo, tmp_path, monkeypatch):
    worktree = await new_worktree(repo, "child")
    work = commit(Path(worktree.root), {"done.txt": "done"})
    git(repo, "worktree", "remove", worktree.path)
    await cancel_at("reset", reopen_worktree(worktree), tmp_path, monkeypatch)
    assert not os.path.exists(worktree.path) and git(repo, "rev-parse", worktree.branch) == work


async def test_with_no_home_folder_none_is_planned_in_a_folder_named_tilde(tmp_path, monkeypatch):
    root = repository(tmp_path / "project", {"a.txt": "a\n"})
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.raises(RuntimeError, match="home directory"):
        await new_worktree(root, "a")
