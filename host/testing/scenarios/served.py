"""A scenario for each seed, in which a fleet serves a conversation for each job while its hosts fail."""

import asyncio
import contextlib
import random
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextvars import Context
from datetime import UTC, datetime
from typing import Any

from retinue.hosting.conversations.chat import Chat
from retinue.hosting.host import Host
from retinue.protocol import RunResult, ToolCall
from retinue.runs.cancel_scope import SUSPENDED
from retinue.runs.context import current_run
from retinue.runs.core import RunCore
from retinue.runs.run import Run
from retinue.stores.base import EVENTS, Store, TranscriptError
from retinue.system.system import System
from retinue.testing.scenarios.application import Application, Outside, recorded, tokens_in
from retinue.testing.scenarios.jobs import Job, Reading, step_of
from retinue.testing.scenarios.stage import Stage
from retinue.testing.simulator.fleet import Fleet, Request
from retinue.testing.simulator.loop import any_moment
from retinue.testing.simulator.trace import Trace
from retinue.tools.approvals import PermissionRequest
from retinue.tools.later import Later, defer

_MAX_STEPS = 300_000
_PATIENCE = 800.0  # seconds, which is less than any timeout of the host's
_SETTLED = re.compile(r"#(\w+) by (\w+)")
_Give = Callable[[Chat, str], Awaitable[bool]]


def served(seed: int, trace: Trace | None = None) -> Fleet[None]:
    """The scenario of this seed, with the faults and the ordering of this seed, ready to `run`."""
    return _Clients(seed, trace).fleet


