"""The tree of a run, from its transcripts. They may be cut short, missing, or still being written."""

import fcntl
import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from retinue.display import text
from retinue.display.tree import DELEGATING_TOOLS, ROOT, Exchange, Node, Span, Step
from retinue.protocol import Message, Spent, ToolCall
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent
from retinue.transcript.reading import TranscriptError, child_file, payloads, read_file

Entries = list[tuple[r.Record, r.Payload]]
# A resume writes what the crashed run owed just before it opens its own run.
_RECOVERY_SECONDS = 1.0
_SHORTEST_REQUEST = 0.05  # a shorter gap before the end is the run closing its books
# A batch's results are stored together, so the first of them stands for the whole wait.
_BATCHED_WITH_WAITS = DELEGATING_TOOLS | {"task_answer", "task_stop"}


@dataclass(slots=True)
class Recording:
    root: Node
    now: float
    notes: list[str]


@dataclass(slots=True)
class _Hearsay:
    """What a parent's transcript says of a child. It stands in for whatever the child's own cannot tell."""

    path: Path | None = None
    spans: dict[int, Span] = field(default_factory=dict)  # by generation, as is `spent`
    spent: dict[int, Spent | None] = field(default_factory=dict)
    outcome: str | None = None


def read_recording(path: Path) -> Recording:
    """Raises `TranscriptError` only for the root's own file."""
    path = path.resolve()
    live = _is_being_written(path)
    contents = read_file(path)
    if not contents.records:
        raise TranscriptError(f"{path} is empty")
    root = Node(ROOT)
    pending = list(_Reader(root, path, live).read(list(payloads(contents.records))).items())
    seen, missing = {path}, 0
    while pending:
        node, said = pending.pop()
        if said.path and said.path.resolve() not in seen and (entries := _read_child(said.path)):
            seen.add(said.path.resolve())
            pending += _Reader(node, said.path, live).read(entries).items()
        elif node.prompts:
            missing += 1
        _complete(node, said, live)
    _stretch_crashed_runs(root)

    notes = []
    if root.running:
        notes.append("It is still running.")
    elif root.outcome == "unknown":
        notes.append("The run has no recorded end, so its process died. `retinue resume` goes on from there.")
    if contents.torn and not live:
        notes.append("The last line was cut short, and is left out.")
    if missing:
        notes.append(
            f"No transcript could be read for {text.counted(missing, 'agent')}: "
            "each row has what the parent recorded, descendants' spend included."
        )
    return Recording(root, time.time(), [*notes, *worktree_notes(root)])


def worktree_notes(root: Node) -> list[str]:
    """A line for each worktree that is still on disk."""
    return [
        text.line(
            f"{node.name} has a worktree at {folder}, on the branch {node.worktree.get('branch')}", 4096
        )
        for node in root.walk()
        if os.path.isdir(folder := node.worktree.get("path", ""))
    ]


def _read_child(path: Path) -> Entries:
    try:
        return list(payloads(read_file(path).records))
    except TranscriptError:
        return []


