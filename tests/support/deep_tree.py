"""A tree of depth 3 whose models know nothing of restarts, and what must hold once it has ended.

root ─┬─ lead ─┬─ middle (background) ── leaf, whose call needs approval
      │        └─ asker, which asks its parent
      ├─ scout (background), which has two effects
      └─ builder, which writes a file in a worktree
"""

import asyncio
import collections
import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from retinue import AgentType, Catalog, Host, Tools, current_run
from retinue.protocol import Reply, Spent
from retinue.stores import FileStore, PostgresStore
from retinue.testing import Scripted

from support.mixed_run import Witness, call, job_of
from support.model_wire import check_pairs

TEAMS = {"root": ["lead", "scout", "builder"], "lead": ["middle", "asker"], "middle": ["leaf"]}
JOBS = [job for team in TEAMS.values() for job in team]
OWN_CALLS = {
    "leaf": [("deploy", {"what": "v7"})],
    "scout": [("effect", {"what": "first"}), ("effect", {"what": "second"})],
    "asker": [("ask_parent", {"question": "Which colour?"})],
    "builder": [("write_file", {"path": "built.txt", "content": "built\n"})],
}
HOW = {"middle": {"run_in_background": True}, "scout": {"run_in_background": True}}
HOW["builder"] = {"isolation": "worktree"}
UNKNOWN = "outcome is unknown"


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def make_repository(folder):
    git(folder, "init", "-q", "--template=")
    (folder / "README").write_text("A project.\n")
    git(folder, "add", "README")
    git(folder, "commit", "-q", "-m", "Begin")
    return folder


def set_up(folder, repository):
    shutil.copytree(repository, folder / "project")
    return folder


def open_store(folder, dsn):
    return contextlib.closing(PostgresStore(dsn, lease=2) if dsn else FileStore(folder / "store"))


def decide(messages):
    job, made = job_of(messages), [each for message in messages for each in message.tool_calls]
    heard = "\n".join(message.content for message in messages[1:] if message.role != "assistant")
    if todo := OWN_CALLS.get(job, [])[len(made) :]:
        return [call(todo[0][0], **todo[0][1])]
    if job in TEAMS and not made:
        return [
            call("agent", description=each, prompt="Do it.", subagent_type=each, **HOW.get(each, {}))
            for each in TEAMS[job]
        ]
    asker = re.search(r'task_answer with agent-id "(asker-\d+)"', heard)
    if asker and not any(each.name == "task_answer" for each in made):
        return [call("task_answer", **{"agent-id": asker[1], "answer": "Blue."})]
    if any(f"ANSWER[{each}]" not in heard for each in TEAMS.get(job, [])):
        return "Waiting."
    return f"ANSWER[{job}]"


async def life(folder, dsn):
    """What a service does at each start."""
    folder = Path(folder)
    witness, os.environ["HOME"] = Witness(folder / "witness"), str(folder)

    async def effect(what: str) -> str:
        """Does something that must not be done twice."""
        witness.note("effect", what)
        await asyncio.sleep(0)
        return "Done."

    async def deploy(what: str) -> str:
        """Needs approval."""
        return await effect(f"{what}-by-{current_run().agent_id}")

    async def approve(request):
        def answer():
            witness.note("approval", request.id)
            chat.answer(request.id, "once")

        asyncio.get_running_loop().call_later(0.005, answer)
        return "later"

    async def model(request):
        check_pairs(request.messages)
        witness.note("request", job_of(request.messages))
        await asyncio.sleep(0)
        said, spent = decide(request.messages), Spent(input_tokens=1, output_tokens=0)
        return Reply(said, spent=spent) if isinstance(said, str) else Reply("", tuple(said), spent)

    with open_store(folder, dsn) as store:
        async with Host(
            Scripted(model),
            root=folder / "project",
            store=store,
            catalog=Catalog([], builtins=False),
            agents=[AgentType(job, "Does a job.", instructions=f"JOB[{job}]") for job in JOBS],
            tools=Tools(effect, deploy),
            allow=["effect", "write_file"],
            on_permission=approve,
        ) as host:
            chat = await host.conversation(id=folder.name).__aenter__()
            for left in await chat.prompts():  # the handler is not told again of one that it left for later
                witness.note("approval", left.id)
                chat.answer(left.id, "once")
            result = await (chat.resume() if chat.messages else chat.run("Begin.")).result
            assert folder.name not in await host.unfinished()
    return {"ending": [result.outcome, result.detail, result.text], "tokens": result.spent.total_tokens}


def check(folder, dsn, report, kills):
    """Gives how many calls were of unknown outcome."""
    assert report["ending"] == ["completed", None, "ANSWER[root]"]
    with open_store(folder, dsn) as store:
        logs = {log: list(map(json.loads, store.read(folder.name, log))) for log in store.logs(folder.name)}
    for records in logs.values():
        assert [record["id"] for record in records] == list(range(1, len(records) + 1))
    del logs[".events"]
    assert sorted(logs) == [
        "", "builder-3", "lead-1", "lead-1/asker-5", "lead-1/middle-4", "lead-1/middle-4/leaf-6", "scout-2",
    ]  # fmt: skip
    witness, heard, results, replies = Witness(folder / "witness"), {}, {}, collections.Counter()
    for log, records in logs.items():
        job = log.rpartition("/")[2].partition("-")[0] or "root"
        messages = [record["payload"]["message"] for record in records if record["type"] == "message"]
        heard[job] = "\n".join(m.get("content", "") for m in messages if m["role"] != "assistant")
        results[job] = [m["content"] for m in messages if m["role"] == "tool"]
        replies[job] = sum(m["role"] == "assistant" for m in messages)
        assert [record["type"] for record in records].count("run-started") == 1
        assert messages[-1]["content"] == f"ANSWER[{job}]"
        assert [heard[job].count(f"ANSWER[{each}]") for each in TEAMS.get(job, [])] == [1] * len(
            TEAMS.get(job, [])
        )
        for message in messages:
            is_excused = job in ("leaf", "scout", "builder") and UNKNOWN in message.get("content", "")
            tells = message.get("is-error") or re.search("interrupted|restart", message.get("content", ""))
            assert is_excused or not tells, f"{job} can tell: {message}"
    assert (heard["lead"].count("Which colour?"), results["asker"]) == (1, ["Blue."])
    assert report["tokens"] == replies.total()
    repeated = collections.Counter(witness.take("request")) - replies
    assert max(repeated.values(), default=0) <= kills, "a finished request was made again"
    effects = witness.take("effect")
    expected = dict(zip(["first", "second", "v7-by-leaf-6"], results["scout"] + results["leaf"], strict=True))
    assert set(effects) <= set(expected)
    for what, result in expected.items():
        assert effects.count(what) in ((0, 1) if UNKNOWN in result else (1,)), what
    assert len(set(witness.take("approval"))) == 1
    _check_worktree(folder, heard["root"], is_certain=UNKNOWN not in results["builder"][0])
    return sum(UNKNOWN in result for each in results.values() for result in each)


def _check_worktree(folder, heard, is_certain):
    """The one that was begun is taken up again, and kept and named if it holds work."""
    listed = git(folder / "project", "worktree", "list", "--porcelain")
    kept = re.findall(r"^worktree (.*)", listed, re.MULTILINE)[1:]
    on_disk = [str(path) for path in folder.glob(".retinue/worktrees/*/builder-*")]
    assert kept == on_disk and len(kept) in ((1,) if is_certain else (0, 1))
    assert all(path in heard for path in kept)
    assert not is_certain or Path(kept[0], "built.txt").read_text() == "built\n"
    assert not (folder / "project" / "built.txt").exists()
