"""Hosts whose main agent is a function."""

import asyncio
import contextlib

from retinue import AgentType
from retinue.protocol import Reply, Spent
from retinue.testing import Scripted

from support.restarts import Lives
from support.tenants import WORKER, service


class Echo(Scripted):
    """Answers each prompt for 10 tokens, after `delays[prompt]` or else `delay` seconds."""

    def __init__(self, delay=0.0, **delays):
        super().__init__(self._turn)
        self.asked, self.answered, self.peak, self._working = [], [], 0, 0
        self._delay, self._delays = delay, delays

    async def _turn(self, request):
        prompt = request.messages[-1].content
        self.asked.append(prompt)
        self._working += 1
        self.peak = max(self.peak, self._working)
        try:
            await asyncio.sleep(self._delays.get(prompt, self._delay))
        finally:
            self._working -= 1
        if prompt == "fail":
            raise RuntimeError("on purpose")
        self.answered.append(prompt)
        return Reply(f"did {prompt}", (), Spent(input_tokens=10, output_tokens=0))


def led_by(code, *others):
    return {"agents": [WORKER, *others, AgentType("lead", "Leads.", code=code)], "main_agent": "lead"}


async def outcome_of(code, model, system=None, **options):
    async with service(model, system, **led_by(code) | options) as host:
        run = host.run("go")
        await run.drained
    return await run.result


@contextlib.asynccontextmanager
async def lives_of(code, model, system, how="crash", **options):
    async with Lives(system, model, how, **led_by(code) | options) as lives:
        lives.chat.run("go")
        yield lives


def texts(results):
    return ", ".join(each.text if each.outcome == "completed" else each.reason for each in results)
