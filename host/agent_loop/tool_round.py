"""The road of a tool call: hooks, rules, prompt, store that it starts, run, wait, hooks, record."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.long_texts import RESULT_LIMIT, copies_an_excerpt
from retinue.protocol import Origin, RunResult, ToolCall, ToolEnded, ToolResult, ToolSpec, ToolStarted
from retinue.protocol import records as r
from retinue.protocol.limits import MAX_RESULT_CHARACTERS
from retinue.protocol.names import DELEGATING, READ_OVERFLOW
from retinue.protocol.text import excerpt
from retinue.runs import hooks
from retinue.runs.activity import Strand
from retinue.runs.calls import (
    BATCH,
    CALL_ID,
    CallBatch,
    check_may_go_on,
    check_not_stopped,
    halt_if_call_is_stopped,
)
from retinue.runs.context import no_deadline, resting
from retinue.runs.parts import Order
from retinue.system.future import start_task
from retinue.tools.base import execute_safely, expanded, matches
from retinue.tools.later import late_result
from retinue.tools.policy import denied_by_hook
from retinue.transcript.run_state import AskedPrompt, OpenCall
from retinue.transcript.wording import OUTCOME_UNKNOWN as INTERRUPTED

_QUICK_ANSWER = 0.1  # seconds in which a prompt may be answered before its call is set aside for a message


@dataclass(slots=True)
class _Flight:
    """This is a batch under way. It has its own task, so a tool that will not stop cannot hold up the run."""

    calls: Sequence[OpenCall]
    batch: CallBatch
    task: "asyncio.Task[list[ToolResult]]"
    is_late: bool = False

    @property
    def is_over(self) -> bool:
        return self.is_late or self.task.done()

    def expire(self) -> None:
        self.is_late = not self.task.done()
        self.batch.wake()

    async def news(self, within: float | None = None) -> None:
        loop = self.batch.run.loop
        self.batch.waiter = loop.create_future()
        timer = within and loop.call_later(within, self.batch.wake)
        try:
            await self.batch.waiter
        finally:
            if timer:
                timer.cancel()

    def end(self) -> list[ToolResult] | None:
        """Gives its results if it has returned, and otherwise stops it."""
        task, run = self.task, self.batch.run
        returned = task.done() and not task.cancelled() and not task.exception()
        self.is_late = self.is_late and not returned  # it may return in the very turn of its deadline
        self.batch.end(returned)
        if task.cancel():
            run.hold_task(task)
        if run.link and not run.cancel_scope.stopped:
            run.link.withdraw_questions([each.key for each in self.calls])
        return task.result() if returned else None


class ToolRound:
    """Runs the conversation's open calls, so that each has exactly one result however the run ends.

    Those in `interrupted` may have started before a restart. `answers` has the calls that carry a child's
    answer. `keep_aside` is given the task of each call that goes on beside the conversation.
    """

    def __init__(
        self,
        conversation: LoopConversation,
        tools: Mapping[str, ToolSpec],
        interrupted: Collection[str],
        keep_aside: Callable[["asyncio.Task[Any]"], None],
    ) -> None:
        self._conversation, self._run, self._settings = conversation, conversation.run, conversation.settings
        self._tools, self._interrupted, self._keep_aside = tools, interrupted, keep_aside
        self._flight: _Flight | None = None
        self.answers: dict[str, Origin | None] = {}

    async def execute(self, remark: str = "") -> None:
        """Runs the batches in order, and adds `remark` to the last result."""
        batches = _batches(self._conversation.history.calls.values(), self._settings.concurrent_tools)
        for calls in batches:
            check_may_go_on(self._run)
            for each in calls:
                self._run.publish(ToolStarted(each.call.id, each.call.name, each.call.arguments))
            if not await self._execute_batch(calls, remark if calls is batches[-1] else ""):
                return

    def hurry(self) -> None:
        """Wakes the batch in flight, since the person has spoken or a child has asked."""
        if self._flight:
            self._flight.batch.wake()

    def _launch(self, calls: Sequence[OpenCall]) -> _Flight:
        batch = CallBatch(self._run)
        flight = _Flight(calls, batch, start_task(self._call(calls, batch), self._run.loop))
        flight.task.add_done_callback(batch.wake)
        if timeout := self._settings.limits.tool_timeout:
            batch.deadline.start(timeout, flight.expire)
        return flight

    async def _execute_batch(self, calls: Sequence[OpenCall], remark: str) -> bool:
        """Gives False if the batch is late or set aside. It may still be running, so no other may start."""
        flight = self._flight = self._launch(calls)
        is_set_aside = False
        try:
            while not (flight.is_over or is_set_aside):
                await flight.news()
                if not flight.is_over and self._keeps_someone_waiting(calls):
                    await flight.news(_QUICK_ANSWER)
                    is_set_aside = not flight.is_over and self._keeps_someone_waiting(calls)
        finally:
            self._flight = None
            if is_set_aside:
                self._set_aside(flight)
            elif (results := flight.end()) is not None:
                self._store(flight, results, remark)
            else:
                self._close(flight)
        if is_set_aside or flight.is_late:
            return False
        flight.task.result()  # the store may have failed
        return True

    def _store(self, flight: _Flight, results: list[ToolResult], remark: str) -> None:
        if remark:
            results[-1] = replace(results[-1], content=results[-1].content + remark)
        for each, result in zip(flight.calls, results, strict=True):
            ran = flight.batch.ran.get(result.call_id) if len(results) > 1 else None
            text = self._conversation.add_result(result, self.answers.get(result.call_id), ran)
            self._run.publish(ToolEnded(result.call_id, each.call.name, text, result.is_error))

    def _unknown(self, flight: _Flight) -> str:
        timeout = self._settings.limits.tool_timeout
        return wording.past_deadline(timeout) if timeout and flight.is_late else wording.OUTCOME_UNKNOWN

    def _close(self, flight: _Flight) -> None:
        prompted = {prompt.opened.call_id for prompt in self._conversation.history.open_prompts()}
        started = flight.batch.started.union(self._interrupted) - prompted
        never_ran = wording.NEVER_RAN_AFTER_DEADLINE if flight.is_late else wording.NEVER_RAN
        closed = self._conversation.close_calls(started, self._unknown(flight), never_ran)
        for call, result in closed[: len(flight.calls)]:
            self._run.publish(ToolEnded(call.id, call.name, result.content, result.is_error))

    # Beside the conversation

    def _keeps_someone_waiting(self, calls: Sequence[OpenCall]) -> bool:
        history, run = self._conversation.history, self._run
        runs_code = any(call.runs_code for call in calls)
        if runs_code and any(scope.has_open_question() for scope in run.scopes):
            return True
        has_spoken = any(posted.urgent for posted in history.inbox.values())
        return has_spoken and (runs_code or any(map(history.is_waiting, calls)))

    def _set_aside(self, flight: _Flight) -> None:
        run, conversation = self._run, self._conversation
        for each in flight.calls:
            run.record(r.CallSetAside(call=each.call))
            conversation.add_result(ToolResult(each.call.id, wording.SET_ASIDE))
        conversation.close_calls((), "", wording.NOT_RUN_YET)
        if run.shared.activity:  # the strand that is resting in the call stays with it
            flight.batch.strand, run.strand = run.strand, Strand(run.shared.activity)
        self._keep_aside(start_task(self._tell_outcome(flight), run.loop))

    def take_up_aside(self, known: OpenCall) -> None:
        """Makes again a call that was set aside before a restart."""
        self._keep_aside(start_task(self._tell_outcome(self._launch_aside(known)), self._run.loop))

    def _launch_aside(self, known: OpenCall, order: Order | None = None) -> _Flight:
        flight, activity = self._launch([known]), self._run.shared.activity
        flight.batch.order, flight.batch.strand = order, Strand(activity) if activity else None
        return flight

    async def run_aside(self, call: ToolCall, order: Order) -> r.CallEnded:
        """Runs a call that code makes. If a restart cut it short, it is taken up where it was."""
        run, side_calls = self._run, self._conversation.history.side_calls
        check_not_stopped(run)
        if is_new := call.id not in side_calls:
            check_may_go_on(run)
            run.record(r.CallSetAside(call=call, by=order.by, within=order.within))
        known = side_calls[call.id]
        self._interrupted = (call.id,) if known.started or known.tried else ()
        run.publish(ToolStarted(call.id, call.name, call.arguments), again=not is_new)
        flight = self._launch_aside(known, order)
        if order.within and run.rounds:
            run.rounds.hurry()
        run.hold()
        cancelled_after = None
        try:
            with no_deadline(), resting():
                while not flight.is_over:
                    await flight.news()
        except asyncio.CancelledError:
            if not run.cancel_scope.stopped:
                cancelled_after = round(run.loop.time() - order.began, 3)
            raise
        finally:
            ended = self._end_aside(flight, known, cancelled_after)
            run.release()
        check_not_stopped(run)
        if not flight.is_late:
            flight.task.result()  # the store may have failed
        return ended

    def _end_aside(self, flight: _Flight, known: OpenCall, cancelled_after: float | None) -> r.CallEnded:
        run, history, call = self._run, self._conversation.history, known.call
        results, summary = flight.end(), None
        result = results[0] if results else ToolResult(call.id, self._unknown(flight), True)
        if (child := history.children.by_key.get(known.child or "")) and child.settled:
            summary = child.settled.summary or RunResult("cancelled", reason="interrupted")
        is_abandoned = not (results or flight.is_late or known.started)
        ended = r.CallEnded(
            result=result, by=known.by, child=summary, abandoned=is_abandoned, cancelled_after=cancelled_after
        )
        if history.side_calls.get(call.id) is known:
            run.record(ended)
        run.publish(ToolEnded(call.id, call.name, excerpt(result.content, RESULT_LIMIT), result.is_error))
        return ended

    async def _tell_outcome(self, flight: _Flight) -> None:
        run = self._run
        try:
            while not flight.is_over:
                await flight.news()
        finally:
            results = flight.end()
        for index, each in enumerate(flight.calls):
            call = each.call
            result = results[index] if results else ToolResult(call.id, self._unknown(flight), True)
            run.record(r.CallEnded(result=ToolResult(call.id, "", result.is_error)))
            text = f"{wording.outcome_of(call, result.is_error)}\n{result.content}"
            origin = Origin(kind="outcome", call_id=call.id)
            self._conversation.post(text, attachments=result.attachments, origin=origin)
            run.publish(ToolEnded(call.id, call.name, result.content, result.is_error))
        if run.rounds:
            run.rounds.wake()

    # One batch

    async def _call(self, open_calls: Sequence[OpenCall], batch: CallBatch) -> list[ToolResult]:
        BATCH.set(batch)
        refusals: dict[str, ToolResult] = {}
        ran: dict[str, tuple[ToolCall, ToolResult]] = {}
        calls = []
        for each in open_calls:
            CALL_ID.set(each.call.id)
            if each.deferred is None:
                cleared = await self._clear(each, batch)
                if isinstance(cleared, ToolResult):
                    refusals[cleared.call_id] = cleared
                elif each.denied and each.denied.result:  # before a sleep or a restart, and that stands
                    ran[cleared.id] = cleared, ToolResult(cleared.id, each.denied.result, True)
                else:
                    calls.append(cleared)
        CALL_ID.set(calls[0].id if len(calls) == 1 else None)
        given = zip(calls, await self._run_calls(calls, batch), strict=True)
        ran |= {call.id: (batch.as_run.get(call.id, call), result) for call, result in given}
        return [refusals.get(each.call.id) or await self._finish(each, ran, batch) for each in open_calls]

    async def _finish(
        self, known: OpenCall, ran: Mapping[str, tuple[ToolCall, ToolResult]], batch: CallBatch
    ) -> ToolResult:
        if known.deferred:
            batch.returned()
            batch.wake()
            call, result = known.cleared or known.call, await late_result(self._run, known)
        else:
            call, result = ran[known.call.id]
        if (length := len(result.content)) > MAX_RESULT_CHARACTERS:
            result = ToolResult(call.id, wording.result_too_long(length, MAX_RESULT_CHARACTERS), True)
        if self._run.hooks:
            CALL_ID.set(call.id)
            with batch.deadline:
                result = await hooks.after_tool(self._run, call, result)
        return result

    async def _clear(self, known: OpenCall, batch: CallBatch) -> ToolCall | ToolResult:
        """Gives the call as it is to run, or its result if it is not to run."""
        call = known.cleared or expanded(self._settings.provider, known.call)
        if unhooked := self._unhooked(known, call, batch):
            if known.cleared and self._settings.asks_first and self._prompts_about(call):
                batch.unhooked[call.id] = unhooked  # its prompt comes first
            elif self._run.hooks:
                with batch.deadline:
                    ruling = await hooks.before_tool(self._run, unhooked)
                await halt_if_call_is_stopped()
                if isinstance(ruling, hooks.Ask) and self._settings.asks_first:
                    batch.doubted[call.id], ruling = ruling.reason, ruling.call or unhooked
                if isinstance(ruling, hooks.Deny):
                    return ToolResult(call.id, denied_by_hook(unhooked, ruling), True)
                call = ruling
            else:
                call = unhooked
        if self._has_unknown_outcome(known, call):
            return ToolResult(call.id, INTERRUPTED, True)
        if not ((tool := self._tools.get(call.name)) and tool.safe_to_repeat):
            if copies_an_excerpt(call):
                return ToolResult(call.id, wording.COPIED_EXCERPT, True)
            batch.guarded.add(call.id)
        elif not tool.keyless:
            batch.repeatable.add(call.id)
        return call

    def _unhooked(self, known: OpenCall, call: ToolCall, batch: CallBatch) -> ToolCall | None:
        """Gives the call that this host's hooks must see, if any.

        A transcript may be a stranger's, so no record lets a tool run unseen. A delegation only goes on.
        """
        is_delegation = call.name in DELEGATING
        if (is_delegation and known.may_have_started) or self._has_unknown_outcome(known, call):
            return None
        if known.cleared is None:
            return call
        asked = self._prompts_about(call)
        if asked and asked[-1].opened.doubt is not None:
            batch.doubted[call.id] = asked[-1].opened.doubt
        if any(each.answer and each.answer.arguments for each in asked):
            return call
        approvals = self._run.shared.approvals
        is_seen = (approvals and asked[-1].opened.host == approvals.host) if asked else is_delegation
        return None if is_seen else expanded(self._settings.provider, known.call)

    def _prompts_about(self, call: ToolCall) -> list[AskedPrompt]:
        prompts = self._conversation.history.prompts.values()
        return [each for each in prompts if each.opened.call_id == call.id]

    def _has_unknown_outcome(self, known: OpenCall, call: ToolCall) -> bool:
        if call.id not in self._interrupted or known.child:
            return False
        return not ((tool := self._tools.get(call.name)) and tool.safe_to_repeat)

    async def _run_calls(self, calls: Sequence[ToolCall], batch: CallBatch) -> Sequence[ToolResult]:
        provider = self._settings.provider
        if not calls:
            return ()
        if calls[0].name == READ_OVERFLOW:
            texts, size = self._conversation.memory.long_texts, self._conversation.window_size
            return [await texts.read(call, size) for call in calls]
        if provider is None:
            return [ToolResult(call.id, wording.NO_TOOLS, True) for call in calls]
        if guard := self._run.shared.guard:
            provider = guard(provider)
        elif not self._settings.asks_first:
            await batch.starting(calls)
        return await execute_safely(provider, calls)


def _batches(calls: Collection[OpenCall], concurrent: Sequence[str]) -> list[list[OpenCall]]:
    """Groups the calls, so that neighbours which may run at once share a batch."""
    names = {each.call.name for each in calls} - {READ_OVERFLOW}
    together = {name for name in names if matches(name, concurrent)}
    batches: list[list[OpenCall]] = []
    for each in calls:
        if batches and each.call.name in together and batches[-1][-1].call.name in together:
            batches[-1].append(each)
        else:
            batches.append([each])
    return batches
