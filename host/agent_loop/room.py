"""Keeping a conversation within its model's window. Sizes are in characters.

Each step is taken only if those before it leave too much:

    pointers   results, arguments and answers that the model has read
    summary    the oldest turns; if no summary can be had, they are cut
    excerpts   what the model has yet to read, and last of all the request itself
    cut        if even excerpts are too many, the unread messages go to one file
"""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import Conversation
from retinue.agent_loop.recovery import kept_worktree
from retinue.agent_loop.summaries import summarise
from retinue.backends.base import Backend, BackendError
from retinue.protocol import Compacted, Message, Spent, ToolCall, ToolSpec
from retinue.protocol import records as r
from retinue.protocol.text import excerpt, one_line
from retinue.transcript.children import Children
from retinue.transcript.history import size_of
from retinue.transcript.reading import encode

# Shares of the room that the instructions and tools leave. Steps are large, so that the prompt cache holds
# between them.
_FULL, _AFTER_POINTERS, _KEPT_BY_SUMMARY, _SUMMARY, _OPEN_WORK = 0.85, 0.5, 0.2, 0.12, 0.15
_BELOW_REFUSAL = (0.9, 0.7)  # the first time, and after that
_WORTH_A_POINTER = 600
_POINTER_HEAD = 120
_NOTICE = 260  # about the size of an excerpt's notice
_FINISHED_LISTED = 20


