"""The lines of a transcript, and the payload of each type that Retinue writes."""

from typing import Any, ClassVar, Literal

import msgspec

from retinue.protocol.attachments import Attachment
from retinue.protocol.chat import Message, Origin, ToolCall, ToolResult
from retinue.protocol.outcomes import Deliverable, Denial, Operation, Outcome, RunResult
from retinue.protocol.spend import Spent
from retinue.protocol.status import Schedule
from retinue.protocol.value import Value

FORMAT_VERSION = 2
EXCERPT_LIMIT = 2048
REPLACED = "replaced"  # why an unfinished run has ended, if a new one has taken its place

# What starts a child or a call in place of a model: an agent's own function, a tool, or a model's script.
Starter = Literal["code", "tool", "script"]


class Record(Value, frozen=True):
    """One line of a log. `id` counts the lines from 1, and `ts` is in seconds since the epoch."""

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
    name: str = ""  # as given to `Session.child`, since a file's name cannot keep every character


class AnswerType(Value, frozen=True):
    """The type of an answer. With `validates`, it has checks in code that its `schema` cannot stand for."""

    schema: dict[str, Any]
    validates: bool = False


class Options(Payload, frozen=True, kw_only=True):
    """What binds the conversation. `None` leaves an option as it was.

    `model` has specs, and is empty for a backend object, which like `deps` is only noted as a need.
    With `has_person`, a host that has no `on_permission` leaves a prompt for later and does not deny it.
    """

    TYPE = "options"
    allow: tuple[str, ...] | None = None
    deny: tuple[str, ...] | None = None
    budget: dict[str, Any] | None = None
    instructions: str | None = None
    model: tuple[str, ...] | None = None
    output: AnswerType | None = None
    needs_deps: bool = False
    has_person: bool = False

    def __or__(self, later: "Options") -> "Options":
        given = msgspec.structs.asdict(later).items()
        return msgspec.structs.replace(
            self, **{name: value for name, value in given if value is not None and value is not False}
        )


class RunOpened(Payload, frozen=True, kw_only=True):
    """A run has begun. For a child, `call_id` is the call that started it.

    `output` is the schema of a typed answer. With `validates`, its type has checks that no schema holds.
    `given_rounds` has the number of calls in each round of tools that came with the prompt. It is `coded` if
    it runs a function, and then it `tries_again` if it goes on with the last run's prompt. A host's root has
    the host's `dialect`, `main_agent` and `background`.
    """

    TYPE = "run-started"
    run_id: str
    call_id: str | None = None
    dialect: str | None = None
    main_agent: str | None = None
    background: bool | None = None
    coded: bool = False
    tries_again: bool = False
    given_rounds: tuple[int, ...] = ()
    validates: bool = False
    output: dict[str, Any] | None = None
    budget: dict[str, Any] | None = None


class RunSuspended(Payload, frozen=True, kw_only=True):
    TYPE = "run-suspended"
    detail: str | None = None
    spent: Spent | None = None


class RunResumed(Payload, frozen=True, kw_only=True):
    TYPE = "run-resumed"
    run_id: str


class RunAtLimit(Payload, frozen=True, kw_only=True):
    """The run will fail for this `reason`, once its model has had a last word."""

    TYPE = "run-at-limit"
    reason: str
    detail: str


class RunWaiting(Payload, frozen=True, kw_only=True):
    """The whole tree sleeps, `until` a time or until it has mail."""

    TYPE = "run-waiting"
    until: float | None = None


class RunAdvanced(Payload, frozen=True, kw_only=True):
    """The tree has got further since it was resumed, or has something new to go on with."""

    TYPE = "run-advanced"


class RunBlocked(Payload, frozen=True, kw_only=True):
    """One that is `lasting` waits to be resumed by name, and any other for a host that has what it lacks."""

    TYPE = "run-blocked"
    reason: str
    lasting: bool = False


class RunCancelled(Payload, frozen=True, kw_only=True):
    """A cancel. With no `run_id`, no run had begun. Unread messages stay, as history for the next run."""

    TYPE = "run-cancelled"
    run_id: str | None = None


class Worked(Payload, frozen=True, kw_only=True):
    """The run's working time so far, if it has a `max_seconds`."""

    TYPE = "worked"
    seconds: float


