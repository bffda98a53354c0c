import asyncio

import pytest

from retinue import AgentLoop, Budget, CompletionBus, Session, Tools
from retinue.backends import BackendError
from retinue.protocol import Message, Reply, Spent, ToolCall, ToolResult

from support.harness import (
    Model,
    call,
    events_of,
    everywhere,
    forever,
    held,
    ignoring_cancels,
    now,
    of_type,
    on_threads,
    start,
    subagents,
    task,
    virtual_time,
    wait,
)
from support.tool_calls import Recorder, calls_to

guarantee = pytest.mark.guarantee


def contents(messages):
    return [message.content for message in messages]


def assert_well_formed(messages):
    for index, message in enumerate(messages):
        results = messages[index + 1 : index + 1 + len(message.tool_calls)]
        assert [result.tool_call_id for result in results] == [each.id for each in message.tool_calls]
    assert sum(len(m.tool_calls) for m in messages) == sum(m.role == "tool" for m in messages)


@guarantee("loop.run")
@everywhere
async def test_one_run_at_a_time_and_each_goes_on_from_the_last(system):
    model = Model("one", "two")
    loop = AgentLoop([model], instructions="Count.")
    first = loop.run("a")
    with pytest.raises(RuntimeError, match="still running"):
        loop.run("refused")
    await first.result
    assert (await loop.run([Message("user", "b")]).result).text == "two"
    assert contents(model.requests[-1].messages) == ["Count.", "a", "one", "b"]
    assert contents(loop.messages) == ["a", "one", "b", "two"]


@guarantee("loop.run")
@pytest.mark.parametrize(
    ("asked_at", "drains_at", "starts_at"), [(0, 10, 10), (0, 99, 30), (25, 99, 30), (40, 99, 40)]
)
@virtual_time
async def test_the_next_run_waits_for_the_drain_or_the_grace(system, asked_at, drains_at, starts_at):
    finish = asyncio.Event()

    async def write() -> None:
        """Write a file."""
        await ignoring_cancels(finish)

    model = Model(call("write"), "one", lambda _: str(now()))
    loop = AgentLoop([model], provider=Tools(write), tool_timeout=1, budget=Budget(max_seconds=3))
    first = loop.run("a")
    await first.result
    ended = now()
    system.loop.call_later(drains_at, finish.set)
    await asyncio.sleep(asked_at)
    result = await loop.run("b").result
    await first.drained
    assert float(result.text) - ended == pytest.approx(starts_at, abs=0.5)


@guarantee("loop.run")
@everywhere
async def test_a_failure_is_data_and_keeps_the_last_text(system):
    class Flaky(Recorder):
        async def tools_for_llm(self):
            return 1 / 0 if self.batches else []

    looking = Reply("Looking.", (call("look"),))
    for run, reason, cause in (
        (start(None, looking, KeyError("k")), "model-error", "KeyError"),
        (start(None, looking, lambda _: 42), "model-error", "42"),
        (start(Flaky(), looking), "error", "ZeroDivisionError"),
    ):
        result = await run.result
        assert (result.outcome, result.reason, result.text, result.tool_uses) == (
            "failed",
            reason,
            "Looking.",
            1,
        )
        assert cause in result.detail


@guarantee("loop.run")
@on_threads
async def test_cancel_is_idempotent_and_safe_from_any_thread(system):
    asked = asyncio.Event()
    loop = AgentLoop([Model(lambda _: asked.set() or forever())])
    run = loop.run("a")
    await asked.wait()
    await asyncio.gather(*(asyncio.to_thread(run.cancel) for _ in range(8)))
    assert (await run.result).outcome == "cancelled"
    after = loop.run("b")
    run.cancel()
    await after.result
    after.cancel()
    assert (await after.result).outcome == "completed"


@everywhere
async def test_with_no_prompt_a_run_goes_on_or_says_that_it_cannot(system):
    model = Model(BackendError("down"), "up")
    loop = AgentLoop([model])
    assert (await loop.run().result).reason == "no-prompt"
    await loop.run("a").result
    assert [(await loop.run().result).text for _ in range(2)] == ["up", "up"]
    assert len(model.requests) == 2


