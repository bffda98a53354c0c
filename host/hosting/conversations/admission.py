"""Whether this process may run a conversation, and what is recorded when it may not."""

import asyncio
import fnmatch
from collections.abc import Callable, Iterator
from contextvars import Context

from retinue.hosting.agents.node import AgentNode
from retinue.hosting.agents.tree import Setup
from retinue.hosting.small.wording import BACKGROUND
from retinue.protocol import Log
from retinue.protocol import records as r
from retinue.protocol.names import ASK_USER, DELEGATING, READ_OVERFLOW
from retinue.runs.cancel_scope import BLOCKED, Stop
from retinue.transcript.history import History
from retinue.transcript.transcript import Transcript
from retinue.transcript.waiting import at_work

MOST_STALLS = 3
_LAST_TRY_ALONE = 30.0
_ALWAYS_THERE = (*DELEGATING, ASK_USER, READ_OVERFLOW, BACKGROUND)


class Admission:
    """A run is refused if the host lacks something that it needs, or if it may be what kills its process.

    `last_tries` is shared by all the conversations of a host, and `report` is given each refusal's event.
    """

    def __init__(self, root: AgentNode, last_tries: asyncio.Lock, report: Callable[[Log], None]) -> None:
        self._root, self._last_tries, self._report = root, last_tries, report
        self._last_try: asyncio.TimerHandle | None = None
        self.lacking: list[str] = []  # what the stored options need, and this host does not have

    @property
    def _history(self) -> History:
        return self._root.transcript.history

    async def obstacle(self, *, by_name: bool, has_output: bool) -> Stop | None:
        """Gives what keeps the unfinished work from going on here. The children must have been read."""
        history, unreadable = self._history, self._root.transcript.unreadable
        if unreadable and history.open_run and history.children.unsettled():
            return self._block(unreadable, lasting=True)
        if not by_name and (reason := _poison(history)):
            return self._block(reason, lasting=True)
        return self.block_for_lack(*await _lacking_to_go_on(self._root, has_output))

    def obstacle_to_a_new_run(self, *, has_output: bool) -> Stop | None:
        return self.block_for_lack(*_lacking_type(self._history.options.output, has_output))

    def block_for_lack(self, *also_lacking: str) -> Stop | None:
        if lacking := [*self.lacking, *also_lacking]:
            return self._block(f"this host lacks {', and '.join(lacking)}", lasting=False)
        return None

    def _block(self, reason: str, *, lasting: bool) -> Stop:
        history, blocked = self._history, r.RunBlocked(reason=reason, lasting=lasting)
        if history.unfinished and history.blocked != blocked:
            self._root.transcript.record(blocked)
            run_id = history.open_run.opened.run_id if history.open_run else ""
            self._report(Log("error", f"The conversation is blocked: {reason}", run_id=run_id))
        return Stop(BLOCKED, reason)

    async def wait_if_last_try(self) -> None:
        """Runs that are on their last try go one at a time, so a deadly one takes no other with it."""
        if (run := self._history.open_run) and run.stalls == MOST_STALLS - 1:
            await self._last_tries.acquire()
            loop = asyncio.get_running_loop()
            self._last_try = loop.call_later(_LAST_TRY_ALONE, self.end_last_try, context=Context())

    def end_last_try(self) -> None:
        if self._last_try:
            self._last_try.cancel()
            self._last_try = None
            self._last_tries.release()

    def note_progress(self) -> None:
        if (run := self._history.open_run) and run.stalls:
            self._root.transcript.record(r.RunAdvanced())
            self.end_last_try()


def _poison(history: History) -> str | None:
    """Gives the reason, if any, to take it up only when someone asks for it by name."""
    if history.blocked and history.blocked.lasting:
        return history.blocked.reason
    if history.open_run and history.open_run.stalls >= MOST_STALLS:
        return (
            f"it was taken up {MOST_STALLS} times without getting further, so it may be what ends its process"
        )
    return None


def unfinished_output(history: History) -> r.AnswerType | None:
    """Gives the type that the unfinished work must answer in: its own, or else the conversation's."""
    terms = history.open_run.opened if history.open_run else next(iter(history.inbox.values()), None)
    if terms and terms.output is not None:
        return r.AnswerType(terms.output, terms.validates)
    return history.options.output


def _lacking_type(stored: r.AnswerType | None, has_output: bool) -> list[str]:
    return ["the type of its answer, as output"] if stored and stored.validates and not has_output else []


def _lacking_to_be_root(opened: r.RunOpened, root: AgentNode) -> list[str]:
    """A run goes on as it began, or it could lose its children's answers, its code or its tools' limits."""
    setup, lacking = root.tree.setup, []
    if opened.dialect not in (None, setup.dialect):
        lacking.append(f"the dialect {opened.dialect!r}")
    elif opened.background not in (None, setup.uses_bus):
        lacking.append(f"the option background={opened.background}")
    if opened.main_agent not in (None, root.role.name):
        lacking.append(f"the main agent {opened.main_agent!r}")
    elif opened.coded != bool(root.role.code):
        lacking.append(f"a main agent {_as_it_began(opened)}")
    return lacking


def _lacking_below(parent: Transcript, setup: Setup, depth: int = 1) -> Iterator[str]:
    for child in parent.history.children.unsettled():
        if child.halted:
            continue
        own = parent.of_unsettled(child)
        run = own.history.open_run if own else None
        if child.terms:
            kind = f"the agent type {child.terms.agent_type!r}"
            if (role := setup.roster.find(child.terms.agent_type)) is None:
                yield kind
            elif run and run.opened.coded != bool(role.code):
                yield f"{kind} {_as_it_began(run.opened)}"
            if depth > setup.max_depth:
                yield f"a max_depth of {depth}"
        if own and run:
            yield from _lacking_below(own, setup, depth + 1)


def _as_it_began(opened: r.RunOpened) -> str:
    return "that is code" if opened.coded else "that is a model"


async def _lacking_to_go_on(root: AgentNode, has_output: bool) -> list[str]:
    """Lists what the unfinished run needs and this host does not have."""
    history = root.transcript.history
    lacking = _lacking_type(unfinished_output(history), has_output)
    if history.open_run:
        lacking += _lacking_to_be_root(history.open_run.opened, root)
        lacking += sorted(set(_lacking_below(root.transcript, root.tree.setup)))
    tools = {
        (call.cleared or call.call).name
        for _, own in at_work(root.transcript)
        for call in own.history.open_calls()
        if not (call.made_up or call.deferred)
    }
    if tools := tools.difference(_ALWAYS_THERE):
        for pattern in await root.tree.tool_names():
            tools.difference_update(fnmatch.filter(tools, pattern))
        lacking += [f"the tool {name!r}" for name in sorted(tools)]
    return lacking
