"""After a restart code runs again from its top, and finds what it had started."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

from retinue import Attachment, Later, Tools, current_run

from support.coded import Echo, led_by, lives_of, outcome_of, texts
from support.harness import call, events_of, of_type, virtual_time
from support.projects import Cast, Pause, agent, tool
from support.restarts import Disk, Lives, every_way, later
from support.tenants import service

pytestmark = pytest.mark.guarantee("code.replay")


@every_way
@virtual_time
async def test_nothing_finished_is_paid_for_twice(system, how):
    effects = []

    async def note() -> int:
        """Has an effect."""
        effects.append(1)
        return len(effects)

    async def lead(run, prompt):
        notes = [(await run.call("note")).content for _ in range(2)]
        return f"{notes} {texts(await run.map('worker', ['a', 'fail', 'a', 'slow', 'b'], limit=1))}"

    model = Echo(slow=10)
    async with lives_of(lead, model, system, how, tools=Tools(note), allow=["note"]) as lives:
        result = await lives.resumed()
        spent = await lives.host.usage()
    assert result.text == "['1', '2'] did a, model-error, did a, did slow, did b"
    assert model.asked == ["a", "fail", "a", "slow", "slow", "b"]
    assert (len(effects), spent.total_tokens) == (2, 40)


@virtual_time
async def test_edited_code_pays_only_for_what_is_new(system):
    async def before(run, prompt):
        await run.map("worker", ["a", "b", "dropped", "slow"])

    async def after(run, prompt):
        return texts(await run.map("worker", ["new", "slow", "b", "a", "a"]))

    model = Echo(slow=10, dropped=10)
    async with lives_of(before, model, system) as lives:
        chat = await lives.restart(**led_by(after))
        assert (await chat.resume().result).text == "did new, did slow, did b, did a, did a"
        assert (await chat.status()).state == "idle"
    assert sorted(model.asked[4:]) == ["a", "new", "slow"]


@virtual_time
async def test_a_key_finds_its_child_and_refuses_other_content(system):
    async def before(run, prompt):
        await run.delegate("worker", "a", key="one")
        await asyncio.gather(run.delegate("worker", "slow", key="two"), run.delegate("worker", "b", key="3"))

    async def after(run, prompt):
        for key in ("one", "two"):
            with pytest.raises(ValueError, match=key):
                await run.delegate("worker", "other", key=key)
        return (await run.delegate("worker", "b", key="3")).text

    model = Echo(slow=10)
    async with lives_of(before, model, system) as lives:
        assert (await (await lives.restart(**led_by(after))).resume().result).text == "did b"
    assert sorted(model.asked) == ["a", "b", "slow"]


@virtual_time
async def test_a_run_after_a_failure_keeps_its_children_and_one_after_success_starts_afresh(system):
    async def lead(run, prompt):
        results = await run.map("worker", ["a", "fail"], limit=1)
        return results[2] if prompt == "with a bug" else texts(results)

    async with service(model := Echo(), system, **led_by(lead)) as host, host.conversation() as chat:
        assert (await chat.run("with a bug").result).outcome == "failed"
        assert (await chat.run("mended").result).text == "did a, model-error"
        assert model.asked == ["a", "fail", "fail"]
        await chat.run("tomorrow").result
    assert model.asked[3:] == ["a", "fail"]


@every_way
@virtual_time
async def test_an_effect_that_was_in_flight_is_not_repeated(system, how):
    began = []

    async def pay() -> str:
        """Pay."""
        began.append(1)
        await asyncio.sleep(10)

    async def lead(run, prompt):
        return (await run.call("pay")).content

    async with lives_of(lead, Echo(), system, how, tools=Tools(pay), allow=["pay"]) as lives:
        assert "unknown" in (await lives.resumed()).text
    assert began == [1]


@pytest.mark.parametrize("safe", [True, False])
@every_way
@virtual_time
async def test_a_tool_that_delegates_resumes_if_it_is_safe_to_repeat(system, how, safe):
    async def survey() -> str:
        """Survey."""
        return texts(await current_run().map("worker", ["a", "b"]))

    cast = Cast(tool("survey"), a=["A"], b=[Pause(), "B"])
    tools = Tools(survey, safe_to_repeat=["survey"] if safe else [])
    async with Lives(system, cast, how, tools=tools, allow=["survey"]) as lives:
        lives.chat.run("go")
        assert (await lives.resumed()).outcome == "completed"
        assert (await lives.chat.status()).state == "idle"
    [heard] = cast.results()
    assert heard.content == "A, B" if safe else "unknown" in heard.content
    assert (len(cast["a"].requests), len(cast["b"].requests)) == (1, 1 + safe)


@pytest.mark.parametrize("who", ["code", "child", "coded child"])
@virtual_time
async def test_code_that_only_waits_sleeps_until_the_answer_comes(system, who):
    starts, paid = [], []

    async def pay() -> str:
        """Pay."""
        paid.append(1)
        return "paid"

    async def lead(run, prompt):
        starts.append(1)
        first = await run.delegate("worker", "a")
        last = (await run.delegate("worker", "b")).text if who == "child" else (await run.call("pay")).content
        return f"{first.text} {last}"

    cast = Cast(agent("job", "lead"), a=["A"], b=[call("pay"), "paid"])
    options = led_by(lead) | ({"main_agent": None} if who == "coded child" else {})
    async with service(cast, system, tools=Tools(pay), on_permission=later, worker=True, **options) as host:
        async with host.conversation(id="c", keep_running=True) as chat:
            chat.send("go")
        await asyncio.sleep(3600)
        async with host.conversation(id="c", keep_running=True) as chat:
            assert ((await chat.status()).state, starts) == ("waiting", [1])
            [prompt] = await chat.prompts()
            await chat.answer(prompt.id, "once")
        await asyncio.sleep(60)
        async with host.conversation(id="c") as chat:
            assert any(each.content.startswith("A paid") for each in chat.messages)
    assert (len(starts), paid, len(cast["a"].requests)) == (2, [1], 1)


@virtual_time
async def test_a_late_result_and_its_attachment_reach_a_child_after_a_restart(system):
    keys, shot = [], Attachment(b"\x89PNG\r\n\x1a\n picture", name="shot.png")

    async def capture() -> Later:
        """Take a picture."""
        keys.append(current_run().call_key)
        return Later()

    async def lead(run, prompt):
        taken = await run.call("capture")
        return (await run.delegate("worker", "a", attachments=taken.attachments)).text

    cast = Cast(a=[Pause(), "Seen."])
    async with lives_of(lead, cast, system, tools=Tools(capture), allow=["capture"]) as lives:
        chat = await lives.restart()
        assert await chat.settle(keys[0], shot)
        chat.resume()
        assert (await lives.resumed()).text == "Seen."
    assert (len(keys), cast["a"].requests[-1].messages[-1].attachments) == (1, (shot,))
    assert len(cast["a"].requests) == 2


@virtual_time
async def test_occurrences_and_results_that_have_left_the_journals_cache_are_found(system):
    prompts = [f"{number % 7} {'long ' * 2000}" for number in range(100)]  # a megabyte of answers

    async def lead(run, prompt):
        results = await run.map("worker", [*prompts, "slow"])
        return str([each.text for each in results[:-1]] == [f"did {each}" for each in prompts])

    model = Echo(slow=10)
    async with lives_of(lead, model, system) as lives:
        assert (await lives.resumed()).text == "True"
    assert model.asked == [*prompts, "slow", "slow"]


async def times_out(run):
    with suppress(TimeoutError):
        return (await asyncio.wait_for(run.delegate("worker", "slow"), 5)).text


async def tries_again(run, key=None):
    for seconds in (5, 5, 50):
        with suppress(TimeoutError):
            return (await asyncio.wait_for(run.delegate("worker", "slow", key=key), seconds)).text


async def gives_up_on_a_key(run):
    for _ in range(2):
        with suppress(TimeoutError):
            return (await asyncio.wait_for(run.delegate("worker", "slow", key="one"), 5)).text


async def races(run):
    tasks = [asyncio.create_task(run.delegate("worker", prompt)) for prompt in ("slow", "quick")]
    (first,), (last,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.sleep(1)
    last.cancel()
    return first.result().text


async def times_out_a_block(run):
    with suppress(TimeoutError):
        async with asyncio.timeout(12):
            return texts(await run.map("worker", ["slow", "slow"], limit=1))


async def times_out_a_tool(run):
    with suppress(TimeoutError):
        return (await asyncio.wait_for(run.call("hang"), 5)).content


@pytest.mark.parametrize(
    "steps",
    [
        *(times_out, tries_again, partial(tries_again, key="one"), gives_up_on_a_key, races),
        *(times_out_a_block, times_out_a_tool),
    ],
)
@pytest.mark.parametrize("where", ["agent", "tool"])
@virtual_time
async def test_what_code_had_cancelled_stays_cancelled_after_a_sleep(system, steps, where):
    seen, model = [], Echo(slow=10)

    async def hang() -> str:
        """Has an effect."""
        model.asked.append("hang")
        await asyncio.sleep(100)

    async def nap() -> Later:
        """Lets the conversation sleep."""
        return Later(timeout=1000, default="")

    async def job() -> str:
        """Works, and then waits."""
        seen.append((await steps(current_run()), list(model.asked)))
        return (await current_run().call("nap")).content

    async def lead(run, prompt):
        return await (job() if where == "agent" else run.call("job"))

    options = {"tools": Tools(hang, nap, job, safe_to_repeat=["job"]), "allow": ["hang", "nap", "job"]}
    assert (await outcome_of(lead, model, system, store=Disk(), **options)).outcome == "completed"
    before, after = seen
    assert after == before


@virtual_time
async def test_a_cancelled_child_starts_anew_if_edited_code_lets_it(system):
    async def before(run, prompt):
        await asyncio.wait([task := asyncio.create_task(run.delegate("worker", "slow"))], timeout=0.5)
        task.cancel()
        await run.delegate("worker", "slower")

    async def after(run, prompt):
        return (await run.delegate("worker", "slow")).text

    async with lives_of(before, Echo(slow=10, slower=20), system) as lives:
        events = await events_of(run := (await lives.restart(**led_by(after))).resume())
    assert (await run.result).text == "did slow"
    assert any("cancel" in each.message for each in of_type(events, "log"))
