"""What an agent's records say of its latest run, and of that run's open calls and prompts."""

from retinue.protocol import Denial, Message, Origin, Spent, ToolCall
from retinue.protocol import records as r
from retinue.protocol.briefs import Tally
from retinue.protocol.outcomes import NOBODY_TO_ASK
from retinue.protocol.spend import add_spent, spent_beyond
from retinue.transcript.children import State

TRUNCATED = Origin(kind="truncated")  # marks a reply that the output cap ended: it is no final answer
_DENIALS_KEPT = 10_000


class OpenCall(State):
    """A call with no result yet. A server may use an id again, so its `key` also counts the run's rounds.

    `cleared` is the call as the hooks let it pass, `child` the key of the child that it started, and
    `carries` the agents whose questions its result will show. With `done`, it has had its effect on a child.
    `by` and `within` are as in its record, and one that `runs_code` has had such calls within it. One that is
    `denied` waits for the rest of its batch, and is already among the run's denials. One that is safe to
    repeat is `tried` where another is `started`.
    """

    call: ToolCall
    key: str = ""
    since: float = 0.0
    made_up: bool = False
    deferred: r.CallDeferred | None = None
    settled: r.CallSettled | None = None
    cleared: ToolCall | None = None
    denied: r.CallDenied | None = None
    started: bool = False
    tried: bool = False
    child: str | None = None
    carries: tuple[str, ...] = ()
    done: bool = False
    by: r.Starter | None = None
    within: str = ""
    runs_code: bool = False

    @property
    def may_have_started(self) -> bool:
        return bool(self.started or self.tried or self.done or self.child or self.deferred)


class AskedPrompt(State):
    opened: r.PromptOpened
    since: float = 0.0
    is_left: bool = False
    answer: r.PromptAnswered | None = None


class RunState(State):
    """This is one run, as its records so far give it.

    `spent` covers the run and its settled children, and `inherited` what no earlier run has reported.
    `agents_by` counts those of its `agents` that code started. `stalls` counts the times that it was resumed
    since it last got further. It `is_woken` from when it gets mail in its sleep until someone takes it up.
    """

    opened: r.RunOpened
    at: float
    closed: r.RunClosed | None = None
    suspended: bool = False
    waiting: r.RunWaiting | None = None
    at_limit: r.RunAtLimit | None = None
    is_woken: bool = False
    due_since: float = 0.0
    stalls: int = 0
    worked: float = 0.0
    spent: Spent | None = None
    inherited: Spent | None = None
    reported: Spent | None = None
    prompted: bool = False
    replied: bool = False
    text: str = ""
    text_is_cut: bool = False
    rounds: int = 0
    last_deferred_round: int = 0
    tool_uses: int = 0
    agents: int = 0
    agents_by: dict[r.Starter, int] = {}  # noqa: RUF012 (msgspec copies it)
    briefs: Tally = {}  # noqa: RUF012
    denials: tuple[Denial, ...] = ()
    narrowed: tuple[str, ...] = ()

    @property
    def answer(self) -> str:
        return self.text if self.closed is None or self.closed.text is None else self.closed.text

    @property
    def total(self) -> Spent | None:
        return add_spent(self.inherited, self.spent)

    def unreported_of(self, total: Spent | None) -> Spent | None:
        """Gives the spend that no result has had: a crash gives none, and a cancel's may come too early."""
        counted = self.closed.spent if self.closed else None
        beyond = spent_beyond(total, counted or self.reported)
        # Costs that are added up in another order differ by a rounding error.
        return beyond if beyond and (beyond.total_tokens or not counted) else None

    @property
    def unrecorded(self) -> Spent | None:
        """Gives what its result counted for children that have not settled."""
        return spent_beyond(self.closed.spent, self.total) if self.closed else None

    def key_of(self, call_id: str, round: int) -> str:
        return f"{self.opened.run_id}:{round}:{call_id}"

    def note_reply(self, reply: Message) -> None:
        self.replied = True
        if reply.content and not reply.content.isspace():
            # A model that was asked to go on may begin again instead.
            goes_on = self.text_is_cut and not reply.content.startswith(self.text)
            self.text = self.text + reply.content if goes_on else reply.content
            self.text_is_cut = reply.origin == TRUNCATED
        if reply.tool_calls:
            self.rounds += 1
            self.tool_uses += len(reply.tool_calls)
            self.text_is_cut = False


def with_denial(denials: tuple[Denial, ...], denial: Denial) -> tuple[Denial, ...]:
    """Adds a denial. Past the limit the oldest goes, unless that decides the command's exit code."""
    if len(denials) < _DENIALS_KEPT:
        return (*denials, denial)
    if denials[0].reason == NOBODY_TO_ASK != denials[1].reason:
        return (denials[0], *denials[2:], denial)
    return (*denials[1:], denial)