def _is_being_written(path: Path) -> bool:
    """A tree has one lock, beside its root's transcript. Looking at it leaves no file behind."""
    while path.parent.suffix == ".d" and path.parent.with_suffix("").is_file():
        path = path.parent.with_suffix("")
    try:
        with open(f"{path}.lock", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _complete(node: Node, said: _Hearsay, live: bool) -> None:
    if not node.spans:
        node.spans = list(said.spans.values())
        for spent in said.spent.values():
            node.spent = add_spent(node.spent, spent)
        node.state, node.outcome = ("working", None) if live else ("done", "unknown")
    if said.outcome or (node.running and not live):
        node.state, node.outcome = "done", said.outcome or "unknown"
        if node.outcome != "failed":
            node.activity = ""
    for span in node.spans if node.state == "done" else node.spans[:-1]:
        if span.end is None:
            span.end = span.start
    if node.running and node.exchanges and node.exchanges[-1].action is None:
        node.state, node.activity = "asking", node.exchanges[-1].question


def _stretch_crashed_runs(root: Node) -> None:
    """A parent that died while it waited was alive for as long as its children wrote."""
    for node in reversed(list(root.walk())):
        below = [span for child in node.children.values() for span in child.spans]
        for index, span in enumerate(node.spans):
            if span.crashed and span.end is not None:
                following = node.spans[index + 1].start if index + 1 < len(node.spans) else float("inf")
                span.end = max([span.end, *(each.end or 0 for each in below if each.start < following)])


class _Reader:
    """Folds one transcript into its node."""

    def __init__(self, node: Node, path: Path, live: bool) -> None:
        self._node, self._path, self._live = node, path, live
        self._children: dict[Node, _Hearsay] = {}
        self._questions: dict[tuple[str, str], Exchange] = {}
        self._calls: dict[str, ToolCall] = {}
        self._since = 0.0  # when the step that is under way began
        self._last_role = ""

    def read(self, entries: Entries) -> dict[Node, _Hearsay]:
        node = self._node
        node.state = "done"
        for (record, payload), at in zip(entries, _times(entries), strict=True):
            if isinstance(payload, r.RunOpened):
                self._open(record.ts)
            else:
                self._take(payload, at)
        if node.spans and node.spans[-1].crashed and self._live:
            node.spans[-1].end, node.spans[-1].crashed = None, False
            node.state, node.outcome = "working", None
            call = next(iter(self._calls.values()), None)
            if call is None and self._last_role != "assistant":
                node.activity = "thinking"
            elif call is None or call.name in _BATCHED_WITH_WAITS:
                node.state, node.activity = "waiting", "for its agents"
            else:
                node.activity = text.call_summary(call.name, call.arguments)
        return self._children

    def _open(self, at: float) -> None:
        """A run counts as crashed until its end is read."""
        node = self._node
        node.spans.append(Span(at, at, crashed=True))
        node.outcome, node.activity, self._since = "unknown", "", at

    def _take(self, payload: r.Payload, at: float) -> None:
        node = self._node
        if node.spans and node.spans[-1].crashed:
            node.spans[-1].end = max(at, node.spans[-1].start)
        match payload:
            case r.RunClosed() if node.spans:
                node.spans[-1].crashed = False
                node.outcome = payload.outcome
                node.activity = (payload.detail or payload.reason or "") if node.outcome == "failed" else ""
                if self._last_role in ("user", "tool") and at - self._since > _SHORTEST_REQUEST:
                    node.steps.append(Step("model", self._since, at, "model request, with no reply"))
            case r.MessageAdded():
                node.spent = add_spent(node.spent, payload.spent)
                self._message(payload.message, at)
            case r.SpendAdded():
                node.spent = add_spent(node.spent, payload.spent)
            case r.SubagentAdmitted() | r.SubagentSpawned():
                child, said = self._child(payload.agent_id)
                child.label = child.label or payload.label or ""
                said.spans.setdefault(payload.generation, Span(at))
                said.outcome = None
                if isinstance(payload, r.SubagentSpawned):
                    child.prompts.append(payload.prompt)
                    said.path = child_file(self._path, payload.child_path)
            case r.AgentEnrolled() if payload.worktree:
                self._child(payload.agent_id)[0].worktree = payload.worktree
            case r.SubagentReport() | r.SubagentSettled():
                self._settle(payload, at)
            case r.SubagentQuestion():
                asked = self._questions[payload.agent_id, payload.token] = Exchange(at, payload.message)
                self._child(payload.agent_id)[0].exchanges.append(asked)
            case r.SubagentAnswered() if (payload.agent_id, payload.token) in self._questions:
                asked = self._questions.pop((payload.agent_id, payload.token))
                asked.answered_at, asked.action = at, payload.action
                asked.answer = _prose(payload.content) if payload.content else payload.reason or ""

    def _child(self, agent_id: str) -> tuple[Node, _Hearsay]:
        child = self._node.child(agent_id)
        return child, self._children.setdefault(child, _Hearsay())

    def _settle(self, end: r.SubagentReport | r.SubagentSettled, at: float) -> None:
        child, said = self._child(end.agent_id)
        span = said.spans.setdefault(end.generation, Span(at))
        if span.end is None:  # the report comes first, and has the whole text
            child.result = end.text if isinstance(end, r.SubagentReport) else end.result
            span.end = max(at, span.start)
        said.outcome, said.spent[end.generation] = end.outcome, end.spent

    def _message(self, message: Message, at: float) -> None:
        node, step = self._node, None
        if message.role == "assistant":
            self._calls = {call.id: call for call in message.tool_calls}
            node.result = message.content if message.content.strip() else node.result
            step = Step("model", self._since, at, "model request")
        elif call := self._calls.pop(message.tool_call_id or "", None):
            if call.name == "ask_parent":
                step = Step("wait", self._since, at, "waiting for its parent")
            elif call.name in _BATCHED_WITH_WAITS:
                step = Step("wait", self._since, at, "waiting for its agents")
            else:
                step = Step("tool", self._since, at, text.call_summary(call.name, call.arguments))
        elif message.origin:
            step = Step("wait", self._since, at, "waiting for its agents")
        elif message.role == "user" and node.parent is None:
            node.prompts.append(message.content)
            node.label = node.label or message.content
        if step and node.spans and node.spans[-1].crashed and at > step.start:
            node.steps.append(step)
        self._since, self._last_role = at, message.role


def _times(entries: Entries) -> list[float]:
    """When each thing happened. What a resume wrote for a crashed run is dated back to the crash."""
    times = [record.ts for record, _ in entries]
    for index, (opened, payload) in enumerate(entries):
        if isinstance(payload, r.RunOpened):
            first = index
            while first > 1 and _is_recovery(*entries[first - 1], opened.ts):
                first -= 1
            if first < index:
                times[first:index] = [times[first - 1]] * (index - first)
    return times


def _is_recovery(record: r.Record, payload: r.Payload, resumed_at: float) -> bool:
    if isinstance(payload, r.MessageAdded):
        owed = payload.message.role == "tool" or payload.message.origin is not None
    else:
        owed = isinstance(payload, r.SubagentReport | r.SubagentSettled)
    return owed and record.ts > resumed_at - _RECOVERY_SECONDS


def _prose(content: str) -> str:
    """The words of a prose answer. Fields, and an excerpt that is no longer JSON, stay as they are."""
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        return content
    return str(fields["answer"]) if isinstance(fields, dict) and list(fields) == ["answer"] else content