class Paused(Payload, frozen=True, kw_only=True):
    """The agent's model has been out of service `since` then, and is next tried at `until`."""

    TYPE = "paused"
    reason: str
    since: float
    until: float


class RunClosed(Payload, frozen=True, kw_only=True):
    """A run has ended.

    `text` is the answer, where the messages do not give it. With `reviewed`, the hooks have seen it.
    """

    TYPE = "run-ended"
    outcome: Outcome
    reason: str | None = None
    detail: str | None = None
    spent: Spent | None = None
    text: str | None = None
    reviewed: bool = False


class MessageAdded(Payload, frozen=True, kw_only=True):
    """A message has joined the conversation.

    `spent` is what the request for an assistant's message cost. `posted` is the id that it had as mail,
    and no run answers it if that `was_cancelled`. `made_up` has the ids of its calls to tools that the model
    was not offered. A call that was one of a batch `ran` from one time to another. One that `never_ran` is no
    use of a tool.
    """

    TYPE = "message"
    message: Message
    spent: Spent | None = None
    posted: str | None = None
    was_cancelled: bool = False
    made_up: tuple[str, ...] = ()
    ran: tuple[float, float] | None = None
    never_ran: bool = False


class Posted(Payload, frozen=True, kw_only=True):
    """A message that waits to be read. An `urgent` one releases the calls that are parked on children.

    The prompt of a run that could not read it at once brings that run's `output` and `budget`. It goes
    `before` the message with that id, which came while the run was opening.
    """

    TYPE = "inbox"
    id: str
    text: str
    urgent: bool = False
    before: str | None = None
    attachments: tuple[Attachment, ...] = ()
    origin: Origin | None = None
    validates: bool = False
    output: dict[str, Any] | None = None
    budget: dict[str, Any] | None = None


class CallStarted(Payload, frozen=True, kw_only=True):
    """A call is about to run. `rewritten` is the call as it runs, if that is not as the model wrote it.

    One that is `repeatable` is made again on resuming, but may have had an effect if its run is given up.
    """

    TYPE = "tool-started"
    call_id: str
    rewritten: ToolCall | None = None
    repeatable: bool = False


class CallRewritten(Payload, frozen=True, kw_only=True):
    """A call that delegates runs as `call`, and so finds its child again. It needs no `tool-started`."""

    TYPE = "tool-rewritten"
    call: ToolCall


class CallWithheld(Payload, frozen=True, kw_only=True):
    """The run stopped while it waited for the call's start to be stored, so the call never ran."""

    TYPE = "tool-withheld"
    call_id: str


class CallDeferred(Payload, frozen=True, kw_only=True):
    """The tool has returned `Later`. At `until` the result is `default`, which may itself be an error."""

    TYPE = "tool-deferred"
    call_id: str
    until: float | None = None
    default: str | None = None
    is_error: bool = False


class CallSettled(Payload, frozen=True, kw_only=True):
    """The late result of the call with this `key`."""

    TYPE = "tool-settled"
    key: str
    result: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()


class CallSetAside(Payload, frozen=True, kw_only=True):
    """The call goes on beside the conversation, in which no result stands for its outcome.

    One that is made `by` code is no part of the conversation at all. That code may be `within` another call.
    """

    TYPE = "tool-set-aside"
    call: ToolCall
    by: Starter | None = None
    within: str = ""


class CallEnded(Payload, frozen=True, kw_only=True):
    """A call that was set aside has ended. `child` is how its child ended, less the text.

    Code that has `abandoned` a call stopped it before it had any effect, and so may make it again.
    If code has cancelled a call, `cancelled_after` is how many seconds that code had been running.
    """

    TYPE = "tool-ended"
    result: ToolResult
    by: Starter | None = None
    child: RunResult | None = None
    abandoned: bool = False
    cancelled_after: float | None = None


class CodeCompleted(Payload, frozen=True, kw_only=True):
    """A function or a script has ended well, so the next one starts its children afresh."""

    TYPE = "code-completed"
    by: Starter
    attempt: str


class OperationOpened(Payload, frozen=True, kw_only=True):
    """The application has promised work on the bus. Its id may be used again, and its `key` may not."""

    TYPE = "operation"
    operation: Operation
    key: str
    at: float


