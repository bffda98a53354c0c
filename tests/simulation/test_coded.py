"""A coded agent runs in the simulator unchanged, while its process keeps dying."""

import asyncio
import random
from collections import Counter

import pytest

from retinue import AgentType, Tools, current_run
from retinue.testing import Scripted, any_moment, simulate
from retinue.workflows.journal import Journal

from support.coded import led_by, texts
from support.harness import call
from support.tenants import service

pytestmark = [pytest.mark.guarantee("code.replay"), pytest.mark.timeout(300)]


def play(seed):
    """Three pipelines of two stages, with a repeated prompt, a question, an approval and an effect."""
    choose, effects, agents = random.Random(seed), Counter(), {}

    async def model(request):
        prompt, last = request.messages[1].content, request.messages[-1]
        await asyncio.sleep(choose.choice((0, 1, 2)))
        await any_moment(f"the model replies to {prompt}")
        agents[current_run().agent_id] = prompt  # an id that a crash has lost is given out again
        if prompt == "b" and last.role != "tool":
            return [call("ask_parent", "ask", question="Which?")]
        return f"did {last.content}"

    async def person(request):
        await any_moment(f"{request.tool} is answered")
        return "B" if request.tool == "ask_user" else "once"

    async def pay(item: str) -> str:
        """Pay."""
        effects[item] += 1
        await any_moment(f"{item} is paid")
        return "paid"

    async def pipeline(run, prompt):
        found = await run.delegate("worker", prompt)
        return (await run.delegate("worker", found.text)).text

    async def lead(run, prompt):
        results, _ = await asyncio.gather(run.map("pipeline", ["a", "b", "a"]), run.call("pay", item="first"))
        await run.call("pay", item="last")
        return texts(results)

    options = led_by(lead, AgentType("pipeline", "Two stages.", code=pipeline))
    options |= {"tools": Tools(pay), "on_permission": person, "max_live": choose.choice((1, 2, 20))}

    async def scenario(system, store):
        host = service(Scripted(model), system, store=store, **options)
        async with host, host.conversation(id="job") as chat:
            is_begun = chat.messages or (await chat.status()).state not in ("new", "idle")
            return await (chat.resume() if is_begun else chat.run("go")).result

    result = simulate(scenario, seed=seed, crashes=choose.choice((1, 2, 3)))
    assert result.text == "did did a, did did B, did did a", result
    assert max(effects.values(), default=0) <= 1
    assert sorted(agents.values()) == ["a", "a", "b", "did B", "did a", "did a"]


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 500), marks=pytest.mark.sweep)])
def test_the_answer_is_the_same_and_nothing_is_done_twice(seeds):
    for seed in seeds:
        play(seed)


def test_a_journal_that_forgets_is_caught(monkeypatch):
    monkeypatch.setattr(Journal, "recall", lambda journal, step: None)
    with pytest.raises(AssertionError):
        for seed in range(100):
            play(seed)
