"""One run of an agent loop, round by round.

What comes next is read off the history, so resuming is no special case.
"""

import asyncio
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import msgspec
from loguru import logger

from retinue.agent_loop import replies, wording
from retinue.agent_loop.additions import prepare_request
from retinue.agent_loop.coded import answer_prompts
from retinue.agent_loop.compaction import Compactor
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.long_texts import READER, without_idle_reader
from retinue.agent_loop.opening import Opening, Plan, begin, postpone
from retinue.agent_loop.parking import park, take_arrivals
from retinue.agent_loop.recovery import may_have_started, settle_left_behind
from retinue.agent_loop.replies import MALFORMED
from retinue.agent_loop.requests import Requester
from retinue.agent_loop.round_limits import RoundLimits
from retinue.agent_loop.tool_round import ToolRound
from retinue.backends.base import BackendError
from retinue.protocol import Message, Origin, Reply, Request, RunResult, ToolSpec
from retinue.protocol import records as r
from retinue.protocol.limits import MAX_CALLS_IN_REPLY
from retinue.protocol.names import ASK_USER, TASK_WAIT
from retinue.protocol.outcomes import Outcome
from retinue.protocol.text import describe
from retinue.runs import hooks
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.calls import LimitReached, check_may_go_on, check_not_stopped, current_batch
from retinue.runs.context import resting
from retinue.runs.core import RunCore
from retinue.runs.ending import review_answer
from retinue.runs.parts import Delegator, Workflow
from retinue.runs.results import NO_PROMPT
from retinue.stores.base import TranscriptError
from retinue.system.future import release
from retinue.system.port import SystemFailure
from retinue.transcript.run_state import TRUNCATED

_MAX_REFUSALS = 40
_MAX_ROOT_SENT_BACK = 8