@everywhere
async def test_a_malformed_prompt_is_refused_and_the_loop_stays_usable(system):
    loop, asking = AgentLoop([Model()]), Message("assistant", "", (ToolCall("c", "look"),))
    for prompt, cause in (
        ([{"role": "user"}], "not a Message"),
        ([asking, Message("user", "a")], "not followed"),
        ([Message("tool", "", tool_call_id="c")], "no open call"),
    ):
        with pytest.raises((ValueError, TypeError), match=cause):
            loop.run(prompt)
    assert (await loop.run([asking, Message("tool", "seen", tool_call_id="c")]).result).text == "done"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("backends", value) for value in ([], Model(), "openai:gpt", ["openai:gpt"])),
        *((name, 0) for name in ("max_rounds", "max_identical_calls", "max_requests", "tool_timeout")),
        *((name, None) for name in ("max_rounds", "drain_grace", "park_idle_timeout")),
        ("max_retries", -1),
        ("concurrent_tools", "task"),
        ("session", "run.jsonl"),
        ("provider", [print]),
    ],
)
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises((ValueError, TypeError), match=option):
        AgentLoop(**{"backends": [Model()], option: value})


@guarantee("loop.order")
@pytest.mark.parametrize(
    ("options", "batches"),
    [
        ({}, "task+task_wait+task_answer get_a get_b agent+agent put task"),
        ({"concurrent_tools": ()}, "task task_wait task_answer get_a get_b agent agent put task"),
        (
            {"concurrent_tools": ["get_*", "agent"]},
            "task task_wait task_answer get_a+get_b+agent+agent put task",
        ),
    ],
)
@everywhere
async def test_calls_run_in_order_and_only_concurrent_neighbours_together(system, options, batches):
    class OneAtATime(Recorder):
        busy = False

        async def execute_tool_calls(self, calls):
            assert not self.busy
            self.busy = True
            await asyncio.sleep(0)
            self.busy = False
            return await super().execute_tool_calls(calls)

    provider = OneAtATime()
    await start(provider, calls_to(*batches.replace("+", " ").split()), **options).result
    assert " ".join(map("+".join, provider.batches)) == batches


@guarantee("loop.well-formed")
@pytest.mark.parametrize("how", ["cancel", "timeout"])
@virtual_time
async def test_a_stopped_round_says_what_ran_what_is_unknown_and_what_never_ran(system, how):
    async def work(seconds: int) -> str:
        """Take some time."""
        return await asyncio.sleep(seconds, "ran")

    session, model = Session(), Model([call("work", seconds=n) for n in (1, 99, 1)])
    loop = AgentLoop([model], provider=Tools(work), session=session, budget=Budget(max_seconds=10))
    run = loop.run("go")
    if how == "cancel":
        system.loop.call_later(5, run.cancel)
    await run.drained
    assert_well_formed(loop.messages)
    ran, unknown, never = contents(loop.messages[2:])
    assert ran == "ran" and "unknown" in unknown and "never ran" in never
    assert session.messages() == list(loop.messages)


@guarantee("loop.well-formed")
@everywhere
async def test_a_cancel_at_any_step_leaves_every_call_with_one_result(system):
    for steps in range(45):
        turns = [[call("look"), task("a"), task("b"), wait("worker-1"), call("look")] for _ in range(2)]
        session, provider = Session(), subagents(system, inner=Recorder("look"))
        loop = AgentLoop([Model(*turns)], provider=provider, session=session)
        run = loop.run("go")
        for _ in range(steps):
            await asyncio.sleep(0)
        run.cancel()
        events = await events_of(run)
        await run.drained
        assert_well_formed(loop.messages)
        assert session.messages() == list(loop.messages)
        assert len(of_type(events, "tool-started")) == len(of_type(events, "tool-ended"))


@guarantee("loop.well-formed")
@everywhere
async def test_a_finished_childs_answer_is_kept_when_its_batch_is_cancelled(system):
    provider, children = held(system)
    loop = AgentLoop([Model([task("a"), task("b")])], provider=provider)
    run = loop.run("go")
    await children.started("a", "b")
    children.release("a")
    await children["a"].run.drained
    run.cancel()
    await run.result
    assert [message.is_error for message in loop.messages[2:]] == [False, True]
    assert loop.messages[2].content == "answer to a"


