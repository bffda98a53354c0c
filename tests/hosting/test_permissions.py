"""The user's rules, and prompts, across a tree."""

import asyncio

import pytest

from retinue import Budget, Host

from support.harness import everywhere, records, task, virtual_time
from support.projects import Cast, Pause, agent, background, play, project, stop, tool, write

pytestmark = pytest.mark.guarantee("agent.permissions")


class Person:
    def __init__(self, reply="once", seconds=0):
        self.asked, self._reply, self._seconds = [], reply, seconds
        self.open = self.most_open = 0

    async def prompt(self, request):
        self.asked.append(request)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await asyncio.sleep(self._seconds)
        self.open -= 1
        return self._reply


def three_deep(*last_turns):
    return Cast(agent("a"), a=[agent("b")], b=[agent("c", "writer")], c=last_turns)


@pytest.fixture
def root(tmp_path):
    return project(
        tmp_path, writer="tools: Write, Bash\npermissionMode: bypassPermissions", lead="tools: Agent"
    )


@everywhere
async def test_a_denial_binds_every_descendant_whatever_its_file_says(system, root):
    cast, person = three_deep(write("made.txt")), Person()
    await play(cast, root, system, allow=["*"], deny=["write_file"], on_permission=person.prompt)
    assert cast.tools("c") == {"bash", "ask_parent"}
    assert cast.results("c")[0].is_error and not (root / "made.txt").exists() and not person.asked


@everywhere
async def test_with_no_one_to_ask_it_is_denied_at_once(system, root):
    cast = three_deep(write("made.txt"))
    await play(cast, root, system)
    assert cast.results("c")[0].is_error and not (root / "made.txt").exists()


@pytest.mark.parametrize("reply", ["once", "deny"])
@everywhere
async def test_a_prompt_from_depth_goes_to_the_person_and_to_no_model(system, root, reply):
    cast, person = three_deep(write("made.txt")), Person(reply)
    await play(cast, root, system, on_permission=person.prompt)
    [request] = person.asked
    assert (request.tool, request.agent_id, request.agent_type) == ("write_file", "writer-3", "writer")
    assert "made.txt" in request.arguments and (root / "made.txt").exists() == (reply == "once")
    for ancestor in ("go", "a", "b"):
        assert len(cast[ancestor].requests) == 2 and "made.txt" not in repr(
            cast[ancestor].requests[-1].messages
        )


@everywhere
async def test_an_agents_own_tool_list_binds_that_agent_only(system, root):
    cast = Cast(agent("a", "lead"), a=[write("by-lead.txt"), agent("b")], b=[write("by-child.txt")])
    await play(cast, root, system, allow=["write_file"])
    assert [file.name for file in root.glob("*.txt")] == ["by-child.txt"]


@virtual_time
async def test_prompts_come_one_at_a_time_in_each_conversation_and_use_no_working_time(system, root):
    person = Person("deny", seconds=100)
    cast = Cast(
        [agent("a"), agent("b")],
        other=[agent("d")],
        a=[write("a")],
        b=[[background("c"), write("b")]],
        c=[write("c")],
        d=[write("d")],
    )
    options = {"on_permission": person.prompt, "child_budget": Budget(max_seconds=10)}
    async with Host(cast, root=root, system=system, **options) as host:
        await asyncio.gather(host.run("go").result, host.run("other").result)
    assert (len(person.asked), person.most_open) == (4, 2)
    assert not any(result.is_error for result in cast.results())


@everywhere
async def test_stopping_an_asker_withdraws_its_prompt_and_lets_the_next_one_ask(system, root):
    unanswered = Pause()

    async def prompt(request):
        return await unanswered(request) if request.agent_id else "once"

    cast = Cast(
        background("a"),
        unanswered.after(stop("general-purpose-1")),
        write("by-root.txt"),
        a=[write("by-child.txt")],
    )
    await play(cast, root, system, on_permission=prompt)
    assert [file.name for file in root.glob("*.txt")] == ["by-root.txt"]


async def test_always_covers_the_tree_and_survives_a_restart_but_not_a_new_conversation(root):
    person, session = Person("always"), root / "session.jsonl"
    await play(
        Cast(agent("a"), write("1"), a=[write("2")]), root, session=session, on_permission=person.prompt
    )
    assert len(person.asked) == 1 and records(session, "grant") == [{"tool": "write_file"}]

    cast = Cast(agent("b"), b=[write("resumed")], other=[write("stranger")])
    async with Host(cast, root=root) as host:
        await host.run("again", session=session).result
        await host.run("other").result
    assert (root / "resumed").exists() and not (root / "stranger").exists()

    await play(Cast(write("denied")), root, session=session, prompt="again", deny=["write_file"])
    assert not (root / "denied").exists()


@pytest.mark.guarantee("catalog.tools")
@pytest.mark.parametrize("dialect", ["agent", "task"])
@pytest.mark.parametrize("deny", [["agent"], ["task"], "agent", ["agent*"]])
async def test_denying_either_tool_denies_delegation_in_both_dialects(root, dialect, deny):
    cast = Cast([agent("a"), task("a", "lead")])
    await play(cast, root, dialect=dialect, deny=deny)
    assert not cast.tools() & {"agent", "task", "send_message"} and not cast["a"].requests


@pytest.mark.parametrize("rule", ["Bash", "Write"])
async def test_a_denial_spelled_as_in_an_agent_file_is_not_silently_ignored(root, rule):
    cast = Cast(write("by-Write"), tool("bash", command="touch by-Bash"))
    try:
        await play(cast, root, allow=["*"], deny=[rule])
    except ValueError as refusal:
        assert rule in str(refusal)
    assert not (root / f"by-{rule}").exists()
