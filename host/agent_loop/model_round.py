"""The model's half of a round: declare the tools, make room, send the request, and record the reply."""

import math
from collections.abc import Mapping, Sequence
from typing import NoReturn

from retinue.agent_loop import replies, wording
from retinue.agent_loop.additions import prepare_request
from retinue.agent_loop.compaction import Compactor
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.long_texts import READER, without_idle_reader
from retinue.agent_loop.requests import Requester
from retinue.backends.base import BackendError
from retinue.protocol import Message, Reply, Request, ToolSpec
from retinue.protocol import records as r
from retinue.protocol.limits import MAX_CALLS_IN_REPLY
from retinue.runs.calls import LimitReached, check_may_go_on, check_not_stopped

_MAX_REFUSALS = 40


class ModelRound:
    """Makes one run's requests. `tools` are those that the model was last offered, by name."""

    __slots__ = ("_compactor", "_conversation", "_run", "tools")

    def __init__(self, conversation: LoopConversation) -> None:
        self._conversation, self._run = conversation, conversation.run
        self._compactor: Compactor | None = None
        self.tools: Mapping[str, ToolSpec] = {}

    async def declare(self) -> tuple[ToolSpec, ...]:
        """Asks the provider for its tools, which may differ from one request to the next."""
        settings, guard = self._conversation.settings, self._run.shared.guard
        if not (provider := settings.provider):
            self.tools = {}
            return ()
        tools = tuple(await (guard(provider) if guard else provider).tools_for_llm())
        if settings.reads_long_texts:  # from the start, since a change of tools would spoil the prompt cache
            tools += (READER,)
        self.tools = {tool.name: tool for tool in tools}
        return tools

    async def ask(self) -> Message:
        """Has the model reply to the conversation as it stands, and records the reply."""
        conversation = self._conversation
        conversation.settings = conversation.memory.settings
        if self._run.hooks or conversation.settings.notes_near:
            await prepare_request(conversation)
        return self._add_reply(*await self._request(await self.declare()))

    def _add_reply(self, reply: Reply, requester: Requester) -> Message:
        if (count := len(reply.tool_calls)) > MAX_CALLS_IN_REPLY:
            if reply.spent:
                self._run.record(r.SpendAdded(spent=reply.spent))
            raise LimitReached(
                "too-many-calls", f"a reply had {count:,} calls, and the limit is {MAX_CALLS_IN_REPLY:,}"
            )
        reads_text_calls = not getattr(requester.backend, "native_calls", False)
        message = replies.read_reply(self._conversation, reply, self.tools, reads_text_calls)
        calls = message.tool_calls
        made_up = tuple(call.id for call in calls if call.name not in self.tools) if calls else ()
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

    async def last_words(self, limit: r.RunAtLimit) -> NoReturn:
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
