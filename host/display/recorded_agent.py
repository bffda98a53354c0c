"""One agent's past. `History` says how it stands, and this adds what was said, and when."""

from collections.abc import Iterable

from retinue.display import text
from retinue.display.tree import Entry, Exchange, Node, Span, Step, Turn
from retinue.protocol import Denial, Message, Spent, ToolCall, ToolResult
from retinue.protocol import records as r
from retinue.protocol.handlers import handlers_by_type
from retinue.protocol.names import ASK_PARENT, ASK_USER, CONCURRENT
from retinue.protocol.spend import add_spent
from retinue.protocol.text import json_object
from retinue.transcript.children import key_of
from retinue.transcript.history import History
from retinue.transcript.reading import payloads

# Only a run that is at work writes these. Others, such as a person's reply, may come days later.
_SIGNS_OF_LIFE = (
    r.MessageAdded,
    r.CallStarted,
    r.PromptOpened,
    r.Summarised,
    r.SubagentSpawned,
    r.SubagentQuestion,
    r.SubagentSettled,
    r.RunSuspended,
    r.RunWaiting,
    r.RunClosed,
)
_REPLIES = {
    "once": "You allowed it once",
    "always": "You allowed it from then on",
    "deny": "You denied it",
    "text": "You answered",
    "withdrawn": "Stopped before you answered",
}
# A new run writes what a crashed one owed just before it opens.
_RECOVERY_SECONDS = 1.0
_SHORTEST_REQUEST = 0.05  # a shorter gap before the end is the run closing its books


