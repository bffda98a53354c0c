"""A host whose model, tools and user all act on a whim, which a seed decides."""

import asyncio
import contextlib
import itertools
import json
import random
import re
from collections import Counter

from retinue import AgentType, Budget, Hooks, Host, Later, Tools, current_run
from retinue.protocol import Reply, Spent, ToolCall
from retinue.stores.base import InUse
from retinue.testing.scenarios.parts import Narrow, pause

from support.restarts import WORKER, Disk

ONE_TOKEN = Spent(input_tokens=0, output_tokens=1)
_MOVES = (
    "pay",
    "guarded",
    "build",
    "fan",
    "start",
    "start",
    "start",
    "ask",
    "tell",
    "wait",
    "stop",
    "answer",
)
_ACTS = (
    "send",
    "send",
    "run",
    "resume",
    "suspend",
    "cancel",
    "stop",
    "rewind",
    "compact",
    "restart",
    "crash",
)
_REFUSED = re.compile("running|in use|cannot take back|waits for")


class Whims:
    """`began` has the numbers of the calls that have run, and `effects` counts those that must run once."""

    def __init__(self, seed):
        self.choose = choose = random.Random(seed)
        self.store, self.life, self.moves_left = Disk(), 0, choose.choice([4, 8, 14, 25])
        self.effects, self.began, self.requests = Counter(), set(), []
        self._numbers = itertools.count(1)
        self._moves = [each for each in _MOVES if choose.random() < 0.7] or ["start"]
        self._room = choose.choice([None, None, 3000])
        self.options = {
            **choose.choice([{}, {}, {"dialect": "task"}, {"dialect": "task", "background": True}]),
            "max_live": choose.choice([1, 2, 20]),
            "worker": choose.random() < 0.3,
            "main_agent": choose.choice([None] * 6 + ["lead"]),
            "budget": choose.choice([None] * 4 + [Budget(max_total_tokens=8), Budget(max_agents=2)]),
            "hooks": choose.choice([None, None, Hooks(before_tool=self.pause, child_ended=self.pause)]),
        }

    async def pause(self, *_):
        await pause(self.choose, "a whim", (0.1, 1, 1, 2, 5))

    def host(self, system):
        life = self.life

        async def pay(number: int) -> str:
            """Pays."""
            if life == self.life:  # what a crashed process does has not happened
                self.effects[number] += 1
                self.began.add(number)
            await self.pause()
            return "Paid."

        async def guarded(number: int) -> str:
            """Pays, if the person agrees."""
            return await pay(number)

        async def build(number: int) -> Later:
            """Builds."""
            await pay(number)
            return Later(timeout=self.choose.choice([None, None, 3]))

        async def fan(number: int) -> str:
            """Starts two agents."""
            if life == self.life:
                self.began.add(number)
            return str(len(await current_run().map("worker", [f"fan {number}", f"fan {number} too"])))

        return Host(
            Narrow(self._reply, self._summarise, self._room or 10**6, is_told=False),
            system=system,
            store=self.store,
            workspace=False,
            agents=[WORKER, AgentType("lead", "Leads.", code=_lead)],
            tools=Tools(pay, guarded, build, fan, safe_to_repeat=["fan"]),
            allow=["pay", "build", "fan"],
            on_permission=lambda _: self.choose.choice(["later", "later", "later", "once", "deny"]),
            **self.options,
        )

    async def _summarise(self):
        await self.pause()
        return Reply(self.choose.choice(["", "So far, so good."]), (), ONE_TOKEN)

    async def _reply(self, request):
        self.requests.append(request.messages)
        await self.pause()
        read = " ".join(each.content for each in request.messages if each.role in ("user", "tool"))
        someone = self.choose.choice(re.findall(r"\b(?:worker|lead)-\d+", read)[-3:] or ["worker-1"])
        count = self.choose.choice([0, 1, 1, 2, 3]) if self.moves_left > 0 else 0
        self.moves_left -= count
        offered = {tool.name for tool in request.tools}
        calls = [each for _ in range(count) for each in self._move(someone) if each.name in offered]
        return Reply("Said." + " word" * self.choose.choice([0, 150]), tuple(calls), ONE_TOKEN)

    def _move(self, someone):
        """Gives a call for each dialect. An agent is offered at most one of them."""
        move, number = self.choose.choice(self._moves), next(self._numbers)
        kind, job = self.choose.choice(["worker", "worker", "lead"]), {"prompt": f"job {number}"}
        where = {"subagent_type": kind, "run_in_background": self.choose.random() < 0.5}
        calls = {
            "start": {"agent": job | where | {"description": "job"}, "task": job | {"agent-type": kind}},
            "ask": {"ask_parent": {"question": f"Why {number}?"}, "ask_user": {"question": f"Why {number}?"}},
            "tell": {"send_message": {"to": someone, "message": f"Message {number}."}},
            "wait": {"task_wait": {"agent-id": someone}},
            "stop": {"task_stop": {"agent-id": someone}},
            "answer": {"task_answer": {"agent-id": someone, "answer": "Blue."}},
        }.get(move, {move: {"number": number}})
        return [ToolCall(str(number), name, json.dumps(arguments)) for name, arguments in calls.items()]