class Rounds:
    """This is the body of a run. `runs.parts.Rounds` says what its public methods are for.

    After a restart, `_replayed` has the calls that are made again, and `_interrupted` those of them that may
    already have had an effect. `_mail` is what the run waits on while it has nothing to do.
    """

    __slots__ = (
        "_aside", "_compactor", "_conversation", "_delegators", "_format", "_interrupted", "_limits", "_mail",
        "_open", "_plan", "_replayed", "_round", "_run", "_tools", "_workflow", "has_begun", "is_resumed",
    )  # fmt: skip

    def __init__(self, conversation: LoopConversation, plan: Plan) -> None:
        self._conversation, self._run = conversation, conversation.run
        self._plan, self._limits = plan, RoundLimits()
        self._compactor: Compactor | None = None
        self._open, self.has_begun, self.is_resumed = True, False, False
        self._tools: Mapping[str, ToolSpec] = {}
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
        return ASK_USER in self._tools

    def post(self, text: str, urgent: bool) -> bool:
        return self._is_listening and self.hear(self._conversation.post(text, urgent=urgent))

    @property
    def _is_listening(self) -> bool:
        return self._open and not self._run.cancel_scope.stopped

    def hear(self, posted: r.Posted) -> bool:
        if not self._is_listening:
            return False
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
            conversation.read_inbox()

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
                await self._declare()
                return await answer_prompts(conversation, self._format, lambda: self.workflow("code"))
            return await self._converse(opening)
        except asyncio.CancelledError:
            return self._result("cancelled")
        except LimitReached as limit:
            return self._result("failed", limit.reason, str(limit), limit.text)
        except BackendError as error:
            return self._result("failed", "model-error", str(error))
        except TranscriptError as error:
            return self._result("failed", "transcript-error", str(error))
        except SystemFailure as error:
            return self._result("failed", "internal-error", str(error))
        except Exception as error:
            logger.exception("A run failed")
            return self._result("failed", "error", describe(error))
        finally:
            self._open = False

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
        await self._declare()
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
        await self._declare()
        self._delegators = None
        return delegators

    async def _converse(self, opening: Opening) -> RunResult:
        run, conversation, history = self._run, self._conversation, self._conversation.history
        owed = opening.owed
        if history.run and history.run.at_limit:
            await self._last_words(history.run.at_limit)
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
                conversation.settings = conversation.memory.settings
                if run.hooks or conversation.settings.notes_near:
                    await prepare_request(conversation)
                last = self._add_reply(*await self._request(await self._declare()))
                if last.tool_calls or last.origin == TRUNCATED:
                    continue
            if last.origin == MALFORMED:
                replies.ask_for_a_real_call(conversation)
            elif not await self._has_news() and (result := await self._answer(last)):
                return result

    # A request

    async def _declare(self) -> tuple[ToolSpec, ...]:
        settings, guard = self._conversation.settings, self._run.shared.guard
        if not (provider := settings.provider):
            self._tools = {}
            return ()
        tools = tuple(await (guard(provider) if guard else provider).tools_for_llm())
        if settings.reads_long_texts:  # from the start, since a change of tools would spoil the prompt cache
            tools += (READER,)
        self._tools = {tool.name: tool for tool in tools}
        return tools

    def _add_reply(self, reply: Reply, requester: Requester) -> Message:
        if (count := len(reply.tool_calls)) > MAX_CALLS_IN_REPLY:
            if reply.spent:
                self._run.record(r.SpendAdded(spent=reply.spent))
            raise LimitReached(
                "too-many-calls", f"a reply had {count:,} calls, and the limit is {MAX_CALLS_IN_REPLY:,}"
            )
        reads_text_calls = not getattr(requester.backend, "native_calls", False)
        message = replies.read_reply(self._conversation, reply, self._tools, reads_text_calls)
        calls = message.tool_calls
        made_up = tuple(call.id for call in calls if call.name not in self._tools) if calls else ()
        self._run.record(r.MessageAdded(message=message, spent=reply.spent, made_up=made_up))
        check_not_stopped(self._run)
        for cap in requester.caps:
            if cap.unpriced:  # even if this reply is the answer
                check_may_go_on(self._run)
        return message

    async def _request(self, tools: tuple[ToolSpec, ...]) -> tuple[Reply, Requester]:
        run, conversation, settings = self._run, self._conversation, self._conversation.settings
        check_may_go_on(run)
        conversation.note_grants()
        instructions = conversation.instructions()
        if conversation.window_size < math.inf:
            await self._compactor_for(instructions, tools).keep_within()
        for refusals in range(_MAX_REFUSALS):
            await run.save()  # so that a crash loses no reply but the one in flight
            messages = conversation.history.view()
            if shorten := getattr(settings.provider, "shorten", None):
                messages = shorten(messages)
            request = Request((*instructions, *messages), tools and without_idle_reader(tools, messages))
            requester = Requester(run, settings.limits)
            try:
                reply = await requester.ask(settings.backends, request)
            except BackendError as error:
                if error.kind != "overflow":
                    raise
                refusal = error
            else:
                if reply.spent and reply.spent.input_tokens and conversation.window_size < math.inf:
                    self._compactor_for(instructions, tools).learn(reply.spent.input_tokens)
                return reply, requester
            if not await self._compactor_for(instructions, tools).make_room_after(
                refusal, is_first=not refusals
            ):
                break
        raise LimitReached("context-overflow", str(refusal))

    def _compactor_for(self, instructions: Sequence[Message], tools: Sequence[ToolSpec]) -> Compactor:
        if self._compactor is None or self._compactor.preamble != (instructions, tools):
            self._compactor = Compactor(self._conversation, instructions, tools)
        return self._compactor

    # What follows a reply

    def new_round(self) -> ToolRound:
        return ToolRound(self._conversation, self._tools, self._interrupted, self._keep_aside)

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
            await self._last_words(limit)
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

    async def _last_words(self, limit: r.RunAtLimit) -> NoReturn:
        """Makes one more request, with no tools, so that what the agent has found comes back."""
        conversation, reason, detail = self._conversation, limit.reason, limit.detail
        conversation.close_calls((), "", wording.at_limit(detail))
        if (last := conversation.last) and last.role == "assistant":  # it had them before a restart
            raise LimitReached(reason, detail, last.content)
        try:
            reply, _ = await self._request(())
        except (BackendError, LimitReached):
            raise LimitReached(reason, detail) from None
        if reply.text.strip() and not reply.tool_calls:
            conversation.add(Message("assistant", reply.text), reply.spent)
        elif reply.spent:
            self._run.record(r.SpendAdded(spent=reply.spent))
        raise LimitReached(reason, detail, reply.text.strip() and reply.text)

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
        state, result = conversation.history.run, self._result("completed")
        if TASK_WAIT in self._tools and replies.remind_of_children(conversation):
            return None
        if not (last.content.strip() or (state and state.text_is_cut)):
            if state and state.replied and replies.ask_again(conversation, "empty", wording.EMPTY, 2):
                return None
            result = msgspec.structs.replace(result, text="")  # an earlier remark is no report
        if form := self._format:
            checked = form.check(result)
            if checked.outcome != "completed":
                if conversation.count_notices("correction", in_a_row=False) >= form.retries:
                    raise LimitReached("invalid-answer", checked.detail or "")
                conversation.add_notice("correction", form.correction(checked.detail or ""))
                return None
            result = checked
        if not (link.hooks if link else self._run.hooks):
            return result
        sent_back = conversation.count_notices("sent-back", in_a_row=False)
        if link:
            self._open = False  # what came now would be read after the hooks had seen the end
            ruling = await review_answer(self._run, result, sent_back)
        else:
            refusal = await hooks.before_answer(self._run, result, may_go_on=sent_back < _MAX_ROOT_SENT_BACK)
            if conversation.history.inbox and not refusal:
                return None
            ruling = refusal or result
        if isinstance(ruling, hooks.Deny):
            self._open = True
            conversation.add_notice("sent-back", wording.sent_back(ruling.reason))
            return None
        return ruling
