"""A model's script, run by the tool `workflow`."""

import asyncio
import itertools
import json

import pytest

from retinue import Hooks, Tools
from retinue.testing import Scripted

from support.coded import Echo
from support.harness import call, events_of, of_type, on_threads
from support.projects import Cast, send, tool
from support.restarts import Lives
from support.tenants import service

pytest.importorskip("pydantic_monty")
pytestmark = pytest.mark.guarantee("code.script")


class Author(Scripted):
    """At the root it submits each script in turn, and keeps what comes back. Its children echo."""

    def __init__(self, *scripts, **delays):
        super().__init__(self._turn)
        self._scripts, self.children, self.heard = scripts, Echo(**delays), []

    async def _turn(self, request):
        if request.messages[1].content != "go":
            return await self.children.complete(request, lambda text: None)
        self.heard, self.request = [each for each in request.messages if each.role == "tool"], request
        left = self._scripts[len(self.heard) :]
        return [tool("workflow", script=left[0])] if left else "Done."


async def play(author, **options):
    async with service(author, **{"scripts": True, "allow": ["workflow"], **options}) as host:
        run = host.run("go")
        events = await events_of(run)
    assert (await run.result).outcome == "completed"
    return await run.result, events


async def test_answers_are_reduced_without_entering_the_models_window():
    script = """
import asyncio
found = await map("worker", [f"file {n}" for n in range(30)] + ["fail"])
log("checking", len(found))
checked = await asyncio.gather(*[delegate("worker", each.text) for each in found if each.text])
failed = [each.detail for each in found if each.outcome == "failed"]
{"checked": len(checked), "last": checked[-1].text[-2:], "failed": failed}
"""
    _, events = await play(author := Author(script))
    answer = json.loads(author.heard[0].content)
    assert (answer["checked"], answer["last"], "on purpose" in answer["failed"][0]) == (30, "29", True)
    assert not any("did file" in each.content for each in author.request.messages)
    assert [each.message for each in of_type(events, "log") if each.level == "info"] == ["checking 31"]


async def test_it_is_offered_only_on_request_and_the_person_sees_the_script():
    shown = []
    await play(author := Author("1 + 1"), scripts=False, allow=[])
    assert "workflow" not in [each.name for each in author.request.tools]
    await play(author := Author("1 + 1"), allow=[], on_permission=lambda asked: shown.append(asked) or "once")
    assert (json.loads(shown[0].arguments), author.heard[0].content) == ({"script": "1 + 1"}, "2")


async def test_its_calls_are_under_its_agents_permissions():
    async def look(at: str) -> str:
        """Look."""
        return f"saw {at}"

    async def pay() -> str:
        """Pay."""
        raise AssertionError("it ran")

    script = "[(await call('look', at='it')).content, (await call('pay')).is_error]"
    author = Author(script, "await call('workflow', script='1')")
    result, _ = await play(author, tools=Tools(look, pay), allow=["workflow", "look"])
    assert json.loads(author.heard[0].content) == ["saw it", True]
    assert author.heard[1].is_error
    assert [each.tool for each in result.denials] == ["pay"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("await delegate('worker', 'a')\ndef (", "line 2"),
        ("x = 1\nawait delegate('wroker', 'a')", "wroker"),
        ("open('pyproject.toml').read()", "PermissionError"),
        ("import os\nos.environ", "not supported"),
        ("import socket", "ModuleNotFoundError"),
        ("while True: pass", "time limit"),
        ("x = []\nwhile True: x.append('a' * 10000 + str(len(x)))", "memory limit"),
        ("while True: await call('absent')", "5 steps were refused"),
        ("while True: log('again')", "limit"),
        ("x = [1]\nfor _ in range(60): x = [x, x]\nx", "too large"),
        ("x = ['a']\nfor _ in range(60): x = [x, x]\nawait map('worker', x)", "too large"),
        ("'a' * 2_000_000", "too large"),
        pytest.param("#" * 100_001, "limit is 100,000", id="long"),
    ],
)
async def test_a_fault_comes_back_and_starts_nothing(script, words, monkeypatch):
    from retinue.workflows.interpreter import LIMITS

    monkeypatch.setitem(LIMITS, "max_suspensions", 100)
    monkeypatch.setattr("retinue.workflows.workflow.MAX_SCRIPT_ERRORS", 5)
    if words == "time limit":
        monkeypatch.setitem(LIMITS, "max_turn_duration_secs", 0.1)
    else:  # on a busy machine, time would run out first
        monkeypatch.setitem(LIMITS, "max_turn_duration_secs", 50)
        monkeypatch.setitem(LIMITS, "max_feed_duration_secs", 50)
    await play(author := Author(script, "2"))
    assert [each.is_error for each in author.heard] == [True, False]
    assert (words in author.heard[0].content, author.children.asked) == (True, []), author.heard[0].content