async def _lead(run, prompt):
    choose = random.Random(prompt)
    for _ in range(choose.randint(1, 3)):
        if choose.random() < 0.7:
            await run.map("worker", [f"part {choose.random()}" for _ in range(choose.randint(1, 2))])
        else:
            await run.call(choose.choice(["pay", "guarded", "build"]), number=0)
    return "Led."


class User(contextlib.AsyncExitStack):
    """Does whatever a `Chat` allows, at any moment. `did` has the names of those acts."""

    def __init__(self, whims, system):
        super().__init__()
        self._whims, self._system, self._choose = whims, system, whims.choose
        self.runs, self.sent, self.did = [], [], set()

    async def open(self):
        self.host = await self.enter_async_context(self._whims.host(self._system))
        self.chat = await self.enter_async_context(self.host.conversation(id="c"))

    async def play(self):
        acts = ["send", "reply", *(each for each in _ACTS if self._choose.random() < 0.6)]
        for act in ["send", *self._choose.choices(acts, k=self._choose.choice([2, 5, 10, 16]))]:
            try:
                await getattr(self, act)()
                self.did.add(act)
            except (RuntimeError, ValueError, InUse) as refusal:
                assert _REFUSED.search(str(refusal)), refusal
            await self._whims.pause()

    async def see_through(self):
        """Resumes, approves and settles until nothing is left."""
        for _ in range(60):
            await asyncio.sleep(10)
            if (status := await self.chat.status()).state in ("idle", "new"):
                return
            if status.state != "waiting":
                await self.resume()
            await self.reply()
        raise AssertionError(f"it never ends: {status}")

    async def send(self):
        self.sent.append(text := f"Note {len(self.sent)}.")
        self.runs.append(self.chat.send(text, key=self._choose.choice([None, None, text])))

    async def run(self):
        self.runs.append(self.chat.run(f"Job {len(self.runs)}."))

    async def resume(self):
        self.runs.append(self.chat.resume())

    async def reply(self):
        for wait in (await self.chat.status()).waits:
            if wait.kind == "person":
                await self.chat.answer(wait.key, self._choose.choice(["once", "once", "deny"]))
            elif wait.kind == "result":
                await self.chat.settle(wait.key, "Built.")

    async def suspend(self):
        await self.chat.suspend(self._choose.choice([0, 0, 3]))

    async def cancel(self):
        await self.chat.cancel()

    async def stop(self):
        if agents := await self.chat.agents():
            await self.chat.stop(self._choose.choice(agents).agent_id)

    async def rewind(self):
        await self.chat.rewind(self._choose.choice([1, 1, 2]))

    async def compact(self):
        self.chat.compact()

    async def restart(self):
        await self.aclose()
        await self.open()

    async def crash(self):
        self._whims.store = self._whims.store.after_a_crash()
        self._whims.life += 1
        await self.restart()
