"""The road of a tool call: hooks, rules, prompt, store that it starts, run, hooks, record the result."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import Conversation
from retinue.agent_loop.long_texts import copies_an_excerpt
from retinue.protocol import Origin, ToolCall, ToolEnded, ToolResult, ToolSpec, ToolStarted
from retinue.protocol.names import READ_OVERFLOW
from retinue.runs import hooks
from retinue.runs.calls import BATCH, CALL_ID, CallBatch, check_may_go_on
from retinue.system.future import release
from retinue.tools.base import execute_safely, matches
from retinue.tools.policy import denied
from retinue.transcript.history import OpenCall
from retinue.transcript.wording import OUTCOME_UNKNOWN as INTERRUPTED


class ToolRound:
    """Runs the conversation's open calls, so that each has exactly one result however the run ends.

    Those in `interrupted` may have started before a restart. `answers` has the calls that carry a child's
    answer.
    """

    def __init__(
        self,
        conversation: Conversation,
        tools: Mapping[str, ToolSpec],
        interrupted: Collection[str],
        page: int,
    ) -> None:
        self._conversation, self._run, self._settings = conversation, conversation.run, conversation.settings
        self._tools, self._interrupted, self._page = tools, interrupted, page
        self.answers: dict[str, Origin | None] = {}
        self.attempted = 0

    async def execute(self, remark: str = "") -> None:
        """`remark` follows the last result."""
        batches = list(
            _batches(list(self._conversation.history.calls.values()), self._settings.concurrent_tools)
        )
        for calls in batches:
            check_may_go_on(self._run)
            self.attempted += len(calls)
            if not await self._execute_batch(calls, remark if calls is batches[-1] else ""):
                return

    async def _execute_batch(self, calls: Sequence[OpenCall], remark: str) -> bool:
        """False if it passed its deadline. It may still be running then, so no later call may start."""
        run, timeout = self._run, self._settings.limits.tool_timeout
        for each in calls:
            run.publish(ToolStarted(each.call.id, each.call.name, each.call.arguments))
        # In a task of its own, so that a tool that will not stop cannot hold back the run's result.
        waiter, batch = run.loop.create_future(), CallBatch(run)
        if timeout:
            batch.deadline.start(timeout, lambda: release(waiter))
        task = run.loop.create_task(self._call(calls, batch))
        task.add_done_callback(lambda _: release(waiter))
        is_late = False
        try:
            await waiter
            is_late = not task.done()
        finally:
            returned = task.done() and not task.cancelled() and not task.exception()
            batch.end(returned)
            if task.cancel():
                run.hold_task(task)
            if returned:
                self._store(calls, task.result(), remark)
            else:
                self._close(calls, batch, is_late)
        if not is_late:
            task.result()  # the store may have failed
        return not is_late

    def _store(self, calls: Sequence[OpenCall], results: list[ToolResult], remark: str) -> None:
        if remark:
            results[-1] = replace(results[-1], content=results[-1].content + remark)
        for each, result in zip(calls, results, strict=True):
            text = self._conversation.add_result(result, self.answers.get(result.call_id))
            self._run.publish(ToolEnded(result.call_id, each.call.name, text, result.is_error))

    def _close(self, calls: Sequence[OpenCall], batch: CallBatch, is_late: bool) -> None:
        timeout, history = self._settings.limits.tool_timeout, self._conversation.history
        unknown = wording.past_deadline(timeout) if timeout and is_late else wording.OUTCOME_UNKNOWN
        prompted = {prompt.opened.call_id for prompt in history.prompts.values() if not prompt.answer}
        started = batch.started.union(self._interrupted) - prompted
        never_ran = wording.NEVER_RAN_AFTER_DEADLINE if is_late else wording.NEVER_RAN
        for call, result in self._conversation.close_calls(started, unknown, never_ran)[: len(calls)]:
            self._run.publish(ToolEnded(call.id, call.name, result.content, result.is_error))

    async def _call(self, open_calls: Sequence[OpenCall], batch: CallBatch) -> list[ToolResult]:
        BATCH.set(batch)
        results: dict[str, ToolResult] = {}
        calls = []
        for each in open_calls:
            CALL_ID.set(each.call.id)
            cleared = await self._clear(each, batch)
            if isinstance(cleared, ToolResult):
                results[cleared.call_id] = cleared
            else:
                calls.append(cleared)
        CALL_ID.set(calls[0].id if len(calls) == 1 else None)
        for call, result in zip(calls, await self._run_calls(calls, batch), strict=True):
            if self._run.hooks:
                CALL_ID.set(call.id)
                with batch.deadline:
                    result = await hooks.after_tool(self._run, call, result)
            results[call.id] = result
        return [results[each.call.id] for each in open_calls]

    async def _clear(self, known: OpenCall, batch: CallBatch) -> ToolCall | ToolResult:
        """The call as it is to run, or its result if it is not to."""
        call = known.cleared or known.call
        if not (known.cleared or known.child or known.done):  # or the hooks saw it before a restart
            if expand := getattr(self._settings.provider, "expand", None):
                call = expand(call)
            if self._run.hooks:
                with batch.deadline:
                    ruling = await hooks.before_tool(self._run, call)
                if isinstance(ruling, hooks.Ask) and self._settings.asks_first:
                    batch.doubted[call.id], ruling = ruling.reason, ruling.call or call
                if isinstance(ruling, hooks.Deny):
                    reason = ruling.reason or "a hook denied it"
                    return ToolResult(
                        call.id, denied(call, reason, wording.denied_by_hook(ruling.reason)), True
                    )
                call = ruling
        if not ((tool := self._tools.get(call.name)) and tool.safe_to_repeat):
            if call.id in self._interrupted and not known.child:
                return ToolResult(call.id, INTERRUPTED, True)
            if copies_an_excerpt(call):
                return ToolResult(call.id, wording.COPIED_EXCERPT, True)
            batch.guarded.add(call.id)
        return call

    async def _run_calls(self, calls: Sequence[ToolCall], batch: CallBatch) -> Sequence[ToolResult]:
        provider = self._settings.provider
        if not calls:
            return ()
        if calls[0].name == READ_OVERFLOW:
            return [await self._conversation.memory.long_texts.read(call, self._page) for call in calls]
        if provider is None:
            return [ToolResult(call.id, wording.NO_TOOLS, True) for call in calls]
        if guard := self._run.shared.guard:
            provider = guard(provider)
        elif not self._settings.asks_first:
            await batch.starting(calls)
        return await execute_safely(provider, calls)


def _batches(calls: Sequence[OpenCall], concurrent: Sequence[str]) -> Iterator[list[OpenCall]]:
    together = {name for name in {each.call.name for each in calls} if matches(name, concurrent)} - {
        READ_OVERFLOW
    }
    batch: list[OpenCall] = []
    for each in calls:
        if batch and not (each.call.name in together and batch[-1].call.name in together):
            yield batch
            batch = []
        batch.append(each)
    yield batch
