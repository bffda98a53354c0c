"""After a restart code runs again from its top, and finds what it had started."""

import asyncio

import pytest

from retinue import Attachment, Later, Tools, current_run

from support.coded import Echo, led_by, lives_of, texts
from support.harness import call, virtual_time
from support.projects import Cast, Pause, agent, tool
from support.restarts import Lives, every_way, later, standstill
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


@every_way
@virtual_time
async def test_a_message_waits_for_the_second_try_at_a_prompt_also_over_a_restart(system, how):
    async def lead(run, prompt):
        return (await run.delegate("worker", prompt)).text

    model = Echo(go=10)
    async with lives_of(lead, model, system, how) as lives:
        await standstill()
        await lives.chat.cancel()
        lives.chat.run()
        await standstill()
        lives.chat.send("next")
        assert (await lives.resumed()).text == "did next"
    assert model.answered == ["go", "next"]


@virtual_time
async def test_a_message_that_comes_during_a_summary_does_not_repeat_the_last_prompt(system):
    prompts = []

    async def lead(run, prompt):
        prompts.append(prompt)
        return "Done."

    async with lives_of(lead, Echo(10), system) as lives:
        await standstill()
        lives.chat.compact()
        await standstill()
        await lives.chat.send("next").result
    assert prompts == ["go", "next"]
