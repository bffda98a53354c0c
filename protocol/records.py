"""The lines of a transcript, and the payload of each type that Retinue writes."""

from typing import Any, ClassVar

from retinue.protocol.chat import Message
from retinue.protocol.outcomes import Deliverable, Outcome
from retinue.protocol.spend import Spent
from retinue.protocol.value import Value

FORMAT_VERSION = 1
EXCERPT_LIMIT = 2048


class Record(Value, frozen=True):
    """`id` counts the lines from 1, and `ts` is in seconds since the epoch."""

    v: int
    id: int
    ts: float
    type: str
    payload: Any


class Payload(Value, frozen=True, kw_only=True):
    TYPE: ClassVar[str]


class SessionOpened(Payload, frozen=True, kw_only=True):
    TYPE = "session"
    meta: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)


class RunOpened(Payload, frozen=True, kw_only=True):
    TYPE = "run-started"
    run_id: str


class RunClosed(Payload, frozen=True, kw_only=True):
    TYPE = "run-ended"
    outcome: Outcome
    reason: str | None = None
    detail: str | None = None
    spent: Spent | None = None


class MessageAdded(Payload, frozen=True, kw_only=True):
    """`spent` is what the request for an assistant's message cost."""

    TYPE = "message"
    message: Message
    spent: Spent | None = None


class SpendAdded(Payload, frozen=True, kw_only=True):
    """Spend that produced no message."""

    TYPE = "spend"
    spent: Spent


class ResultsElided(Payload, frozen=True, kw_only=True):
    """Tool results among the first `before` messages no longer go to the model."""

    TYPE = "elided"
    before: int


class Granted(Payload, frozen=True, kw_only=True):
    TYPE = "grant"
    tool: str


class SubagentAdmitted(Payload, frozen=True, kw_only=True):
    """The child has an id, and its async `spawn` has yet to return."""

    TYPE = "subagent-admitted"
    agent_id: str
    agent_type: str
    label: str | None = None
    call_id: str
    generation: int = 1


class SubagentSpawned(Payload, frozen=True, kw_only=True):
    """`child_path` is relative to this transcript's folder when it lies below it."""

    TYPE = "subagent-spawned"
    agent_id: str
    agent_type: str
    prompt: str
    label: str | None = None
    call_id: str | None = None
    child_path: str
    generation: int = 1


class AgentEnrolled(Payload, frozen=True, kw_only=True):
    """What it takes to continue an agent. The last such record of an id holds."""

    TYPE = "agent"
    agent_id: str
    agent_type: str
    generation: int = 1
    name: str | None = None
    label: str | None = None
    model: str | None = None
    isolated: bool = False
    worktree: dict[str, str] | None = None


class SubagentQuestion(Payload, frozen=True, kw_only=True):
    TYPE = "subagent-question"
    agent_id: str
    token: str
    call_id: str | None = None
    message: str
    schema: dict[str, Any] | None


class SubagentAnswered(Payload, frozen=True, kw_only=True):
    """`content` is an excerpt of the answer's JSON."""

    TYPE = "subagent-answered"
    agent_id: str
    token: str
    call_id: str
    action: str
    content: str | None
    reason: str | None = None


class SubagentReport(Payload, frozen=True, kw_only=True):
    """A child's whole answer, as a call would carry it (`text`) and as a turn would."""

    TYPE = "subagent-report"
    agent_id: str
    generation: int = 1
    call_id: str | None = None
    outcome: str
    text: str
    turn: Deliverable | None = None
    spent: Spent | None = None


class SubagentSettled(Payload, frozen=True, kw_only=True):
    """`outcome` is a run's outcome, or `unknown` for a child that would not stop or was interrupted."""

    TYPE = "subagent-settled"
    agent_id: str
    outcome: str
    result: str
    call_id: str | None = None
    spent: Spent | None = None
    generation: int = 1


HISTORY_TYPES = (MessageAdded.TYPE, SubagentSpawned.TYPE)  # a transcript with one of these is resumed
PAYLOADS: dict[str, type[Payload]] = {kind.TYPE: kind for kind in Payload.__subclasses__()}
