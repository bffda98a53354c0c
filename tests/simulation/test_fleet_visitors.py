"""The fleet's scenarios, with a customer who also uses the rest of `Chat` and `Run`, through any host.

Most of these acts change the right answer, so what is checked is that nobody waits for ever, that an
acknowledged stop or rule holds, and that nothing erased comes back.
"""

import asyncio
import contextlib

import pytest

from retinue.hosting.conversations.stored import StoredConversation
from retinue.protocol import Reply
from retinue.stores.base import ClaimLost, InUse
from retinue.testing.scenarios import served
from retinue.testing.scenarios.customer import Customer
from retinue.testing.scenarios.jobs import Reading
from retinue.testing.scenarios.parts import this_run
from retinue.testing.simulator.loop import report


class Restless(Customer):
    has_changed_the_past = has_forbidden = False

    async def _ask(self):
        await self._visit(self._send_brief)
        acts = (
            self._follow,
            self._cancel_a_run,
            self._steer,
            self._look,
            self._suspend,
            self._resume_all,
            self._run_afresh,
            self._change_the_past,
            self._forbid,
        )
        for act in self._choose.choices(acts, k=self._choose.choice((1, 2, 3))):
            self._start(self._in_a_while(act))
        await super()._ask()

    async def _in_a_while(self, act):
        await self._later(f"{self._id} meets {act.__name__}")
        await act()

    async def _send_brief(self, chat):
        chat.send(self._job.brief, key=self._job.brief)

    def _any_run(self, chat):
        brief = self._job.brief
        return chat.resume() if self._choose.random() < 0.5 else chat.send(brief, key=brief)

    async def _follow(self):
        async def read(chat):
            run = self._any_run(chat)
            last = [event async for event in run.events()][-1]
            if (last.type, last.outcome) != ("run-ended", (await run.result).outcome):
                report("web.stream", f"the events of a run of {self._id} end with {last}")

        await self._visit(read)

    async def _cancel_a_run(self):
        async def cancel(chat):
            run = self._any_run(chat)
            for seconds in self._choose.choice(([], [0] * 3, [0] * 10, [0] * 20, [1])):
                await asyncio.sleep(seconds)
            run.cancel()
            return run

        self.tried.add("cancel")
        await self._visit(cancel)

    async def _steer(self):
        async def steer(chat):
            run = chat.send(self._job.brief, key=self._job.brief)
            await asyncio.sleep(self._choose.choice((0, 0.1, 1)))
            self._due[text := f"steer {len(self._due)}"] = (0, 1)
            run.steer(text)
            return run

        await self._visit(steer)

    async def _look(self):
        await self._visit(lambda chat: self._choose.choice((chat.status, chat.agents, chat.prompts))())

    async def _suspend(self):
        async def resume(chat):
            return chat.resume()

        self.tried.add("cancel")
        await self._visit(lambda chat: chat.suspend(self._choose.choice((0, 0, 0.5, 3))))
        while self._has_work() and "erase" not in self.tried:
            await self._later(f"{self._id} is resumed")
            await self._visit(resume)
            await asyncio.sleep(1)

    async def _resume_all(self):
        async def resume(host):
            return [await run.result for run in await host.resume_all()]

        await self._fleet.request(resume)

    async def _run_afresh(self):
        async def run(chat):
            with contextlib.suppress(RuntimeError):  # one is running here
                return chat.run("Something else.")

        self.tried.add("cancel")
        await self._visit(run)

    async def _change_the_past(self):
        async def change(chat):
            with contextlib.suppress(RuntimeError, ValueError, InUse, ClaimLost):  # each is a clear refusal
                await self._choose.choice((chat.rewind, chat.compact))()

        self.tried.add("cancel")
        self.has_changed_the_past = True
        await self._visit(change)

    async def _forbid(self):
        async def forbid(host):
            async with host.conversation(id=self._id, deny=["shred"], keep_running=True):
                pass

        await self._fleet.request(forbid)
        self.has_forbidden = True

    def _check_at_end(self):
        options = StoredConversation(self._id, None, self._store, self._store).read()[1].history.options
        if self.has_forbidden and options.deny != ("shred",):
            report("durable.options", f"{self._id} has lost a rule that was acknowledged")
        if not self.has_changed_the_past:
            super()._check_at_end()


@pytest.fixture(autouse=True)
def restless(monkeypatch):
    reply = served._Service._reply

    async def reply_with_no_job_too(service, request):
        try:
            Reading(service.plan, request.messages)
        except ValueError:
            assert this_run().parent is None
            return Reply("Noted.")
        return await reply(service, request)

    monkeypatch.setattr(served, "Customer", Restless)
    monkeypatch.setattr(served._Service, "_reply", reply_with_no_job_too)


@pytest.mark.guarantee("fleet.anywhere")
@pytest.mark.sweep
@pytest.mark.timeout(300)
@pytest.mark.parametrize("first", range(0, 500, 50))
def test_no_act_leaves_anyone_waiting(first):
    for seed in range(first, first + 50):
        served.served(seed).run()
