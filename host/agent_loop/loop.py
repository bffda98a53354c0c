"""`AgentLoop`: a model, its tools and its conversation."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from retinue.agent_loop.conversation import LoopConversation, Memory, Succession, check_well_formed
from retinue.agent_loop.long_texts import LongTexts
from retinue.agent_loop.opening import Plan
from retinue.agent_loop.rounds import Rounds
from retinue.agent_loop.settings import Compact, LoopSettings, check_compact, shared_limits
from retinue.backends.base import Backend
from retinue.protocol import Attachment, Message
from retinue.protocol.attachments import as_attachments
from retinue.protocol.limits import check_prompt
from retinue.protocol.names import CONCURRENT
from retinue.runs.budget import Budget
from retinue.runs.bus import BusCore, CompletionBus
from retinue.runs.calls import start_run
from retinue.runs.core import RunCore
from retinue.runs.gate import Gate
from retinue.runs.hooks import Hooks, as_tuple
from retinue.runs.parts import Shared
from retinue.runs.run import Run, run_of
from retinue.system.core import SystemCore
from retinue.system.handle import Handle, core_of
from retinue.system.system import System
from retinue.tools.base import Provider
from retinue.tools.policy import Policy
from retinue.transcript.session import Session
from retinue.transcript.transcript import Transcript

_NOT_BACKENDS = "backends must be a list of backends, such as [retinue.backends.from_spec(...)]"


class LoopCore:
    """Starts a conversation's runs, one at a time."""

    __slots__ = ("_gate", "_memory", "_system", "bus", "latest", "transcript")

    def __init__(
        self,
        settings: LoopSettings,
        system: SystemCore | None,
        bus: BusCore | None,
        transcript: Transcript,
        gate: Gate | None = None,
        overflow_dir: Path | None = None,
    ) -> None:
        self.transcript = transcript
        self._system, self.bus, self._gate = system, bus, gate
        self._memory = Memory(
            settings, LongTexts(transcript, overflow_dir), transcript.succession or Succession()
        )
        self.latest: RunCore | None = None
        if transcript.writer:
            self.use(settings)
        if bus and transcript.loaded:
            bus.keep_in(transcript)

    def use(self, settings: LoopSettings) -> None:
        """Replaces the settings, from the next request on."""
        self._memory.settings = settings
        if writer := self.transcript.writer:
            for backend in settings.backends:
                writer.secrets.add(getattr(backend, "secret", None))

    @property
    def live(self) -> RunCore | None:
        run = self.latest
        return run if run and not (run.cancel_scope.cause or run.over) else None

    def start(
        self, plan: Plan, shared: Shared | None = None, prepare: Callable[[RunCore], None] | None = None
    ) -> RunCore:
        """Starts a run, which takes its first step once the last has drained."""
        if self.live:
            raise RuntimeError("this loop is still running: wait for its result, or steer it")
        if (other := self._memory.runs.active) and not (other.over or other.cancel_scope.stopped):
            raise RuntimeError("another loop is still running on this session: wait for its result")
        settings, history, last = self._memory.settings, self.transcript.history, self.latest
        is_being_closed = last and not (last.over or last.cancel_scope.suspension)
        run = self.latest = RunCore(
            self._system,
            self.transcript,
            self.bus,
            plan.budget or settings.budget,
            gate=self._gate,
            hooks=settings.hooks,
            shared=shared,
        )
        if plan.mode in ("resume", "reply") and history.open_run and not is_being_closed:
            run.stream.run_id = history.open_run.opened.run_id
        rounds = run.rounds = Rounds(LoopConversation(run, self._memory), plan)
        if prepare:
            prepare(run)
        start_run(run, rounds)
        # A root run has a backlog of events, which an idle loop should not keep. Nor should a session.
        if run.link is None or self.transcript.succession:
            run.drained.add_done_callback(self._let_go)
        return run

    async def forget_turns(self) -> None:
        """Drops the turns that an earlier run left on the bus."""
        if self.bus and self.bus.used:
            await self.bus.drain()

    def _let_go(self, drained: object) -> None:
        if (runs := self._memory.runs).active and runs.active.drained is drained:
            runs.active = None
        if self.latest and self.latest.drained is drained:
            self.latest = None


def as_messages(
    prompt: str | Sequence[Message] | None, attachments: Sequence[Attachment] = ()
) -> Sequence[Message]:
    attachments = as_attachments(attachments) if attachments != () else ()
    if isinstance(prompt, str):
        return (Message("user", check_prompt(prompt, "the prompt"), attachments=attachments),)
    if attachments:
        raise TypeError("attachments go with a prompt that is text: a Message has attachments of its own")
    check_well_formed(messages := tuple(prompt or ()))
    return messages


class AgentLoop(Handle[LoopCore]):
    """Runs a conversation, one run at a time. `backends` are tried in order for each request.

    With a `session` that has history, the first run goes on from it. Times are in seconds, and
    `context_window` in tokens. The park hooks get `awaiting` by keyword, and the second also `outcome`.
    """

    __slots__ = ()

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
        concurrent_tools: Sequence[str] = CONCURRENT,
        identical_call_exempt: Sequence[str] = (),
        max_rounds: int = 100,
        max_identical_calls: int = 5,
        max_retries: int = 4,
        max_requests: int | None = None,
        request_timeout: float | None = None,
        outage_timeout: float = 3600,
        tool_timeout: float | None = 900,
        park_idle_timeout: float = 1800,
        drain_grace: float = 30,
        overflow_dir: str | os.PathLike[str] | None = None,
        context_window: int | None = None,
        compact: Compact = True,
        hooks: Hooks | Sequence[Hooks] | None = None,
        on_park: Callable[..., Any] | None = None,
        on_unpark: Callable[..., Any] | None = None,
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
        check_compact(compact)
        limits = shared_limits(
            max_rounds,
            max_identical_calls,
            max_retries,
            max_requests,
            request_timeout,
            tool_timeout,
            park_idle_timeout,
            drain_grace,
            context_window,
            outage_timeout,
        )
        settings = LoopSettings(
            backends=tuple(backends),
            limits=limits,
            provider=provider,
            instructions=instructions,
            budget=budget,
            concurrent_tools=tuple(concurrent_tools),
            identical_call_exempt=tuple(identical_call_exempt),
            hooks=as_tuple(hooks),
            compact=compact,
            on_park=on_park,
            on_unpark=on_unpark,
            asks_first=isinstance(provider, Policy),
        )
        transcript = core_of(session) if session else Transcript()
        if session and transcript.succession is None:
            transcript.succession = Succession()
        self._core = LoopCore(
            settings,
            core_of(system),
            core_of(bus),
            transcript,
            Gate(max_requests) if max_requests else None,
            Path(overflow_dir).absolute() if overflow_dir else None,
        )

    @property
    def messages(self) -> tuple[Message, ...]:
        """This is the conversation as the model last saw it, without the instructions."""
        return self._core.transcript.history.view()

    def run(
        self, prompt: str | Sequence[Message] | None = None, *, attachments: Sequence[Attachment] = ()
    ) -> Run:
        """Start a run, which takes its first step once the last has drained. No prompt means: go on."""
        return run_of(self._core.start(Plan("new", as_messages(prompt, attachments))))

    def resume(self) -> Run:
        """Go on with the run that a crash or a suspend left unfinished. If it had ended, give its result."""
        return run_of(self._core.start(Plan("resume")))
