import asyncio
import threading

import pytest

from retinue import AgentLoop, Budget, Child, Policy, Tools, waiting
from retinue.protocol import Reply, Spent, ToolCall

from support.harness import (
    Model,
    answer,
    call,
    everywhere,
    now,
    on_threads,
    start,
    subagents,
    task,
    virtual_time,
    wait,
)
from support.tool_calls import Recorder

pytestmark = pytest.mark.guarantee("loop.limits")


def last_result(request):
    return request.messages[-1].content


@pytest.mark.parametrize(
    ("options", "reason", "detail", "ran"),
    [
        ({"max_rounds": 2}, "max-rounds", "2 rounds", 2),
        ({"max_identical_calls": 3}, "repeated-calls", "look", 3),
        ({}, "repeated-calls", "look", 5),
        ({"identical_call_exempt": ["lo*"]}, "max-rounds", "100 rounds", 100),
        ({"budget": Budget(max_total_tokens=30)}, "budget-exhausted", "max-total-tokens", 2),
        ({"budget": Budget(max_cost=1)}, "budget-exhausted", "max-cost", 3),
        ({"budget": Budget(max_seconds=25)}, "timeout", "25 s", 2),
    ],
)
@virtual_time
async def test_each_limit_ends_the_run_under_its_reason(system, options, reason, detail, ran):
    def turn(request):
        return asyncio.sleep(10, Reply("So far.", (call("look"),), Spent(output_tokens=10, cost=0.25)))

    provider = Recorder()
    loop = AgentLoop([Model(*[turn] * 200)], provider=provider, **options)
    result = await loop.run("go").result
    assert (result.outcome, result.reason, result.text) == ("failed", reason, "So far.")
    assert detail in result.detail
    assert len(provider.batches) == result.tool_uses == ran
    assert loop.messages[-1].role == "tool"


@everywhere
async def test_a_run_that_uses_exactly_its_rounds_may_still_answer(system):
    assert (await start(Recorder(), call("a"), call("b"), max_rounds=2).result).text == "done"


@everywhere
async def test_repeats_count_only_in_a_row_and_never_for_waits_or_answers(system):
    turns = [call("test"), call("edit")] * 3 + [wait("w")] * 3 + [answer("w", "Yes.")] * 3
    turns += [call("read", page=page) for page in range(3)]
    assert (await start(Recorder(), *turns, max_identical_calls=1).result).outcome == "completed"


@everywhere
async def test_a_repeat_is_the_same_arguments_however_they_are_spelled(system):
    spellings = ['{"a": 1, "b": 2}', '{"b":2,"a":1}']
    turns = [ToolCall("", "look", arguments) for arguments in spellings * 2]
    assert (await start(Recorder(), *turns, max_identical_calls=2).result).reason == "repeated-calls"


@everywhere
async def test_three_replies_in_a_row_cut_off_end_the_run(system):
    cut = Reply("And then", truncated=True)
    assert (await start(None, cut, cut, call("look"), cut, cut).result).outcome == "completed"
    result = await start(None, cut, cut, cut).result
    assert (result.reason, result.text) == ("output-cap", "And then")


@virtual_time
async def test_an_async_tool_is_cancelled_at_its_deadline_and_the_run_goes_on(system):
    async def work(seconds: int) -> str:
        """Take some time."""
        await asyncio.sleep(seconds)
        finished.append(seconds)
        return "ran"

    finished, began = [], now()
    model = Model(*[call("work", seconds=n) for n in (899, 901, 899)])
    await AgentLoop([model], provider=Tools(work)).run("go").drained
    assert now() - began == pytest.approx(899 + 900 + 899, abs=0.5)
    assert finished == [899, 899]
    assert ["deadline" in message.content for message in model.seen("tool")] == [False, True, False]


@on_threads
async def test_drained_waits_for_a_sync_tool_past_its_deadline(system):
    working, finish = threading.Event(), threading.Event()

    def block() -> None:
        """Block a thread."""
        working.set()
        finish.wait(30)

    run = start(Tools(block), call("block"), last_result, tool_timeout=0.05)
    assert "deadline" in (await run.result).text
    await asyncio.to_thread(working.wait)
    assert not run.drained.done()
    finish.set()
    await run.drained


@pytest.mark.guarantee("loop.well-formed")
@pytest.mark.parametrize("turns", range(6))
@virtual_time
async def test_a_call_that_returns_at_its_deadline_leaves_no_later_call_open(system, turns):
    async def slow() -> str:
        """Take as long as is allowed."""
        await asyncio.sleep(5)
        for _ in range(turns):
            await asyncio.sleep(0)
        return "ran"

    async def answered(request):
        return " ".join(each.tool_call_id for each in request.messages if each.role == "tool")

    run = start(Tools(slow), [ToolCall("a", "slow"), ToolCall("b", "slow")], answered, tool_timeout=5)
    assert (await run.result).text == "a b"


@virtual_time
async def test_delegation_has_no_deadline(system):
    async def slow() -> str:
        """Take an hour."""
        return await asyncio.sleep(3600, "ran")

    def spawn(spec):
        return Child(start(Tools(slow), call("slow"), last_result, tool_timeout=None))

    provider = Policy(subagents(system, spawn), default="allow")
    assert (await start(provider, task(), last_result, tool_timeout=1).result).text == "ran"


@pytest.mark.parametrize(("works_for", "expected"), [(3, "ran"), (6, "deadline")])
@virtual_time
async def test_waiting_for_a_person_is_not_counted(system, works_for, expected):
    async def person(request):
        return await asyncio.sleep(3600, True)

    async def deploy() -> str:
        """Deploy."""
        await asyncio.sleep(works_for)
        with waiting():
            await asyncio.sleep(3600)
        return await asyncio.sleep(works_for, "ran")

    provider = Policy(Tools(deploy), on_permission=person)
    run = start(provider, call("deploy"), last_result, tool_timeout=10, budget=Budget(max_seconds=15))
    assert expected in (await run.result).text


@on_threads
async def test_a_sync_tool_can_wait_for_a_person(system):
    def ask() -> str:
        """Ask the user."""
        with waiting():
            return "yes"

    system.loop.set_debug(True)  # it refuses calls from the wrong thread
    assert (await start(Tools(ask), call("ask"), last_result).result).text == "yes"


@virtual_time
async def test_max_requests_caps_the_requests_in_flight_in_the_tree(system):
    provider = subagents(system, lambda spec: Child(start(None, lambda _: asyncio.sleep(10, "ok"))))
    result = await start(provider, [*map(task, "abcd")], max_requests=2).result
    assert result.seconds == pytest.approx(20, abs=0.5)
