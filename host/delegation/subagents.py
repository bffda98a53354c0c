"""`Subagents`: the provider that adds `task`, `task_answer` and `task_wait` to a model's tools."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol

import msgspec

from retinue.actors.wording import AGENT_UNKNOWN
from retinue.delegation import wording
from retinue.delegation.arguments import BadCall
from retinue.delegation.batch import Hook
from retinue.delegation.child import Delegation
from retinue.delegation.pool import Pool
from retinue.delegation.questions import cancelled
from retinue.delegation.report import Spec
from retinue.delegation.task_tools import PoolTools, task_tools
from retinue.protocol import (
    Attachment,
    LiveAgent,
    PendingQuestion,
    QuestionOutcome,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from retinue.protocol.limits import check_count, check_positive
from retinue.protocol.messages import PoolRules
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.core import current_core
from retinue.runs.run import Run
from retinue.system.future import Future, resolved
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.tools.base import Provider
from retinue.transcript.children import Delegated


@dataclass(frozen=True)
class AgentType:
    """A model may ask for this kind of child. `extras` is the host's own, and reaches `spawn` untouched.

    With `output`, a type or a JSON Schema, the child's answer must be JSON that fits. It is told
    what is wrong, and gets `output_retries` further tries.

    `instructions`, `tools` and `model` are for a `Host`, which builds the child itself. `tools` has
    functions, providers, and names of the host's own tools; without it the child has all of those.
    With `code`, an `async def code(run, prompt)` gives the answer, and no model is asked.
    """

    name: str
    description: str
    _: KW_ONLY
    extras: Mapping[str, Any] = field(default_factory=dict)
    output: Any = None
    output_retries: int = 2
    instructions: str = ""
    tools: Sequence[Any] | None = None
    model: Any = None
    code: Callable[[Run, str], Awaitable[Any]] | None = None


class SpawnSpec(msgspec.Struct, frozen=True):
    """This is what `spawn` is to build. `attachments` are those of the parent's that `prompt` names."""

    agent_id: str
    type: AgentType
    prompt: str
    label: str | None
    attachments: tuple[Attachment, ...] = ()


class Child(msgspec.Struct, frozen=True):
    """`spawn` returns this: a started run, and where its transcript is, if it has one."""

    run: Run
    session_path: str | os.PathLike[str] = ""


class _ChildLike(Protocol):
    @property
    def run(self) -> Run: ...
    @property
    def session_path(self) -> str | os.PathLike[str]: ...


Spawn = Callable[[SpawnSpec], _ChildLike | Awaitable[_ChildLike]]


class _Task(Delegation):
    host_spawn: Spawn
    type: AgentType

    def spawn(self) -> Any:
        return self.host_spawn(SpawnSpec(self.agent_id, self.type, self.prompt, self.label, self.attachments))


class _TaskTools(PoolTools):
    """The `task` tools over a pool, whose children come from the application's `spawn` and `resume`."""

    def __init__(
        self,
        pool: Pool,
        types: dict[str, AgentType],
        spawn: Spawn,
        resume: Spawn | None,
        inner: Provider | None,
    ) -> None:
        listing = "\n".join(f"- {name}: {kind.description}" for name, kind in types.items())
        self._declarations = task_tools(list(types), listing, pool.rules.uses_bus)
        super().__init__(pool, [tool.name for tool in self._declarations], inner)
        self.types, self._spawn, self._resume = types, spawn, resume
        self._formats = {name: form for name, kind in types.items() if (form := format_of(kind))}

    async def declarations(self) -> Sequence[ToolSpec]:
        return self._declarations

    def build(self, key: str, spec: Spec) -> _Task:
        if spec.agent_type not in self.types:
            raise BadCall(wording.unknown_type(spec.agent_type, self.types))
        task = _Task(key, spec, self._formats.get(spec.agent_type))
        task.host_spawn, task.type = self._spawn, self.types[spec.agent_type]
        if (child := spec.earlier) and child.spawn and self._resume and (run := current_core()):
            never_began = run.transcript.kept_for(child) and not run.transcript.of_unsettled(child)
            task.host_spawn = self._spawn if never_began else self._resume
        return task

    def knows(self, child: Delegated) -> bool:
        return child.order is not None and child.order.agent_type in self.types

    def can_resume(self, child: Delegated) -> bool:
        return self._resume is not None

    def answer_format(self, child: Delegated) -> AnswerFormat | None:
        return self._formats.get(child.order.agent_type) if child.order else None


