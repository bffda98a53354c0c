"""What a run is made of, as far as the layers above supply it."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from retinue.protocol import Attachment, Origin, QuestionOutcome, RunResult, ToolResult
from retinue.protocol.records import CallSettled, Posted, Starter
from retinue.runs.activity import Activity
from retinue.runs.answer_format import AnswerFormat
from retinue.transcript.children import Delegated


class RunScope(Protocol):
    """A scope is one run's use of one pool of children."""

    def stop(self) -> None: ...
    def close(self) -> None: ...
    def turn_ended(self) -> None: ...
    def give_up_questions(self) -> None: ...
    def hurry(self) -> None: ...
    def leave_bus(self) -> None: ...
    def child(self, agent_id: str) -> object: ...
    def has_entered(self, agent_id: str) -> bool: ...
    def has_open_question(self) -> bool: ...


class Order(NamedTuple):
    """This is what code says of a call beside its arguments.

    `relay` passes a question on. It takes the asker's id, its words, a schema and the key of its call.
    `began` is the loop's time when the code started.
    """

    by: Starter
    within: str
    began: float
    relay: Callable[[str, str, Any, str | None], Coroutine[Any, Any, QuestionOutcome]]
    answer_format: AnswerFormat | None = None
    attachments: tuple[Attachment, ...] = ()


class Workflow(Protocol):
    """Starts the children and calls of one function, one call of a tool, or one script."""

    async def delegate(
        self, type: str, prompt: str, key: str | None, output: Any, attachments: Sequence[Attachment]
    ) -> RunResult: ...
    async def map(
        self, type: str, prompts: Iterable[str] | AsyncIterable[str], limit: int | None, output: Any
    ) -> list[RunResult]: ...
    async def call(self, tool: str, arguments: Mapping[str, Any]) -> ToolResult: ...
    async def load(self) -> None: ...
    def pace_by(self, at_rest: asyncio.Event) -> None: ...
    def complete(self) -> None: ...
    def close(self) -> None: ...


class Delegator(Protocol):
    """This is what a run that is being recovered needs of a provider of delegation tools."""

    def knows(self, child: Delegated) -> bool: ...
    def can_resume(self, child: Delegated) -> bool: ...
    def answer_format(self, child: Delegated) -> AnswerFormat | None: ...
    def footer(self, child: Delegated) -> str: ...
    async def resume(self, children: Sequence[Delegated]) -> None: ...


class Rounds(Protocol):
    """This is what a run's tools and its handle need of the agent loop that is at work in it."""

    @property
    def may_ask_user(self) -> bool: ...

    @property
    def has_begun(self) -> bool: ...

    @property
    def may_be_refused(self) -> bool: ...

    def post(self, text: str, urgent: bool) -> bool:
        """Puts a message in the inbox. Gives False if the loop will read no more."""

    def hear(self, posted: Posted) -> bool:
        """Tells the loop of a message that is in its inbox. Gives False if it will read no more."""

    def wake(self) -> None:
        """Ends the loop's wait, since it has mail or a child has asked."""

    def hurry(self) -> None:
        """The person has spoken or a child has asked, so a call that only waits should make way."""

    def workflow(self, by: Starter = "tool") -> Workflow:
        """Gives the workflow of the tool call in progress, or else of the agent's own function."""

    def note_answer(self, call_id: str, origin: Origin | None) -> None:
        """Notes which child's answer the result of this call is, if it is one."""

    def is_replay(self, call_id: str) -> bool:
        """Whether the call is being made again after a restart."""

    def keep_prompt(self) -> None:
        """Puts the prompt in the inbox if the run is suspended before it has recorded that."""

    def leave(self) -> None:
        """Leaves the conversation fit for the next run, as this one ends."""

    def offer(self, delegator: Delegator) -> None:
        """Lets a provider of children make itself known, so that it can pick them up after a restart."""


@dataclass(slots=True, eq=False)
class Shared:
    """A tree of runs has this in common. A host's also has an `activity`, and a mailbox to `post` to.

    `busy` counts its requests and tools in flight, and `on_threads` the tools that no stop can reach.
    """

    deps: Any = None
    approvals: Any = None
    activity: Activity | None = None
    post: Callable[[CallSettled], Awaitable[bool]] | None = None
    busy: int = 0
    on_threads: int = 0
    guard: Callable[[Any], Any] | None = None  # puts the tree's rules around each loop's provider
    on_idle: Callable[[], object] | None = None  # set while the tree is winding down to a suspend

    def under(self, parents: "Shared") -> "Shared":
        """Gives a child its parent's, unless the child is a conversation with approvals of its own."""
        if self.approvals is None:
            return parents
        self.deps, self.guard = parents.deps if self.deps is None else self.deps, parents.guard
        return self
