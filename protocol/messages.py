"""The messages between the host and the four actors. Not public.

The only order that holds is that of one sender's messages to one receiver. Where two things must
not overtake each other they share a road, and each message below names its road.

All ids are numbers from one counter on the host. `scope` is the run scope (one run's use of one
pool), pool or bus that a message is about, and is what fails if its handler raises.
"""

from typing import Literal

from retinue.protocol.chat import Origin
from retinue.protocol.outcomes import Deliverable, LiveAgent, Operation, PendingQuestion
from retinue.protocol.value import Value

Address = Literal["host", "composer", "supervisor", "broker", "bus"]
Ending = Literal["final", "unstoppable", "error"]
Grace = Literal["cancel", "drain"]


class ActorMessage(Value, frozen=True, tag=True, gc=False):
    scope: int


# Parts of messages


class PoolRules(Value, frozen=True, gc=False):
    id: int
    max_live: int
    max_identical: int
    tally_for_life: bool
    cancel_grace: float
    drain_grace: float
    park_hooks: bool


class Verdict(Value, frozen=True, gc=False):
    """What a call is answered with. It has an `origin` if it is a child's answer."""

    text: str
    is_error: bool = False
    origin: Origin | None = None


class Question(Value, frozen=True, gc=False):
    """`schema` is JSON text. `escape` is for a dialect with markup, which the text must not pass for."""

    token: int
    child: int
    agent_id: str
    message: str
    schema: str | None
    asked_at: float
    escape: bool = False


# Scopes


class OpenScope(ActorMessage, frozen=True):
    """host > composer > supervisor. `bus` is 0 for none; agent numbers go on from `last_number`."""

    pool: PoolRules
    bus: int = 0
    bus_limit: int = 0
    last_number: int = 0


class Stop(ActorMessage, frozen=True):
    """host > composer > supervisor, behind every admission sent before it."""


class StopPool(ActorMessage, frozen=True):
    """host > composer > supervisor. `known` children count as asked, even if their end arrives first."""

    ticket: int
    known: tuple[int, ...] = ()


class CloseScope(ActorMessage, frozen=True):
    """host > composer > supervisor."""


class ScopeClosed(ActorMessage, frozen=True):
    """supervisor > composer > (bus) > host, once every child has drained or is wedged."""


class DropScope(ActorMessage, frozen=True):
    """host > composer > supervisor, in place of `CloseScope` when no child is left in any actor."""


class ClosePool(ActorMessage, frozen=True):
    """host > composer > supervisor."""


class Purge(ActorMessage, frozen=True):
    """host > composer > supervisor > broker > bus > host: forget a failed scope.

    The children in `working` keep their slots. `turns` are operations with the answers they still owe.
    """

    bus: int = 0
    working: tuple[int, ...] = ()
    turns: tuple[tuple[str, Deliverable], ...] = ()
    retried: bool = False


class Fault(ActorMessage, frozen=True):
    """any actor > host: its handler raised. `cause` is the message, as JSON."""

    actor: Address
    cause: str
    error: str
    traceback: str
    purge: Purge | None = None  # if that was the message


# Batches of tool calls


class Delegate(ActorMessage, frozen=True):
    """host > composer (in a batch) > supervisor. With `agent_id` it is a new generation of that agent."""

    call_id: str
    tool: str
    child: int
    agent_type: str
    prompt: str
    label: str | None = None
    background: bool = False
    agent_id: str | None = None


class Wait(Value, frozen=True, tag=True, gc=False):
    call_id: str
    agent_id: str


class Halt(Value, frozen=True, tag=True, gc=False):
    call_id: str
    agent_id: str


class Respond(Value, frozen=True, tag=True, gc=False):
    """`text` is prose, JSON or a reason, as `form` says. `seen` is the question that it is meant for."""

    call_id: str
    agent_id: str
    form: Literal["answer", "fields", "decline"]
    text: str
    seen: int = 0


class Batch(ActorMessage, frozen=True):
    """host > composer. The host follows each with one `Taken` or one `Abandoned`."""

    batch: int
    calls: tuple[Delegate | Wait | Halt | Respond, ...]


class BatchDone(ActorMessage, frozen=True):
    """composer > host. `carried` pairs a question with the call that has its full text."""

    batch: int
    verdicts: tuple[Verdict, ...]
    carried: tuple[tuple[Question, str], ...] = ()


class Taken(ActorMessage, frozen=True):
    """host > composer."""

    batch: int


class Abandoned(ActorMessage, frozen=True):
    """host > composer."""

    batch: int


class Parked(ActorMessage, frozen=True):
    """composer > host."""

    batch: int
    index: int
    agent_id: str
    call_id: str
    tool: str


class Unparked(ActorMessage, frozen=True):
    """composer > host."""

    batch: int
    index: int
    outcome: Literal["interim", "final", "unstoppable", "error"]


# A child's life


class ChildMessage(ActorMessage, frozen=True):
    child: int


class Refused(ChildMessage, frozen=True):
    """supervisor > composer > host."""

    text: str


class Admitted(ChildMessage, frozen=True):
    """supervisor > composer and host, which now calls `spawn` unless the child is `stopped` already."""

    agent_id: str
    operation: str | None = None
    stopped: bool = False


class Queued(ChildMessage, frozen=True):
    """host > supervisor > composer: a background child's async `spawn` is under way."""


class Started(ChildMessage, frozen=True):
    """host > supervisor > (composer, for a background child)."""

    session_path: str


class StopChild(ChildMessage, frozen=True):
    """composer > supervisor > host."""


