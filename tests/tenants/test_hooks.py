"""Hooks see everything once, by whichever road it comes."""

import asyncio
from collections import Counter

import pytest
from msgspec.structs import replace

from retinue import AgentLoop, Child, CompletionBus, Deny, Hooks, Run, Tools, current_run
from retinue.protocol import Message, Reply

from support.harness import Model, everywhere, forever, subagents, task, virtual_time, wait
from support.memory import MemoryStore
from support.projects import Cast, Pause, send, stop, tool
from support.tenants import after_a_crash, later, open_prompt, service, worker

pytestmark = pytest.mark.guarantee("hook.once")
SECRET = "card 4111"


async def lookup(key: str) -> str:
    """Look something up."""
    return f"{key}: {SECRET}"


def hosted(model, system, hooks, **options):
    return service(model, system, hooks=hooks, **{"tools": Tools(lookup), "allow": ["lookup"], **options})


def tally():
    seen = Counter()

    def count(hook):
        async def note(subject, *_):
            seen[
                hook,
                current_run().agent_id
                if hook == "request"
                else getattr(subject, "name", None) or subject.agent_id,
            ] += 1

        return note

    hooks = Hooks(
        before_request=count("request"),
        before_tool=count("before"),
        after_tool=count("after"),
        child_started=count("started"),
        child_ended=count("ended"),
    )
    return seen, hooks


def redacting():
    ended = []

    async def redact(child, result):
        ended.append(child.agent_id)
        return result.text.replace(SECRET, "[removed]")

    return ended, Hooks(child_ended=redact)


def on_record(store, log=""):
    return b"\n".join(store.read("ada", log)).decode()


@everywhere
async def test_each_hook_sees_each_thing_once_at_every_depth(system):
    seen, hooks = tally()
    cast = Cast(worker("middle"), middle=[worker("deep")], deep=[tool("Lookup", key="a")])
    async with hosted(cast, system, hooks) as host:
        await host.run("go").drained
    assert seen == {
        **{("request", agent): 2 for agent in (None, "worker-1", "worker-2")},
        **{(hook, "agent"): 2 for hook in ("before", "after")},
        **{(hook, "lookup"): 1 for hook in ("before", "after")},
        **{(hook, agent): 1 for hook in ("started", "ended") for agent in ("worker-1", "worker-2")},
    }


@everywhere
async def test_a_hook_sees_the_request_for_a_summary(system):
    (seen, hooks), model = tally(), Model("A long reply. " * 200, "Another. " * 200, "A summary.")
    async with hosted(model, system, hooks) as host:
        chat = host.conversation(id="ada")
        for prompt in ("go", "Go on."):
            await chat.run(prompt).result
        await chat.compact()
    assert seen["request", None] == len(model.requests) == 3


def remark_then(turn):
    return [Reply(SECRET, (tool("lookup", key="a"),)), turn]


def roads():
    """The root's turns, and the child's."""
    pause, background = Pause(), worker("job", run_in_background=True)
    return {
        "foreground": ([worker("job")], [SECRET]),
        "background": ([background], [SECRET]),
        "collected": ([background, wait("worker-1"), wait("worker-1")], [SECRET]),
        "stopped": ([background, pause.after(stop("worker-1"))], remark_then(pause)),
        "failed": ([worker("job")], remark_then(RuntimeError("broken"))),
    }


@pytest.mark.parametrize("road", roads())
@everywhere
async def test_what_a_hook_removes_from_an_answer_reaches_no_parent(system, road):
    (ended, hooks), (root, job), store = redacting(), roads()[road], MemoryStore()
    cast = Cast(*root, job=job)
    async with hosted(cast, system, hooks, store=store) as host:
        await host.conversation(id="ada").run("go").drained
    assert ended == ["worker-1"]
    assert "[removed]" in repr(cast.root.requests[-1])
    assert SECRET not in repr(cast.root.requests) + on_record(store)


@everywhere
async def test_a_continued_agents_answer_is_hooked_too(system):
    ended, hooks = redacting()
    cast = Cast(worker("job"), send("worker-1"), job=["Nothing.", SECRET])
    async with hosted(cast, system, hooks) as host:
        await host.run("go").drained
    assert ended == ["worker-1", "worker-1"]
    assert cast.notifications()[0]["result"] == "[removed]"


@pytest.mark.parametrize("background", [False, True])
@everywhere
async def test_a_cancel_takes_no_answer_past_the_hook(system, background):
    (ended, hooks), pause, store = redacting(), Pause(), MemoryStore()
    cast = Cast(worker("job", run_in_background=background), job=remark_then(pause))
    async with hosted(cast, system, hooks, store=store) as host:
        chat = host.conversation(id="ada")
        run = chat.run("go")
        await pause.reached.wait()
        run.cancel()
        await chat.run("What happened?").drained
    assert ended == ["worker-1"]
    assert SECRET not in repr(cast.root.requests) + on_record(store)


