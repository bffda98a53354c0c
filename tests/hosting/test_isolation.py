"""Isolated agents of a `Host`, on real repositories."""

import asyncio
import re
import shutil
from pathlib import Path

import pytest

from retinue import Host

from support.harness import records, task
from support.projects import Cast, Pause, agent, background, play, project, send, stop, tool, write
from support.tool_calls import commit, git, put, repository

pytestmark = pytest.mark.guarantee("agent.worktree")
COMMIT = "git add -A && git -c user.name=Test -c user.email=test@example.com commit -qm Work"
READ = tool("read_file", path="notes.txt")


@pytest.fixture
def root(tmp_path):
    folder = project(tmp_path / "project", fixer="isolation: worktree", boxed="isolation: container")
    return repository(folder, {"notes.txt": "old\n"})


def leftovers(root):
    """The agents' checkouts, and their branches."""
    checkouts = re.findall(r"^worktree (.*)", git(root, "worktree", "list", "--porcelain"), re.MULTILINE)[1:]
    return list(map(Path, checkouts)), git(
        root, "branch", "--list", "--format=%(refname:short)", "retinue-*"
    ).split()


def kept_in(text, root):
    """The one kept checkout, which `text` must name along with its branch."""
    [path], [branch] = leftovers(root)
    assert str(path) in text and branch in text.replace(str(path), "")
    return path


def bash(command):
    return tool("bash", command=command)


@pytest.mark.parametrize(
    ("dialect", "start"),
    [
        ("agent", agent("a", isolation="worktree")),
        ("agent", agent("a", "fixer", isolation=None)),
        ("task", task("a", "fixer")),
    ],
    ids=["by the call", "by the file", "in the task dialect"],
)
async def test_file_and_shell_tools_work_in_the_worktree_which_is_kept_and_named(root, dialect, start):
    cast = Cast(
        start, a=[READ, write("notes.txt"), bash("echo made > by-shell.txt"), write(str(root / "escape.txt"))]
    )
    await play(cast, root, dialect=dialect, allow=["*"])
    path = kept_in(cast.results()[0].content, root)
    assert ((path / "notes.txt").read_text(), (path / "by-shell.txt").read_text()) == ("new\n", "made\n")
    assert str(path) in cast.instructions("a")
    assert cast.results("a")[3].is_error and git(root, "status", "--porcelain") == ""


async def test_it_starts_from_the_callers_head_in_the_callers_subfolder_and_goes_if_unchanged(root):
    git(root, "switch", "-qc", "feature")
    commit(root, {"app/notes.txt": "committed\n"})
    put(root, {"app/notes.txt": "uncommitted\n"})
    cast = Cast(agent("a", isolation="worktree"), a=[READ])
    await play(cast, root / "app")
    assert cast.results("a")[0].content.split()[-1] == "committed"
    assert "worktree" not in cast.results()[0].content and leftovers(root) == ([], [])


async def test_a_commit_keeps_it_and_the_notification_names_it(root):
    cast = Cast(background("a", "fixer"), a=[READ, write("notes.txt"), bash(COMMIT)])
    await play(cast, root, allow=["*"])
    path = kept_in(cast.notifications()[0]["worktree"], root)
    assert git(path, "log", "-1", "--format=%s") == "Work" != git(root, "log", "-1", "--format=%s")


async def test_its_children_work_in_it_or_branch_from_it(root):
    cast = Cast(
        agent("a", "fixer"),
        a=[agent("shares"), bash(COMMIT), agent("branches", "fixer")],
        shares=[READ, write("notes.txt", "from below\n")],
        branches=[READ],
    )
    await play(cast, root, allow=["*"])
    assert "from below" in cast.results("branches")[0].content
    assert (root / "notes.txt").read_text() == "old\n"
    kept_in(cast.results()[0].content, root)


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("way_out", ["fails", "stopped"])
async def test_a_failed_or_stopped_agent_keeps_it_only_if_changed(root, way_out, changed):
    last = Pause(RuntimeError("the model is down"))
    ending = last.after(stop("fixer-1")) if way_out == "stopped" else last.releasing()
    cast = Cast(background("a", "fixer"), ending, a=[write("new.txt") if changed else READ, last])
    await play(cast, root, allow=["*"])
    [end] = cast.notifications()
    assert end["status"] == {"fails": "failed", "stopped": "killed"}[way_out]
    assert ("worktree" in end) == changed == bool(leftovers(root)[0]) == bool(leftovers(root)[1])