class Subagents:
    """Lets a model delegate. One may serve many runs at once, its own children included.

    A sync `spawn` must not block; an async one may wait as long as it likes. The park hooks, sync or
    async, get `agent_id`, `call_id` and `tool` by keyword, and the second also `outcome`. `resume(spec)`
    rebuilds a child that a restart cut short. With `unanswered="wait"`, an ignored question stays open.
    """

    def __init__(
        self,
        system: System,
        *,
        types: Iterable[AgentType],
        spawn: Spawn,
        inner: Provider | None = None,
        background: bool = False,
        max_live: int = 4,
        max_identical_spawns: int = 3,
        identical_spawn_scope: Literal["run", "composer"] = "run",
        cancel_grace: float = 30,
        drain_grace: float = 30,
        on_child_park: Hook | None = None,
        on_child_unpark: Hook | None = None,
        resume: Spawn | None = None,
        unanswered: Literal["cancel", "wait"] = "cancel",
    ) -> None:
        if not callable(spawn):
            raise ValueError(f"spawn must be a function, not {spawn!r}")
        if not (resume is None or callable(resume)):
            raise ValueError(f"resume must be a function, not {resume!r}")
        if inner is not None and not (
            hasattr(inner, "tools_for_llm") and hasattr(inner, "execute_tool_calls")
        ):
            raise TypeError(f"inner must be a provider, such as Tools(*functions), not {inner!r}")
        if not (named := by_name(types)):
            raise ValueError("types is empty: give at least one AgentType")
        check_count(max_live, "max_live")
        check_count(max_identical_spawns, "max_identical_spawns")
        check_positive(cancel_grace, "cancel_grace")
        check_positive(drain_grace, "drain_grace")
        if identical_spawn_scope not in ("run", "composer"):
            raise ValueError(
                f'identical_spawn_scope must be "run" or "composer", not {identical_spawn_scope!r}'
            )
        if unanswered not in ("cancel", "wait"):
            raise ValueError(f'unanswered must be "cancel" or "wait", not {unanswered!r}')
        rules = PoolRules(
            max_live,
            uses_bus=background,
            max_identical=max_identical_spawns,
            tally_for_life=identical_spawn_scope == "composer",
            cancel_grace=cancel_grace,
            drain_grace=drain_grace,
            park_hooks=bool(on_child_park or on_child_unpark),
            keeps_ignored=unanswered == "wait",
        )
        self._pool = Pool(core_of(system), rules)
        self._tools = _TaskTools(self._pool, named, spawn, resume, inner)
        self._tools.park_hooks = (on_child_park, on_child_unpark)
        self._pool.system.when_dropped(self._tools, self._pool.close)
        if inner is not None and hasattr(inner, "grants"):
            self.grants = inner.grants

    @property
    def types(self) -> tuple[AgentType, ...]:
        return tuple(self._tools.types.values())

    async def tools_for_llm(self) -> list[ToolSpec]:
        return await self._tools.tools_for_llm()

    async def execute_tool_calls(
        self, calls: Sequence[ToolCall], *, run: Run | None = None
    ) -> list[ToolResult]:
        """Run a model's calls. `run` is the parent, by default the current run."""
        return await self._tools.execute_tool_calls(calls, core_of(run))

    def post_question(
        self, agent_id: str, message: str, schema: dict[str, Any] | None = None
    ) -> Future[QuestionOutcome]:
        """Put a child's question to its parent's model. It never raises: a refusal is a `cancel`."""
        child = self._pool.by_id.get(str(agent_id))
        return child.ask(message, schema) if child else resolved(cancelled(AGENT_UNKNOWN))

    def pending_questions(self) -> Future[list[PendingQuestion]]:
        return self._pool.pending_questions()

    def cancel_children(self) -> Future[int]:
        """Stop every child, of whichever run. Gives the number asked."""
        return self._pool.cancel_children()

    def live_agents(self) -> Future[list[LiveAgent]]:
        """List the children that have not drained, in order of admission."""
        return self._pool.agents(list)

    def owned_count(self) -> Future[int]:
        return self._pool.agents(len)

    def live_count(self) -> Future[int]:
        """Count the children that hold a slot: all but the wedged."""
        return self._pool.agents(lambda agents: sum(not agent.wedged for agent in agents))


def format_of(kind: AgentType) -> AnswerFormat | None:
    return None if getattr(kind, "output", None) is None else AnswerFormat(kind.output, kind.output_retries)


def by_name(types: Iterable[AgentType]) -> dict[str, AgentType]:
    named: dict[str, AgentType] = {}
    for kind in types:
        if not (hasattr(kind, "name") and hasattr(kind, "description")):
            raise TypeError(f"types must hold AgentType records, not {kind!r}")
        if not (kind.name or "").strip():
            raise ValueError("an agent type has no name")
        if not (kind.description or "").strip():
            raise ValueError(f"the agent type {kind.name!r} has no description")
        if kind.name in named:
            raise ValueError(f"two agent types are named {kind.name!r}")
        if getattr(kind, "output_retries", 0) < 0:
            raise ValueError(f"output_retries of {kind.name!r} must not be negative")
        named[kind.name] = kind
    return named