@pytest.mark.parametrize("goes_on_by", ["resume", "run"])
@pytest.mark.parametrize("background", [False, True])
@virtual_time
async def test_an_answer_that_a_crash_kept_from_the_hook_is_hooked_afterwards(system, goes_on_by, background):
    store, first = MemoryStore(), Cast(worker("job", run_in_background=background), job=[SECRET])
    async with hosted(first, system, Hooks(child_ended=forever), store=store) as host:
        host.conversation(id="ada").run("go")
        await asyncio.sleep(1)
        store = after_a_crash(store)
    (ended, hooks), cast = redacting(), Cast()
    async with hosted(cast, system, hooks, store=store) as host:
        chat = host.conversation(id="ada")
        await (chat.resume() if goes_on_by == "resume" else chat.run("Well?")).drained
    assert (ended, cast["job"].requests) == (["worker-1"], [])
    assert "[removed]" in repr(cast.root.requests[-1])
    assert SECRET not in repr(cast.root.requests) + on_record(store)


@pytest.mark.parametrize("restart", ["suspend", "crash"])
@virtual_time
async def test_a_restart_shows_hooks_nothing_again_but_the_call_that_was_approved_since(system, restart):
    (seen, hooks), store = tally(), MemoryStore()
    options = {"allow": [], "on_permission": later}
    rewrite = Hooks(
        before_tool=lambda call: replace(call, arguments='{"key": "b"}') if call.name == "lookup" else None
    )
    first = Cast(worker("job"), job=[tool("lookup", key="a")])
    async with hosted(first, system, [hooks, rewrite], store=store, **options) as host:
        chat = host.conversation(id="ada")
        chat.run("go")
        prompt = await open_prompt(chat)
        store = after_a_crash(store) if restart == "crash" else store
    cast = Cast()
    async with hosted(cast, system, hooks, store=store, **options) as host:
        [run] = await host.resume_all()
        assert await host.conversation(id="ada").answer(prompt.id, "once")
        await run.drained
    assert cast.results("job")[0].content.startswith("b: ")
    assert {key: count for key, count in seen.items() if count != 1} == {
        ("request", None): 2,
        ("request", "worker-1"): 2,
        ("before", "lookup"): 2,
    }
    assert len(seen) == 8


@everywhere
async def test_a_hook_rewrites_a_request_denies_a_call_and_replaces_a_result(system):
    hooks = Hooks(
        before_request=lambda request: replace(
            request, messages=(*request.messages, Message("user", "Be brief."))
        ),
        before_tool=lambda call: Deny("Not that one.") if "private" in call.arguments else None,
        after_tool=lambda call, result: result.content.replace(SECRET, "[removed]"),
    )
    model, store = Model([tool("lookup", key="private"), tool("lookup", key="a")]), MemoryStore()
    async with hosted(model, system, hooks, store=store) as host:
        result = await host.conversation(id="ada").run("go").result
    denied, replaced = model.seen("tool")
    assert (denied.is_error, "Not that one." in denied.content, replaced.content) == (
        True,
        True,
        "a: [removed]",
    )
    assert [denial.reason for denial in result.denials] == ["Not that one."]
    assert [message.content for message in model.seen("user")] == ["go", "Be brief."]
    assert SECRET not in "".join(on_record(store, log) for log in store.logs("ada"))


@pytest.mark.parametrize("objections", [1, 100])
@everywhere
async def test_a_child_is_sent_back_to_work_a_bounded_number_of_times(system, objections):
    rulings = iter([Deny("Run the tests.")] * objections + [None])
    cast = Cast(worker("job"), job=[f"try {number}" for number in range(9)])
    async with hosted(cast, system, Hooks(child_ended=lambda *_: next(rulings))) as host:
        await host.run("go").drained
    [result] = cast.results()
    assert "Run the tests." in cast["job"].seen("user")[-1].content
    if objections == 1:
        assert result.content.startswith("try 1")
    else:
        assert (result.is_error, len(cast["job"].requests), "try" in result.content) == (True, 4, False)


async def raising(*_):
    raise ValueError(SECRET)


@pytest.mark.parametrize("fault", [raising, forever, lambda *_: 42], ids=["raises", "hangs", "nonsense"])
@pytest.mark.parametrize("hook", ["before_request", "before_tool", "after_tool", "child_ended"])
@virtual_time
async def test_a_hook_that_fails_denies(system, hook, fault):
    cast = Cast(tool("lookup", key="a") if hook.endswith("tool") else worker("job"), job=[SECRET])
    async with hosted(cast, system, Hooks(**{hook: fault})) as host:
        result = await host.run("go").result
    if hook == "before_request":
        assert (result.reason, cast.root.requests) == ("denied", [])
    else:
        assert cast.results()[0].is_error
    assert SECRET not in repr([cast.root.requests, result])


@pytest.mark.parametrize("background", [False, True])
@everywhere
async def test_a_loops_hooks_reach_children_that_the_application_builds(system, background):
    async def work():
        return SECRET

    (ended, hooks), model = redacting(), Model(task())
    provider = subagents(system, lambda spec: Child(Run.start(work)), background=background)
    await AgentLoop([model], provider=provider, bus=CompletionBus(system), hooks=hooks).run("go").drained
    assert ended == ["worker-1"]
    assert "[removed]" in repr(model.requests[-1])
    assert SECRET not in repr(model.requests)
