"""One run of an agent loop, round by round.

What comes next is read off the history, so resuming is no special case.
"""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any

from loguru import logger

from retinue.agent_loop import answers, replies, wording
from retinue.agent_loop.coded import answer_prompts
from retinue.agent_loop.compaction import Compactor
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.model_round import ModelRound
from retinue.agent_loop.opening import Opening, Plan, begin, postpone
from retinue.agent_loop.parking import park, take_arrivals
from retinue.agent_loop.recovery import may_have_started, settle_left_behind
from retinue.agent_loop.replies import MALFORMED
from retinue.agent_loop.round_limits import RoundLimits
from retinue.agent_loop.tool_round import ToolRound
from retinue.backends.base import BackendError
from retinue.protocol import Message, Origin, RunResult
from retinue.protocol import records as r
from retinue.protocol.names import ASK_USER, TASK_WAIT
from retinue.protocol.outcomes import Outcome
from retinue.protocol.text import describe
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.calls import LimitReached, check_not_stopped, current_batch
from retinue.runs.context import resting
from retinue.runs.core import RunCore
from retinue.runs.parts import Delegator, Workflow
from retinue.runs.results import NO_PROMPT
from retinue.stores.base import TranscriptError
from retinue.system.faults import is_fault
from retinue.system.future import release
from retinue.system.port import SystemFailure
from retinue.transcript.run_state import TRUNCATED