class OperationClosed(Payload, frozen=True, kw_only=True):
    """Work on the bus has ended.

    `turn` waits on the bus. With no `id` nobody promised it. `collected` withdraws an earlier one.
    """

    TYPE = "operation-closed"
    id: str | None = None
    turn: Deliverable | None = None
    collected: bool = False


class TurnTaken(Payload, frozen=True, kw_only=True):
    """The application has drained this turn itself."""

    TYPE = "turn-taken"
    key: str


class BusCleared(Payload, frozen=True, kw_only=True):
    TYPE = "bus-cleared"


class Scheduled(Payload, frozen=True, kw_only=True):
    TYPE = "scheduled"
    schedule: Schedule


class Unscheduled(Payload, frozen=True, kw_only=True):
    TYPE = "unscheduled"
    key: str


class CallDenied(Payload, frozen=True, kw_only=True):
    """A call of this agent or of one below it was refused.

    For the agent's own call it has the `call_id`, and if that settles the call, the `result` for the model.
    """

    TYPE = "denied"
    denial: Denial
    call_id: str | None = None
    result: str = ""


class PromptOpened(Payload, frozen=True, kw_only=True):
    """A call waits for the person.

    `schema` is a digest of the tool's parameters and of any root that it works in. `host` names the host
    whose hooks saw the call. With a `doubt`, a hook or a safeguard wants the person's word whatever the rules
    allow.
    """

    TYPE = "prompt"
    id: str
    call_id: str
    tool: str
    arguments: str
    rules: tuple[str, ...] = ()
    schema: str = ""
    host: str = ""
    doubt: str | None = None


class PromptLeft(Payload, frozen=True, kw_only=True):
    """`on_permission` has returned "later", and is not called for this prompt again."""

    TYPE = "prompt-left"
    id: str


class PromptAnswered(Payload, frozen=True, kw_only=True):
    """The person has replied to a prompt.

    `text` is the answer to `ask_user`, or the reason for a denial. `arguments` replace the call's.
    """

    TYPE = "prompt-answered"
    id: str
    reply: Literal["once", "always", "deny", "text", "withdrawn"]
    text: str = ""
    arguments: str | None = None


class Briefed(Payload, frozen=True, kw_only=True):
    """Facts such as the date. The first record stands in the instructions, and later ones are changes."""

    TYPE = "preamble"
    facts: dict[str, str]


class LoadedSkill(Value, frozen=True):
    """A skill that the model has read. `index` is that of the message which brought it."""

    index: int
    text: str


class SetAside(Value, frozen=True, kw_only=True):
    """What is kept of the messages that have left the model's view.

    They can be read at `place`. `unsummarised` has the places of those that still wait for a summary, and
    `unread` is the notice of those that the model never saw.
    """

    place: str = ""
    unsummarised: tuple[str, ...] = ()
    unread: str = ""
    skills: tuple[LoadedSkill, ...] = ()


class Window(msgspec.Struct, kw_only=True, rename="kebab", omit_defaults=True):
    """What the model sees: `head`, which stands for the first `base` messages, and then the rest.

    `turns` has the index at which each prompt stands, and `request` the latest prompt with its steers.
    """

    base: int = 0
    head: Message | None = None
    summary: str = ""
    aside: SetAside = SetAside()
    messages: list[Message] = []
    turns: list[int] = []
    request: list[tuple[int, str]] = []


class Shrunk(Payload, frozen=True, kw_only=True):
    """Shorter messages stand in for those at these indexes, all below `before`."""

    TYPE = "shrunk"
    before: int
    messages: tuple[tuple[int, Message], ...]
    head: str = ""


class Summarised(Payload, frozen=True, kw_only=True):
    """The past is shortened. `head`, which holds the summary `text`, replaces the first `before` messages."""

    TYPE = "summary"
    before: int
    text: str = ""
    head: str
    aside: SetAside = SetAside()


class Rewound(Payload, frozen=True, kw_only=True):
    """The first `to` messages are kept. `window` is given if a summary had taken their place.

    `unreported` is spend that no result has had, which the next run's will.
    """

    TYPE = "rewind"
    to: int
    turns: int
    window: Window | None = None
    unreported: Spent | None = None


class Forked(Payload, frozen=True, kw_only=True):
    """The conversation begins as a copy of its parent's."""

    TYPE = "fork"
    messages: tuple[Message, ...]