class Room:
    __slots__ = ("_conversation", "_preamble", "_refusals")

    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self._refusals = conversation, 0
        self._preamble: tuple[Sequence[Message], Sequence[ToolSpec], int | None] = ((), (), 0)

    def fix(self, instructions: Sequence[Message], tools: Sequence[ToolSpec]) -> None:
        if (instructions, tools) != self._preamble[:2]:
            self._preamble = (instructions, tools, None)

    @property
    def fixed(self) -> int:
        """The size of the instructions and tools."""
        instructions, tools, size = self._preamble
        if size is None:
            size = sum(map(size_of, instructions)) + (len(encode(tools)) if tools else 0)
            self._preamble = (instructions, tools, size)
        return size

    @property
    def page(self) -> int:
        """How much of a long text may be read at once."""
        return int(max(500, min(self.window / 5, 1e6)))

    @property
    def window(self) -> float:
        """As far as it is known."""
        settings, memory = self._conversation.settings, self._conversation.memory
        tokens = settings.limits.context_window or max(map(_window_of, settings.backends))
        return min(tokens * memory.characters_per_token, memory.refused_size)

    @property
    def _room(self) -> float:
        return self.window - self.fixed

    def learn(self, spent: Spent | None) -> None:
        """From the request that has just been answered."""
        self._refusals = 0
        if spent and spent.input_tokens and self.window < math.inf:
            ratio = (self.fixed + self._conversation.history.size) / spent.input_tokens
            self._conversation.memory.characters_per_token = min(4, max(1, ratio))

    async def keep_within(self) -> None:
        if (
            self.window < math.inf
            and self._conversation.settings.compact
            and 0 < self._room * _FULL < self._conversation.history.size
        ):
            await self._shorten()

    async def make_after(self, refusal: BackendError) -> bool:
        """False if nothing more can go."""
        history, memory = self._conversation.history, self._conversation.memory
        size, known = history.size, memory.refused_size
        named = (getattr(refusal, "window", None) or math.inf) * memory.characters_per_token - self.fixed
        room = size * _BELOW_REFUSAL[min(self._refusals, 1)]
        memory.refused_size = self.fixed + (min(room, named) if named > 0 else room)
        self._refusals += 1
        if named > 0:
            await self._shorten()
        if history.size >= size:
            memory.refused_size = known  # the fault is not the conversation's length
        return history.size < size

    async def summarise_all(self) -> None:
        window = self._conversation.history.window
        if read := self._boundary_before(self._first_unread()):
            await self._summarise(read, min(self._room, max(4000, 4 * sum(map(size_of, window.messages)))))

    async def _shorten(self) -> None:
        history, room = self._conversation.history, self._room
        self._point_to_what_is_read()
        if not self._conversation.settings.compact:
            return
        if history.size > room * _AFTER_POINTERS and (oldest := self._oldest_turns(room)):
            await self._summarise(oldest, room)
        if history.size > room * _FULL:
            self._cut_summary(room)
        if history.size > room * _FULL:
            self._excerpt_unread(room * (_FULL - 0.05), with_request=False)
        if history.size > room:
            self._excerpt_unread(room * _AFTER_POINTERS, with_request=True)
        if history.size > room:
            self._set_unread_aside(room)

    def _first_unread(self) -> int:
        messages = self._conversation.history.window.messages
        return next(
            (index + 1 for index in reversed(range(len(messages))) if messages[index].role == "assistant"), 0
        )

    def _boundary_before(self, index: int) -> int:
        """A result stays with its call."""
        messages = self._conversation.history.window.messages
        while 0 < index < len(messages) and messages[index].role == "tool":
            index -= 1
        return index

    # Pointers and excerpts

    def _point_to_what_is_read(self) -> None:
        history = self._conversation.history
        excess = history.size - self._room * _AFTER_POINTERS
        shorter = {}
        for index, message in enumerate(history.window.messages[: self._first_unread()]):
            if excess > 0 and size_of(message) > _WORTH_A_POINTER:
                pointer = self._pointer_to(message)
                if (saved := size_of(message) - size_of(pointer)) > 0:
                    shorter[index], excess = pointer, excess - saved
        self._replace("pointers", shorter)

    def _pointer_to(self, message: Message) -> Message:
        if message.role == "assistant":
            return replace(message, tool_calls=tuple(map(self._with_short_arguments, message.tool_calls)))
        is_answer = message.origin is not None and message.origin.kind == "subagent"
        return self._excerpt(message, _POINTER_HEAD) if message.role == "tool" or is_answer else message

    def _with_short_arguments(self, call: ToolCall) -> ToolCall:
        if len(call.arguments) <= _WORTH_A_POINTER:
            return call
        try:
            arguments = msgspec.json.decode(call.arguments, type=dict)
        except (msgspec.DecodeError, ValueError, RecursionError):
            arguments = {"arguments": call.arguments}
        for key, value in arguments.items():
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            if len(text) > _WORTH_A_POINTER:
                arguments[key] = self._conversation.memory.long_texts.excerpt(text, _POINTER_HEAD)
        return replace(call, arguments=msgspec.json.encode(arguments).decode())

    def _excerpt(self, message: Message, size: int) -> Message:
        whose = message.origin.agent_id if message.origin and message.origin.kind == "subagent" else None
        text = self._conversation.memory.long_texts.excerpt(message.content, size, whose)
        return replace(message, content=text) if len(text) < len(message.content) else message

    def _excerpt_unread(self, target: float, *, with_request: bool) -> None:
        """The longest lose the most: all are cut to one size."""
        history = self._conversation.history
        window, first = history.window, self._boundary_before(self._first_unread())
        sizes = {
            index: len(message.content)
            for index, message in enumerate(window.messages[first:], first)
            if with_request or message.role != "user" or message.origin
        }
        share = _fair_share(sorted(sizes.values()), target - (history.size - sum(sizes.values())))
        size = max(_POINTER_HEAD, int(share) - _NOTICE)
        longer = (index for index in sizes if sizes[index] > size + _NOTICE)
        excerpts = {index: self._excerpt(window.messages[index], size) for index in longer}
        self._replace("excerpts", {i: each for i, each in excerpts.items() if each is not window.messages[i]})

    def _replace(self, step: Literal["pointers", "excerpts"], shorter: dict[int, Message]) -> None:
        if shorter:
            window = self._conversation.history.window
            messages = tuple((window.base + index, message) for index, message in shorter.items())
            head = self._head(window.base, window.summary, self._room)
            self._record(step, r.Shrunk(before=messages[-1][0] + 1, messages=messages, head=head))

    # Summaries

    def _oldest_turns(self, room: float) -> int:
        """How many messages a summary is to stand for. None, if it would save too little to be worth it."""
        messages = self._conversation.history.window.messages
        count = self._first_unread()
        kept = sum(map(size_of, messages[count:]))
        while count and kept + size_of(messages[count - 1]) <= room * _KEPT_BY_SUMMARY:
            count -= 1
            kept += size_of(messages[count])
        while count < self._first_unread() and messages[count].role == "tool":
            count += 1
        count = self._boundary_before(count)
        return count if sum(map(size_of, messages[:count])) > room * _SUMMARY else 0

    async def _summarise(self, count: int, room: float) -> None:
        window = self._conversation.history.window
        before, most = window.base + count, int(room * _SUMMARY)
        earlier = [Message("user", wording.summary(window.summary))] if window.summary else []
        text = await summarise(self._conversation, [*earlier, *window.messages[:count]], most, room)
        kept = excerpt(text or window.summary, max(most, 1))
        head = self._head(before, kept, room, [] if text else [wording.CUT])
        self._record("summary" if text else "cut", r.Summarised(before=before, text=kept, head=head))

    def _cut_summary(self, room: float) -> None:
        """One that was written when the window seemed larger."""
        window, most = self._conversation.history.window, max(int(room * _SUMMARY), 1)
        if len(window.summary) > most + 1:
            kept = excerpt(window.summary, most)
            head = self._head(window.base, kept, room)
            self._record("cut", r.Summarised(before=window.base, text=kept, head=head))

    def _set_unread_aside(self, room: float) -> None:
        history = self._conversation.history
        window, unread = history.window, history.window.messages[self._first_unread() :]
        whole = "\n\n".join(map(wording.as_text, history.view())).encode(errors="replace")
        if window.messages and (place := self._conversation.memory.long_texts.keep(whole)):
            agents = ", ".join(
                each.origin.agent_id for each in unread if each.origin and each.origin.agent_id
            )
            notice = wording.unread(len(unread), excerpt(agents, max(1, int(room * _OPEN_WORK))), place)
            head = self._head(history.length, window.summary, room, [notice])
            if len(head) < history.size:
                self._record("cut", r.Summarised(before=history.length, text=window.summary, head=head))

    def _record(self, step: Literal["pointers", "summary", "cut", "excerpts"], record: r.Payload) -> None:
        run, history = self._conversation.run, self._conversation.history
        before = history.size
        run.record(record)
        run.publish(Compacted(step, before, history.size))

    # What must stay in view

    def _head(self, base: int, summary: str, room: float, notices: Sequence[str] = ()) -> str:
        """The first message, which stands for those before `base` and names the work that is open."""
        history, long_texts = self._conversation.history, self._conversation.memory.long_texts
        lines = _open_work(history.children, all_of_it=base > 0)
        if not (base or lines):
            return ""
        if history.window.head and not (notices or self._first_unread()):  # the model has not read it yet
            notices = wording.UNREAD_NOTICE.findall(history.window.head.content)
        parts = [wording.SHORTENED, *([wording.summary(summary)] if summary else []), *notices]
        if base and history.told:
            parts.append(wording.changed_facts(history.told.values()))
        if request := [text for index, text in history.window.request if index < base]:
            text, most = wording.current_request(request), int(room * _AFTER_POINTERS)
            parts.append(
                text if len(text) <= max(room * _FULL, most + _NOTICE) else long_texts.excerpt(text, most)
            )
        if lines:
            left = max(room * _OPEN_WORK, 1000)
            listed = [line for line in lines if (left := left - len(line)) > 0] or lines[:1]
            parts.append(wording.open_work(listed, len(lines) - len(listed)))
        return "\n\n".join(parts)


