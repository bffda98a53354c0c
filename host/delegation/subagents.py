"""`Subagents`: the provider that adds `task`, `task_answer` and `task_wait` to a model's tools."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol

import msgspec

from retinue.delegation.batch import Hook
from retinue.delegation.child import Delegation
from retinue.delegation.pool import Pool
from retinue.delegation.task_tools import TaskTools
from retinue.protocol import LiveAgent, PendingQuestion, QuestionOutcome
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.run import Run
from retinue.system.future import Future
from retinue.system.system import System
from retinue.tools.base import Provider


@dataclass(frozen=True)
class AgentType:
    """A kind of child that a model may ask for. `extras` is the host's own, and reaches `spawn` untouched.

    With `output`, a type or a JSON Schema, the child's answer must be JSON that fits. It is told
    what is wrong, and gets `output_retries` further tries.
    """

    name: str
    description: str
    _: KW_ONLY
    extras: Mapping[str, Any] = field(default_factory=dict)
    output: Any = None
    output_retries: int = 2


class SpawnSpec(msgspec.Struct, frozen=True):
    """What `spawn` is asked to build."""

    agent_id: str
    type: AgentType
    prompt: str
    label: str | None


class Child(msgspec.Struct, frozen=True):
    """What `spawn` returns: a started run, and where its transcript is, if it has one."""

    run: Run
    session_path: str | os.PathLike[str] = ""


class _ChildLike(Protocol):
    @property
    def run(self) -> Run: ...
    @property
    def session_path(self) -> str | os.PathLike[str]: ...


Spawn = Callable[[SpawnSpec], _ChildLike | Awaitable[_ChildLike]]


class _Task(Delegation):
    __slots__ = ("host_spawn", "type")

    host_spawn: Spawn
    type: AgentType

    def spawn(self) -> Any:
        return self.host_spawn(SpawnSpec(self.agent_id, self.type, self.prompt, self.label))


class Subagents(TaskTools):
    """Lets a model delegate. One may serve many runs at once, its own children included.

    A sync `spawn` must not block; an async one may wait as long as it likes. The park hooks, sync or
    async, get `agent_id`, `call_id` and `tool` by keyword, and the second also `outcome`.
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
    ) -> None:
        if not callable(spawn):
            raise ValueError(f"spawn must be a function, not {spawn!r}")
        self._types = _by_name(types)
        self._formats = {
            name: AnswerFormat(kind.output, kind.output_retries)
            for name, kind in self._types.items()
            if getattr(kind, "output", None) is not None
        }
        self._spawn, self._hooks = spawn, (on_child_park, on_child_unpark)
        pool = Pool(
            system,
            uses_bus=background,
            max_live=max_live,
            max_identical_spawns=max_identical_spawns,
            identical_spawn_scope=identical_spawn_scope,
            cancel_grace=cancel_grace,
            drain_grace=drain_grace,
            has_park_hooks=bool(on_child_park or on_child_unpark),
        )
        system._when_dropped(self, pool.close)
        descriptions = {name: kind.description for name, kind in self._types.items()}
        super().__init__(pool, descriptions, background, inner)

    def post_question(
        self, agent_id: str, message: str, schema: dict[str, Any] | None = None
    ) -> Future[QuestionOutcome]:
        """Put a child's question to its parent's model. It never raises: a refusal is a `cancel`."""
        return self._pool.post_question(agent_id, message, schema)

    def pending_questions(self) -> Future[list[PendingQuestion]]:
        return self._pool.pending_questions()

    def cancel_children(self) -> Future[int]:
        """Stop every child, of whichever run. Gives the number asked."""
        return self._pool.cancel_children()

    def live_agents(self) -> Future[list[LiveAgent]]:
        """The children that have not drained, in order of admission."""
        return self._pool.agents(list)

    def owned_count(self) -> Future[int]:
        return self._pool.agents(len)

    def live_count(self) -> Future[int]:
        """The children that hold a slot: all but the wedged."""
        return self._pool.agents(lambda agents: sum(not agent.wedged for agent in agents))

    def _delegation(
        self, call_id: str, name: str, prompt: str, label: str | None, background: bool
    ) -> Delegation:
        task = _Task(call_id, "task", name, prompt, label, background, self._formats.get(name))
        task.host_spawn, task.type = self._spawn, self._types[name]
        return task


def _by_name(types: Iterable[AgentType]) -> dict[str, AgentType]:
    by_name: dict[str, AgentType] = {}
    for kind in types:
        if not (hasattr(kind, "name") and hasattr(kind, "description")):
            raise TypeError(f"types must hold AgentType records, not {kind!r}")
        if not (kind.name or "").strip():
            raise ValueError("an agent type has no name")
        if not (kind.description or "").strip():
            raise ValueError(f"the agent type {kind.name!r} has no description")
        if kind.name in by_name:
            raise ValueError(f"two agent types are named {kind.name!r}")
        if getattr(kind, "output_retries", 0) < 0:
            raise ValueError(f"output_retries of {kind.name!r} must not be negative")
        by_name[kind.name] = kind
    if not by_name:
        raise ValueError("types is empty: give at least one AgentType")
    return by_name
