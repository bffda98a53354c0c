"""`AgentLoop`: a model, its tools and its conversation."""

import os
from collections.abc import Sequence
from pathlib import Path

from retinue.agent_loop.conversation import Conversation, check_well_formed
from retinue.agent_loop.limits import shared_limits
from retinue.agent_loop.rounds import Rounds
from retinue.backends.base import Backend
from retinue.protocol import Message
from retinue.runs.budget import Budget
from retinue.runs.bus import CompletionBus
from retinue.runs.gate import Gate
from retinue.runs.run import Run
from retinue.system.system import System
from retinue.tools.base import Provider
from retinue.transcript.session import Session

DELEGATION_TOOLS = ("task", "task_answer", "task_wait", "task_stop", "agent")
_NOT_BACKENDS = "backends must be a list of backends, such as [retinue.backends.from_spec(...)]"


class AgentLoop:
    """Runs a conversation, one run at a time. `backends` are tried in order for each request.

    With a `session` that has history, the first run goes on from it. Times are in seconds.
    """

    __slots__ = (
        "__weakref__", "_active", "_backends", "_budget", "_bus", "_concurrent_tools", "_conversation",
        "_exempt", "_gate", "_inbox", "_instructions", "_latest", "_limits", "_must_resume", "_provider",
        "_stored_grants", "_system",
    )  # fmt: skip

    def __init__(
        self,
        backends: Sequence[Backend],
        *,
        provider: Provider | None = None,
        instructions: str = "",
        system: System | None = None,
        bus: CompletionBus | None = None,
        session: Session | None = None,
        budget: Budget | None = None,
        concurrent_tools: Sequence[str] = DELEGATION_TOOLS,
        identical_call_exempt: Sequence[str] = (),
        max_rounds: int = 100,
        max_identical_calls: int = 5,
        max_retries: int = 4,
        max_requests: int | None = None,
        request_timeout: float = 120,
        tool_timeout: float | None = 900,
        park_idle_timeout: float = 1800,
        drain_grace: float = 30,
        overflow_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(backends, (list, tuple)) or not backends:
            raise ValueError(_NOT_BACKENDS)
        for backend in backends:
            if not hasattr(backend, "complete"):
                raise ValueError(_NOT_BACKENDS)
        if provider is not None and not hasattr(provider, "execute_tool_calls"):
            raise TypeError("provider must be a provider, such as Tools(*functions)")
        if session is not None and not isinstance(session, Session):
            raise TypeError("session must be a Session, such as Session(path)")
        if isinstance(concurrent_tools, str) or isinstance(identical_call_exempt, str):
            raise ValueError("concurrent_tools and identical_call_exempt are lists of names, not one string")
        self._limits = shared_limits(
            max_rounds,
            max_identical_calls,
            max_retries,
            max_requests,
            request_timeout,
            tool_timeout,
            park_idle_timeout,
            drain_grace,
        )
        self._backends, self._provider, self._instructions = tuple(backends), provider, instructions
        self._system, self._bus, self._budget = system, bus, budget
        self._concurrent_tools, self._exempt = tuple(concurrent_tools), tuple(identical_call_exempt)
        self._gate = Gate(max_requests) if max_requests else None
        self._conversation = Conversation(session, Path(overflow_dir).absolute() if overflow_dir else None)
        if session:
            for backend in backends:
                session._claim.keep_out(getattr(backend, "_key", None))
        self._must_resume = session is not None and session._has_history
        self._stored_grants: tuple[str, ...] = ()
        self._inbox: list[str] = []  # steering messages
        self._latest: Run | None = None
        self._active: Run | None = None  # the last run that got its turn

    @property
    def messages(self) -> tuple[Message, ...]:
        """The conversation as the model last saw it, without the instructions."""
        return tuple(self._conversation.messages)

    def run(self, prompt: str | Sequence[Message] | None = None) -> Run:
        """Start a run, which takes its first step once the last has drained. No prompt means: go on."""
        if (latest := self._latest) and not latest._stopping:
            raise RuntimeError("this loop is still running: wait for its result, or steer it")
        if isinstance(prompt, str):
            messages: Sequence[Message] = (Message("user", prompt),)
        else:
            check_well_formed(messages := tuple(prompt or ()))
        session = self._conversation.session
        body = Rounds(self, messages)
        run = self._latest = Run(
            body, self._system, session, self._bus, self._budget, self._gate, self._inbox
        )
        if run._link is None:  # a root run has a backlog of events, which an idle loop should not keep
            run._drained.add_done_callback(self._let_go)
        return run

    def _let_go(self, drained: object) -> None:
        if self._active and self._active._drained is drained:
            self._active = None
        if self._latest and self._latest._drained is drained:
            self._latest = None
