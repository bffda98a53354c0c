"""How runs and questions end, and what the handles report."""

from typing import Any, Literal

from retinue.protocol.chat import Origin
from retinue.protocol.spend import Spent
from retinue.protocol.value import Value

Outcome = Literal["completed", "failed", "cancelled"]


NOBODY_TO_ASK = "there is nobody to ask"  # the reason of a denial that a rule or a person could have spared


class Denial(Value, frozen=True, gc=False):
    """A call that a rule, a hook, a limit or the person refused. The root agent has no id."""

    tool: str
    arguments: str
    reason: str
    agent_id: str | None = None


class RunResult(Value, frozen=True):
    """How a run ended. `reason` is a short code such as `max-rounds`, and `detail` says more.

    `output` is the typed answer, if one was asked for. `denials` covers the run's whole tree.
    """

    outcome: Outcome
    text: str = ""
    reason: str | None = None
    spent: Spent | None = None
    detail: str | None = None
    tool_uses: int = 0
    seconds: float = 0.0
    parked_seconds: float = 0.0
    output: Any = None
    denials: tuple[Denial, ...] = ()

    @property
    def working_seconds(self) -> float:
        return self.seconds - self.parked_seconds


class QuestionOutcome(Value, frozen=True):
    """The end of a question, in the shape of an MCP elicitation result."""

    action: Literal["accept", "decline", "cancel"]
    content: dict[str, Any] | None = None
    reason: str | None = None


class LiveAgent(Value, frozen=True, gc=False):
    agent_id: str
    agent_type: str
    label: str | None
    session_path: str
    starting: bool
    draining: bool
    wedged: bool
    conversation_id: str | None = None
    queued: bool = False


class PendingQuestion(Value, frozen=True, gc=False):
    """A question with no answer yet. `message` is one line, and `asked_at` is in seconds since the epoch."""

    agent_id: str
    token: str
    message: str
    status: Literal["pending", "delivered"]
    asked_at: float


class Operation(Value, frozen=True, gc=False):
    """Work that was promised to a completion bus."""

    id: str
    kind: str
    label: str = ""


class Deliverable(Value, frozen=True, gc=False, eq=False):
    """A turn that waits on a completion bus. Only `body` is ever cut. `extras` are key and value pairs.

    Retinue fills in `origin`, which names the operation, and which equality leaves out.
    """

    kind: str
    head: str = ""
    body: str = ""
    tail: str = ""
    extras: tuple[tuple[str, str], ...] = ()
    origin: Origin | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Deliverable) and _content(self) == _content(other)

    def __hash__(self) -> int:
        return hash(_content(self))


def _content(turn: Deliverable) -> tuple[object, ...]:
    return turn.kind, turn.head, turn.body, turn.tail, turn.extras


def is_worth_a_turn(turn: Deliverable) -> bool:
    return bool(turn.kind and (turn.head.strip() or turn.body.strip() or turn.tail.strip()))
