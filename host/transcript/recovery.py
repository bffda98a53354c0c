"""Going on from a transcript, wherever it was cut off.

An answer counts as delivered when a stored message names it as its origin. That is one line, so no
crash can fall between the delivery and the proof of it.
"""

from dataclasses import dataclass, field
from pathlib import Path

from retinue.protocol import Deliverable, Message, Origin, Spent
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent
from retinue.protocol.text import excerpt, one_line
from retinue.transcript import wording
from retinue.transcript.reading import TranscriptError, child_file, payloads, read_file
from retinue.transcript.session import Session

AgentKey = tuple[str, int]  # id and generation
TRUNCATED = Origin(kind="truncated")  # marks a reply that the output cap ended: it is no final answer


@dataclass(slots=True)
class Delegated:
    """What a transcript says of one generation of one child."""

    agent_id: str
    generation: int
    since: float
    run: int
    task: str = "its task"
    call_id: str | None = None
    path: Path | None = None
    report: r.SubagentReport | None = None
    terms: r.AgentEnrolled | None = None
    settled: r.SubagentSettled | None = None


@dataclass(slots=True)
class History:
    """A transcript, folded."""

    messages: list[Message] = field(default_factory=list)
    elided_before: int = 0
    grants: list[str] = field(default_factory=list)
    children: dict[AgentKey, Delegated] = field(default_factory=dict)
    delivered: set[AgentKey] = field(default_factory=set)
    runs: int = 0
    last_run_at: float = 0.0
    last_run_from: int = 0  # index of its first message
    last_run_end: r.RunClosed | None = None
    last_run_spent: Spent | None = None
    unfinished_spent: Spent | None = None  # of the runs since the last that completed

    def charge(self, spent: Spent | None) -> None:
        self.last_run_spent = add_spent(self.last_run_spent, spent)
        if not (self.last_run_end and self.last_run_end.outcome == "completed"):
            self.unfinished_spent = add_spent(self.unfinished_spent, spent)

    def undelivered(self) -> list[Delegated]:
        return [child for key, child in self.children.items() if key not in self.delivered]


@dataclass(slots=True)
class Resumption:
    """`results` close the calls left open, and `turns` are the answers that no call is left to carry."""

    history: History
    records: list[r.Payload]
    results: list[Message]
    turns: list[tuple[Deliverable, Origin]]


def fold(records: list[r.Record], path: Path | None) -> History:
    history = History()
    files: dict[str, Path | None] = {}
    for record, payload in payloads(records):
        match payload:
            case r.MessageAdded(message=message):
                history.messages.append(message)
                history.charge(payload.spent)
                if message.origin and message.origin.kind == "subagent" and message.origin.agent_id:
                    history.delivered.add((message.origin.agent_id, message.origin.generation))
            case r.SpendAdded():
                history.charge(payload.spent)
            case r.ResultsElided():
                history.elided_before = payload.before
            case r.Granted():
                history.grants.append(payload.tool)
            case r.RunOpened():
                history.runs += 1
                history.last_run_at, history.last_run_from = record.ts, len(history.messages)
                history.last_run_end = history.last_run_spent = None
            case r.RunClosed():
                history.last_run_end = payload
                if payload.outcome == "completed":
                    history.unfinished_spent = None
            case (
                r.AgentEnrolled()
                | r.SubagentAdmitted()
                | r.SubagentSpawned()
                | r.SubagentReport()
                | r.SubagentSettled()
            ):
                key = (payload.agent_id, payload.generation)
                child = history.children.setdefault(key, Delegated(*key, record.ts, history.runs))
                child.path = child.path or files.get(child.agent_id)  # all generations share one file
                _fold_child(history, child, payload, path)
                files[child.agent_id] = child.path
    return history


def _fold_child(history: History, child: Delegated, payload: r.Payload, path: Path | None) -> None:
    match payload:
        case r.AgentEnrolled():
            child.terms = payload
        case r.SubagentAdmitted():
            child.call_id, child.task = payload.call_id, one_line(payload.label or child.task, 80)
        case r.SubagentSpawned():
            child.call_id, child.task = payload.call_id, one_line(payload.label or payload.prompt, 80)
            child.path = child_file(path, payload.child_path)
        case r.SubagentReport():
            child.report, child.call_id = payload, child.call_id or payload.call_id
        case r.SubagentSettled():
            child.settled = payload
            history.charge(payload.spent)


