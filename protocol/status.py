"""How a conversation stands, as its store tells it."""

from typing import Literal

from retinue.protocol.spend import Spent
from retinue.protocol.value import Value

WaitKind = Literal["person", "result", "clock", "operation", "child", "parent", "slot"]


class Wait(Value, frozen=True, gc=False):
    """One thing that an agent waits for. The root has no `agent_id`, and times are seconds since the epoch.

    `key` is the id of the prompt, the operation or the child, or the key of the call that waits for a result.
    """

    agent_id: str | None
    kind: WaitKind
    key: str
    what: str
    since: float
    until: float | None = None


class Status(Value, frozen=True):
    """A conversation's state, what it waits for, and its spend. `reason` says why it is `blocked`."""

    state: Literal["new", "idle", "working", "waiting", "suspended", "blocked"]
    waits: tuple[Wait, ...] = ()
    reason: str | None = None
    owner: str | None = None
    spent: Spent | None = None


class Schedule(Value, frozen=True, gc=False):
    """A message that is next sent `at` a time in seconds since the epoch, and with `cron` again and again."""

    key: str
    text: str
    at: float
    cron: str | None = None
    zone: str = "UTC"
