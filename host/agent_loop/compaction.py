"""Keeping a conversation within its model's window. Sizes are in characters.

Each step is taken only if those before it leave too much:

    pointers   results, arguments, answers and attachments that the model has read
    summary    the oldest turns, which go behind a pointer too; a summary that fails is tried at the next
    excerpts   what the model has yet to read, and last of all the request itself
    cut        if even excerpts are too many, the unread messages go behind that pointer as well
"""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.head import OPEN_WORK, skills_in_use, write_head
from retinue.agent_loop.long_texts import NOTICE_SIZE, fair_share
from retinue.agent_loop.summaries import summarise
from retinue.backends.base import BackendError
from retinue.protocol import Compacted, Message, ToolCall, ToolSpec
from retinue.protocol import records as r
from retinue.protocol.text import excerpt, json_object
from retinue.runs.calls import LimitReached
from retinue.transcript.history import size_of
from retinue.transcript.reading import encode

# Shares of the room that the instructions and tools leave. Steps are large, so that the prompt cache holds
# between them.
_FULL, _AFTER_POINTERS, _KEPT_BY_SUMMARY, _SUMMARY = 0.85, 0.5, 0.2, 0.12
_UNREAD_ATTACHMENTS = 0.7
_BELOW_REFUSAL = (0.9, 0.7)  # the first time, and after that
_WORTH_A_POINTER = 600
_POINTER_HEAD = 120
_BACKLOG = 8  # stretches that wait for a summary; older ones stay behind the pointer only

Step = Literal["pointers", "summary", "cut", "excerpts"]


