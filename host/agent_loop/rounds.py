"""One run of an agent loop, round by round."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec
from loguru import logger

from retinue.agent_loop.overflow import READ_OVERFLOW
from retinue.agent_loop.parking import park, take_arrivals
from retinue.agent_loop.requests import LimitReached, Requester, check_may_go_on
from retinue.agent_loop.tool_round import ToolRound
from retinue.backends.base import BackendError
from retinue.protocol import Log, Message, Origin, Reply, Request, RunResult, ToolCall
from retinue.protocol.outcomes import Outcome
from retinue.protocol.records import Granted, RunOpened
from retinue.protocol.text import describe
from retinue.runs.context import in_thread, paused
from retinue.runs.countdown import timer_at
from retinue.runs.run import Run
from retinue.system.future import release
from retinue.system.port import SystemFailure
from retinue.tools.base import matches
from retinue.transcript.reading import TranscriptError
from retinue.transcript.recovery import TRUNCATED, recover

if TYPE_CHECKING:
    from retinue.agent_loop.loop import AgentLoop

MAX_CUT_OFFS = 3
_ALWAYS_EXEMPT = ("task_wait", "task_answer")


class Rounds:
    __slots__ = (
        "_agent", "_conversation", "_corrections", "_cut_offs", "_input", "_last_calls", "_repeats", "_run",
        "_text", "_tool_rounds", "_tool_uses",
    )  # fmt: skip

    _run: Run

    def __init__(self, agent: "AgentLoop", messages: Sequence[Message]) -> None:
        self._agent, self._conversation, self._input = agent, agent._conversation, messages
        self._text = ""
        self._tool_rounds = self._tool_uses = self._repeats = self._cut_offs = self._corrections = 0
        self._last_calls: Sequence[tuple[str, str]] = ()

    async def __call__(self, run: Run) -> RunResult:
        self._run, agent = run, self._agent
        if agent._active:
            await self._wait_for(agent._active)
        agent._active = run
        outcome: Outcome = "failed"
        reason = detail = None
        try:
            if agent._must_resume:
                await self._resume()
            await self._converse()
            outcome = "completed"
        except asyncio.CancelledError:
            outcome = "cancelled"
        except LimitReached as limit:
            reason, detail = limit.reason, str(limit)
        except BackendError as error:
            reason, detail = "model-error", str(error)
        except TranscriptError as error:
            reason, detail = "transcript-error", str(error)
        except SystemFailure as error:
            reason, detail = "internal-error", str(error)
        except Exception as error:
            logger.exception("A run failed")
            reason, detail = "error", describe(error)
        finally:
            run._steerable = False
            self._leave_for_next_run()
        return RunResult(outcome, self._text, reason, None, detail, self._tool_uses)

    # Before and after

    async def _wait_for(self, previous: Run) -> None:
        with paused(self._run._clock):
            result = await previous.result
            if not previous.drained.done():
                loop = self._run._loop
                waiter = loop.create_future()
                timer = timer_at(
                    loop,
                    previous._began + result.seconds + self._agent._limits.drain_grace,
                    lambda: release(waiter),
                )
                previous.drained.add_done_callback(lambda _: release(waiter))
                try:
                    await waiter
                finally:
                    timer.cancel()

    async def _resume(self) -> None:
        run, agent, session = self._run, self._agent, self._conversation.session
        assert session is not None
        resumption = await in_thread(lambda: recover(session))
        agent._must_resume = False
        for warning in session.warnings:
            run._publish(Log("warning", warning))
        self._conversation.resume(resumption)
        history = resumption.history
        if (grants := getattr(agent._provider, "grants", None)) is not None:
            grants.update(history.grants)
            agent._stored_grants = tuple(history.grants)
        # A continued child's earlier spend is on its parent's ledger already.
        if history.unfinished_spent and run._link is None:
            run._ledger.charge(history.unfinished_spent)

    def _leave_for_next_run(self) -> None:
        if not self._agent._must_resume:
            self._take_steering()
        if self._conversation.session:
            self._note_grants()
            with contextlib.suppress(TranscriptError):  # it is kept, and the next run tries again
                self._conversation.save()

    # Rounds

    async def _converse(self) -> None:
        run, agent, conversation = self._run, self._agent, self._conversation
        if conversation.session:
            conversation.note(RunOpened(run_id=run.id))
        conversation.add_input(self._input)
        messages, bus = conversation.messages, run._bus
        while True:
            if bus and bus._used:
                for turn in await take_arrivals(run, bus):
                    conversation.add_turn(turn)
            self._take_steering()
            if conversation.session:
                self._note_grants()
                conversation.save()
            if not messages:
                raise LimitReached("no-prompt", "there is no prompt, and no conversation to go on with")
            if messages[-1].role != "assistant":
                reply = await self._ask()
                await self._act_on(reply)
                if reply.tool_calls or reply.truncated:
                    continue
                if conversation.session:
                    conversation.save()
            elif not self._text:
                self._text = messages[-1].content
            if run._steering or (
                bus and bus._used and not await park(run, bus, agent._limits.park_idle_timeout)
            ):
                continue
            if self._may_end():
                return

    def _may_end(self) -> bool:
        run = self._run
        answer_format = run._link.answer_format if run._link else None
        if answer_format and (problem := answer_format.problem(self._text)):
            if self._corrections >= answer_format.retries:
                raise LimitReached("invalid-answer", problem)
            self._corrections += 1
            self._conversation.add(
                Message("user", answer_format.correction(problem), origin=Origin(kind="correction"))
            )
            return False
        run._steerable = False  # first, so that a message is either seen here or refused
        run._steerable = bool(run._steering)
        return not run._steerable

    def _take_steering(self) -> None:
        while self._run._steering:
            with contextlib.suppress(IndexError):  # its sender took it back
                self._conversation.add(Message("user", self._run._steering.pop(0)))

    def _note_grants(self) -> None:
        agent = self._agent
        if new := set(getattr(agent._provider, "grants", ())).difference(agent._stored_grants):
            agent._stored_grants += tuple(new)
            for tool in sorted(new):
                self._conversation.note(Granted(tool=tool))

    async def _ask(self) -> Reply:
        run, agent, conversation = self._run, self._agent, self._conversation
        check_may_go_on(run)
        tools = tuple(await agent._provider.tools_for_llm()) if agent._provider else ()
        if conversation.overflow:
            tools += (READ_OVERFLOW,)
        instructions = agent._instructions
        if run._link and run._link.answer_format:
            instructions = f"{instructions}\n\n{run._link.answer_format.instructions}".lstrip()
        preamble = (Message("system", instructions),) if instructions else ()
        requester = Requester(run, agent._limits.request_timeout, agent._limits.max_retries)
        while True:
            try:
                return await requester.ask(
                    agent._backends, Request((*preamble, *conversation.messages), tools)
                )
            except BackendError as error:
                if error.kind != "overflow":
                    raise
                if not conversation.elide_oldest_results():
                    raise LimitReached("context-overflow", str(error)) from None

    async def _act_on(self, reply: Reply) -> None:
        agent, conversation = self._agent, self._conversation
        calls = tuple(filter(_is_whole, reply.tool_calls)) if reply.truncated else reply.tool_calls
        if calls:
            calls = conversation.with_unique_ids(calls)
        origin = TRUNCATED if reply.truncated else None
        conversation.add(
            Message("assistant", reply.text, calls, None, False, reply.provider_data, origin), reply.spent
        )
        if reply.text and not reply.text.isspace():
            self._text = reply.text
        if calls:
            tool_round = ToolRound(self._run, conversation, agent._provider, agent._limits.tool_timeout)
            if limit := self._limit_reached(calls):
                tool_round.refuse(calls)
                raise limit
            try:
                await tool_round.execute(calls, agent._concurrent_tools)
            finally:
                self._tool_uses += tool_round.started
        self._cut_offs = self._cut_offs + 1 if reply.truncated and not calls else 0
        if self._cut_offs >= MAX_CUT_OFFS:
            raise LimitReached(
                "output-cap", f"{MAX_CUT_OFFS} replies in a row were cut off by the output limit"
            )
        if reply.truncated:
            conversation.add_cut_off_notice()

    def _limit_reached(self, calls: Sequence[ToolCall]) -> LimitReached | None:
        agent = self._agent
        self._tool_rounds += 1
        if self._tool_rounds > agent._limits.max_rounds:
            return LimitReached("max-rounds", f"it used its {agent._limits.max_rounds} rounds of tool calls")
        exempt = {
            name for name in {c.name for c in calls} if matches(name, (*_ALWAYS_EXEMPT, *agent._exempt))
        }
        if counted := [(call.name, call.arguments) for call in calls if call.name not in exempt]:
            self._repeats = self._repeats + 1 if _same_calls(counted, self._last_calls) else 1
            self._last_calls = counted
            if self._repeats > agent._limits.max_identical_calls:
                detail = (
                    f"it called {counted[0][0]} with the same arguments in {self._repeats} rounds in a row"
                )
                return LimitReached("repeated-calls", detail)
        return None


def _same_calls(first: Sequence[tuple[str, str]], second: Sequence[tuple[str, str]]) -> bool:
    """Whatever the spacing and the order of keys."""
    try:
        return len(first) == len(second) and all(
            name == other_name and (text == other or msgspec.json.decode(text) == msgspec.json.decode(other))
            for (name, text), (other_name, other) in zip(first, second, strict=True)
        )
    except (msgspec.DecodeError, ValueError, RecursionError):
        return False


def _is_whole(call: ToolCall) -> bool:
    try:
        msgspec.json.decode(call.arguments)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return False
    return True
