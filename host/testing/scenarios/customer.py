"""Everyone who has dealings with one conversation of a fleet: its user, its approvers and its webhooks."""

import asyncio
import contextlib
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from datetime import UTC, datetime
from typing import Any, Literal

from retinue.hosting.conversations.chat import Chat
from retinue.hosting.host import Host
from retinue.protocol import AnyEvent, RunEnded, RunResult
from retinue.runs.cancel_scope import SUSPENDED
from retinue.runs.run import Run
from retinue.stores.base import EVENTS, TranscriptError
from retinue.testing.scenarios.application import Application
from retinue.testing.scenarios.jobs import Job
from retinue.testing.simulator.fleet import Fleet
from retinue.testing.simulator.loop import any_moment, report

_PATIENCE = 800.0  # seconds, which is less than any timeout of the host's
_SETTLED = re.compile(r"#(\w+) by (\w+)")
_Give = Callable[[Chat, str], Awaitable[bool]]


class Customer:
    """Plays one job, in a conversation that has the job's name as its id. `run_id` is the run that does it.

    `tried` has the ways in which the customer has tried to cut that short, each of which excuses some checks.
    """

    def __init__(self, job: Job, application: Application, fleet: Fleet[None]) -> None:
        self._job, self._id, self._owner = job, job.name, f"owner of {job.name}"
        self._application, self._fleet = application, fleet
        self._store, self._choose, self._world = fleet.store, application.choose, application.world
        self.run_id: str | None = None
        self.tried: set[Literal["cancel", "stop", "erase"]] = set()
        self._agents: dict[str, str] = {}  # the newest run of each
        self._ended: set[str | None] = set()  # runs that were cancelled or stopped for certain
        self._tasks: list[asyncio.Task[None]] = []
        self._visitors = 0  # one that has failed stays among them, since its write may yet land
        self._due: dict[str, tuple[int, int]] = {}  # how often a text must be read, and may be
        self._winners: dict[str, str] = {}  # whose reply to a prompt or call counted

    async def play(self) -> None:
        await self._see_through(self._ask())
        if self.tried == {"stop"} and self._application.billed(self._id) < self._usage():
            # A stopped agent's descendant may get a reply after the last result. The next must have it.
            await self._see_through(self._send("note at the end"))
        if "erase" not in self.tried:
            self._check_at_end()

    async def _see_through(self, work: Coroutine[Any, Any, Any]) -> None:
        self._start(work)
        while (waiting := [task for task in self._tasks if not task.done()]) or self._has_work():
            stored = self._store.find(self._id)
            if self._world.time > _PATIENCE:
                rule = "fleet.asleep" if self._has_work() else "fleet.anywhere"
                report(rule, f"it never ends: {stored}, {waiting}")
            if stored and stored.state == "blocked":
                await self._visit(self._resume_if_poisoned)
            await asyncio.sleep(2 + self._world.time / 10)
        for task in self._tasks:
            task.result()

    def see_request(self, run: Run) -> None:
        if run.agent_id:
            self._agents[run.agent_id] = run.id
            if run.id in self._ended:
                report("durable.mailbox", f"{run.agent_id} goes on, though its stop was acknowledged")
        else:
            self.run_id = self.run_id or run.id

    def reply_to(self, what: str, give: _Give) -> None:
        """Replies to a prompt or a call. Often two rivals do, each through any host."""

        async def reply(who: str) -> None:
            await self._later(f"{who} replies to {what}")
            if self.run_id not in self._ended and await self._visit(lambda chat: give(chat, who)):
                if what in self._winners and "erase" not in self.tried:
                    report("durable.mailbox", f"two replies to {what} counted")
                self._winners[what] = who

        for who in ("one", "another")[: self._choose.choice((1, 2))]:
            self._start(reply(who))

    def _start(self, work: Coroutine[Any, Any, Any]) -> None:
        self._tasks.append(self._fleet.loop.create_task(work, context=Context()))

    def _has_work(self) -> bool:
        return (stored := self._store.find(self._id)) is not None and (stored.state != "idle" or stored.held)

    async def _later(self, name: str) -> None:
        await asyncio.sleep(self._choose.choice((0, 0, 0.1, 1, 2, 5)))
        await any_moment(name)

    async def _visit(self, work: Callable[[Chat], Awaitable[Any]], *, as_owner: bool = True) -> Any:
        """Makes one request, unless the conversation is to be erased. A `Run` is awaited outside the chat."""

        async def visit(host: Host) -> Any:
            if "erase" in self.tried:
                return None
            self._visitors += 1
            owner = self._owner if as_owner else None
            async with host.conversation(id=self._id, owner=owner, keep_running=True) as chat:
                outcome = await work(chat)
            self._visitors -= 1
            return await outcome.result if isinstance(outcome, Run) else outcome

        return await self._fleet.request(visit)

    # What the user does

    async def _ask(self) -> None:
        async def send(chat: Chat) -> None:
            chat.send(self._job.brief, key=self._job.brief)

        await self._visit(send)
        for number in range(self._choose.choice((0, 0, 1, 2))):
            self._start(self._write(f"note {number}"))
        # A reader would wait for ever for an erased run to end.
        last = self._choose.choice((self._erase, self._read_events))
        for act, chance in ((self._schedule, 0.3), (self._cancel, 0.2), (self._stop, 0.3), (last, 0.35)):
            if self._choose.random() < chance:
                self._start(act())
        result = await self._send(self._job.brief)
        excuse = result and {"cancelled": "cancel", "completed": "stop"}.get(result.outcome)
        if result and not self.tried & {excuse, "erase"}:
            self._application.witness.check_result(self._job, result)

    async def _send(self, text: str) -> RunResult | None:
        async def send(chat: Chat) -> Run | RunResult:
            run = chat.send(text, key=text)
            return await run.result if self._choose.random() < 0.3 else run

        self._due[text] = (1, 1)
        result: RunResult | None = await self._visit(send, as_owner=False)
        if result and result.reason == SUSPENDED:
            report("fleet.anywhere", f"the Run of {text!r} did not follow its run: {result.detail}")
        return result

    async def _write(self, text: str) -> None:
        async def without_a_key(host: Host) -> None:
            """Sends it once, since a repeat would count. It is certain only if acknowledged."""
            if text not in self._due and "erase" not in self.tried:
                self._due[text], self._visitors = (0, 1), self._visitors + 1
                with contextlib.suppress(TranscriptError):
                    async with host.conversation(id=self._id, keep_running=True) as chat:
                        run = chat.send(text)
                    self._due[text], self._visitors = (1, 1), self._visitors - 1
                    await run.result

        await self._later(f"{text} is sent to {self._id}")
        await (self._send(text) if self._choose.random() < 0.5 else self._fleet.request(without_a_key))

    async def _schedule(self) -> None:
        began, tries = self._world.now(), list[Chat]()
        at = datetime.fromtimestamp(began + self._choose.choice((0, 1, 3, 20)), UTC)
        cron = "* * * * *" if self._choose.random() < 0.3 else None

        async def schedule(chat: Chat) -> None:
            tries.append(chat)  # one that is given again after its time is a new one
            await chat.schedule("tick", key="k", at=None if cron else at, cron=cron)

        await self._visit(schedule)
        while not (self.tried & {"cancel", "erase"} or self._reads()["tick"]):
            await asyncio.sleep(10)
        await self._visit(lambda chat: chat.unschedule("k"))
        while self._has_work():
            await asyncio.sleep(2)
        self._due["tick"] = (1, int(self._world.now() // 60 - began // 60) if cron else len(tries))

    async def _cancel(self) -> None:
        await self._later(f"{self._id} is cancelled")
        run_id = self.run_id
        self.tried.add("cancel")
        if await self._visit(Chat.cancel) and run_id:
            self._ended.add(run_id)

    async def _stop(self) -> None:
        await self._later(f"an agent of {self._id} is stopped")
        if self._agents:
            agent_id, run_id = self._choose.choice(list(self._agents.items()))
            self.tried.add("stop")
            if await self._visit(lambda chat: chat.stop(agent_id)):
                while self._store.mail(self._id):
                    await asyncio.sleep(1)
                await asyncio.sleep(0.1)  # for the stop signal to arrive
                self._ended.add(run_id)

    async def _erase(self) -> None:
        await self._later(f"{self._id} is erased")
        self.tried.add("erase")
        is_alone, usage = not self._visitors, self._usage()
        said = [each for each in self._application.recorded(self._id) if each.role == "assistant"]
        await self._fleet.request(lambda host: host.erase(self._id))
        await asyncio.sleep(60)  # longer than any fault, after which a host could write again
        if is_alone and self._store.find(self._id):
            report("fleet.erase", f"{self._id} is there again, though nobody has written to it")
        if any(each in said for each in self._application.recorded(self._id)):
            report("fleet.erase", f"what was said in {self._id} is still there")
        if self._usage() < usage:
            report("fleet.usage", f"the usage of {self._id} went with it")

    async def _read_events(self) -> None:
        """Reads up to the end of a run, and goes on from its cursor whenever its host fails."""
        seen: list[AnyEvent] = []

        async def read(chat: Chat) -> None:
            events = chat.events(after=str(len(seen)))
            while not (seen and isinstance(seen[-1], RunEnded) and seen[-1].reason != SUSPENDED):
                if str((event := await anext(events)).cursor).isdecimal():  # a token is not stored
                    seen.append(event)

        await self._later(f"the events of {self._id} are read")
        await self._visit(read)
        stored = [event["type"] for event in self._application.events(self._id)]
        if (types := [event.type for event in seen]) != stored[: len(seen)]:
            report("web.stream", f"a reader of {self._id} saw {types}, and the store has {stored}")

    async def _resume_if_poisoned(self, chat: Chat) -> None:
        """Resumes a conversation that is blocked only because three faults have hit it."""
        if len(self._fleet.history) >= 3 and "without getting further" in str((await chat.status()).reason):
            chat.resume()

    # What the store has

    def _reads(self) -> Counter[str]:
        return Counter(each.content for each in self._application.recorded(self._id) if each.role == "user")

    def _usage(self) -> int:
        return self._store.usage(owner=self._owner).output_tokens or 0

    def _check_at_end(self) -> None:
        id, application, reads = self._id, self._application, self._reads()
        for text, (least, most) in self._due.items():
            if not (0 if "cancel" in self.tried else least) <= reads[text] <= most:
                rule = "fleet.timer" if text == "tick" else "durable.mailbox"
                report(rule, f"{id} read {text!r} {reads[text]} times")
        logs = [log for log in self._store.logs(id) if log != EVENTS]
        messages = [each for log in logs for each in application.recorded(id, log)]
        for step, who in (found for each in messages for found in _SETTLED.findall(each.content)):
            if self._winners.get(step, who) != who:
                report("fleet.later", f"{step} has the result of {who}, and {self._winners[step]} came first")
        kept, usage = sum(each.role == "assistant" for each in messages), self._usage()
        least, most = application.witness.spent_on(self._job)
        if not least <= kept == usage <= most:
            report(
                "fleet.usage", f"{id} has a usage of {usage} for {kept} replies, of {least} to {most} given"
            )
        billed = application.billed(id)
        if billed != kept and "cancel" not in self.tried:
            report("durable.spend", f"the results of {id} add up to {billed} tokens for {kept} spent")
