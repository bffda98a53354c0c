"""The parent's hooks, rules and prompts bind the children on its workers, at any depth."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from retinue import AgentLoop, Deny, Hooks, Policy, Subagents, Tools, current_run
from retinue.protocol import Message
from retinue.testing import Scripted

from support import ray_children as child
from support.ray_children import Parent, task

pytestmark = pytest.mark.timeout(180)
guarantee = pytest.mark.guarantee


def below(depth, start, through=child.delegates):
    return below(depth - 1, task(through, calls=[start.arguments])) if depth else start


def write(path):
    return ["write_file", {"path": path, "content": "x"}]


def depth_of_current_run():
    run, depth = current_run(), 0
    while run := run.parent:
        depth += 1
    return depth


@guarantee("hook.once")
async def test_hooks_see_everything_once(system, spawn, tmp_path):
    seen = []

    def noting(name):
        return lambda *_: seen.append((name, depth_of_current_run())) if current_run().agent_id else None

    hooks = Hooks(
        **{name: noting(name) for name in ("before_request", "before_tool", "after_tool")},
        child_started=lambda run: seen.append(("child_started", run.agent_type)),
        child_ended=lambda run, result: seen.append(("child_ended", run.agent_type)),
    )
    async with Parent(system, spawn, hooks=hooks) as parent:
        await parent.calls(below(1, task(child.makes_calls, "rare", root=tmp_path, calls=[write("a")])))
    each_agent = ["before_request", "before_request", "before_tool", "after_tool"]
    expected = [(name, depth) for name in each_agent for depth in (1, 2)]
    expected += [(name, kind) for name in ("child_started", "child_ended") for kind in ("worker", "rare")]
    assert sorted(seen, key=str) == sorted(expected, key=str)


@guarantee("hook.once")
@pytest.mark.parametrize("depth", [0, 2])
async def test_hooks_deny_and_rewrite_calls_and_results(system, spawn, tmp_path, depth):
    def before_tool(call):
        if call.name != "write_file":
            return None
        if "breaks" in call.arguments:
            raise KeyError("the hook's own secret")
        if "denied" in call.arguments:
            return Deny("Not there.")
        return replace(call, arguments=call.arguments.replace("asked", "instead"))

    hooks = Hooks(
        before_tool=before_tool, after_tool=lambda call, _: "[seen]" if call.name == "write_file" else None
    )
    calls = [write("denied"), write("breaks"), write("asked")]
    async with Parent(system, spawn, hooks=hooks) as parent:
        [result] = await parent.calls(below(depth, task(child.makes_calls, root=tmp_path, calls=calls)))
    denied, broken, rewritten = json.loads(result.content)
    assert "Not there." in denied and "KeyError" in broken and "secret" not in broken
    assert (rewritten, [path.name for path in tmp_path.iterdir()]) == ("[seen]", ["instead"])
    assert [denial.tool for denial in (await parent.run.result).denials] == ["write_file"] * 2


async def test_a_hook_rewrites_or_denies_a_request(system, spawn):
    def before_request(request):
        if current_run().agent_type == "rare":
            return Deny("Too dear.")
        return replace(request, messages=(*request.messages, Message("user", "Try again.")))

    async with Parent(system, spawn, hooks=Hooks(before_request=before_request)) as parent:
        rewritten, denied = await parent.calls(task(child.tries_again), task(child.tries_again, "rare"))
    assert rewritten.content == "second try" and denied.is_error and "Too dear." in denied.content


@guarantee("hook.once")
@pytest.mark.parametrize("depth", [0, 1])
async def test_a_hook_sends_a_child_back_and_replaces_its_answer(system, spawn, depth):
    seen = []

    def child_ended(run, result):
        seen.append(result.text)
        return {"first try": Deny("Try again."), "second try": "[removed]"}.get(result.text)

    async with Parent(system, spawn, hooks=Hooks(child_ended=child_ended)) as parent:
        [result] = await parent.calls(below(depth, task(child.tries_again)))
    assert (result.content, seen) == ("[removed]", ["first try", "second try", *["[removed]"] * depth])


async def test_a_hook_that_takes_no_arguments_is_called_for_a_child_as_it_is_locally(system, spawn):
    seen = []
    hooks = Hooks(add_context=lambda: seen.append(current_run().agent_type))
    async with Parent(system, spawn, hooks=hooks) as parent:
        [result] = await parent.calls(task(child.tries_again))
    assert result.content == "first try" and "worker" in seen


async def test_a_hook_sees_a_typed_answer_and_a_failure(system, spawn):
    seen = {}
    hooks = Hooks(child_ended=lambda run, result: seen.update({result.outcome: result.output}))
    async with Parent(system, spawn, hooks=hooks) as parent:
        await parent.calls(task(child.scores, "judge"), task(child.fails))
    assert seen == {"completed": child.Verdict(4), "failed": None}


@guarantee("permit.arguments")
async def test_a_rule_about_paths_around_the_delegating_call_binds_the_child(system, spawn, tmp_path):
    (tmp_path / "open.txt").write_text("word in the open")
    (tmp_path / "closed.txt").write_text("word in secret")
    start = task(child.makes_calls, root=tmp_path, calls=[["grep", {"pattern": "word"}]])

    async def script(request):
        return request.messages[-1].content if request.messages[-1].role == "tool" else [start]

    policy = Policy(Subagents(system, types=child.TYPES, spawn=spawn), deny=["Read(closed.txt)"])
    result = await AgentLoop([Scripted(script)], provider=policy, system=system).run("Go.").result
    assert "open.txt" in result.text and "closed.txt" not in result.text


class Person:
    def __init__(self):
        self.asked, self.answer = [], None

    async def __call__(self, request):
        self.asked.append(request)
        return await self.answer(request)


@pytest.fixture(scope="module")
def guarded(make_pool, system):
    person = Person()
    policy = Policy(Tools(), allow=["Edit(free)"], deny=["Edit(never)"], on_permission=person)
    with make_pool(workers=2, policy=policy) as pool:
        yield pool, policy, person


@pytest.fixture
def person(guarded):
    _, policy, person = guarded
    policy.grants.clear()
    person.asked.clear()
    return person


@guarantee("permit.visible")
@pytest.mark.parametrize(
    ("depth", "through"), [(0, None), (2, child.delegates), (1, child.delegates_through_a_pool)]
)
async def test_rules_and_prompts_bind(system, guarded, person, tmp_path, depth, through):
    async def answer(request):
        assert depth_of_current_run() == depth + 1
        return {"yes": "once", "no": Deny("Not today."), "later": "later"}[
            json.loads(request.arguments)["path"]
        ]

    person.answer = answer
    (tmp_path / "link").symlink_to("never")
    calls = [write(name) for name in ("free", "never", "link", "yes", "no", "later")]
    async with Parent(system, guarded[0].spawn) as parent:
        start = task(child.makes_calls, "rare", root=tmp_path, calls=calls)
        [result] = await parent.calls(below(depth, start, through))
    _, never, link, _, no, later = json.loads(result.content)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["free", "link", "yes"]
    assert "rules forbid" in never and "rules forbid" in link
    assert "Not today." in no and "asking failed" in later
    assert [(each.tool, each.agent_type) for each in person.asked] == [("write_file", "rare")] * 3
    assert len((await parent.run.result).denials) == 4


async def test_always_holds_for_children_on_every_worker(system, guarded, person, tmp_path):
    everyone_asks = asyncio.Event()

    async def answer(request):
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(everyone_asks.wait(), here))
        return "always"

    here, person.answer = asyncio.get_running_loop(), answer
    calls = [["bash", {"command": "touch made"}]]
    roots = [tmp_path / str(number) for number in range(5)]
    for root in roots:
        root.mkdir()
    *first, last = (task(child.makes_calls, root=root, calls=calls) for root in roots)
    async with Parent(system, guarded[0].spawn) as parent:
        pending = parent.calls(*first)
        for _ in first:
            await parent.sees(lambda event: getattr(getattr(event, "inner", None), "state", "") == "waiting")
        everyone_asks.set()
        await pending
        await parent.calls(last)
    assert all((root / "made").exists() for root in roots)
    assert len(person.asked) == 1 and guarded[1].grants == set(person.asked[0].rules)


@guarantee("cancel.cascade")
async def test_a_cancel_withdraws_a_prompt(system, guarded, person, tmp_path):
    async def answer(request):
        child.note(log, "asked")
        try:
            await asyncio.Future()
        finally:
            child.note(log, "withdrawn")

    log, person.answer = tmp_path / "log", answer
    async with Parent(system, guarded[0].spawn) as parent:
        pending = parent.calls(task(child.makes_calls, root=tmp_path, calls=[write("maybe")]))
        await child.noted(log)
        await parent.subagents.cancel_children()
        [result] = await pending
        assert await child.noted(log, 2) == ["asked", "withdrawn"]
    assert result.is_error and not (tmp_path / "maybe").exists()
