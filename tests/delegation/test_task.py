import asyncio
import json
from types import SimpleNamespace

import pytest

from retinue import AgentType, Budget, Child, Run, current_run
from retinue.backends import BackendError
from retinue.protocol import Reply, RunResult, Spent, ToolCall

from support.harness import (
    Children,
    begin,
    call,
    echo,
    everywhere,
    forever,
    held,
    idle_run,
    one,
    start,
    subagents,
    task,
    virtual_time,
)

guarantee = pytest.mark.guarantee


@guarantee("task.arguments")
@everywhere
async def test_bad_arguments_are_error_results_that_name_the_cause(system):
    provider, children = held(system)
    cases = [
        (task(agent_type="poet"), "worker, reviewer"),
        (task(agent_type=["worker"]), "agent-type"),
        (call("task", prompt="job"), "agent-type"),
        (call("task", agent_type="worker"), "prompt"),
        *((task(prompt), "prompt") for prompt in ("", " \n\t", None, 7, ["job"])),
        (task(label=7), "label"),
        *((ToolCall("c", "task", text), "JSON object") for text in ("[]", "null", '"job"', '{"prompt": "j')),
        (ToolCall("c", "task", '{"prompt":' + "[" * 100_000), "JSON object"),
    ]
    for bad, cause in cases:
        result = await one(provider, bad)
        assert result.is_error and cause in result.content, bad
    assert not children.specs


@guarantee("task.arguments")
@everywhere
async def test_a_reason_and_an_empty_label_are_tolerated(system):
    provider = subagents(system)
    results = await begin(provider, task("a", reason="why"), task("b", label=None), task("c", label=""))
    assert [result.content for result in results] == ["answer to a", "answer to b", "answer to c"]


@guarantee("task.strict")
@pytest.mark.parametrize(
    ("tool", "allowed"),
    [
        ("task", ["agent-type", "prompt", "label"]),
        ("task_answer", ["agent-id", "answer", "fields", "decline"]),
        ("task_wait", ["agent-id"]),
    ],
)
@everywhere
async def test_unknown_keys_are_refused_first_as_a_call_cut_off(system, tool, allowed):
    junk = json.dumps({"then check\nthe tests": "", "k" * 500: ""})
    result = await one(subagents(system), ToolCall("c", tool, junk))
    assert result.is_error and "\n" not in result.content
    assert "then check the tests" in result.content
    assert "k" * 60 in result.content and "k" * 81 not in result.content
    assert all(words in result.content for words in (*allowed, "cut off", "whole call again"))


@guarantee("task.strict")
@everywhere
async def test_unknown_keys_take_no_slot_id_or_tally_entry(system):
    provider, children = held(system, max_live=1, max_identical_spawns=1)
    children.release("a")
    refused, admitted = await begin(provider, task("a", junk=1), task("a"))
    assert refused.is_error and not admitted.is_error
    assert [spec.agent_id for spec in children.specs] == ["worker-1"]


@guarantee("task.description")
@everywhere
async def test_the_description_says_how_to_brief(system):
    description = (await subagents(system).tools_for_llm())[0].description
    for words in ("sees only", "side by side", "in full", "several turns"):
        assert words in description


@guarantee("task.spawn")
@everywhere
async def test_spawn_gets_the_spec_as_written_and_sees_the_parent(system):
    extras, seen = {"model": object()}, []
    kind = AgentType("reviewer", "Reviews.", extras=extras)

    def spawn(spec):
        seen.append((spec, current_run()))
        return SimpleNamespace(run=echo(spec).run, session_path="")

    provider, run = subagents(system, spawn, types=[kind]), idle_run(system)
    calls = task("  é\r\n", "reviewer", label="First look"), task("b", "reviewer")
    assert not any(result.is_error for result in await begin(provider, *calls, run=run))
    assert [(spec.agent_id, spec.prompt, spec.label, parent) for spec, parent in seen] == [
        ("reviewer-1", "  é\r\n", "First look", run),
        ("reviewer-2", "b", None, run),
    ]
    assert seen[0][0].type is kind and kind.extras is extras


@guarantee("task.spawn")
@virtual_time
async def test_an_async_spawn_may_queue_for_longer_than_any_deadline(system):
    async def spawn(spec):
        await asyncio.sleep(86_400 if spec.prompt == "slow" else 0)
        order.append(spec.prompt)
        return echo(spec)

    order = []
    run = start(subagents(system, spawn), [task("slow"), task("quick")], lambda r: r.messages[-2].content)
    assert (await run.result).text == "answer to slow"
    assert order == ["quick", "slow"]