class Checkpoint(Payload, frozen=True, kw_only=True):
    """All the records before it, folded, so that opening need not read them."""

    TYPE = "checkpoint"
    history: Any


class Numbered(Payload, frozen=True, kw_only=True):
    """An agent has been admitted further down the tree. Its id is empty if another pool gave it out."""

    TYPE = "numbered"
    agent_id: str
    by: Starter | None = None


class SpendAdded(Payload, frozen=True, kw_only=True):
    """Spend that produced no message."""

    TYPE = "spend"
    spent: Spent


class ResultsElided(Payload, frozen=True, kw_only=True):
    """Tool results among the first `before` messages are left out. Only old transcripts have this."""

    TYPE = "elided"
    before: int


class Granted(Payload, frozen=True, kw_only=True):
    TYPE = "grant"
    tool: str


class Narrowed(Payload, frozen=True, kw_only=True):
    """These deny rules bind the agent and its descendants until its next run."""

    TYPE = "narrowed"
    deny: tuple[str, ...]


class FileSeen(Payload, frozen=True, kw_only=True):
    """The agent has read or written the file as it was with this digest. The path starts at its root."""

    TYPE = "file-seen"
    path: str
    digest: str


class SubagentAdmitted(Payload, frozen=True, kw_only=True):
    """The child has an id, and is `queued`, or its async `spawn` has yet to return."""

    TYPE = "subagent-admitted"
    agent_id: str
    agent_type: str
    label: str | None = None
    call_id: str
    generation: int = 1
    prompt: str | None = None
    background: bool = False
    queued: bool = False


class SubagentSpawned(Payload, frozen=True, kw_only=True):
    """A child is admitted. `child_path` is relative to this transcript's folder when it lies below it."""

    TYPE = "subagent-spawned"
    agent_id: str
    agent_type: str
    prompt: str
    label: str | None = None
    call_id: str | None = None
    child_path: str
    generation: int = 1
    background: bool = False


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
    """A child has asked. `asked_in` is the key of its own call or function, which will ask again.

    `beside` has the keys of its others that have asked, and are still at work. `message` is an excerpt.
    `whole` is given if a resumed parent could need more.
    """

    TYPE = "subagent-question"
    agent_id: str
    token: str
    call_id: str | None = None
    message: str
    schema: dict[str, Any] | None
    asked_in: str | None = None
    beside: tuple[str, ...] = ()
    whole: str | None = None


class SubagentAnswered(Payload, frozen=True, kw_only=True):
    """A child's question has had its reply. A `cancel` came from no call, and the child went on without one.

    `content` is an excerpt of the answer's JSON, and `reason` of a refusal. `whole` is given if a resumed
    child could need more of either.
    """

    TYPE = "subagent-answered"
    agent_id: str
    token: str
    call_id: str
    action: Literal["accept", "decline", "cancel"]
    content: str | None
    reason: str | None = None
    whole: str | None = None


class SubagentTold(Payload, frozen=True, kw_only=True):
    """The message of the call `call_id` is in the child's inbox."""

    TYPE = "subagent-told"
    agent_id: str
    call_id: str


class SubagentHalted(Payload, frozen=True, kw_only=True):
    """The child was told to stop, so it is not resumed."""

    TYPE = "subagent-halted"
    agent_id: str
    generation: int = 1


class SubagentSettled(Payload, frozen=True, kw_only=True):
    """A child's end. `outcome` is a run's, or `unknown` for a child that would not stop or was interrupted.

    `result` is its whole answer as a call would carry it. `turn` is that as a message. For a child of
    code, `summary` has the rest of its `RunResult`.
    """

    TYPE = "subagent-settled"
    agent_id: str
    outcome: str
    result: str
    call_id: str | None = None
    turn: Deliverable | None = None
    spent: Spent | None = None
    generation: int = 1
    summary: RunResult | None = None
    footer: int = 0  # how many characters at the end of `result` are ours, and not the child's


class SubagentSpent(Payload, frozen=True, kw_only=True):
    """What a child, or an agent below it, spent after its end was recorded."""

    TYPE = "subagent-spent"
    agent_id: str
    generation: int = 1
    spent: Spent


PAYLOADS: dict[str, type[Payload]] = {kind.TYPE: kind for kind in Payload.__subclasses__()}