def _window_of(backend: Backend) -> float:
    return getattr(backend, "context_window", None) or math.inf


def _open_work(children: Children, *, all_of_it: bool) -> list[str]:
    """The most pressing first. A pointer keeps an agent's id, so only a summary calls for `all_of_it`."""
    asking, running, kept = [], [], []
    finished: list[str] = []
    for child in reversed(children.by_key.values()):
        if child.settled and child is not children.get(child.agent_id):  # it has been continued since
            continue
        name = child.terms.name if child.terms else None
        if child.settled is None and child.asked and child.asked.shown and not child.asked.answer:
            asking.append(wording.asking(child.agent_id, one_line(child.asked.question.message, 600)))
        elif child.settled is None:
            running.append(wording.running(child.agent_id, child.task))
        elif worktree := kept_worktree(child):
            kept.append(wording.finished(child.agent_id, name, child.task, worktree))
        elif child.terms and len(finished) < _FINISHED_LISTED:
            finished.append(wording.finished(child.agent_id, name, child.task, None))
    return [*asking, *running, *kept, *finished] if all_of_it or asking or kept else []


def _fair_share(sizes: list[int], total: float) -> float:
    """The size to which the longest of these, in ascending order, must be cut for all to fit in `total`."""
    for done, size in enumerate(sizes):
        if size * (len(sizes) - done) > total:
            return total / (len(sizes) - done)
        total -= size
    return max(sizes, default=0) + _NOTICE
