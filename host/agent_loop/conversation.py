"""How things enter the conversation that a loop's successive runs share. Each does so as a record."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from retinue.agent_loop import wording
from retinue.agent_loop.long_texts import RESULT_LIMIT, SKILL_LIMIT, LongTexts
from retinue.agent_loop.settings import LoopSettings
from retinue.protocol import Deliverable, Message, Origin, Spent, ToolCall, ToolResult
from retinue.protocol import records as r
from retinue.protocol.limits import check_prompt
from retinue.protocol.names import SKILL
from retinue.runs.core import RunCore
from retinue.system.future import Future
from retinue.system.world import world_of
from retinue.transcript.children import Delegated
from retinue.transcript.wording import earlier_result


class Succession(msgspec.Struct):
    """These are the runs that the next one must wait for. All the loops on one `Session` share it."""

    active: RunCore | None = None  # the last run that got its turn
    draining: tuple[Future[Any], ...] = ()  # earlier runs that outlasted the wait, and may yet record


class Memory(msgspec.Struct):
    """A loop keeps this between its runs, beside the transcript. `refused_size` is in characters."""

    settings: LoopSettings
    long_texts: LongTexts
    runs: Succession
    recovered: bool = False
    refused_size: float = math.inf
    characters_per_token: float = 3.0


class LoopConversation:
    """This is the conversation as one run has it. Its `settings` are renewed only between rounds."""

    __slots__ = ("first_heard", "history", "memory", "run", "settings")

    def __init__(self, run: RunCore, memory: Memory) -> None:
        self.run, self.settings, self.memory = run, memory.settings, memory
        self.history = run.transcript.history
        self.first_heard: str | None = None  # the id of the first message that came after the run's prompt

    @property
    def last(self) -> Message | None:
        window = self.history.window
        return window.messages[-1] if window.messages else window.head

    @property
    def window_size(self) -> float:
        """Gives the largest window of its models, in characters, or infinity while that is unknown."""
        tokens = self.settings.limits.context_window or 0
        for backend in () if tokens else self.settings.backends:
            if not (own := getattr(backend, "context_window", None)):
                return self.memory.refused_size
            tokens = max(tokens, own)
        return min(tokens * self.memory.characters_per_token, self.memory.refused_size)

    def instructions(self) -> tuple[Message, ...]:
        """Gives the system message that a request begins with, if there is anything to say."""
        link, of_tools = self.run.link, getattr(self.settings.provider, "instructions", "")
        parts = (
            self.settings.instructions,
            *(self.history.facts or {}).values(),
            of_tools if isinstance(of_tools, str) else "",
            link.answer_format.instructions if link and link.answer_format else "",
        )
        text = "\n\n".join(filter(None, parts))
        return (Message("system", text),) if text else ()

    def add(self, message: Message, spent: Spent | None = None) -> None:
        self.run.record(r.MessageAdded(message=message, spent=spent))

    def post(self, text: str, **more: Any) -> r.Posted:
        """Leaves a message in the inbox."""
        self.run.record(posted := r.Posted(id=world_of(self.run.loop).new_id("message"), text=text, **more))
        return posted

    def add_notice(self, kind: str, text: str) -> None:
        self.add(Message("user", text, origin=Origin(kind=kind)))

    def count_notices(self, kind: str, *, in_a_row: bool) -> int:
        """Counts such notices since the prompt, or with `in_a_row` since the model heard anything else."""
        count = 0
        for message in reversed(self.history.window.messages):
            is_users = message.role == "user"
            if is_users and message.origin and message.origin.kind == kind:
                count += 1
            elif (is_users and not message.origin) or (in_a_row and message.role != "assistant"):
                break
        return count

    def add_result(
        self,
        result: ToolResult,
        origin: Origin | None = None,
        ran: tuple[float, float] | None = None,
        never_ran: bool = False,
    ) -> str:
        known = self.history.calls.get(result.call_id)
        limit = SKILL_LIMIT if known and known.call.name == SKILL else RESULT_LIMIT
        message = Message(
            "tool", result.content, (), result.call_id, result.is_error, None, origin, result.attachments
        )
        if origin and origin.footer:
            after = len(origin.footer) if result.content.endswith(origin.footer) else 0  # a hook may edit it
            message = replace(message, origin=replace(origin, footer=""), envelope=(0, after))
        message = self.memory.long_texts.fit(message, limit)
        self.run.record(r.MessageAdded(message=message, ran=ran, never_ran=never_ran))
        return message.content

    def add_turn(self, turn: Deliverable) -> None:
        origin = turn.origin or Origin(kind=turn.kind, extras=turn.extras)
        child = self.history.children.get(origin.agent_id, origin.generation) if origin.agent_id else None
        if child and child.delivered and child.settled and child.settled.turn == turn:
            return  # the transcript and the bus both had it
        if origin.key and origin.key not in self.history.queued:
            return
        content = "\n".join(part for part in (turn.head, turn.body, turn.tail) if part)
        before, after = (len(part) + bool(part and turn.body) for part in (turn.head, turn.tail))
        self.add(
            self.memory.long_texts.fit(Message("user", content, origin=origin, envelope=(before, after)))
        )

    def add_answer(self, child: Delegated) -> None:
        """Adds a child's recorded answer, when no bus or call is left to bring it."""
        if (report := child.settled) and not child.delivered:
            turn = report.turn or earlier_result(child.agent_id, child.task, report.result, bool(child.terms))
            self.add_turn(replace(turn, origin=child.origin))

    def close_calls(
        self, started: Collection[str], unknown: str, never_ran: str
    ) -> list[tuple[ToolCall, ToolResult]]:
        """Gives each open call its one result. A child that had finished keeps its answer."""
        closed = []
        for known in list(self.history.calls.values()):
            call, child = known.call, self.history.children.by_key.get(known.child or "")
            if child and child.settled and not child.delivered:
                result = ToolResult(call.id, child.settled.result, child.settled.outcome != "completed")
                origin: Origin | None = child.origin_of_result
            else:
                result, origin = ToolResult(call.id, unknown if call.id in started else never_ran, True), None
            text = self.add_result(result, origin, never_ran=not (origin or call.id in started))
            closed.append((call, replace(result, content=text)))
        return closed

    def close_side_calls(self) -> None:
        """Ends the calls that were set aside. The model is told the outcome of those that it made."""
        for known in list(self.history.side_calls.values()):
            if known.by:
                if known.call.id in self.history.side_calls:  # or it has ended with the call that it was in
                    self.run.record(r.CallEnded(result=ToolResult(known.call.id, "", True), abandoned=True))
                continue
            text = wording.OUTCOME_UNKNOWN if known.may_have_started else wording.NEVER_RAN
            self.run.record(r.CallEnded(result=ToolResult(known.call.id, "", True)))
            self.add_notice("outcome", f"{wording.outcome_of(known.call, True)}\n{text}")

    def read_inbox(self, most: int | None = None) -> None:
        for posted in list(self.history.inbox.values())[:most]:
            message = Message("user", posted.text, origin=posted.origin, attachments=posted.attachments)
            if posted.origin:
                message = self.memory.long_texts.fit(message)
            was_cancelled = posted.id in self.history.cancelled
            self.run.record(r.MessageAdded(message=message, posted=posted.id, was_cancelled=was_cancelled))

    def note_facts(self, now: dict[str, str]) -> None:
        """Records the facts. The instructions keep their first form, so a change enters as a message."""
        history = self.history
        if history.facts is None:
            self.run.record(r.Briefed(facts=now))
            return
        known = history.facts | history.told
        now = {name: wording.withdrawn_fact(name) for name in known} | now
        if changed := {name: text for name, text in now.items() if known.get(name) != text}:
            self.run.record(r.Briefed(facts=changed))
            self.add_notice("facts", wording.changed_facts(changed.values()))

    def note_grants(self) -> None:
        if grants := getattr(self.settings.provider, "grants", None):
            for rule in sorted(set(grants).difference(self.history.grants)):
                self.run.record(r.Granted(tool=rule))

    def with_unique_ids(self, calls: Sequence[ToolCall]) -> tuple[ToolCall, ...]:
        """Gives each call an id of its own, since some servers send empty ones, or the same each time."""
        used, aside = self.history.call_ids, self.history.side_calls
        unique: dict[str, ToolCall] = {}
        for call in calls:
            call_id, number = call.id, self.history.window.base + len(used) + len(unique)
            while not call_id or call_id in used or call_id in aside or call_id in unique:
                number += 1
                call_id = f"call_r{number}"
            if call_id != call.id or not call.arguments.strip():
                call = ToolCall(call_id, call.name, call.arguments.strip() or "{}")
            unique[call_id] = call
        return tuple(unique.values())


def check_well_formed(messages: Sequence[Message]) -> None:
    owed: list[str] = []
    for index, message in enumerate(messages):
        if not isinstance(message, Message):
            raise TypeError(f"item {index} of the prompt is a {type(message).__name__}, not a Message")
        if isinstance(message.content, str):
            check_prompt(message.content, f"message {index} of the prompt")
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
