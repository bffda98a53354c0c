"""Running the tool calls of one reply, so that each has exactly one result however the run ends."""

from collections.abc import Iterator, Sequence

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import Conversation
from retinue.agent_loop.overflow import READ_OVERFLOW
from retinue.agent_loop.requests import check_may_go_on
from retinue.protocol import ToolCall, ToolEnded, ToolResult, ToolStarted
from retinue.runs.context import TOOL_DEADLINE
from retinue.runs.countdown import Countdown
from retinue.runs.run import Run
from retinue.system.future import release
from retinue.tools.base import Provider, execute_safely, matches


class ToolRound:
    def __init__(
        self, run: Run, conversation: Conversation, provider: Provider | None, timeout: float | None
    ) -> None:
        self._run, self._conversation, self._provider, self._timeout = run, conversation, provider, timeout
        self.started = 0

    async def execute(self, calls: Sequence[ToolCall], concurrent: Sequence[str]) -> None:
        try:
            self._conversation.save()  # a call that the transcript does not know of could be repeated
            for batch in _batches(calls, concurrent):
                check_may_go_on(self._run)
                self.started += len(batch)
                await self._execute_batch(batch)
                self._conversation.save()
        finally:
            self.refuse(calls[self.started :])

    def refuse(self, calls: Sequence[ToolCall]) -> None:
        for call in calls:
            self._conversation.add_result(ToolResult(call.id, wording.NEVER_RAN, True))

    async def _execute_batch(self, calls: Sequence[ToolCall]) -> None:
        run, loop = self._run, self._run._loop
        run._answers = {}
        for call in calls:
            run._publish(ToolStarted(call.id, call.name, call.arguments))
        # In a task of its own, so that a tool that will not stop cannot hold back the run's result.
        waiter = loop.create_future()
        deadline = Countdown(loop, self._timeout, lambda: release(waiter)) if self._timeout else None
        task = loop.create_task(self._call(calls, deadline))
        task.add_done_callback(lambda _: release(waiter))
        excuse = wording.OUTCOME_UNKNOWN
        try:
            await waiter
            if self._timeout and not task.done():
                excuse = wording.past_deadline(self._timeout)
        finally:
            if deadline:
                deadline.cancel()
            if not task.done():
                task.cancel()
                run._hold_task(task)
            finished = task.done() and not task.cancelled() and not task.exception()
            self._store(calls, task.result() if finished else None, excuse)

    async def _call(self, calls: Sequence[ToolCall], deadline: Countdown | None) -> list[ToolResult]:
        TOOL_DEADLINE.set(deadline)
        if (overflow := self._conversation.overflow) and calls[0].name == READ_OVERFLOW.name:
            return [overflow.read(calls[0])]
        if self._provider is None:
            return [ToolResult(call.id, wording.NO_TOOLS, True) for call in calls]
        return await execute_safely(self._provider, calls)

    def _store(self, calls: Sequence[ToolCall], results: list[ToolResult] | None, excuse: str) -> None:
        run = self._run
        answers, run._answers = run._answers or {}, None
        for index, call in enumerate(calls):
            answer = answers.get(call.id)
            if results is not None:
                result = results[index]
            elif answer:  # a child that had finished keeps its answer, though its batch did not return
                result = ToolResult(call.id, answer.text, answer.is_error)
            else:
                result = ToolResult(call.id, excuse, True)
            self._conversation.add_result(result, answer.origin if answer else None)
            run._publish(
                ToolEnded(call.id, call.name, self._conversation.messages[-1].content, result.is_error)
            )


def _batches(calls: Sequence[ToolCall], concurrent: Sequence[str]) -> Iterator[list[ToolCall]]:
    together = {name for name in {call.name for call in calls} if matches(name, concurrent)} - {
        READ_OVERFLOW.name
    }
    batch: list[ToolCall] = []
    for call in calls:
        if batch and not (call.name in together and batch[-1].name in together):
            yield batch
            batch = []
        batch.append(call)
    yield batch
