"""Whenever tools give up, parents dawdle and processes crash, an answer reaches only its own question."""

import asyncio
import contextlib
import random
import re

import pytest

from retinue import AgentType, Host, Tools, current_run
from retinue.testing import Scripted, simulate

from support.harness import answer, call, task, wait
from support.restarts import WORKER, Disk

QUESTION = re.compile(r"Q\d+\.\d+")
# In these, a call gives up while its question is on its way to the parent's model.
WITHDRAWN_ON_THE_WAY = (79, 991, 1126, 1617)
MORE = [pytest.param(seed, marks=pytest.mark.sweep) for seed in range(100, 300)]


class Story:
    """A child asks in each of three calls. Its parent answers the last question that it has read."""

    def __init__(self, seed):
        self.random, self.heard, self.asked = random.Random(seed), [], 0
        self.by_code = self.random.random() < 0.3
        self.child = self.random.choice(["worker", "relay"] + ["asker"] * 2 * self.by_code)
        self.options = {
            "dialect": "task",
            "background": self.random.random() < 0.5,
            "workspace": False,
            "tools": Tools(self.poll, safe_to_repeat=["poll"] * (self.random.random() < 0.5)),
            "allow": ["poll"],
            "agents": [
                WORKER,
                AgentType("relay", "Passes on.", code=self.relay),
                AgentType("asker", "Asks.", code=self.asker),
            ],
        }

    def moment(self):
        return self.random.choice([0, 0, 0.1, 1, 1, 2, 5])

    async def poll(self, number: int) -> str:
        """Asks."""
        self.asked += self.random.random() < 0.5  # so that a repeated call may ask something else
        question = f"Q{number}.{self.asked}"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.moment()):
                self.heard.append((question, await current_run().ask_parent(question)))
        return "Polled."

    async def relay(self, run, prompt):
        return (await run.delegate("asker" if self.by_code else "worker", "job")).text

    async def asker(self, run, prompt):
        for number in range(3):
            await run.call("poll", number=number)
        return "All asked."

    async def turn(self, request):
        await asyncio.sleep(self.moment())
        made = [each for message in request.messages for each in message.tool_calls]
        if request.messages[1].content != "go":
            return [call("poll", number=len(made))] if len(made) < 3 else "All asked."
        read = "\n".join(each.content for each in request.messages if each.role != "assistant")
        if not made:
            return [task("job", self.child)]
        if "All asked." in read:
            return "Done."
        last = QUESTION.findall(read)[-1:]
        if last and (last[0] not in made[-1].arguments):
            return [answer(f"{self.child}-1", last[0])]
        return [wait(f"{self.child}-1")]

    async def live(self, system, store, begin):
        host = Host(Scripted(self.turn), store=store, system=system, **self.options)
        async with host, host.conversation(id="c") as chat:
            result = await begin(chat).result
        assert (result.outcome, result.text) == ("completed", "Done.")
        for question, outcome in self.heard:
            assert outcome.content == {"answer": question}

    async def __call__(self, system):
        await self.live(system, store := Disk(), lambda chat: chat.run("go"))
        for _ in range(2):
            store = store.after_writes(self.random.randrange(1, len(store.batches) + 1))
            await self.live(system, store, lambda chat: chat.resume())


@pytest.mark.guarantee("question.swept")
@pytest.mark.parametrize("seed", [*WITHDRAWN_ON_THE_WAY, *range(20), *MORE])
def test_an_answer_reaches_only_its_own_question(seed):
    simulate(Story(seed), seed=seed)