class AgentLog:
    """Reads one agent's records into its node. Each `on_` method sees the history from before its record."""

    def __init__(self, node: Node, records: Iterable[r.Record]) -> None:
        self.node, self.history = node, History()
        self.settled_at: dict[str, float] = {}  # by the key of a child's generation
        self.spent_late: dict[str, Spent | None] = {}  # by child
        self.denials: list[Denial] = []
        self._calls: dict[str, Entry] = {}
        self._questions: dict[tuple[str, str], Exchange] = {}
        self._since = 0.0  # when the step that is under way began
        for at, payload in _dated(records):
            node.is_read = True
            if isinstance(payload, _SIGNS_OF_LIFE) and node.spans and node.spans[-1].stop == "died":
                node.spans[-1].end = max(at, node.spans[-1].start)
            if handler := _HANDLERS.get(type(payload)):
                handler(self, payload, at)
            self.history.apply(payload, at)
            if node.turns and (run := self.history.run) and run.replied:
                node.turns[-1].answer = run.answer

    def doing(self) -> tuple[str, str]:
        """Gives the state and the activity of an agent whose run is open."""
        history = self.history
        if prompts := history.open_prompts():
            return "waiting", f"for you: {prompts[0].opened.tool}"
        if history.pause:
            return "waiting", f"for its model: {history.pause.reason}"
        calls = history.open_calls()
        if known := next((each for each in calls if each.call.name not in CONCURRENT), None):
            summary = text.call_summary(known.call.name, known.call.arguments)
            return ("waiting", f"for the result of {summary}") if known.deferred else ("working", summary)
        return ("waiting", "for its agents") if calls or self._has_spoken else ("working", "thinking")

    @property
    def _has_spoken(self) -> bool:
        return all(message.role == "assistant" for message in self.history.window.messages[-1:])

    def _add(self, entry: Entry) -> Entry:
        if not self.node.turns:
            self.node.turns.append(Turn(entry.at))
        self.node.turns[-1].entries.append(entry)
        return entry

    # Runs

    def on_run_begun(self, record: r.RunOpened | r.RunResumed, at: float) -> None:
        """Opens a span, which counts as having died until its end is read."""
        self.node.spans.append(Span(at, at, "died"))
        self._since = at

    def on_run_suspended(self, record: r.RunSuspended, at: float) -> None:
        for span in self.node.spans[-1:]:
            span.stop, span.detail = "suspended", record.detail or ""

    def on_run_waiting(self, record: r.RunWaiting, at: float) -> None:
        for span in self.node.spans[-1:]:
            span.stop = "asleep"

    def on_run_closed(self, record: r.RunClosed, at: float) -> None:
        node = self.node
        if node.spans and node.spans[-1].stop == "died":
            node.spans[-1].stop = "suspended" if record.reason == "suspended" else None
            if not self._has_spoken and at - self._since > _SHORTEST_REQUEST:
                node.steps.append(Step("model", self._since, at, "model request, with no reply"))
        if record.outcome == "failed":
            title = f"Failed ({record.reason or 'error'})"
            self._add(Entry("mark", at, title, record.detail or "", failed=True))
            node.turns[-1].failure = record.detail or record.reason or "no reason was recorded"
        elif record.outcome == "cancelled" and record.reason != "suspended":
            self._add(Entry("mark", at, "Cancelled"))
        for turn in node.turns[-1:]:
            turn.outcome = record.outcome

    def on_spend(self, record: r.SpendAdded, at: float) -> None:
        self.node.charge(record.spent)

    # Messages and calls

    def on_message(self, record: r.MessageAdded, at: float) -> None:
        message, node = record.message, self.node
        node.charge(record.spent)
        if message.tool_call_id in self._calls:
            self._end_call(message.tool_call_id, message, at, record.ran)
        elif message.role == "assistant":
            node.steps.append(Step("model", self._since, at, "model request"))
            if message.content.strip():
                self._add(Entry("reply", at, "Reply", message.content))
            for made in message.tool_calls:
                self._begin_call(made, at)
        elif message.origin or message.role != "user":
            sender = (message.origin.agent_id or message.origin.kind) if message.origin else message.role
            self._add(Entry("news", at, f"From {sender}", message.content, failed=message.is_error))
            node.steps.append(Step("wait", self._since, at, "waiting for its agents"))
        else:
            run = self.history.run
            if not (record.posted and run and (run.prompted or run.replied)):  # or it steers this turn
                node.turns.append(Turn(at, self.history.length, _said(message)))
            self._add(Entry("prompt", at, "Prompt", _said(message)))
        self._since = at

    def _begin_call(self, call: ToolCall, at: float) -> None:
        self._calls[call.id] = self._add(Entry("call", at, call.name, call.arguments, ran=(at, at)))

    def _end_call(
        self, call_id: str, result: Message | ToolResult, at: float, ran: tuple[float, float] | None = None
    ) -> None:
        """A batch's results are stored together, so a call's own times come from elsewhere if they can."""
        call, known = self._calls.pop(call_id), self.history.open_call(call_id)
        began = call.ran[0] if known and known.started else max(call.ran[0], self._since)
        call.result, call.failed, call.ran = _said(result), result.is_error, ran or (began, at)
        if known and (child := self.history.children.by_key.get(known.child or "")):
            call.ran = child.since, self.settled_at.get(known.child or "", at)
        if call.title == ASK_PARENT:
            self.node.steps.append(Step("wait", *call.ran, "waiting for its parent"))
        elif call.title in CONCURRENT:
            self.node.steps.append(Step("wait", self._since, at, "waiting for its agents"))
        else:
            self.node.steps.append(Step("tool", *call.ran, text.call_summary(call.title, call.text)))

    def on_call_started(self, record: r.CallStarted, at: float) -> None:
        if call := self._calls.get(record.call_id):
            call.ran = at, at

    def on_set_aside(self, record: r.CallSetAside, at: float) -> None:
        if record.call.id not in self._calls:
            self._begin_call(record.call, at)

    def on_call_ended(self, record: r.CallEnded, at: float) -> None:
        if record.result.call_id in self._calls:
            self._end_call(record.result.call_id, record.result, at)

    def on_denied(self, record: r.CallDenied, at: float) -> None:
        self.denials.append(record.denial)

    def on_prompt_opened(self, record: r.PromptOpened, at: float) -> None:
        title = "Asked you a question" if record.tool == ASK_USER else f"Asked you to approve {record.tool}"
        self._add(Entry("mark", at, title, record.arguments))

    def on_prompt_answered(self, record: r.PromptAnswered, at: float) -> None:
        title = "You allowed it as edited" if record.arguments else _REPLIES[record.reply]
        self._add(Entry("mark", at, title, record.arguments or record.text))
        self.node.steps.append(Step("wait", self._since, at, "waiting for you"))
        self._since = at

    # Shortening

    def on_summarised(self, record: r.Summarised, at: float) -> None:
        earlier = f"the first {record.before} messages"
        title = f"Summarised {earlier}" if record.text else f"Cut {earlier}, with no summary"
        self._add(Entry("mark", at, title, record.text))

    def on_shrunk(self, record: r.Shrunk | r.ResultsElided, at: float) -> None:
        self._add(Entry("mark", at, f"Shrank the long results in the first {record.before} messages"))

    def on_rewound(self, record: r.Rewound, at: float) -> None:
        self._add(Entry("mark", at, f"Took back the last {text.counted(record.turns, 'turn')}"))
        for turn in self.node.turns:
            turn.rewound |= turn.place >= record.to

    # Children

    def on_child_started(self, record: r.SubagentAdmitted | r.SubagentSpawned, at: float) -> None:
        child = self.node.child(record.agent_id)
        if call := self._calls.get(record.call_id or ""):
            call.child, child.started_by = child, child.started_by or call

    def on_child_settled(self, record: r.SubagentSettled, at: float) -> None:
        self.settled_at[key_of(record.agent_id, record.generation)] = at

    def on_child_spent(self, record: r.SubagentSpent, at: float) -> None:
        self.spent_late[record.agent_id] = add_spent(self.spent_late.get(record.agent_id), record.spent)

    def on_question(self, record: r.SubagentQuestion, at: float) -> None:
        asked = self._questions[record.agent_id, record.token] = Exchange(at, record.message)
        self.node.child(record.agent_id).exchanges.append(asked)

    def on_answer(self, record: r.SubagentAnswered, at: float) -> None:
        if asked := self._questions.pop((record.agent_id, record.token), None):
            fields = json_object(record.content or "") or {}
            prose = str(fields["answer"]) if list(fields) == ["answer"] else record.content
            asked.answered_at, asked.action, asked.answer = at, record.action, prose or record.reason or ""


