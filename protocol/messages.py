"""The messages between the host and the four actors. Not public.

The only order that holds is that of one sender's messages to one receiver. Where two things must
not overtake each other they share a road, and each message below names its road. All that concerns a
child takes one road there and back: host > composer > supervisor.

All ids are numbers from one counter on the host. `scope` is the run scope (one run's use of one
pool), pool or bus that a message is about, and is what fails if its handler raises.
"""

from typing import Literal

from retinue.protocol.chat import Origin
from retinue.protocol.outcomes import Deliverable, Operation, PendingQuestion
from retinue.protocol.value import Value

Address = Literal["host", "composer", "supervisor", "broker", "bus"]
Ending = Literal["final", "unstoppable", "error"]
ParkOutcome = Literal["interim", Ending]


class ActorMessage(Value, frozen=True, tag=True, gc=False):
    scope: int


class BatchMessage(ActorMessage, frozen=True):
    batch: int


class ChildMessage(ActorMessage, frozen=True):
    child: int


class Query(ActorMessage, frozen=True, kw_only=True):
    """The response names its `ticket`. With a ticket of 0, none is wanted."""

    ticket: int = 0


# Parts of messages


class PoolRules(Value, frozen=True, gc=False):
    """A pool that `queues` refuses nobody for want of a slot, and its parents lend theirs.

    With `tally_for_life`, identical briefs are counted over all runs. With `keeps_ignored`, a question that
    the model ignores stays open.
    """

    max_live: int
    uses_bus: bool = False
    queues: bool = False
    max_identical: int = 3
    tally_for_life: bool = False
    cancel_grace: float = 30
    drain_grace: float = 30
    park_hooks: bool = False
    keeps_ignored: bool = False
    id: int = 0


class Verdict(Value, frozen=True, gc=False):
    """What a call is answered with. It has an `origin` if it is a child's answer."""

    text: str
    is_error: bool = False
    origin: Origin | None = None


class Question(Value, frozen=True, gc=False):
    """A child's question for its parent.

    `schema` is JSON text. `escape` is for a dialect with markup, which the text must not pass for. `shown`
    counts the times that the model saw it before a restart.
    """

    token: int
    child: int
    agent_id: str
    message: str
    schema: str | None
    asked_at: float
    escape: bool = False
    may_ask_user: bool = False
    shown: int = 0


# Scopes


class OpenScope(ActorMessage, frozen=True):
    """host > composer > supervisor. `bus` is 0 for none; agent numbers go on from `last_number`.

    `parent` is the child whose run this is, if that is in the same pool. `tally` counts the briefs that the
    run had given before a sleep or a restart.
    """

    pool: PoolRules
    bus: int = 0
    last_number: int = 0
    parent: int = 0
    tally: tuple[tuple[str, int], ...] = ()


class Stop(ActorMessage, frozen=True):
    """host > composer > supervisor, behind every admission sent before it."""


class CloseScope(ActorMessage, frozen=True):
    """host > composer > supervisor."""


class ScopeClosed(ActorMessage, frozen=True):
    """supervisor > (bus) > composer > (bus > composer) > host, once every child has drained or is wedged."""

    bus: int = 0


class ClosePool(ActorMessage, frozen=True):
    """host > composer > supervisor."""


class Purge(ActorMessage, frozen=True):
    """host > composer > (broker, and supervisor > host): end a failed scope. It can be sent again.

    `working` are the children that the host still has, which keep their slots until they drain.
    """

    reason: str = ""
    working: tuple[int, ...] = ()
    bus: int = 0


class Fault(ActorMessage, frozen=True):
    """any actor > host: its handler raised. `cause` is the message, of the type `kind`, as JSON."""

    actor: Address
    kind: str
    cause: str
    error: str
    traceback: str


# Batches of tool calls


class Delegate(ActorMessage, frozen=True):
    """host > composer (in a batch) > supervisor. With `agent_id` it is a new generation of that agent.

    One that is `resumed` was admitted before a restart, and no limit refuses it. Code may repeat a prompt as
    often as it likes, and a call that is made `by_code` waits for its child through any question. Its
    operation counts against `bus_limit`, unless that is 0.
    """

    call_id: str
    child: int
    agent_type: str
    prompt: str
    label: str | None = None
    background: bool = False
    agent_id: str | None = None
    resumed: bool = False
    by_code: bool = False
    bus_limit: int = 0