class GiveUp(ChildMessage, frozen=True):
    """supervisor > host: report the child as unstoppable, unless its end is on the way."""


class Ended(ChildMessage, frozen=True):
    """host > supervisor > composer, only after the end is recorded and billed."""

    verdict: Verdict
    turn: Deliverable | None = None
    ending: Ending = "final"
    drained: bool = False


class Drained(ChildMessage, frozen=True):
    """host > supervisor, and again by way of the composer, so that no later admission overtakes it."""


class Wedged(ChildMessage, frozen=True):
    """supervisor > host."""


class StartGrace(ChildMessage, frozen=True):
    """supervisor > host. It replaces the child's earlier timer."""

    grace: Grace
    seconds: float


class GraceOver(ChildMessage, frozen=True):
    """host > supervisor."""

    grace: Grace


# Questions


class Ask(ActorMessage, frozen=True):
    """host > supervisor > broker, which is the sweep's road. The supervisor adds the bus and operation."""

    question: Question
    bus: int = 0
    operation: str | None = None


class Sweep(ChildMessage, frozen=True):
    """supervisor > broker."""

    reason: str


class QuestionOpened(ChildMessage, frozen=True):
    """broker > composer."""


class QuestionClosed(ChildMessage, frozen=True):
    """broker > composer."""


class Carry(ActorMessage, frozen=True):
    """composer > broker, behind the batch's own answers: a wave is about to be released."""

    batch: int


class Carried(ActorMessage, frozen=True):
    """broker > composer. The batch is to give the `fresh` questions in full."""

    batch: int
    fresh: tuple[Question, ...]
    known: tuple[Question, ...]


class Uncarry(ActorMessage, frozen=True):
    """composer > broker: the batch did not deliver its questions after all."""

    batch: int


class Announce(ActorMessage, frozen=True):
    """composer > broker: no call is there to carry the pending questions, so turns must."""


class Offer(ChildMessage, frozen=True):
    """composer > broker."""

    batch: int
    index: int
    response: Respond


class Resolved(ActorMessage, frozen=True):
    """supervisor or broker > (bus) > (composer) > host. `content` is JSON text."""

    token: int
    action: Literal["accept", "decline", "cancel"]
    content: str | None = None
    reason: str | None = None
    call_id: str | None = None


class Judged(ActorMessage, frozen=True):
    """broker > (bus) > composer."""

    batch: int
    index: int
    verdict: Verdict
    resolved: Resolved | None = None


class Ignored(ChildMessage, frozen=True):
    """host > broker: the model has seen this question, and ended its turn."""

    token: int


# The bus


class OpenOperation(ActorMessage, frozen=True):
    """host or supervisor > bus. The supervisor's has an `owner` scope, and the child as its `ticket`.

    With a `limit` of 0 the operation is neither refused nor counted.
    """

    ticket: int
    operation: Operation
    limit: int
    owner: int = 0


class OperationOpened(ChildMessage, frozen=True):
    """bus > supervisor."""

    bus: int
    operation: str
    refusal: str | None = None


class Settle(ActorMessage, frozen=True):
    """host or composer > bus. A `held` turn stands by while a call carries the same answer."""

    operation: str
    deliverable: Deliverable | None = None
    collected: bool = False
    held: bool = False
    ticket: int = 0


class Unhold(ActorMessage, frozen=True):
    """composer > bus: the call was abandoned."""

    operation: str


class Push(ActorMessage, frozen=True):
    """host or broker > bus. News `about` an operation lasts only while that is open."""

    deliverable: Deliverable
    about: str | None = None
    ticket: int = 0


class Withdraw(ActorMessage, frozen=True):
    """broker > bus: drop the news about an operation."""

    about: str


class Relay(ActorMessage, frozen=True):
    """any actor > bus, which passes `message` on: so it arrives after the bus has caught up."""

    to: Address
    message: Resolved | Judged | ScopeClosed


class Restore(ActorMessage, frozen=True):
    """host > bus: these were drained for a run that could not take them."""

    deliverables: tuple[Deliverable, ...]


class CloseAll(ActorMessage, frozen=True):
    """host > bus. The answers of the operations in `spare` are on their way."""

    spare: tuple[str, ...] = ()
    ticket: int = 0


class Clear(ActorMessage, frozen=True):
    """host > bus."""

    ticket: int = 0


# Queries from the host, and their responses


class Query(ActorMessage, frozen=True):
    ticket: int


class ListAgents(Query, frozen=True):
    """host > supervisor."""


class ListQuestions(Query, frozen=True):
    """host > supervisor > broker. The supervisor adds the pool's scopes."""

    scopes: tuple[int, ...] = ()


class ListOperations(Query, frozen=True):
    """host > bus."""


class IsQuiet(Query, frozen=True):
    """host > bus. With `wait`, the response comes once the bus is quiet or has something to drain."""

    wait: bool = False


class Drain(Query, frozen=True):
    """host > bus."""


class Response(ActorMessage, frozen=True):
    ticket: int
    value: object


class Flag(Response, frozen=True):
    value: bool


class Count(Response, frozen=True):
    value: int


class Refusal(Response, frozen=True):
    value: str | None


class Agents(Response, frozen=True):
    value: tuple[LiveAgent, ...]


class Questions(Response, frozen=True):
    value: tuple[PendingQuestion, ...]


class Operations(Response, frozen=True):
    value: tuple[Operation, ...]


class Deliverables(Response, frozen=True):
    value: tuple[Deliverable, ...]
