"""What reaches an agent while it works: skills, and the notes of subfolders."""

import pytest

from retinue import Host

from support.projects import Cast, agent, play, tool, write
from support.setups import bash, failed, read
from support.tool_calls import put

AUDIT = {
    ".claude/skills/audit/SKILL.md": "---\ndisallowed-tools: Write Bash(rm *), Read(./key)\n---\nOnly look.",
    "key": "hunter2",
}


@pytest.mark.guarantee("hook.parity")
async def test_a_skill_denies_its_disallowed_tools_to_the_agent_and_its_children_until_the_next_run(tmp_path):
    put(tmp_path, AUDIT)
    calls = [tool("skill", name="audit"), write("one"), bash("rm key"), read("key"), bash("true"), agent("a")]
    cast = Cast(calls, "Done.", write("three"), a=[[write("two"), tool("grep", pattern="hunter")]])
    async with Host(cast, root=tmp_path, allow=["*"], sandbox=False) as host, host.conversation() as chat:
        await chat.run("go").result
        await chat.run("Now fix it").result
    assert failed(cast.results()) == [False, True, True, True, False, False, False]
    assert failed(cast.results("a"))[0] and "hunter2" not in repr(cast["a"].requests)


@pytest.mark.guarantee("hook.parity")
async def test_a_skill_that_denies_delegating_does_so_in_the_task_dialect_too(tmp_path):
    put(tmp_path, {".claude/skills/alone/SKILL.md": "---\ndisallowed-tools: Task\n---\nWork alone."})
    cast = Cast(tool("skill", name="alone"), tool("task", prompt="a", **{"agent-type": "general-purpose"}))
    await play(cast, tmp_path, dialect="task")
    assert failed(cast.results()) == [False, True] and not cast["a"].requests


@pytest.mark.guarantee("hook.parity")
async def test_a_skills_denials_outlive_a_restart(tmp_path):
    put(root := tmp_path / "project", AUDIT)
    cast = Cast(tool("skill", name="audit"), lambda _: chat.suspend() and write("one"), write("two"))
    for _ in range(2):
        host = Host(cast, root=root, allow=["*"])
        async with host, host.conversation(session=tmp_path / "session.jsonl") as chat:
            result = await (chat.resume() if chat.messages else chat.run("go")).result
    assert result.outcome == "completed" and result.denials and not {*root.glob("one"), *root.glob("two")}


async def test_a_long_skill_reaches_the_model_whole(tmp_path):
    text = "\n".join(f"Step {number} is as follows." for number in range(3000))
    put(tmp_path, {".claude/skills/long/SKILL.md": f"---\ndescription: Long.\n---\n{text}"})
    await play(cast := Cast(tool("skill", name="long")), tmp_path)
    assert cast.results()[0].content.startswith(text)


async def test_a_subfolders_notes_arrive_once_for_an_agent_that_works_there(tmp_path):
    notes = {"CLAUDE.md": "<top>", "a/CLAUDE.md": "<a> @key", "a/b/AGENTS.md": "<b>", "c/CLAUDE.md": "<c>"}
    put(tmp_path, {**notes, "a/key": "<key>", "a/b/x.py": ""})
    turns = [read("a/b/x.py"), write("a/y.py"), read("a\0"), [agent("child"), agent("look", "Explore")]]
    cast = Cast(*turns, child=[read("c/none")], look=[read("a/b/x.py")])
    await play(cast, tmp_path, allow=["Write"], deny=["Read(a/key)"])

    def counts(name):
        seen = "".join(message.content for message in cast[name].requests[-1].messages)
        return [seen.count(f"<{mark}>") for mark in ("top", "a", "b", "c", "key")]

    assert [*map(counts, ("go", "child", "look"))] == [[1, 1, 1, 0, 0], [1, 0, 0, 1, 0], [0] * 5]
