"""One conversation that is interrupted and opened again, in virtual time."""

import asyncio
import contextlib

import pytest

from retinue import AgentType, Host
from retinue.protocol import Reply, Spent, ToolCall
from retinue.stores import Batch, Glance, StoreUnreachable

from support.harness import task
from support.memory import MemoryStore
from support.projects import agent

WORKER = AgentType("worker", "Does a job.")
DIALECTS = {
    "agent": {"dialect": "agent"},
    "task": {"dialect": "task"},
    "task-background": {"dialect": "task", "background": True},
}
every_way = pytest.mark.parametrize("how", ["crash", "leave", "suspend"])
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def delegate(dialect, prompt, agent_type="worker"):
    return agent(prompt, agent_type) if dialect == "agent" else task(prompt, agent_type)


def paid(turn, tokens=100):
    text, calls = ("", (turn,)) if isinstance(turn, ToolCall) else (turn, ())
    return Reply(text, calls, Spent(input_tokens=tokens, output_tokens=0))


async def later(request):
    return "later"


async def standstill():
    """In virtual time a sleep ends once nothing else can happen."""
    await asyncio.sleep(1)


class Disk(MemoryStore):
    """It is unreachable while it is `away`. `missed_logs` are those whose next read finds it so."""

    def __init__(self):
        super().__init__()
        self.away, self.missed_logs, self.batches, self.claims = False, set(), [], []

    def _check(self, log=None):
        if self.away or log in self.missed_logs:
            self.missed_logs.discard(log)
            raise StoreUnreachable("the store is away")

    def claim(self, conversation, on_lost, owner=None, **how):
        self._check()
        self.claims.append((super().claim(conversation, on_lost, owner, **how), on_lost))
        return self.claims[-1][0]

    def append(self, batches):
        self._check()
        failures = super().append(batches)
        self.batches += [batch for batch, failure in zip(batches, failures, strict=True) if not failure]
        return failures

    def glance(self, conversation):
        return Glance(self.mail(conversation))  # so that each log is asked for, and can fail

    def read_back(self, conversation, log):
        self._check(log)
        return super().read_back(conversation, log)

    def blob(self, conversation, key):
        self._check()
        return super().blob(conversation, key)

    def expire(self, *, tell):
        claim, on_lost = self.claims[-1]
        claim.release()
        if tell:
            on_lost()

    def after_a_crash(self, last_line=None):
        """A copy, which ends with the first line that holds `last_line`."""
        if last_line is None:
            copy = Disk()
            copy.batches = list(self.batches)
            return self.copy_to(copy)
        return self.after_writes(len(self.batches), last_line)

    def after_writes(self, count, last_line=None):
        copy = Disk()
        for batch in self.batches[:count]:
            ends = [n for n, line in enumerate(batch.lines, 1) if last_line and last_line in line.data]
            claim = copy.claim(batch.claim.conversation, None)
            lines = batch.lines[: min(ends, default=None)]
            copy.append([Batch(claim, lines, batch.blobs, batch.standing)])
            claim.release()
            if ends:
                break
        return copy


class Lives:
    """`how` is "crash", "leave" (the host), or "suspend", after which the same `chat` goes on."""

    def __init__(self, system, model, how="crash", dialect="agent", **options):
        self._how, self._model, self.store = how, model, Disk()
        self.options = {"system": system, "workspace": False, "agents": [WORKER]} | DIALECTS[dialect]
        self.options |= options
        self._open = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self.host = await self._open.enter_async_context(Host(self._model, store=self.store, **self.options))
        self.chat = await self._open.enter_async_context(self.host.conversation(id="c"))
        return self

    async def __aexit__(self, *_):
        await self._open.aclose()

    async def restart(self, at_once=False, **changes):
        """Once everything waits. Gives the chat of the next life."""
        await asyncio.sleep(0 if at_once else 1)
        if self._how == "suspend":
            await self.chat.suspend()
            await standstill()
            return self.chat
        self.store = self.store.after_a_crash() if self._how == "crash" else self.store
        await self.__aexit__()
        self.options |= changes
        return (await self.__aenter__()).chat

    async def resumed(self):
        return await (await self.restart()).resume().result

    def heard(self):
        return "\n".join(message.content for message in self.chat.messages if message.role != "assistant")