def _said(message: Message | ToolResult) -> str:
    attached = (f"[Attached: {each.name or each.media_type}]" for each in message.attachments)
    return "\n".join(filter(None, (message.content, *attached)))


def _dated(records: Iterable[r.Record]) -> list[tuple[float, r.Payload]]:
    """Gives each record a time. What a new run wrote for a crashed one is dated back to the crash."""
    dated: list[tuple[float, r.Payload]] = []
    for record, payload in payloads(each for each in records if each.type != r.Checkpoint.TYPE):
        if isinstance(payload, r.RunClosed) and payload.reason == r.REPLACED:
            continue  # it had stopped before, at its last sign of life
        first = len(dated)
        while isinstance(payload, r.RunOpened) and first > 1 and _is_recovery(*dated[first - 1], record.ts):
            first -= 1
        dated[first:] = [(dated[first - 1][0], owed) for _, owed in dated[first:]]
        dated.append((record.ts, payload))
    return dated


def _is_recovery(at: float, payload: r.Payload, opened_at: float) -> bool:
    if isinstance(payload, r.MessageAdded):
        owed = payload.message.role == "tool" or payload.message.origin is not None
    else:
        owed = isinstance(payload, r.SubagentSettled)
    return owed and at > opened_at - _RECOVERY_SECONDS


_HANDLERS = handlers_by_type(AgentLog, "record")
