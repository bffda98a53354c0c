"""The messages that a loop's successive runs share, and their transcript."""

from collections.abc import Container, Sequence
from pathlib import Path

import msgspec

from retinue.agent_loop import wording
from retinue.agent_loop.overflow import RESULT_LIMIT, Overflow
from retinue.protocol import Deliverable, Message, Origin, Spent, ToolCall, ToolResult
from retinue.protocol import records as r
from retinue.transcript.folders import results_folder
from retinue.transcript.recovery import TRUNCATED, AgentKey, Resumption
from retinue.transcript.session import Session


class Conversation:
    """Adding never fails. What `save` cannot write it keeps, so the transcript never has a gap."""

    __slots__ = (
        "_call_ids", "_elided_before", "_overflow_dir", "_recovered", "_unsaved", "messages", "overflow",
        "session",
    )  # fmt: skip

    def __init__(self, session: Session | None, overflow_dir: Path | None) -> None:
        self.session = session
        self.messages: list[Message] = []
        self.overflow: Overflow | None = None  # from the first over-long result on
        self._overflow_dir = overflow_dir
        self._unsaved: list[r.Payload] = []
        self._call_ids: set[str] | None = None
        self._elided_before = 0
        self._recovered: Container[AgentKey] = ()

    def note(self, payload: r.Payload) -> None:
        if self.session:
            self._unsaved.append(payload)

    def save(self) -> None:
        saved = 0
        try:
            while self.session and saved < len(self._unsaved):
                self.session._write(self._unsaved[saved])
                saved += 1
        finally:
            del self._unsaved[:saved]

    def add(self, message: Message, spent: Spent | None = None) -> None:
        self.messages.append(message)
        if self.session:
            self._unsaved.append(r.MessageAdded(message=message, spent=spent))

    def add_result(self, result: ToolResult, origin: Origin | None = None) -> None:
        self.add(
            Message("tool", self._fit(result.content), (), result.call_id, result.is_error, None, origin)
        )

    def add_turn(self, turn: Deliverable, origin: Origin | None = None) -> None:
        if origin is None:
            origin = _origin_of(turn)
            if origin.kind == "subagent" and (origin.agent_id, origin.generation) in self._recovered:
                return  # the transcript and the bus both had it
        text = "\n".join(part for part in (turn.head, self._fit(turn.body), turn.tail) if part)
        self.add(Message("user", text, origin=origin))

    def add_cut_off_notice(self) -> None:
        self.add(Message("user", wording.CUT_OFF, origin=Origin(kind="cut-off")))

    def resume(self, resumption: Resumption) -> None:
        self.messages = resumption.history.messages
        self._elide(resumption.history.elided_before)
        if (overflow := self._open_overflow()).has_files():
            self.overflow = overflow
        self._unsaved += resumption.records
        for result in resumption.results:
            self.add_result(
                ToolResult(result.tool_call_id or "", result.content, result.is_error), result.origin
            )
        if self.messages and self.messages[-1].origin == TRUNCATED:
            self.add_cut_off_notice()
        for turn, origin in resumption.turns:
            self.add_turn(turn, origin)
        origins = [message.origin for message in resumption.results] + [
            origin for _, origin in resumption.turns
        ]
        self._recovered = frozenset((o.agent_id, o.generation) for o in origins if o and o.agent_id)

    def with_unique_ids(self, calls: Sequence[ToolCall]) -> tuple[ToolCall, ...]:
        """Some servers send empty ids, or the same ones in every reply."""
        if self._call_ids is None:
            self._call_ids = {call.id for message in self.messages for call in message.tool_calls}
        taken, unique = self._call_ids, []
        for call in calls:
            if not call.id or call.id in taken or not call.arguments.strip():
                call_id, number = call.id, len(taken)
                while not call_id or call_id in taken:
                    number += 1
                    call_id = f"call_r{number}"
                call = ToolCall(call_id, call.name, call.arguments.strip() or "{}")
            taken.add(call.id)
            unique.append(call)
        return tuple(unique)

    def add_input(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self.add(message)
        self._call_ids = None

    def elide_oldest_results(self) -> bool:
        """Hide the older half, by size, of the tool results from the model. False if none is left."""
        sizes = {
            i: len(m.content)
            for i, m in enumerate(self.messages)
            if i >= self._elided_before and _elidable(m)
        }
        left = sum(sizes.values()) / 2
        for index, size in sizes.items():
            left -= size
            if left <= 0:
                self._elide(index + 1)
                self.note(r.ResultsElided(before=index + 1))
                return True
        return False

    def _elide(self, before: int) -> None:
        for index in range(self._elided_before, min(before, len(self.messages))):
            if _elidable(self.messages[index]):
                self.messages[index] = msgspec.structs.replace(self.messages[index], content=wording.ELIDED)
        self._elided_before = before

    def _fit(self, text: str) -> str:
        if len(text) <= RESULT_LIMIT:
            return text
        self.overflow = self.overflow or self._open_overflow()
        data = text.encode(errors="replace")
        # Before the cut, which could leave half a key that nothing would recognise.
        return self.overflow.shorten(self.session._claim.without_keys(data) if self.session else data)

    def _open_overflow(self) -> Overflow:
        beside = results_folder(self.session.path) if self.session and self.session.path else None
        return Overflow(self._overflow_dir or beside)


def check_well_formed(messages: Sequence[Message]) -> None:
    owed: list[str] = []
    for index, message in enumerate(messages):
        if not isinstance(message, Message):
            raise TypeError(f"item {index} of the prompt is a {type(message).__name__}, not a Message")
        try:
            msgspec.convert(msgspec.to_builtins(message), Message)
        except msgspec.ValidationError as error:
            raise TypeError(f"message {index} of the prompt is not valid: {error}") from None
        if message.role == "tool":
            if message.tool_call_id not in owed:
                raise ValueError(
                    f"message {index} is a result for {message.tool_call_id!r}, which is no open call"
                )
            owed.remove(message.tool_call_id)
        elif owed:
            break
        else:
            owed = [call.id for call in message.tool_calls]
    if owed:
        raise ValueError(f"the tool call {owed[0]!r} is not followed by its result")


def _elidable(message: Message) -> bool:
    return message.role == "tool" and len(message.content) > len(wording.ELIDED)


def _origin_of(turn: Deliverable) -> Origin:
    extras = dict(turn.extras)
    generation = extras.get("generation", "")
    return Origin(
        kind=turn.kind,
        operation=extras.get("operation"),
        call_id=extras.get("call-id"),
        agent_id=extras.get("agent-id"),
        generation=int(generation) if generation.isdecimal() else 1,
    )