class Wait(Value, frozen=True, tag=True, gc=False):
    """A call that waits for a child. `recorded` is the end of one that the composer no longer knows."""

    call_id: str
    agent_id: str
    recorded: Verdict | None = None


class Halt(Value, frozen=True, tag=True, gc=False):
    call_id: str
    agent_id: str
    recorded: Verdict | None = None


class Answer(Value, frozen=True, tag=True, gc=False):
    """A call that answers a child's question.

    `text` is prose, JSON or a reason, as `form` says. `seen` is the question that it is meant for.
    """

    call_id: str
    agent_id: str
    form: Literal["answer", "fields", "decline"]
    text: str
    seen: int = 0
    recorded: Verdict | None = None


Control = Wait | Halt | Answer


class Batch(BatchMessage, frozen=True):
    """host > composer. The host follows each with one `Taken` or one `Abandoned`."""

    calls: tuple[Delegate | Control, ...]
    hurried: bool = False


class Hurry(ActorMessage, frozen=True):
    """host > composer: the person has spoken, so the open batches are to wait for no child."""


class BatchDone(BatchMessage, frozen=True):
    """composer > host. `carried` pairs a question with the index of the call that has its full text.

    `listed` are the tokens of those that it gives in one line only.
    """

    verdicts: tuple[Verdict, ...]
    carried: tuple[tuple[Question, int], ...] = ()
    listed: tuple[int, ...] = ()


class Taken(BatchMessage, frozen=True):
    """host > composer."""


class Abandoned(BatchMessage, frozen=True):
    """host > composer."""


class Parked(BatchMessage, frozen=True):
    """composer > host."""

    index: int
    agent_id: str


class Unparked(BatchMessage, frozen=True):
    """composer > host."""

    index: int
    outcome: ParkOutcome


# A child's life


class NotAdmitted(ChildMessage, frozen=True):
    """supervisor > composer > host."""

    text: str


class Admitted(ChildMessage, frozen=True):
    """supervisor > composer > host, which now calls `spawn` unless it has stopped the child."""

    agent_id: str
    operation: str | None = None
    queued: bool = False


class Dequeued(ChildMessage, frozen=True):
    """supervisor > composer > host: a queued child has its slot."""


class Started(ChildMessage, frozen=True):
    """host > composer: a background child's `spawn` has returned, or has begun to wait."""


class StopChild(ChildMessage, frozen=True):
    """(host) > composer > supervisor."""


class StopSignal(ChildMessage, frozen=True):
    """supervisor > composer > host, which cancels the child's run."""


class Ended(ChildMessage, frozen=True):
    """host > composer, only after the end is recorded and billed."""

    verdict: Verdict
    turn: Deliverable | None = None
    ending: Ending = "final"
    drained: bool = False


class Drained(ChildMessage, frozen=True):
    """(host) > composer > supervisor: nothing of the child works any more, so its slot is free."""


class Wedged(ChildMessage, frozen=True):
    """host > composer > supervisor: the child has outlasted its grace, and loses its slot."""


# Questions


class Ask(ActorMessage, frozen=True):
    """host > composer > broker, which is the sweep's road. A child has one question open at most."""

    question: Question
    bus: int = 0
    operation: str | None = None


class Sweep(ChildMessage, frozen=True):
    """composer > broker, and before that host > composer if the call that asked has ended."""

    reason: str


class QuestionOpened(ChildMessage, frozen=True):
    """broker > composer, which offers it only now, so that questions put together are carried together."""


class QuestionClosed(ChildMessage, frozen=True):
    """broker > composer."""

    token: int


class Carry(BatchMessage, frozen=True):
    """composer > broker, behind the batch's own answers: a wave is about to be released."""


class Carried(BatchMessage, frozen=True):
    """broker > composer. The batch is to give the `fresh` questions in full."""

    fresh: tuple[Question, ...]
    known: tuple[Question, ...]


class Uncarry(BatchMessage, frozen=True):
    """composer > broker: the batch did not deliver its questions after all."""


class Announce(ActorMessage, frozen=True):
    """composer > broker: no call is there to carry the pending questions, so turns must."""


class Offer(ChildMessage, frozen=True):
    """composer > broker."""

    batch: int
    index: int
    response: Answer