def recover(session: Session) -> Resumption:
    """Work out what is owed. It only reads, so it can run on any thread."""
    history = fold(session.records(), session.path)
    seen = {session.path}
    records: list[r.Payload] = []
    for child in history.children.values():
        session._note_agent(child.agent_id)
        _note_descendants(session, child.path, seen)
        if child.settled:
            if child.report is None:
                child.report = _report_from_settle(child, child.settled)
            continue
        if child.report is None:
            child.report = _report_from_own_transcript(child)
            records.append(child.report)
        records.append(_settle(child, child.report))
        history.charge(child.report.spent)

    open_calls = _open_calls(history.messages)
    answers: dict[str, Message] = {}
    turns = []
    for child in history.undelivered():
        report = child.report
        if report is None or (report.outcome != "completed" and _is_old_news(history, child)):
            continue
        origin = Origin(
            kind="subagent", call_id=child.call_id, agent_id=child.agent_id, generation=child.generation
        )
        if child.call_id in open_calls and child.call_id not in answers:
            failed = report.outcome != "completed"
            answers[child.call_id] = Message("tool", report.text, (), child.call_id, failed, origin=origin)
        else:
            turns.append((report.turn or _turn(child, report), origin))
    results = [
        answers.get(call) or Message("tool", wording.OUTCOME_UNKNOWN, (), call, True) for call in open_calls
    ]
    return Resumption(history, records, results, turns)


def _turn(child: Delegated, report: r.SubagentReport) -> Deliverable:
    return wording.earlier_result(child.agent_id, child.task, report.text, escape=child.terms is not None)


def _is_old_news(history: History, child: Delegated) -> bool:
    """A child stopped by a run that the conversation has since moved on from."""
    replied_since = any(message.role == "assistant" for message in history.messages[history.last_run_from :])
    if child.run < history.runs:
        return replied_since
    return bool(history.last_run_end and history.last_run_end.outcome == "completed")


def _open_calls(messages: list[Message]) -> dict[str, None]:
    answered = set()
    for message in reversed(messages):
        if message.role != "tool":
            return {call.id: None for call in message.tool_calls if call.id not in answered}
        answered.add(message.tool_call_id)
    return {}


def _settle(child: Delegated, report: r.SubagentReport) -> r.SubagentSettled:
    return r.SubagentSettled(
        agent_id=child.agent_id,
        outcome=report.outcome,
        result=excerpt(report.text, r.EXCERPT_LIMIT),
        call_id=child.call_id,
        spent=report.spent,
        generation=child.generation,
    )


def _report_from_own_transcript(child: Delegated) -> r.SubagentReport:
    """The child may have finished in the moment before its parent could record that."""
    own = _own_history(child)
    answer = _final_answer(own) if own else None
    if answer is None:
        outcome, text = "unknown", wording.interrupted(child.agent_id, child.path is not None)
    else:
        outcome, text = "completed", answer or wording.said_nothing(child.agent_id)
    worktree = child.terms.worktree if child.terms else None
    if worktree and Path(worktree["path"]).is_dir():
        text += "\n\n" + wording.worktree_kept(worktree["path"], worktree["branch"])
    spent = _spent_so_far(own, {child.path}) if own else None
    return r.SubagentReport(
        agent_id=child.agent_id,
        generation=child.generation,
        call_id=child.call_id,
        outcome=outcome,
        text=text,
        spent=spent,
    )


def _report_from_settle(child: Delegated, settled: r.SubagentSettled) -> r.SubagentReport:
    """A nearly full disk can take the short record and refuse the long one."""
    own = _own_history(child) if settled.outcome in ("completed", "cancelled") else None
    answer = own and _final_answer(own)
    outcome, text = ("completed", answer) if answer else (settled.outcome, settled.result)
    return r.SubagentReport(agent_id=child.agent_id, generation=child.generation, outcome=outcome, text=text)


def _own_history(child: Delegated) -> History | None:
    """The child's transcript, if this generation of it got as far as starting a run."""
    history = _read(child.path)
    return history if history and history.runs and history.last_run_at >= child.since else None


def _read(path: Path | None) -> History | None:
    try:
        return fold(read_file(path).records, path) if path else None
    except TranscriptError:  # a parent goes on without its children's files
        return None


def _final_answer(history: History) -> str | None:
    messages = history.messages[history.last_run_from :]
    if history.last_run_end and history.last_run_end.outcome != "cancelled":
        finished = history.last_run_end.outcome == "completed"
    else:
        has_spoken = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        finished = (
            has_spoken
            and messages[-1].origin != TRUNCATED
            and not any(child.run == history.runs for child in history.undelivered())
        )
    if not finished:
        return None
    return next((m.content for m in reversed(messages) if m.role == "assistant" and m.content.strip()), "")


def _spent_so_far(history: History, seen: set[Path | None]) -> Spent | None:
    spent = history.last_run_spent
    for child in history.children.values():
        if child.settled:
            continue
        if child.report:
            spent = add_spent(spent, child.report.spent)
        elif child.path not in seen and (own := _own_history(child)):
            spent = add_spent(spent, _spent_so_far(own, seen | {child.path}))
    return spent


def _note_descendants(session: Session, path: Path | None, seen: set[Path | None]) -> None:
    """A tree may share one counter, so an id given out at any depth is taken."""
    if path not in seen and (history := _read(path)):
        seen.add(path)
        for child in history.children.values():
            session._note_agent(child.agent_id)
            _note_descendants(session, child.path, seen)