@guarantee("loop.well-formed")
@pytest.mark.parametrize(
    "gives",
    [OSError(), asyncio.CancelledError(), [], [ToolResult("other", "x")], [ToolResult("c", None)]],
    ids=repr,
)
@everywhere
async def test_a_broken_provider_still_leaves_one_result(system, gives):
    class Broken(Recorder):
        async def execute_tool_calls(self, calls):
            if isinstance(gives, BaseException):
                raise gives
            return gives

    loop = AgentLoop([Model(call("look", id="c"))], provider=Broken())
    assert (await loop.run("go").result).outcome == "completed"
    assert_well_formed(loop.messages)
    assert loop.messages[2].is_error


@guarantee("loop.streams")
@everywhere
async def test_ids_are_unique_across_turns_and_runs(system):
    calls = [ToolCall("", "a"), ToolCall("x", "b", ""), ToolCall("x", "c"), ToolCall("call_r3", "d")]
    loop = AgentLoop([Model(calls, calls, "one", calls)], provider=Recorder())
    for prompt in "ab":
        await loop.run(prompt).result
    stored = [each for message in loop.messages for each in message.tool_calls]
    assert_well_formed(loop.messages)
    assert len({each.id for each in stored} - {""}) == 12
    assert {each.arguments for each in stored} == {"{}"}


@guarantee("loop.streams")
@everywhere
async def test_a_call_cut_off_is_neither_run_nor_stored(system):
    cut = Reply("", (call("whole"), ToolCall("c", "broken", '{"path": "a')), Spent(), truncated=True)
    provider, model = Recorder(), Model(cut)
    await AgentLoop([model], provider=provider).run("go").result
    assert provider.batches == [["whole"]]
    assert [each.name for each in model.seen("assistant")[0].tool_calls] == ["whole"]
    assert "cut off" in model.requests[-1].messages[-1].content


@guarantee("loop.steer")
@everywhere
async def test_steering_enters_before_the_next_request_and_after_the_results(system):
    def steer_twice(request):
        assert run.steer("left") and run.steer("right")
        return call("look")

    model = Model(steer_twice)
    run = AgentLoop([model], provider=Recorder()).run("go")
    await run.result
    assert contents(model.requests[1].messages) == ["go", "", "ran", "left", "right"]


@guarantee("loop.steer")
@pytest.mark.parametrize("with_bus", [False, True])
@everywhere
async def test_a_message_is_either_heard_or_refused_however_late_it_comes(system, with_bus):
    taken = []
    for steps in range(12):
        model = Model(lambda _: asyncio.sleep(0, "one"))
        bus = CompletionBus(system) if with_bus else None
        if bus:
            await bus.drain()
        run = AgentLoop([model], bus=bus).run("go")
        for _ in range(steps):
            await asyncio.sleep(0)
        if steps == 11:
            await run.result
        taken.append(run.steer("also this"))
        await run.result
        assert contents(model.seen("user")).count("also this") == taken[-1]
    assert taken[0] and not taken[-1]


@guarantee("loop.steer")
@pytest.mark.parametrize("when", ["before the first step", "in a request"])
@everywhere
async def test_a_message_for_a_run_that_is_then_cancelled_goes_to_the_next(system, when):
    def steer_and_cancel(*_):
        assert run.steer("also this")
        run.cancel()
        return "" if when == "before the first step" else forever()

    model = Model(*[steer_and_cancel] * (when == "in a request"))
    loop = AgentLoop([model])
    run = loop.run("go")
    if when == "before the first step":
        steer_and_cancel()
    await run.result
    await loop.run("next").result
    assert contents(model.seen("user")).count("also this") == 1


@guarantee("loop.steer")
@virtual_time
async def test_a_message_sent_during_the_last_request_does_not_wait_for_the_bus(system):
    bus = CompletionBus(system)
    await bus.open("build", "job", "A long build")
    model = Model(lambda _: run.steer("also this") and "one")
    run = AgentLoop([model], bus=bus).run("go")
    await asyncio.sleep(1)
    assert contents(model.seen("user")) == ["go", "also this"]