class Resolved(ActorMessage, frozen=True):
    """composer or broker > (bus) > (composer) > host. `content` is JSON text."""

    token: int
    action: Literal["accept", "decline", "cancel"]
    content: str | None = None
    reason: str | None = None
    call_id: str | None = None


class Judged(BatchMessage, frozen=True):
    """broker > (bus) > composer."""

    index: int
    verdict: Verdict
    resolved: Resolved | None = None


class Ignored(ChildMessage, frozen=True):
    """host > broker: the model has seen this question, and ended its turn."""

    token: int


# Prompts for a person. Their `scope` is a queue, of which a conversation has one.


class QueuePrompt(Query, frozen=True):
    """host > broker, which responds when those before it have left."""


class UnqueuePrompt(Query, frozen=True):
    """host > broker, with the prompt's own ticket."""


# The bus


class OpenOperation(Query, frozen=True):
    """host or supervisor > bus. The supervisor's has an `owner` scope, and the child as its `ticket`.

    With a `limit` of 0 the operation is neither refused nor counted.
    """

    operation: Operation
    limit: int
    owner: int = 0


class OperationOpened(ChildMessage, frozen=True):
    """bus > supervisor."""

    operation: str
    refusal: str | None = None


class Settle(Query, frozen=True):
    """host or composer > bus. A `held` turn stands by while a call carries the same answer."""

    operation: str
    deliverable: Deliverable | None = None
    collected: bool = False
    held: bool = False


class Unhold(ActorMessage, frozen=True):
    """composer > bus: the call was abandoned."""

    operation: str


class Push(Query, frozen=True):
    """host or broker > bus. News `about` an operation lasts only while that is open.

    What `answers` a closed operation is withdrawn when that is collected.
    """

    deliverable: Deliverable
    about: str | None = None
    answers: str | None = None


class Withdraw(ActorMessage, frozen=True):
    """broker > bus: drop the news about an operation."""

    about: str


class Relay(ActorMessage, frozen=True):
    """any actor > bus, which passes `message` on: so it arrives after the bus has caught up."""

    to: Address
    message: Resolved | Judged | ScopeClosed


class Restore(ActorMessage, frozen=True):
    """host > bus: these were drained for a run that could not take them, or are on record from before.

    They go to the front of the queue, unless it has a turn with the same key.
    """

    deliverables: tuple[Deliverable, ...]


class CloseAll(Query, frozen=True):
    """host > bus. Without `children`, the operations that run scopes own are left to those."""

    children: bool = True


class Disown(ActorMessage, frozen=True):
    """host > bus: close the operations of the failed scope `owner`, with those of `turns` that are due.

    With no owner the bus itself has failed, and nothing stays held.
    """

    owner: int = 0
    turns: tuple[tuple[str, Deliverable], ...] = ()


class Clear(Query, frozen=True):
    """host > bus."""


# Queries from the host, and their responses


class Ping(Query, frozen=True):
    """host > composer > supervisor. The response follows the supervisor's replies to earlier messages."""


class ListQuestions(Query, frozen=True):
    """host > composer > broker."""

    scopes: tuple[int, ...]


class Survey(Query, frozen=True):
    """host > bus. The response lists at most `most` operations."""

    most: int | None = None


class AwaitNews(Query, frozen=True):
    """host > bus, which responds once it is quiet or has something to drain."""


class TakeTurns(Query, frozen=True):
    """host > bus."""


class QueryResult(ActorMessage, frozen=True):
    ticket: int
    value: object


class Flag(QueryResult, frozen=True):
    value: bool


class Objection(QueryResult, frozen=True):
    value: str | None


class Questions(QueryResult, frozen=True):
    value: tuple[PendingQuestion, ...]


class BusState(Value, frozen=True, gc=False):
    operations: tuple[Operation, ...] = ()
    queued: int = 0
    quiet: bool = True


class Surveyed(QueryResult, frozen=True):
    value: BusState


class Turns(QueryResult, frozen=True):
    value: tuple[Deliverable, ...]


# A second handling of these does no harm, so a fault in one purges nothing. Nobody would notice the loss of
# most, and a queue of prompts outlives its faults, so a purge could take later prompts with it.
REPEATABLE = (Purge, Disown, Clear, ClosePool, QueuePrompt, UnqueuePrompt)