class Rounds:
    """This is the body of a run. `runs.parts.Rounds` says what its public methods are for.

    After a restart, `_replayed` has the calls that are made again, and `_interrupted` those of them that may
    already have had an effect. `_mail` is what the run waits on while it has nothing to do.
    """

    __slots__ = (
        "_aside", "_conversation", "_delegators", "_format", "_interrupted", "_limits", "_mail", "_model",
        "_open", "_plan", "_replayed", "_round", "_run", "_workflow", "has_begun", "is_resumed",
    )  # fmt: skip

    def __init__(self, conversation: LoopConversation, plan: Plan) -> None:
        self._conversation, self._run = conversation, conversation.run
        self._plan, self._limits, self._model = plan, RoundLimits(), ModelRound(conversation)
        self._open, self.has_begun, self.is_resumed = True, False, False
        self._format: AnswerFormat | None = None
        self._delegators: list[Delegator] | None = None  # while they are being asked for
        self._replayed: Collection[str] = ()
        self._interrupted: Collection[str] = ()
        self._round: ToolRound | None = None
        self._aside: tuple[asyncio.Task[Any], ...] = ()  # of the calls that go on beside the conversation
        self._mail: asyncio.Future[None] | None = None
        self._workflow: Workflow | None = None  # of the agent's own function

    # For its run and its tools

    @property
    def may_ask_user(self) -> bool:
        return ASK_USER in self._model.tools

    def post(self, text: str, urgent: bool) -> bool:
        return self._is_listening and self.hear(self._conversation.post(text, urgent=urgent))

    @property
    def _is_listening(self) -> bool:
        return self._open and not self._run.cancel_scope.stopped

    def hear(self, posted: r.Posted) -> bool:
        if not self._is_listening:
            return False
        self._conversation.first_heard = self._conversation.first_heard or posted.id
        self.wake()
        if posted.urgent:
            for scope in self._run.scopes:
                scope.hurry()
            self.hurry()
        return True

    def hurry(self) -> None:
        if self._round:
            self._round.hurry()

    def workflow(self, by: r.Starter = "tool") -> Workflow:
        new, batch = self._conversation.settings.new_workflow, current_batch()
        if new and batch:
            batch.workflow = batch.workflow or new(self._run, by)
            return batch.workflow
        if new and by == "code":
            self._workflow = new(self._run, by)
        if self._workflow is None:
            raise RuntimeError("delegate, map and call work only in a Host's coded agent or tool")
        return self._workflow

    def wake(self) -> None:
        if self._mail:
            release(self._mail)

    def note_answer(self, call_id: str, origin: Origin | None) -> None:
        if self._round:
            self._round.answers[call_id] = origin

    def is_replay(self, call_id: str) -> bool:
        return call_id in self._replayed and self._conversation.history.open_call(call_id) is not None

    def offer(self, delegator: Delegator) -> None:
        if self._delegators is not None:
            self._delegators.append(delegator)

    @property
    def may_be_refused(self) -> bool:
        """Whether it is a new run or a compaction, which unfinished work may still rule out."""
        return not self.has_begun and self._plan.mode in ("new", "compact")

    def keep_prompt(self) -> None:
        if not (self.has_begun or self._run.link):  # a child's is in its parent's transcript
            postpone(self._conversation, self._plan)

    def leave(self) -> None:
        conversation, history = self._conversation, self._conversation.history
        for task in self._aside:
            task.cancel()
        if self.has_begun:
            if history.calls or history.side_calls:
                conversation.close_calls(self._interrupted, wording.OUTCOME_UNKNOWN, wording.NEVER_RAN)
                conversation.close_side_calls()
            conversation.note_grants()
        may_read = self.has_begun or (self._run.transcript.loaded and not history.open_run)
        if history.inbox and may_read and not (history.calls or self._run.repeats_result):
            conversation.read_inbox(most=len(history.cancelled) if self._run.has_told_cancel else None)

    # The run's body

    async def __call__(self, run: RunCore) -> RunResult:
        conversation = self._conversation
        try:
            opening = await begin(conversation, self._plan, self._find_delegators)
            if isinstance(opening, RunResult):
                return opening
            self.has_begun, self.is_resumed, self._format = True, opening.resumed, opening.answer_format
            if opening.resumed:
                await self._take_up_calls()
            if self._plan.mode == "compact" and await self._compact():
                return self._result("completed")
            if conversation.settings.code:
                await self._model.declare()
                return await answer_prompts(conversation, self._format, lambda: self.workflow("code"))
            return await self._converse(opening)
        except asyncio.CancelledError as error:
            is_stopped = run.cancel_scope.stopped or not is_fault(error)
            return self._result("cancelled") if is_stopped else self._crashed(error)
        except LimitReached as limit:
            return self._result("failed", limit.reason, str(limit), limit.text)
        except BackendError as error:
            return self._result("failed", "model-error", str(error))
        except TranscriptError as error:
            return self._result("failed", "transcript-error", str(error))
        except SystemFailure as error:
            return self._result("failed", "internal-error", str(error))
        except Exception as error:
            return self._crashed(error)
        finally:
            self._open = False

    def _crashed(self, error: BaseException) -> RunResult:
        logger.exception("A run failed")
        return self._result("failed", "error", describe(error))

    def _result(
        self, outcome: Outcome, reason: str | None = None, detail: str | None = None, text: str = ""
    ) -> RunResult:
        history = self._conversation.history
        state = history.run if self.has_begun else None
        last_text, tool_uses = (state.text, state.tool_uses - len(history.calls)) if state else ("", 0)
        return RunResult(outcome, text or last_text, reason, None, detail, tool_uses)

    async def _take_up_calls(self) -> None:
        """Notes the calls that a restart left open, and makes again those that had been set aside."""
        history = self._conversation.history
        self._replayed, self._interrupted = {*history.calls, *history.side_calls}, may_have_started(history)
        self._limits.take_up(history, self._conversation.settings)
        await self._model.declare()
        for known in list(history.side_calls.values()):
            if not known.by:  # code makes its own again
                self.new_round().take_up_aside(known)

    async def _compact(self) -> bool:
        """Summarises all, and gives whether the run is done. It is not if a message has come meanwhile."""
        history = self._conversation.history
        try:
            await Compactor(self._conversation).summarise_all()
        except LimitReached:
            if not history.inbox:
                raise
        return not history.inbox

    async def _find_delegators(self) -> Sequence[Delegator]:
        delegators = self._delegators = []
        await self._model.declare()
        self._delegators = None
        return delegators

    async def _converse(self, opening: Opening) -> RunResult:
        run, conversation, history = self._run, self._conversation, self._conversation.history
        owed = opening.owed
        if history.run and history.run.at_limit:
            await self._model.last_words(history.run.at_limit)
        while True:
            if history.calls:
                await self._act()
            if self.is_resumed:
                await settle_left_behind(run)
            if (last := conversation.last) and last.origin == TRUNCATED:
                replies.ask_to_go_on(conversation)
            for child in owed:
                conversation.add_answer(child)
            owed, conversation.memory.recovered = (), True
            if history.queued or (run.bus and run.bus.used):
                for turn in await take_arrivals(run):
                    conversation.add_turn(turn)
            check_not_stopped(run)
            if history.inbox:
                conversation.read_inbox()
            if (last := conversation.last) is None:
                return NO_PROMPT
            if last.role != "assistant":
                last = await self._model.ask()
                if last.tool_calls or last.origin == TRUNCATED:
                    continue
            if last.origin == MALFORMED:
                replies.ask_for_a_real_call(conversation)
            elif not await self._has_news() and (result := await self._answer(last)):
                return result

    # What follows a reply

    def new_round(self) -> ToolRound:
        return ToolRound(self._conversation, self._model.tools, self._interrupted, self._keep_aside)

    def _keep_aside(self, task: "asyncio.Task[Any]") -> None:
        self._aside = (task, *(each for each in self._aside if not each.done()))
        self._run.hold()
        task.add_done_callback(lambda _: self._run.release())

    async def _act(self) -> None:
        conversation, settings = self._conversation, self._conversation.settings
        messages = conversation.history.window.messages
        reply = next(each for each in reversed(messages) if each.role == "assistant")
        if limit := self._limits.begin(reply.tool_calls, settings):
            self._run.record(limit)
            await self._model.last_words(limit)
        giving_up = getattr(settings.provider, "giving_up", None)
        if giving_up and (words := giving_up(messages)):
            conversation.close_calls((), "", wording.NEVER_RAN)
            conversation.add(Message("assistant", words))
            raise LimitReached("circling", "it kept starting agents, and they got no further", words)
        self._round = self.new_round()
        try:
            await self._round.execute(self._limits.warning)
        finally:
            self._round = None
        self._limits.end(reply.tool_calls, conversation.history)
        self._replayed, self._interrupted = {*self._replayed} & conversation.history.side_calls.keys(), ()
        if reply.origin == TRUNCATED:
            conversation.add_notice("cut-off-call", wording.CUT_OFF)

    async def _has_news(self) -> bool:
        """Waits for the children and calls that are still under way, if any."""
        run, history = self._run, self._conversation.history
        quiet, self._mail = True, run.loop.create_future()
        if run.bus and run.bus.used and not history.inbox:
            quiet = await park(run, run.bus, self._conversation.settings, self._mail)
        if quiet and history.side_calls and not history.inbox:
            quiet = False
            for scope in run.scopes:
                scope.give_up_questions()
            with run.clock, resting():
                await self._mail
        check_not_stopped(run)  # an ancestor's stop quiets the bus too, and may do so before it gets here
        return bool(history.inbox) or not quiet

    async def _answer(self, last: Message) -> RunResult | None:
        """Checks the model's answer and gives the result, or None if the model has been sent back to work."""
        conversation, link = self._conversation, self._run.link
        if TASK_WAIT in self._model.tools and answers.remind_of_children(conversation):
            return None
        result = answers.checked(conversation, last, self._result("completed"), self._format)
        if result is None or not (link.hooks if link else self._run.hooks):
            return result
        self._open = link is None  # what came to a child now would be read after the hooks had seen its end
        if (result := await answers.reviewed(conversation, result)) is None:
            self._open = True
        return result