async def test_a_corrected_script_reuses_the_children_and_one_after_a_success_does_not():
    start = "found = await map('worker', ['a', 'b'])\n"
    await play(author := Author(start + "found[2]", start + "found[1].text", start + "found[0].text"))
    assert "line 2" in author.heard[0].content
    assert [each.content for each in author.heard[1:]] == ["did b", "did a"]
    assert sorted(author.children.asked) == ["a", "a", "b", "b"]


@pytest.mark.guarantee("guard.default")
async def test_scripts_have_a_cap_of_their_own(monkeypatch):
    monkeypatch.setattr("retinue.delegation.quota.DEFAULT_CAPS", {"model": 1, "script": 3})
    result, _ = await play(
        author := Author("[not each.reason for each in await map('worker', list('abcde'))]")
    )
    assert (author.heard[0].content, len(result.denials)) == ("[true,true,true,false,false]", 2)


@on_threads
async def test_its_clock_and_random_numbers_replay(system):
    script = """
import random, time
first = await delegate("worker", f"{random.random()} {time.time()}")
(await delegate("worker", "slow")).text
"""
    author, slow = Author(script, slow=60), asyncio.Event()
    hooks = Hooks(child_started=lambda child: slow.set() if child.agent_id == "worker-2" else None)
    async with Lives(system, author, "leave", scripts=True, allow=["workflow"], hooks=hooks) as lives:
        lives.chat.run("go")
        await slow.wait()
        author.children = Echo()
        assert (await lives.resumed()).outcome == "completed"
    assert (author.heard[0].content, set(author.children.asked)) == ("did slow", {"slow"})


@on_threads
async def test_after_a_restart_each_branch_of_a_script_gets_its_own_results(system):
    script = """
import asyncio
async def branch(prompt):
    await delegate("worker", prompt)
    number = (await call("count")).content
    return (await delegate("worker", f"{prompt} has {number}")).text
found = await asyncio.gather(branch("last"), branch("first"))
await delegate("worker", "slow")
found
"""
    numbers, counted, slow = itertools.count(), asyncio.Event(), asyncio.Event()

    async def count() -> int:
        """Gives a new number each time."""
        counted.set()
        return next(numbers)

    async def order(made):
        if made.name == "agent" and '"last"' in made.arguments:
            await counted.wait()

    author = Author(script, slow=60)
    hooks = Hooks(
        before_tool=order, child_started=lambda child: slow.set() if child.agent_id == "worker-5" else None
    )
    options = {"scripts": True, "allow": ["workflow", "count"], "tools": Tools(count), "hooks": hooks}
    async with Lives(system, author, "leave", **options) as lives:
        lives.chat.run("go")
        await slow.wait()
        author.children = Echo()
        await (await lives.restart(at_once=True)).resume().result
    assert json.loads(author.heard[0].content) == ["did last has 1", "did first has 0"]
    assert set(author.children.asked) == {"slow"}


async def test_a_script_goes_on_after_its_child_has_asked_a_question():
    turns = (
        tool("workflow", script='(await delegate("worker", "a")).text'),
        send("worker-1", "red"),
        "Waiting.",
    )
    await play(cast := Cast(*turns, a=[call("ask_parent", question="Which?"), "It is red."]))
    assert "user" not in cast.results()[0].content
    assert cast.root.seen("user")[-1].content.endswith("It is red.")


@pytest.mark.parametrize(
    "leaving",
    [
        'forgotten = delegate("worker", "left")',
        """
async def fail():
    await delegate("worker", "first")
    raise ValueError("on purpose")
try:
    await asyncio.gather(delegate("worker", "left"), fail())
except ValueError:
    pass""",
    ],
    ids=["never awaited", "in a gather that failed"],
)
async def test_a_step_that_a_script_has_left_behind_holds_up_no_other(leaving):
    has_ended, is_waiting = asyncio.Event(), asyncio.Event()

    async def order(made, result):
        if made.name == "agent" and '"left"' in made.arguments:
            await is_waiting.wait()
            has_ended.set()

    async def outlast() -> str:
        """Returns after the step that was left behind."""
        is_waiting.set()
        await has_ended.wait()
        return "outlasted"

    author = Author(f'import asyncio\n{leaving}\n(await call("outlast")).content')
    await play(author, tools=Tools(outlast), allow=["workflow", "outlast"], hooks=Hooks(after_tool=order))
    assert author.heard[0].content == "outlasted"
