"""An isolated agent's work gets to its caller, and its worktree survives a crash."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from retinue.workspace import Worktree, release_worktree, reopen_worktree
from retinue.workspace.handoff import hand_over
from retinue.workspace.repository import current_branch
from retinue.workspace.worktree_wording import in_worktree
from retinue.workspace.worktrees import plan_worktree

from support.tool_calls import commit, git, new_worktree, put, repository

pytestmark = pytest.mark.guarantee("agent.handoff")
AS_SOMEONE = "-c user.name=T -c user.email=t@example.com"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    (tmp_path / "my home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    files = {"a.txt": "a\n", "sub/b.txt": "b\n", ".gitignore": "*.log\nnode_modules/\ntarget/\n"}
    return repository(tmp_path / "my repo", files)


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow(words, repo):
    """Runs each command that the words give."""
    git(repo, "config", "user.name", "Test")
    git(repo, "config", "user.email", "test@example.com")
    for line in words.splitlines():
        if line.startswith("  git "):
            shell(line, repo)


async def test_the_commands_in_the_result_bring_uncommitted_work_over_and_clean_up(repo):
    git(repo, "config", "user.useConfigOnly", "true")
    git(repo, "config", "commit.gpgSign", "true")
    worktree = await new_worktree(repo / "sub", "child")
    shell("echo new > b.txt; rm ../a.txt; echo x > 'né w.py'; mkdir __pycache__", worktree.root)
    put(Path(worktree.root), {"__pycache__/x.pyc": ""})
    assert await release_worktree(worktree)
    words = await hand_over(worktree)
    assert "D a.txt, M sub/b.txt, A sub/né w.py." in words and words == await hand_over(worktree)

    git(repo, "config", "commit.gpgSign", "false")
    commit(repo, {"meanwhile.txt": ""})
    follow(words, repo / "sub")
    assert (repo / "sub/b.txt").read_text() == "new\n" and not (repo / "a.txt").exists()
    assert sorted(os.listdir(repo / "sub")) == ["b.txt", "né w.py"]
    assert not os.path.exists(worktree.path) and git(repo, "branch", "--list", "retinue*") == ""


@pytest.mark.parametrize(
    "work",
    [
        f"echo new > a.txt; git {AS_SOMEONE} commit -am Work",
        "git switch -c mine; echo new > a.txt",
        "git switch --detach; echo new > a.txt",
        f"echo new > a.txt; git {AS_SOMEONE} commit -am Work; git switch --detach HEAD~; echo x > c.txt",
        f'echo new > a.txt; git {AS_SOMEONE} commit -am Work; rm -r "$PWD"',
    ],
)
async def test_work_arrives_wherever_the_agent_left_it(repo, work):
    worktree = await new_worktree(repo, "child")
    shell(work, worktree.path)
    assert await release_worktree(worktree)
    follow(await hand_over(worktree), repo)
    assert (repo / "a.txt").read_text() == "new\n" and (repo / "c.txt").exists() == ("c.txt" in work)


async def test_what_no_commit_holds_is_named_and_no_command_deletes_it(repo):
    worktree = await new_worktree(repo, "child")
    put(Path(worktree.root), {"report.log": "findings", **{f"{n}.txt": "" for n in range(40)}})
    words = await hand_over(worktree)
    follow(words, repo)
    assert "report.log" in words and "and 10 more" in words
    assert (repo / "39.txt").exists() and Path(worktree.root, "report.log").exists()


async def test_a_conflict_is_not_committed(repo):
    worktree = await new_worktree(repo, "child")
    commit(repo, {"a.txt": "ours\n"})
    tip = commit(Path(worktree.root), {"a.txt": "theirs\n"})
    shell(f"! git {AS_SOMEONE} merge main", worktree.root)
    words = await hand_over(worktree)
    assert "conflict" in words and "git merge" not in words and git(repo, "rev-parse", worktree.branch) == tip


async def test_tests_run_in_it_and_their_caches_do_not_keep_it(repo, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    commit(repo, {"test_it.py": "def test_it(): pass\n"})
    put(repo, {"node_modules/left-pad/index.js": ""})
    worktree = await new_worktree(repo, "child")
    path = Path(worktree.path)
    assert ".git" not in path.parts and not path.is_relative_to(repo)
    assert worktree.path in in_worktree(worktree) and (path.parent / "node_modules/left-pad").is_dir()
    assert "1 passed" in shell(f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest", path)
    put(path, {"node_modules/x/index.js": "", "target/CACHEDIR.TAG": "", "target/debug/x": ""})
    assert (path / "__pycache__").exists() and not await release_worktree(worktree)
    assert not path.exists() and (repo / "node_modules/left-pad").is_dir()


async def test_a_home_folder_that_is_the_repository_stays_clean(repo, monkeypatch):
    monkeypatch.setenv("HOME", str(repo))
    worktree = await new_worktree(repo, "child")
    put(Path(worktree.root), {"new.txt": ""})
    assert git(repo, "status", "--porcelain") == "" and "A new.txt" in await hand_over(worktree)


async def test_one_that_was_made_inside_the_git_folder_is_still_found(repo):
    path = str(repo / ".git/retinue-worktrees/child-0a1b2c3d")
    git(repo, "worktree", "add", "-b", "retinue-child-0a1b2c3d", path)
    put(Path(path), {"a.txt": "new\n"})
    stored = Worktree(
        path, path, "retinue-child-0a1b2c3d", git(repo, "rev-parse", "HEAD"), str(repo / ".git")
    )
    assert await reopen_worktree(stored) == stored and await release_worktree(stored)
    follow(await hand_over(stored), repo)
    assert (repo / "a.txt").read_text() == "new\n"


async def test_a_plan_makes_nothing(repo):
    worktree = await plan_worktree(repo, "child")
    assert not os.listdir(Path.home()) and git(repo, "branch", "--list", "retinue*") == ""
    assert not await release_worktree(worktree)


CRASHES = {
    "before the branch": ("reopen", "--no-track", "touch refs/heads/$BRANCH.lock"),
    "within add": ("reopen", "add", 'mkdir -p "$TREE" worktrees/$NAME; touch worktrees/$NAME/locked'),
    "within the checkout": ("reopen", "reset", 'touch a.txt "$REPO/worktrees/$NAME/index.lock"'),
    "within the removal": ("release", "remove", 'rm "$TREE/a.txt"'),
}


@pytest.mark.parametrize("then", ["reopen", "release"])
@pytest.mark.parametrize("crash", CRASHES)
async def test_what_a_killed_process_left_is_taken_up(repo, tmp_path, crash, then):
    action, word, damage = CRASHES[crash]
    worktree = await plan_worktree(repo, "child")
    if action == "release":
        await reopen_worktree(worktree)
    dying = f'case " $* " in *" {word} "*) {damage}; kill -9 $VICTIM; exit;; esac'
    put(tmp_path, {"bin/git": f'#!/bin/sh\n{dying}\nexec {shutil.which("git")} "$@"\n'})
    (tmp_path / "bin/git").chmod(0o755)
    program = (
        "import asyncio, os, sys, msgspec, retinue.workspace as w; os.environ['VICTIM'] = str(os.getpid());"
        f"asyncio.run(w.{action}_worktree(msgspec.json.decode(sys.argv[1], type=w.Worktree)))"
    )
    places = {"TREE": worktree.path, "NAME": Path(worktree.path).name, "REPO": worktree.repository}
    env = {**os.environ, **places, "BRANCH": worktree.branch, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert (
        subprocess.run([sys.executable, "-c", program, msgspec.json.encode(worktree)], env=env).returncode
        == -9
    )

    if then == "reopen":
        await reopen_worktree(worktree)
        assert Path(worktree.root, "a.txt").read_text() == "a\n"
    assert not await release_worktree(worktree)
    assert os.listdir(Path(worktree.path).parent) == [".gitignore"]
    assert git(repo, "branch", "--list", "retinue*") == "" and not list(repo.glob(".git/worktrees/*"))


async def test_the_current_branch_needs_no_git(repo, tmp_path, monkeypatch):
    git(repo, "switch", "-c", "fix/größe")
    worktree, detached = await new_worktree(repo, "child"), await new_worktree(repo, "other")
    git(detached.path, "switch", "--detach")
    monkeypatch.setenv("PATH", "")
    found = list(map(current_branch, (repo / "sub", worktree.root, detached.root, tmp_path)))
    assert found == ["fix/größe", worktree.branch, None, None]


@pytest.mark.parametrize("changed", [False, True])
async def test_the_ignored_files_that_worktreeinclude_names_are_copied_and_are_no_work(repo, changed):
    put(repo, {".worktreeinclude": "\ufeff*.log\r\n# note\r\n!b.log\r\ntarget/\r\nplain\r\n"})
    put(repo, dict.fromkeys(["sub/a.log", "b.log", "target/deep/c", "plain"], "mine"))
    worktree = await new_worktree(repo / "sub", "child")
    copied = [Path(worktree.path, name).exists() for name in ("sub/a.log", "target/deep/c", "b.log", "plain")]
    assert copied == [True, True, False, False]
    put(Path(worktree.path), {"target/deep/c": "work" if changed else "mine"})
    assert await release_worktree(worktree) == changed


async def test_no_program_of_a_repository_that_the_agent_nested_runs(repo, tmp_path):
    worktree = await new_worktree(repo, "child")
    nested = repository(Path(worktree.path, "nested"), {"a": "1", ".gitattributes": "* filter=x"})
    commit(Path(worktree.path), {})
    git(nested, "config", "filter.x.clean", f"touch '{tmp_path}/ran'; cat")
    put(Path(worktree.path), {"nested/a": "2", "work.txt": ""})
    assert await release_worktree(worktree) and "A work.txt" in await hand_over(worktree)
    assert not (tmp_path / "ran").exists()