class _Clients(Outside):
    """The users, approvers and webhooks. A conversation has the name of its job as its id."""

    def __init__(self, seed: int, trace: Trace | None) -> None:
        super().__init__(choose := random.Random(f"fleet scenario {seed}"))
        hosts, faults = choose.choice((1, 2, 2, 3)), choose.choice((0, 1, 2, 2, 3, 5))
        self.fleet = Fleet(self._play, self._serve, seed, hosts, faults, trace, _MAX_STEPS)
        self.store, self.fleet.on_fault = self.fleet.store, self._note_fault
        self._wants_a_plain_host = hosts > 1 and choose.random() < 0.3  # one that is no worker
        self.unsafe_until = 0.0
        self.run_of: dict[Job, str] = {}  # any later run only takes note
        self.needs_deps: set[str] = set()
        self.cancelling: set[str] = set()
        self._cancelled: set[str] = set()  # nothing that these runs wait for comes any more
        self._tasks: list[asyncio.Task[None]] = []
        self._due: dict[tuple[str, str], tuple[int, int]] = {}  # how often a text must be read, and may be
        self._winners: dict[str, list[str]] = defaultdict(list)  # whose reply to a prompt or call counted

    @contextlib.asynccontextmanager
    async def _serve(self, system: System, store: Store, version: int) -> AsyncIterator[Host]:
        """Newer code gives each conversation `deps`, which older code then lacks."""
        is_worker, self._wants_a_plain_host = version or not self._wants_a_plain_host, False
        async with _Replica(self, stage := Stage(system)).host(
            store,
            worker=bool(is_worker),
            max_active=self.choose.choice((1, 100, 100)),
            prepare=lambda id: {"deps": version} if version else None,
        ) as host:
            yield host
            if self.choose.random() < 0.5:
                await host.suspend(self.choose.choice((0.5, 5)))
        await stage.all_drained()
        stage.check_for_errors()

    def _note_fault(self, fault: str, seconds: float) -> None:
        self.witness.interrupted()
        if fault != "replaced":
            self.witness.lost_unsaved(now := self.fleet.loop.time())
            self.unsafe_until = max(self.unsafe_until, now if fault == "killed" else now + seconds + 2)

    async def _play(self, _: Request) -> None:
        for job in self.plan.prompts:
            self.start(self._ask(job))
        loop, ids = self.fleet.loop, [job.name for job in self.plan.prompts]
        while waiting := [task for task in self._tasks if not task.done()] or any(map(self._has_work, ids)):
            if loop.time() > _PATIENCE:
                stuck = [self.store.find(id) for id in ids if self._has_work(id)]
                rule = "fleet.asleep" if stuck else "fleet.anywhere"
                return self.fleet.report(rule, f"it never ends: {stuck or waiting}")
            await asyncio.sleep(2)
            for stored in self.store.conversations(states=["blocked"]):
                await self._visit(stored.id, self._resume_if_poisoned)
        for task in self._tasks:
            task.result()
        for job in self.plan.prompts:
            self._check_conversation(job)
        return None

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(self.fleet.loop.create_task(work, context=Context()))

    def _has_work(self, id: str) -> bool:
        return (stored := self.store.find(id)) is not None and (stored.state != "idle" or stored.held)

    async def _visit(self, id: str, work: Callable[[Chat], Awaitable[Any]]) -> Any:
        async def visit(host: Host) -> Any:
            async with host.conversation(id=id, owner=f"owner of {id}", keep_running=True) as chat:
                return await work(chat)

        return await self.fleet.request(visit)

    async def _later(self, name: str) -> None:
        await asyncio.sleep(self.choose.choice((0, 0, 0.1, 1, 2, 5)))
        await any_moment(name)

    async def _resume_if_poisoned(self, chat: Chat) -> None:
        """Three faults can do that to a conversation which is not to blame."""
        if len(self.fleet.history) >= 3 and "without getting further" in str((await chat.status()).reason):
            chat.resume()

    # A user

    async def _ask(self, job: Job) -> None:
        choose, id = self.choose, job.name
        await self._visit(id, lambda chat: asyncio.sleep(0, chat.send(job.brief, key=job.brief)))
        for number in range(choose.choice((0, 0, 1, 2))):
            self.start(self._write(id, f"note {number}"))
        if choose.random() < 0.3:
            self.start(self._schedule(id))
        if choose.random() < 0.25:
            self.start(self._cancel(job))
        result = await self._send(id, job.brief)
        if not (id in self.cancelling and result.outcome == "cancelled"):
            for problem in self.witness.problems_in_result(job, result, self.hooked):
                self.fleet.report(*problem)

    async def _send(self, id: str, text: str) -> RunResult:
        async def follow(host: Host) -> RunResult:
            async with host.conversation(id=id, keep_running=True) as chat:
                run = chat.send(text, key=text)
            return await run.result

        self._due[id, text] = (1, 1)
        result: RunResult = await self.fleet.request(follow)
        if result.reason == SUSPENDED:
            self.fleet.report(
                "fleet.anywhere", f"the Run of {text!r} did not follow its run: {result.detail}"
            )
        return result

    async def _write(self, id: str, text: str) -> None:
        async def without_a_key(host: Host) -> None:
            """So it cannot be sent again, and counts for certain only if it was acknowledged."""
            if (id, text) not in self._due:
                self._due[id, text] = (0, 1)
                with contextlib.suppress(TranscriptError):
                    async with host.conversation(id=id, keep_running=True) as chat:
                        run = chat.send(text)
                    self._due[id, text] = (1, 1)
                    await run.result

        await self._later(f"{text} is sent to {id}")
        await (self._send(id, text) if self.choose.random() < 0.5 else self.fleet.request(without_a_key))

    async def _schedule(self, id: str) -> None:
        now, tries = self.fleet.loop.world.now, list[Chat]()
        began, is_cron = now(), self.choose.random() < 0.3
        at = datetime.fromtimestamp(began + self.choose.choice((0, 1, 3, 20)), UTC)

        async def schedule(chat: Chat) -> None:
            tries.append(chat)  # one that is given again after its time is a new one
            await chat.schedule(
                "tick", key="k", at=None if is_cron else at, cron="* * * * *" if is_cron else None
            )

        await self._visit(id, schedule)
        while (
            not any(each.content == "tick" for each in recorded(self.store, id)) and id not in self.cancelling
        ):
            await asyncio.sleep(10)
        await self._visit(id, lambda chat: chat.unschedule("k"))
        while self._has_work(id):
            await asyncio.sleep(2)
        self._due[id, "tick"] = (1, int(now() // 60 - began // 60) if is_cron else len(tries))

    async def _cancel(self, job: Job) -> None:
        await self._later(f"{job.name} is cancelled")
        run = self.run_of.get(job)
        self.cancelling.add(job.name)
        if await self._visit(job.name, Chat.cancel) and run:
            self._cancelled.add(run)

    async def reply(self, id: str, run: str, what: str, who: str, give: _Give) -> None:
        """To a prompt or a call of that conversation's run."""
        await self._later(f"{who} replies to {what}")
        if run not in self._cancelled and await self._visit(id, lambda chat: give(chat, who)):
            self._winners[what].append(who)
            if len(self._winners[what]) > 1:
                self.fleet.report(
                    "durable.mailbox", f"the replies of {self._winners[what]} to {what} all counted"
                )

    # At the end

    def _check_conversation(self, job: Job) -> None:
        id, report = job.name, self.fleet.report
        read = Counter(each.content for each in recorded(self.store, id) if each.role == "user")
        for (to, text), (least, most) in self._due.items():
            if to == id and not (0 if id in self.cancelling else least) <= read[text] <= most:
                report(
                    "fleet.timer" if text == "tick" else "durable.mailbox",
                    f"{id} read {text!r} {read[text]} times",
                )
        messages = [
            each for log in self.store.logs(id) if log != EVENTS for each in recorded(self.store, id, log)
        ]
        for step, who in (found for each in messages for found in _SETTLED.findall(each.content)):
            if self._winners[step] not in ([], [who]):
                report("fleet.later", f"{step} has the result of {who}, and {self._winners[step]} came first")
        kept, (least, most) = sum(each.role == "assistant" for each in messages), self.witness.spent_on(job)
        usage = self.store.usage(owner=f"owner of {id}").output_tokens or 0
        if not least <= kept == usage <= most:
            report(
                "fleet.usage", f"{id} has a usage of {usage} for {kept} replies, of {least} to {most} given"
            )
        if (billed := tokens_in(self.events(id, "run-ended"))) != kept and id not in self.cancelling:
            report("durable.spend", f"the results of {id} add up to {billed} tokens for {kept} spent")


class _Replica(Application):
    _outside: _Clients

    def _check(self, run: RunCore, reading: Reading) -> None:
        """One that was frozen may make a last request, on a history that has since gone on."""
        clients, writer = self._outside, run.transcript.writer
        assert writer is not None
        if not writer.holds_claim:
            return
        if run.shared.deps is not None:
            clients.needs_deps.add(writer.conversation)
        elif writer.conversation in clients.needs_deps:
            self._stage.report("durable.closed", f"{reading.job.name} runs without its deps")
        if run.parent is None:
            clients.run_of.setdefault(reading.job, run.stream.run_id)
        if writer.conversation not in clients.cancelling:
            super()._check(run, reading)

    def _move(self, run: Run, reading: Reading) -> str | list[ToolCall]:
        is_later = self._outside.run_of.get(reading.job, run.id) != run.id
        return "Noted." if is_later else super()._move(run, reading)

    def _replied(self, run: RunCore, job: Job) -> str:
        is_held = run.transcript.writer is not None and run.transcript.writer.holds_claim
        return self._witness.replied(
            job, self._now(), self._now() < self._outside.unsafe_until or not is_held
        )

    def _reply_from_outside(self, what: str, give: _Give) -> None:
        """Often by two rivals, each through any host."""
        run = current_run()
        assert run is not None
        while run.parent:
            run = run.parent
        for who in ("one", "another")[: self._choose.choice((1, 2))]:
            self._outside.start(self._outside.reply(str(run.conversation_id), run.id, what, who, give))

    async def _approve(self, request: PermissionRequest) -> str:
        def answer(chat: Chat, who: str) -> Awaitable[bool]:
            self._witness.approved(step_of(request.call_id))
            return chat.answer(request.id, "once")

        if self._choose.random() < 0.2:
            return await super()._approve(request)
        self._reply_from_outside(request.id, answer)
        return "later"

    async def _execute(self, call: ToolCall) -> str:
        run, step = current_run(), step_of(call.id)
        if not (run and (key := run.call_key) and call.name == "effect" and self._choose.random() < 0.5):
            return await super()._execute(call)
        timeout = self._choose.choice((None, None, 1, 4))
        if not timeout or self._choose.random() < 0.6:
            self._reply_from_outside(step, lambda chat, who: chat.settle(key, f"#{step} by {who}"))
        await super()._execute(call)
        defer(call.id, Later(timeout=timeout, default=f"#{step} by timeout"))
        return ""
