"""What a run reports while it works. `Run.emit` fills in `run_id` and `seq`."""

from typing import Literal

from msgspec import UNSET, UnsetType

from retinue.protocol.outcomes import Outcome
from retinue.protocol.spend import Spent
from retinue.protocol.value import Value


class Event(Value, frozen=True, kw_only=True, tag_field="type", gc=False, omit_defaults=False):
    """What every event has. `seq` counts a run's from 1. Only those of `Chat.events` have a `cursor`."""

    run_id: str = ""
    seq: int = 0
    cursor: str | UnsetType = UNSET

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def terminal(self) -> bool:
        return isinstance(self, RunEnded)


class RunStarted(Event, frozen=True, tag="run-started"):
    pass


class RequestStarted(Event, frozen=True, tag="request-started"):
    """One attempt at a model request. `model` is the backend's name."""

    model: str


class Token(Event, frozen=True, tag="token"):
    text: str


class Replied(Event, frozen=True, tag="replied"):
    """In `Chat.events`, the whole text that a request's tokens made. The tokens are not stored."""

    text: str


class MessageRead(Event, frozen=True, tag="message"):
    """In `Chat.events`, a user's message, as the root takes it in.

    It has an `id` if it was sent, and the `key` that it was sent with. `attachments` are names, and
    `position` counts all the messages before it. One that was cancelled unread may have no `run_id`.
    """

    text: str
    id: str | None = None
    key: str | None = None
    attachments: tuple[str, ...] = ()
    position: int = 0


class TakenBack(Event, frozen=True, tag="taken-back"):
    """In `Chat.events`, a rewind of the user's message at this `position`, and of all that followed it."""

    position: int


class RequestEnded(Event, frozen=True, tag="request-ended"):
    """A request is over. With `error` the attempt failed, and its tokens are `discarded`."""

    error: str | None = None
    discarded: bool = False


class Usage(Event, frozen=True, tag="usage"):
    """Spend of this run itself. Its children's comes wrapped in their own events."""

    spent: Spent


class ToolStarted(Event, frozen=True, tag="tool-started"):
    call_id: str
    name: str
    arguments: str


class ToolEnded(Event, frozen=True, tag="tool-ended"):
    call_id: str
    name: str
    content: str
    is_error: bool


class StateChanged(Event, frozen=True, tag="state"):
    """The run is `waiting` on its bus or for a person, or is `working` again.

    `awaiting` has the ids of the first few operations, or of the prompt.
    """

    state: Literal["working", "waiting"]
    awaiting: tuple[str, ...] = ()


class Compacted(Event, frozen=True, tag="compacted"):
    """The conversation was shortened to fit the window. The sizes are in characters."""

    step: Literal["pointers", "summary", "cut", "excerpts"]
    before: int
    after: int


class AgentChanged(Event, frozen=True, tag="agent"):
    """News of one of this run's own children. `text` is the question, when it is `asking`.

    A child is `queued` until it has a slot, `starting` until it is built, then `working`, and `draining`
    from its result until `done`.
    """

    agent_id: str
    agent_type: str
    label: str | None
    call_id: str
    state: Literal["queued", "starting", "working", "asking", "draining", "wedged", "done"]
    outcome: str | None = None
    text: str | None = None


class Backlog(Event, frozen=True, tag="backlog"):
    """The children of this run's code that have no events.

    Those `waiting` are items of a `map` that it has yet to start, and those `reused` had finished earlier.
    """

    waiting: int = 0
    reused: int = 0


class Log(Event, frozen=True, tag="log"):
    level: Literal["info", "warning", "error"]
    message: str


class Subagent(Event, frozen=True, tag="subagent"):
    """A child's event, on its parent's stream. `call_id` is the call that started the child."""

    agent_id: str
    agent_type: str
    label: str | None
    call_id: str
    inner: "AnyEvent"


class Missed(Event, frozen=True, tag="missed"):
    """Stands, for one subscriber that fell behind, in place of `count` events. `seq` is the last of them."""

    count: int


class RunEnded(Event, frozen=True, tag="run-ended"):
    """The terminal event. `spent` covers the run's whole subtree."""

    outcome: Outcome
    text: str = ""
    reason: str | None = None
    spent: Spent | None = None
    detail: str | None = None


AnyEvent = (
    RunStarted
    | RequestStarted
    | Token
    | Replied
    | MessageRead
    | TakenBack
    | RequestEnded
    | Usage
    | ToolStarted
    | ToolEnded
    | StateChanged
    | Compacted
    | AgentChanged
    | Backlog
    | Log
    | Subagent
    | Missed
    | RunEnded
)
