"""A conversation is a fold over its records. `History.apply` serves the live run and the reopened one.

An answer counts as delivered when a message names it as its origin. That is one record, so no crash can
fall between the delivery and the proof of it.
"""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

from typing import Any

import msgspec

from retinue.protocol import Deliverable, Message, Origin, Spent, ToolCall
from retinue.protocol import records as r
from retinue.protocol.briefs import count_brief, digest_of
from retinue.protocol.handlers import handlers_by_type
from retinue.protocol.outcomes import is_worth_a_turn
from retinue.protocol.spend import add_spent, spent_beyond
from retinue.protocol.status import Schedule
from retinue.stores.base import Standing
from retinue.transcript import wording
from retinue.transcript.children import Asked, ChildRecord, Children, Delegated, State, key_of
from retinue.transcript.run_state import AskedPrompt, OpenCall, RunState, with_denial

_HEAD = Origin(kind="summary")
_STEERS_KEPT = 8
LACKING_RETRY = 10.0  # seconds until another host may look whether it has what one lacked
_MESSAGE_OVERHEAD = 12  # characters, for its role and delimiters


class History(State):
    """This is one agent's state, as its records so far give it.

    `facts`, such as the date, stand in the instructions, and `told` has their later changes. `budgeted` is
    the spend since the last prompt, and `prepaid` what earlier runs reported for children that outlived them.
    `queued` has the application's turns that wait on the bus, by key.
    """

    meta: dict[str, Any] = {}
    name: str = ""
    window: r.Window = msgspec.field(default_factory=r.Window)
    size: int = 0
    call_ids: set[str] = set()
    calls: dict[str, OpenCall] = {}
    side_calls: dict[str, OpenCall] = {}
    inbox: dict[str, r.Posted] = {}
    cancelled: set[str] = set()  # the oldest messages in the inbox, which no run is to answer
    has_had_mail: bool = False
    options: r.Options = r.Options()
    blocked: r.RunBlocked | None = None
    pause: r.Paused | None = None
    schedules: dict[str, Schedule] = {}
    operations: dict[str, r.OperationOpened] = {}
    queued: dict[str, Deliverable] = {}
    unreported: Spent | None = None  # of a run that was taken back
    prompts: dict[str, AskedPrompt] = {}
    children: Children = msgspec.field(default_factory=Children)
    grants: tuple[str, ...] = ()
    seen: dict[str, str] = {}  # the digest of each file as the agent knows it, by path
    facts: dict[str, str] | None = None
    told: dict[str, str] = {}
    runs: int = 0
    run: RunState | None = None
    budgeted: Spent | None = None
    prepaid: Spent | None = None

    @property
    def length(self) -> int:
        """Counts all the messages that there have been, also those that a summary stands for."""
        return self.window.base + len(self.window.messages)

    @property
    def open_run(self) -> RunState | None:
        return self.run if self.run and self.run.closed is None else None

    @property
    def unfinished(self) -> bool:
        return self.open_run is not None or len(self.inbox) > len(self.cancelled)

    def is_runnable(self, now: float) -> bool:
        waiting = self.open_run and self.open_run.waiting
        return self.unfinished and not (waiting and (waiting.until is None or waiting.until > now))

    def standing(self, now: float, asking_since: float | None) -> Standing:
        """Gives the state under which a store lists the conversation. It is only for a root's history."""
        run, alarms = self.open_run, [each.at for each in self.schedules.values()]
        if not self.unfinished:
            return Standing("idle", min(alarms, default=None))
        if self.blocked:
            return Standing("blocked", None if self.blocked.lasting else now + LACKING_RETRY, asking_since)
        if run and run.waiting:
            alarms += [] if run.waiting.until is None else [run.waiting.until]
            return Standing("waiting", min(alarms, default=None), asking_since)
        return Standing(
            "suspended" if run and run.suspended else "working", run.due_since if run else 0, asking_since
        )

    def view(self) -> tuple[Message, ...]:
        """Gives what the model is shown, without the instructions."""
        window = self.window
        return (window.head, *window.messages) if window.head else tuple(window.messages)

    def open_call(self, call_id: str | None) -> OpenCall | None:
        return self.calls.get(call_id or "") or self.side_calls.get(call_id or "")

    def open_calls(self) -> list[OpenCall]:
        return [*self.calls.values(), *self.side_calls.values()]

    def calls_within(self, call_id: str) -> list[OpenCall]:
        """Lists the calls that code makes inside that call, or with no id in the agent's own function."""
        return [call for call in self.side_calls.values() if call.by and call.within == call_id]

    def open_prompts(self) -> list[AskedPrompt]:
        return [prompt for prompt in self.prompts.values() if prompt.answer is None]

    def is_waiting(self, call: OpenCall) -> bool:
        """Whether the call waits for a person, or for a late result."""
        if call.deferred:
            return call.settled is None
        return any(prompt.opened.call_id == call.call.id for prompt in self.open_prompts())

    def operation(self, id_or_key: str) -> r.OperationOpened | None:
        return next((each for id, each in self.operations.items() if id_or_key in (id, each.key)), None)

    def call_key(self, call_id: str | None) -> str | None:
        return call.key if (call := self.open_call(call_id)) and call.key else None

    @property
    def code_key(self) -> str | None:
        """Names a coded agent's work on its prompt, as a call's key names the call."""
        run, request = self.open_run, self.window.request
        return f"{run.opened.run_id} {request[-1][0]}" if run and run.opened.coded and request else None

    def keys_at_work(self) -> set[str]:
        """Gives the keys of the open calls, and that of the agent's function while it runs."""
        return {key for key in (self.code_key, *(call.key for call in self.open_calls())) if key}

    def owed(self) -> list[Delegated]:
        """Lists the children whose end the model has not heard of, and should."""
        return [child for child in self.children.by_key.values() if child.settled and not self.is_over(child)]

    def is_over(self, child: Delegated) -> bool:
        """Whether it has been heard, or was stopped by a run that the conversation has moved on from."""
        if child.delivered or child.settled is None:
            return child.delivered
        if self.run is None or child.settled.outcome == "completed":
            return False
        if child.run < self.runs:
            return self.run.replied
        return bool(self.run.closed and self.run.closed.outcome == "completed")

    def is_stopped(self, child: Delegated) -> bool:
        """Whether somebody stopped the child or cancelled its run, rather than a crash cutting it short."""
        end = self.run.closed if self.run and child.run == self.runs else None
        return child.halted or (end is not None and end.outcome == "cancelled" and end.reason != r.REPLACED)

    def become(self, other: "History") -> None:
        """Copies another history into this one, which a run may have taken hold of before it was read."""
        for name in self.__struct_fields__:
            setattr(self, name, getattr(other, name))

    def apply(self, record: r.Payload, at: float) -> None:
        if handler := _HANDLERS.get(type(record)):
            handler(self, record, at)

    # Runs

    def on_session(self, record: r.SessionOpened, at: float) -> None:
        self.meta, self.name = record.meta, record.name

    def on_options(self, record: r.Options, at: float) -> None:
        self.options |= record

    def on_run_opened(self, record: r.RunOpened, at: float) -> None:
        last, run = self.run, RunState(record, at, due_since=at, inherited=self.unreported)
        self.blocked = self.pause = self.unreported = None
        run.tool_uses = -sum(record.given_rounds)  # those messages come next, and are counted like any
        if last:
            run.text, run.text_is_cut = last.answer, last.text_is_cut
            if record.call_id is None:  # a child's is billed when it is settled
                run.inherited = last.unreported_of(last.total)
            self.prepaid = add_spent(self.prepaid, last.unrecorded) if self.children.unsettled() else None
        self.run, self.runs = run, self.runs + 1
        self.prompts.clear()

    def on_run_suspended(self, record: r.RunSuspended, at: float) -> None:
        if run := self.open_run:
            run.suspended, run.waiting, run.stalls, run.due_since = True, None, 0, at
            run.reported = record.spent

    def on_run_resumed(self, record: r.RunResumed, at: float) -> None:
        self.blocked = None
        if run := self.open_run:
            run.suspended, run.waiting, run.is_woken = False, None, False
            run.stalls += 1

    def on_run_at_limit(self, record: r.RunAtLimit, at: float) -> None:
        if self.run:
            self.run.at_limit = record

    def on_run_waiting(self, record: r.RunWaiting, at: float) -> None:
        if run := self.open_run:
            run.waiting, run.stalls = record, 0

    def on_run_advanced(self, record: r.RunAdvanced, at: float) -> None:
        if (run := self.open_run) and (run.waiting or self.blocked):
            run.waiting, run.is_woken, run.due_since = None, True, at
        if run:
            run.stalls = 0
        self.blocked = None

    def on_run_blocked(self, record: r.RunBlocked, at: float) -> None:
        self.blocked = record

    def on_run_cancelled(self, record: r.RunCancelled, at: float) -> None:
        self.blocked, self.cancelled = None, set(self.inbox)

    def on_worked(self, record: r.Worked, at: float) -> None:
        if self.run:
            self.run.worked = record.seconds

    def on_paused(self, record: r.Paused, at: float) -> None:
        self.pause = record

    def on_run_closed(self, record: r.RunClosed, at: float) -> None:
        if run := self.open_run:
            run.closed, self.blocked, self.pause = record, None, None
            self.prompts.clear()
            self.operations.clear()
            if record.outcome == "completed":
                self.budgeted = None

    def on_spend(self, record: r.SpendAdded | r.SubagentSpent, at: float) -> None:
        if self.run is None and self.runs:  # it comes late, for a run that was taken back
            self.unreported = add_spent(self.unreported, record.spent)
        self._charge(record.spent)

    def _charge(self, spent: Spent | None) -> None:
        if spent and (run := self.run):
            run.spent = add_spent(run.spent, spent)
            if not (run.closed and run.closed.outcome == "completed"):
                self.budgeted = add_spent(self.budgeted, spent)

    # Messages

    def on_message(self, record: r.MessageAdded, at: float) -> None:
        message, origin = record.message, record.message.origin
        if message.role == "assistant":
            self._note_reply(record, at)
        elif message.role == "tool":
            self._note_result(message.tool_call_id or "", record.never_ran)
        elif message.role == "user" and origin is None:
            self._note_request(record)
        if record.posted:
            self.inbox.pop(record.posted, None)
            self.cancelled.discard(record.posted)
        if origin and origin.agent_id:
            self._note_heard(origin, origin.agent_id)
        if origin and origin.key:
            self.queued.pop(origin.key, None)
        self.window.messages.append(message)
        self.size += size_of(message)

    def _note_reply(self, record: r.MessageAdded, at: float) -> None:
        reply, run = record.message, self.run
        if run:
            run.note_reply(reply)
        self.calls, self.pause = {}, None
        for call in reply.tool_calls:
            key = run.key_of(call.id, run.rounds) if run else ""
            self.calls[call.id] = OpenCall(call, key, at, call.id in record.made_up)
            self.call_ids.add(call.id)
        self._charge(record.spent)

    def _note_result(self, call_id: str, never_ran: bool) -> None:
        if call := self.calls.pop(call_id, None):
            if never_ran and (run := self.open_run) and call.key.startswith(run.opened.run_id):
                run.tool_uses -= 1
            for agent_id in call.carries:
                self._note_shown(agent_id)
            if call_id not in self.side_calls:
                self._close(call)

    def _close(self, call: OpenCall) -> None:
        """Ends a call, and those that code made within it. Nobody is left to hear their children."""
        if self.prompts:
            self._drop_prompts(call.call.id)
        if call.by and (child := self.children.by_key.get(call.child or "")) and not child.settled:
            child.halted = True
        for inner in self.calls_within(call.call.id) if call.runs_code else ():
            self._close(self.side_calls.pop(inner.call.id))

    def _drop_prompts(self, call_id: str) -> None:
        for prompt in [each.opened for each in self.prompts.values() if each.opened.call_id == call_id]:
            del self.prompts[prompt.id]

    def _note_request(self, record: r.MessageAdded) -> None:
        window, run, index = self.window, self.run, self.length
        is_steer = record.posted is not None and run is not None and (run.prompted or run.replied)
        if is_steer:
            del window.request[1:-_STEERS_KEPT]
        else:
            window.turns.append(index)
            window.request, self.budgeted = [], None
            if run:
                run.prompted, run.text, run.text_is_cut = True, "", False
        window.request.append((index, record.message.content))

    def _note_heard(self, origin: Origin, agent_id: str) -> None:
        if origin.kind == "subagent" and (child := self.children.get(agent_id, origin.generation)):
            child.delivered = True
        elif origin.kind in ("question", "reminder"):
            self._note_shown(agent_id)

    def _note_shown(self, agent_id: str) -> None:
        if (child := self.children.get(agent_id)) and child.asked:
            child.asked.shown += 1

    def on_posted(self, record: r.Posted, at: float) -> None:
        self.inbox[record.id], self.has_had_mail = record, True
        if record.before in self.inbox:
            ids = list(self.inbox)
            for id in ids[ids.index(record.before) : -1]:
                self.inbox[id] = self.inbox.pop(id)

    def on_scheduled(self, record: r.Scheduled, at: float) -> None:
        self.schedules[record.schedule.key] = record.schedule

    def on_unscheduled(self, record: r.Unscheduled, at: float) -> None:
        self.schedules.pop(record.key, None)

    def on_operation_opened(self, record: r.OperationOpened, at: float) -> None:
        self.operations[record.operation.id] = record

    def on_operation_closed(self, record: r.OperationClosed, at: float) -> None:
        self.operations.pop(record.id or "", None)
        if record.collected:
            self.queued = {
                key: turn
                for key, turn in self.queued.items()
                if turn.origin and turn.origin.operation != record.id
            }
        elif (turn := record.turn) and turn.origin and is_worth_a_turn(turn):
            self.queued[turn.origin.key or ""] = turn

    def on_turn_taken(self, record: r.TurnTaken, at: float) -> None:
        self.queued.pop(record.key, None)

    def on_bus_cleared(self, record: r.BusCleared, at: float) -> None:
        self.operations, self.queued = {}, {}

    def on_briefed(self, record: r.Briefed, at: float) -> None:
        if self.facts is None:
            self.facts = record.facts
        else:
            self.told.update(record.facts)

    # Calls and prompts

    def on_call_started(self, record: r.CallStarted, at: float) -> None:
        if (call := self.open_call(record.call_id)) and record.repeatable:
            call.tried = True
        elif call:
            call.started, call.cleared = True, record.rewritten or call.call

    def on_call_rewritten(self, record: r.CallRewritten, at: float) -> None:
        if call := self.open_call(record.call.id):
            call.cleared = record.call

    def on_call_withheld(self, record: r.CallWithheld, at: float) -> None:
        if call := self.open_call(record.call_id):
            call.started = call.tried = False

    def on_call_deferred(self, record: r.CallDeferred, at: float) -> None:
        if call := self.open_call(record.call_id):
            call.deferred, call.since = record, at
        if self.run and record.call_id in self.calls:
            self.run.last_deferred_round = self.run.rounds

    def on_call_settled(self, record: r.CallSettled, at: float) -> None:
        for call in self.open_calls():
            if call.key == record.key:
                call.settled = call.settled or record

    def on_call_set_aside(self, record: r.CallSetAside, at: float) -> None:
        call, run = record.call, self.run
        new = OpenCall(call, run.key_of(call.id, 0) if run else "", at, by=record.by, within=record.within)
        self.side_calls[call.id] = self.calls.get(call.id) or new
        if outer := self.open_call(record.within):
            outer.runs_code = True

    def on_call_ended(self, record: r.CallEnded, at: float) -> None:
        if call := self.side_calls.pop(record.result.call_id, None):
            self._close(call)
        if record.by and self.run:
            self.run.stalls = 0

    def on_prompt_left(self, record: r.PromptLeft, at: float) -> None:
        if prompt := self.prompts.get(record.id):
            prompt.is_left = True

    def on_prompt_opened(self, record: r.PromptOpened, at: float) -> None:
        self.prompts[record.id] = AskedPrompt(record, at)
        if call := self.open_call(record.call_id):
            call.started, call.cleared = False, ToolCall(record.call_id, record.tool, record.arguments)

    def on_prompt_answered(self, record: r.PromptAnswered, at: float) -> None:
        if prompt := self.prompts.get(record.id):
            prompt.answer = record
            if (call := self.open_call(prompt.opened.call_id)) is None:  # no result will come to clear it
                del self.prompts[record.id]
            elif record.arguments is not None:
                call.cleared = ToolCall(call.call.id, prompt.opened.tool, record.arguments)

    def on_granted(self, record: r.Granted, at: float) -> None:
        self.grants += (record.tool,)

    def on_narrowed(self, record: r.Narrowed, at: float) -> None:
        if self.run:
            self.run.narrowed += record.deny

    def on_file_seen(self, record: r.FileSeen, at: float) -> None:
        self.seen[record.path] = record.digest

    def on_denied(self, record: r.CallDenied, at: float) -> None:
        if self.run:
            self.run.denials = with_denial(self.run.denials, record.denial)
        if call := self.open_call(record.call_id):
            call.denied = record

    # Children

    def _child(self, record: ChildRecord, at: float) -> Delegated:
        """Finds the child that a record names. Whichever record names it first adds it."""
        key = key_of(record.agent_id, record.generation)
        if child := self.children.by_key.get(key):
            return child
        if self.run and record.generation == 1:
            self.run.agents += 1
        return self.children.add(key, Delegated(record.agent_id, record.generation, at, self.runs))

    def on_child_started(self, record: r.SubagentAdmitted | r.SubagentSpawned, at: float) -> None:
        child = self._child(record, at)
        is_new = record.generation == 1 and child.order is None
        if isinstance(record, r.SubagentSpawned):
            child.spawn, child.path, child.start = record, record.child_path, None
        else:
            child.start = record
        if call := self.open_call(child.call_id):
            if call.by and not child.by_code:
                child.by_code = child.delivered = True  # its answer is never the model's
                self._count_agent_by(call.by)
            call.child = key_of(child.agent_id, child.generation)
        if self.run and is_new and not child.by_code:
            count_brief(self.run.briefs, digest_of(record.agent_type, record.prompt or ""))

    def on_enrolled(self, record: r.AgentEnrolled, at: float) -> None:
        self._child(record, at).terms = record
        if record.name and (record.generation == 1 or record.name not in self.children.names):
            self.children.names[record.name] = record.agent_id

    def on_settled(self, record: r.SubagentSettled, at: float) -> None:
        child = self._child(record, at)
        spent = None if child.settled else record.spent
        child.settled, child.asked = record, None
        if child.run < self.runs:
            spent, self.prepaid = spent_beyond(spent, self.prepaid), spent_beyond(self.prepaid, spent)
        self._charge(spent)

    def on_numbered(self, record: r.Numbered, at: float) -> None:
        self.children.note_id(record.agent_id)
        if self.run:
            self.run.agents += 1
        self._count_agent_by(record.by)

    def _count_agent_by(self, starter: r.Starter | None) -> None:
        if self.run and starter:
            self.run.agents_by[starter] = self.run.agents_by.get(starter, 0) + 1

    def on_question(self, record: r.SubagentQuestion, at: float) -> None:
        if child := self.children.get(record.agent_id):
            last, child.asked = child.asked, Asked(record, at)
            earlier = (*last.before, Asked(last.question, answer=last.answer)) if last else ()
            kept = {record.asked_in, *record.beside} - {None}
            child.asked.before = [each for each in earlier if each.answer and each.question.asked_in in kept]
            if call := self.calls.get(record.call_id or ""):
                call.carries += (record.agent_id,)

    def on_message_to_child(self, record: r.SubagentAnswered | r.SubagentTold, at: float) -> None:
        if call := self.open_call(record.call_id):
            call.done = True
        child = self.children.get(record.agent_id)
        if child and child.asked and isinstance(record, r.SubagentAnswered):
            child.asked.answer = record

    def on_halted(self, record: r.SubagentHalted, at: float) -> None:
        if child := self.children.get(record.agent_id):
            child.halted = True

    # Shortening

    def on_shrunk(self, record: r.Shrunk, at: float) -> None:
        window = self.window
        for index, message in record.messages:
            window.messages[index - window.base] = message
            window.request = [(at, message.content if at == index else text) for at, text in window.request]
        self._reshape(record.head)

    def on_elided(self, record: r.ResultsElided, at: float) -> None:
        messages = self.window.messages
        for index, message in enumerate(messages[: record.before]):
            if message.role == "tool" and len(message.content) > len(wording.ELIDED):
                messages[index] = msgspec.structs.replace(message, content=wording.ELIDED)
        self._reshape(None)

    def on_summarised(self, record: r.Summarised, at: float) -> None:
        window = self.window
        del window.messages[: record.before - window.base]
        window.base, window.summary, window.aside = record.before, record.text, record.aside
        window.turns = [index for index in window.turns if index >= record.before]
        self._reshape(record.head)

    def on_rewound(self, record: r.Rewound, at: float) -> None:
        self.inbox, self.cancelled, self.prompts, self.run, self.blocked = {}, set(), {}, None, None
        self.unreported = record.unreported
        if record.window is None and record.to == self.length:
            return  # only an unread prompt was taken back, so the last turn's open calls and news stay
        window = self.window = record.window or self.window
        del window.messages[record.to - window.base :]
        window.turns = [index for index in window.turns if index < record.to]
        window.request = [
            (index, window.messages[index - window.base].content) for index in window.turns[-1:]
        ]
        self.calls, self.side_calls, self.queued, self.told, self.seen = {}, {}, {}, {}, {}
        for child in self.children.by_key.values():  # what was taken back does not come again as news
            child.delivered = True
        self._reshape(None)

    def on_forked(self, record: r.Forked, at: float) -> None:
        self.window.messages = list(record.messages)
        self._reshape(None)

    def _reshape(self, head: str | None) -> None:
        window = self.window
        if head is not None:
            window.head = Message("user", head, origin=_HEAD) if head else None
        self.size = sum(map(size_of, self.view()))
        self.call_ids = {call.id for message in window.messages for call in message.tool_calls}


def size_of(message: Message) -> int:
    size = _MESSAGE_OVERHEAD + len(message.content)
    for call in message.tool_calls:
        size += _MESSAGE_OVERHEAD + len(call.name) + len(call.arguments)
    for attachment in message.attachments:
        size += attachment.weight
    return size


_HANDLERS = handlers_by_type(History, "record")