class Compactor:
    """Shortens a conversation to fit beside these instructions and tools."""

    def __init__(
        self,
        conversation: LoopConversation,
        instructions: Sequence[Message] = (),
        tools: Sequence[ToolSpec] = (),
    ) -> None:
        self._conversation, self._history, self.preamble = (
            conversation,
            conversation.history,
            (instructions, tools),
        )
        self._texts = conversation.memory.long_texts
        self._fixed = sum(map(size_of, instructions)) + (len(encode(tools)) if tools else 0)

    @property
    def _room(self) -> float:
        return self._conversation.window_size - self._fixed

    def learn(self, input_tokens: int) -> None:
        """Learns the size of a token from the request that has just been answered."""
        ratio = (self._fixed + self._history.size) / input_tokens
        self._conversation.memory.characters_per_token = min(4, max(1, ratio))

    async def keep_within(self) -> None:
        if self._conversation.settings.compact and 0 < self._room * _FULL < self._history.size:
            await self._shorten()

    async def make_room_after(self, refusal: BackendError, *, is_first: bool) -> bool:
        """Shortens after the model has refused a request as too long. Gives False if nothing could go."""
        history, memory = self._history, self._conversation.memory
        size, known = history.size, memory.refused_size
        named = (refusal.window or math.inf) * memory.characters_per_token - self._fixed
        if named > 0:
            memory.refused_size = self._fixed + min(size * _BELOW_REFUSAL[0 if is_first else 1], named)
            await self._shorten()
        if history.size >= size:
            memory.refused_size = known  # the fault is not the conversation's length
        return history.size < size

    async def summarise_all(self) -> None:
        """Summarises all that the model has read. If no summary can be made, nothing is changed."""
        history = self._history
        read = self._boundary_before(self._first_unread())
        if read or history.window.aside.unsummarised:
            most = int(min(self._room, max(4000, 4 * history.size)) * _SUMMARY)
            summary, waiting = await self._summarise(read, most)
            if waiting is not None:
                raise LimitReached("model-error", "no summary could be made, so nothing was changed")
            self._set_aside(read, summary, None)

    async def _shorten(self) -> None:
        history, room = self._history, self._room
        self._point_to_what_is_read()
        if not self._conversation.settings.compact:
            return
        if history.size > room * _AFTER_POINTERS and (oldest := self._oldest_turns(room)):
            self._set_aside(oldest, *await self._summarise(oldest, int(room * _SUMMARY)))
        if history.size > room * _FULL:
            self._cut_head(room)
        if history.size > room:
            self._point_to_unread_attachments(room * _UNREAD_ATTACHMENTS)
        if history.size > room * _FULL:
            self._excerpt_unread(room * (_FULL - 0.05), with_request=False)
        if history.size > room:
            self._excerpt_unread(room * _AFTER_POINTERS, with_request=True)
        if history.size > room:
            self._set_unread_aside(room)

    def _first_unread(self) -> int:
        messages = self._history.window.messages
        return next(
            (index + 1 for index in reversed(range(len(messages))) if messages[index].role == "assistant"), 0
        )

    def _boundary_before(self, index: int) -> int:
        """Finds the nearest place to cut that keeps each result with its call."""
        messages = self._history.window.messages
        while 0 < index < len(messages) and messages[index].role == "tool":
            index -= 1
        return index

    def _skills(self) -> set[int]:
        """Gives where the skills in use stand among the messages in view."""
        return {skill.index - self._history.window.base for skill in skills_in_use(self._history, self._room)}

    # Pointers and excerpts

    def _point_to_what_is_read(self) -> None:
        history = self._history
        excess = history.size - self._room * _AFTER_POINTERS
        shorter, skills = {}, self._skills()
        for index, message in enumerate(history.window.messages[: self._first_unread()]):
            if excess > 0 and size_of(message) > _WORTH_A_POINTER and index not in skills:
                pointer = self._pointer_to(message)
                if (saved := size_of(message) - size_of(pointer)) > 0:
                    shorter[index], excess = pointer, excess - saved
        self._replace("pointers", shorter)

    def _pointer_to(self, message: Message) -> Message:
        if message.role == "assistant":
            return replace(message, tool_calls=tuple(map(self._with_short_arguments, message.tool_calls)))
        if message.role == "tool" or (message.origin and message.origin.kind == "subagent"):
            message = self._texts.shorten(message, _POINTER_HEAD)
        return self._texts.without_attachments(message)

    def _with_short_arguments(self, call: ToolCall) -> ToolCall:
        if len(call.arguments) <= _WORTH_A_POINTER:
            return call
        if (arguments := json_object(call.arguments)) is None:
            arguments = {"arguments": call.arguments}
        for key, value in arguments.items():
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            if len(text) > _WORTH_A_POINTER:
                arguments[key] = self._texts.excerpt(text, _POINTER_HEAD)
        return replace(call, arguments=msgspec.json.encode(arguments).decode())

    def _point_to_unread_attachments(self, left: float) -> None:
        """Shows the first attachments that fit and points to the rest. None can be cut."""
        messages, first, shorter = self._history.window.messages, self._first_unread(), {}
        for index, message in enumerate(messages[first:], first):
            if (weight := sum(each.weight for each in message.attachments)) <= left:
                left -= weight
            else:
                shorter[index] = self._texts.without_attachments(message)
        self._replace("excerpts", shorter)

    def _excerpt_unread(self, target: float, *, with_request: bool) -> None:
        """Cuts the unread messages to one size, so that the longest lose the most."""
        history = self._history
        window, first, skills = history.window, self._boundary_before(self._first_unread()), self._skills()
        sizes = {
            index: len(message.content)
            for index, message in enumerate(window.messages[first:], first)
            if with_request or ((message.role != "user" or message.origin) and index not in skills)
        }
        share = fair_share(sizes.values(), target - (history.size - sum(sizes.values())))
        size, shorten = max(_POINTER_HEAD, share - NOTICE_SIZE), self._texts.shorten
        excerpts = {index: shorten(window.messages[index], size) for index in sizes if sizes[index] > share}
        self._replace("excerpts", {i: each for i, each in excerpts.items() if each is not window.messages[i]})

    def _replace(self, step: Step, shorter: dict[int, Message]) -> None:
        if shorter:
            window = self._history.window
            messages = tuple((window.base + index, message) for index, message in shorter.items())
            head = self._head(window.base, window.summary, self._aside())
            self._record(step, r.Shrunk(before=messages[-1][0] + 1, messages=messages, head=head))

    # Summaries

    def _oldest_turns(self, room: float) -> int:
        """Counts the messages that a summary is to stand for, or gives 0 if it would save too little."""
        messages = self._history.window.messages
        count = self._first_unread()
        kept = sum(map(size_of, messages[count:]))
        while count and kept + size_of(messages[count - 1]) <= room * _KEPT_BY_SUMMARY:
            count -= 1
            kept += size_of(messages[count])
        while count < self._first_unread() and messages[count].role == "tool":
            count += 1
        count = self._boundary_before(count)
        return count if sum(map(size_of, messages[:count])) > room * _SUMMARY else 0

    async def _summarise(self, count: int, most: int) -> tuple[str, tuple[str, ...] | None]:
        """Works the stretches that wait for a summary into it, and then the first `count` messages.

        Gives the summary as far as it got and, unless that was all the way, the stretches that still wait.
        """
        window = self._history.window
        summary, waiting = window.summary, window.aside.unsummarised
        for done in range(len(waiting) + 1):
            messages = (
                await self._texts.messages_at(waiting[done]) if waiting[done:] else window.messages[:count]
            )
            if messages:
                text = await summarise(self._conversation, summary, messages, most, self._room)
                if not text:
                    return summary, waiting[done:]
                summary = self._texts.excerpt(text, most)
        return summary, None

    def _set_aside(self, count: int, summary: str, waiting: tuple[str, ...] | None, unread: str = "") -> None:
        """Puts the first `count` messages behind a pointer. With `waiting`, `summary` does not cover them.

        The old head goes with them, so each pointer leads to the one before.
        """
        history, window, aside = self._history, self._history.window, self._aside()
        base = window.base + count
        leaving = list(map(self._texts.without_attachments, window.messages[:count]))
        place = self._texts.keep(wording.as_text([window.head, *leaving] if window.head else leaving))
        if waiting is not None:
            stretch = self._texts.keep(encode(leaving).decode())
            if not (place and stretch):
                return  # too long is better than lost
            waiting = (*waiting, stretch)[-_BACKLOG:]
        aside = r.SetAside(
            place=place or aside.place,
            unsummarised=waiting or (),
            unread=unread or aside.unread,
            skills=tuple(skill for skill in skills_in_use(history, self._room) if skill.index < base),
        )
        head = self._head(base, summary, aside)
        if not unread or len(head) < history.size:
            record = r.Summarised(before=base, text=summary, head=head, aside=aside)
            self._record("cut" if waiting else "summary", record)

    def _set_unread_aside(self, room: float) -> None:
        window = self._history.window
        if window.messages:
            unread = window.messages[self._first_unread() :]
            origins = (each.origin for each in unread if each.origin and each.origin.kind == "subagent")
            agents = excerpt(", ".join(str(each.agent_id) for each in origins), max(1, int(room * OPEN_WORK)))
            notice = wording.unread(len(unread), agents)
            self._set_aside(len(window.messages), window.summary, window.aside.unsummarised, notice)

    def _cut_head(self, room: float) -> None:
        """Writes the head again, since its summary and skills may date from when the window seemed larger."""
        window, aside = self._history.window, self._aside()
        if window.head and window.base:
            summary = self._texts.excerpt(window.summary, int(room * _SUMMARY))
            head = self._head(window.base, summary, aside)
            if len(head) + NOTICE_SIZE < len(window.head.content):
                self._record("cut", r.Summarised(before=window.base, text=summary, head=head, aside=aside))

    def _aside(self) -> r.SetAside:
        """Gives what is set aside, without the notice of unread messages once the model has read that."""
        aside = self._history.window.aside
        return replace(aside, unread="") if self._first_unread() else aside

    def _head(self, base: int, summary: str, aside: r.SetAside) -> str:
        return write_head(self._history, self._texts, base, summary, aside, self._room)

    def _record(self, step: Step, record: r.Payload) -> None:
        run, before = self._conversation.run, self._history.size
        run.record(record)
        run.publish(Compacted(step, before, self._history.size))