@pytest.mark.parametrize("changed", [False, True])
async def test_leaving_the_host_after_a_cancel_keeps_it_only_if_changed_and_records_where(
    root, tmp_path, changed
):
    last, session = Pause(), tmp_path / "session.jsonl"
    cast = Cast(agent("a", "fixer"), a=[write("new.txt") if changed else READ, last])
    async with Host(cast, root=root, allow=["*"]) as host:
        run = host.run("go", session=session)
        await last.reached.wait()
        run.cancel()
    [settled] = records(session, "subagent-settled")
    if changed:
        assert (kept_in(settled["result"], root) / "new.txt").exists()
    else:
        assert leftovers(root) == ([], [])


async def test_the_next_run_hears_of_a_worktree_that_a_cancel_left_behind(root):
    last = Pause()
    cast = Cast(agent("a", "fixer"), a=[write("new.txt"), last])
    async with Host(cast, root=root, allow=["*"]) as host, host.conversation() as chat:
        run = chat.run("go")
        await last.reached.wait()
        run.cancel()
        await run.drained
        await chat.run("What became of it?").result
    kept_in("\n".join(message.content for message in chat.messages), root)


async def test_a_stop_while_the_worktree_is_being_made_leaves_nothing(root):
    cast = Cast(background("a", "fixer"), stop("fixer-1"), a=[Pause()])
    await play(cast, root)
    assert cast.notifications()[0]["status"] == "killed" and leftovers(root) == ([], [])


async def test_it_is_kept_if_git_fails(root):
    cast = Cast(agent("a", "fixer"), a=[bash('echo broken > "$(git rev-parse --git-dir)/index"')])
    await play(cast, root, allow=["bash"])
    assert kept_in(cast.results()[0].content, root).is_dir()


@pytest.mark.parametrize("changed", [False, True])
async def test_after_a_restart_a_resumed_agent_is_still_isolated_and_finds_its_work(root, tmp_path, changed):
    options = {"session": tmp_path / "session.jsonl", "allow": ["*"]}
    first = [READ, write("notes.txt", "mine\n"), bash(COMMIT)] if changed else []
    await play(Cast(agent("a", isolation="worktree"), a=first), root, **options)
    assert bool(leftovers(root)[0]) == changed

    cast = Cast(send("general-purpose-1"), a=[READ] if changed else [write("later.txt"), READ])
    await play(cast, root, prompt="again", **options)
    assert cast.results("a")[-1].content.split()[-1] == ("mine" if changed else "old")
    assert "worktree" in cast.notifications()[0] and len(leftovers(root)[0]) == 1
    assert git(root, "status", "--porcelain") == ""


async def test_twenty_at_once(root):
    together = asyncio.Barrier(20)

    def script(number):
        async def turn(request):
            await together.wait()
            return write("notes.txt", f"{number}\n") if number % 2 else READ

        return [READ, turn]

    scripts = {f"job {number}": script(number) for number in range(20)}
    cast = Cast([agent(prompt, "fixer") for prompt in scripts], **scripts)
    await play(cast, root, allow=["write_file"])
    assert not any(result.is_error for result in cast.results())
    assert sorted(int((path / "notes.txt").read_text()) for path in leftovers(root)[0]) == list(
        range(1, 20, 2)
    )


@pytest.mark.parametrize("start", [agent, background])
async def test_another_value_in_the_file_refuses_the_spawn(root, start):
    cast = Cast(start("a", "boxed", isolation="worktree"))
    await play(cast, root)
    assert cast.results()[0].is_error and "container" in cast.results()[0].content
    assert not cast["a"].requests and not cast.notifications()


@pytest.mark.parametrize("start", [agent, background])
async def test_outside_a_repository_it_is_an_error_result(root, start):
    shutil.rmtree(root / ".git")
    cast = Cast(start("a", "fixer"))
    await play(cast, root)
    assert cast.results()[0].is_error and "git repository" in cast.results()[0].content
    assert not cast["a"].requests


@pytest.mark.parametrize("start", [agent, background])
async def test_the_worktree_of_an_agent_that_fails_to_resume_is_named(root, tmp_path, start):
    working, session = Pause(), tmp_path / "s.jsonl"
    cast = Cast(start("a", "fixer"), a=[READ, write("notes.txt"), working])
    async with (
        Host(cast, root=root, allow=["write_file"]) as host,
        host.conversation(session=session) as chat,
    ):
        chat.run("go")
        await working.reached.wait()
    project(root, fixer="isolation: container")
    async with Host(cast, root=root) as host, host.conversation(session=session) as chat:
        await chat.resume().result
        (failure,) = [each.content for each in chat.messages if "only `worktree` exists" in each.content]
    assert (kept_in(failure, root) / "notes.txt").read_text() == "new\n"