@guarantee("task.spawn")
@everywhere
async def test_the_child_is_the_run_that_spawn_returns_not_the_first_that_it_makes(system):
    async def spawn(spec):
        brief = await start(None, "a better brief").result
        return Child(start(None, Reply(f"did {brief.text}", spent=Spent(input_tokens=3))))

    run = idle_run(system)
    assert (await one(subagents(system, spawn), task(), run=run)).content == "did a better brief"
    assert run.spent == Spent(input_tokens=3)


def raises(spec):
    raise OSError("no GPU")


async def raises_later(spec):
    raises(spec)


async def returns_nothing(spec):
    return None


@guarantee("task.bad-spawn")
@pytest.mark.parametrize(
    ("bad_spawn", "fault"),
    [
        (raises, "no GPU"),
        (raises_later, "no GPU"),
        (returns_nothing, "NoneType"),
        (lambda spec: Child("a run"), "`run`"),
        (lambda spec: Run.start(forever), "Run"),
        (lambda spec: SimpleNamespace(run=Run.start(forever)), "session_path"),
        (lambda spec: Child(Run.start(forever), 7), "session_path"),
        (lambda spec: Child(current_run()), "another agent"),
    ],
)
@everywhere
async def test_a_bad_spawn_is_named_and_frees_its_slot(system, bad_spawn, fault):
    provider = subagents(system, lambda spec: (bad_spawn if spec.prompt == "bad" else echo)(spec))
    run = idle_run(system)
    bad, good = await begin(provider, task("bad"), task("good"), run=run)
    assert bad.is_error and fault in bad.content
    assert good.content == "answer to good"
    assert not run.result.done()
    run.cancel()
    await run.drained
    assert await provider.owned_count() == 0


@guarantee("task.bad-spawn")
@everywhere
async def test_the_slot_of_a_failed_spawn_is_free_for_the_very_next_call(system):
    provider = subagents(system, raises, max_live=1)
    for prompt in "abc":
        assert "no GPU" in (await one(provider, task(prompt))).content


@guarantee("task.answer")
@everywhere
async def test_each_way_to_end_is_reported_and_leaves_the_siblings_alone(system):
    looking = Reply("Half done.", (call("look"),), Spent(input_tokens=9))

    def cancel_self(request):
        current_run().cancel()
        return forever()

    children = {
        "fine": lambda: start(None, looking, "All done."),
        "fails": lambda: start(None, looking, BackendError("no such model")),
        "cancelled": lambda: start(None, looking, cancel_self),
        "rounds": lambda: start(None, looking, looking, looking, max_rounds=1),
        "budget": lambda: start(None, looking, budget=Budget(max_total_tokens=5)),
    }
    provider = subagents(system, lambda spec: Child(children[spec.prompt]()), max_live=5)
    fine, *others = await begin(provider, *map(task, children))
    assert (fine.content, fine.is_error) == ("All done.", False)
    reasons = ["no such model", "cancelled", "max-rounds", "budget-exhausted"]
    for result, reason in zip(others, reasons, strict=True):
        assert result.is_error and reason in result.content and "Half done." in result.content


@guarantee("task.answer")
@pytest.mark.parametrize("text", ["", " \n"])
@everywhere
async def test_a_child_that_said_nothing_is_reported_as_such(system, text):
    result = await one(subagents(system, lambda spec: Child(start(None, text, text))), task())
    assert "said nothing" in result.content


@guarantee("task.answer")
@pytest.mark.parametrize("ending", [KeyError("k"), {"n": 1}, RunResult("completed", {"n": 1})], ids=repr)
@everywhere
async def test_a_foreign_child_that_ends_badly_gives_an_error_result(system, ending):
    provider, children = held(system)
    children["job"].release(ending)
    assert (await asyncio.wait_for(one(provider, task()), 10)).is_error


@guarantee("task.concurrent")
@everywhere
async def test_calls_start_together_and_return_in_call_order(system):
    children, prompts = Children(), [str(number) for number in range(30)]
    batch = begin(subagents(system, children, max_live=30), *map(task, prompts))
    await children.started(*prompts)
    for prompt in reversed(prompts):
        children.release(prompt)
        await children[prompt].run.result
    assert [result.content for result in await batch] == [f"answer to {prompt}" for prompt in prompts]
