"""What a parent's records say of its children."""

import msgspec

from retinue.protocol import Origin
from retinue.protocol import records as r
from retinue.protocol.text import one_line

ChildRecord = r.AgentEnrolled | r.SubagentAdmitted | r.SubagentSpawned | r.SubagentSettled


class State(msgspec.Struct, omit_defaults=True, rename="kebab"):
    """This is a part of a `History`, and a checkpoint stores it."""


class Asked(State):
    """A child's last question. `shown` counts the messages that have brought it to the parent's model.

    `before` has the answered questions of the calls and the function that were still at work.
    """

    question: r.SubagentQuestion
    since: float = 0.0
    shown: int = 0
    answer: r.SubagentAnswered | None = None
    before: list["Asked"] = []


class Delegated(State):
    """This is one generation of one child. `run` counts the parent's runs, and `since` is its start."""

    agent_id: str
    generation: int
    since: float
    run: int
    start: r.SubagentAdmitted | None = None
    spawn: r.SubagentSpawned | None = None
    terms: r.AgentEnrolled | None = None
    path: str = ""
    asked: Asked | None = None
    halted: bool = False
    settled: r.SubagentSettled | None = None
    delivered: bool = False
    by_code: bool = False

    @property
    def order(self) -> r.SubagentSpawned | r.SubagentAdmitted | None:
        return self.spawn or self.start

    @property
    def is_queued(self) -> bool:
        return self.start is not None and self.start.queued and self.settled is None

    @property
    def call_id(self) -> str | None:
        record = self.spawn or self.start or self.settled
        return record.call_id if record else None

    @property
    def task(self) -> str:
        return one_line((self.order and (self.order.label or self.order.prompt)) or "its task", 80)

    @property
    def origin(self) -> Origin:
        turn = self.settled.turn if self.settled else None
        return (turn and turn.origin) or Origin(
            kind="subagent", call_id=self.call_id, agent_id=self.agent_id, generation=self.generation
        )

    @property
    def origin_of_result(self) -> Origin:
        """Gives the origin for a call that carries the recorded end, so that it is cut as it was before."""
        end = self.settled
        return msgspec.structs.replace(
            self.origin, footer=end.result[-end.footer :] if end and end.footer else ""
        )


class Children(State):
    """An agent's children, in order of admission. `retired` counts those that only the store still has."""

    by_key: dict[str, Delegated] = {}
    newest: dict[str, str] = {}
    names: dict[str, str] = {}
    last_number: int = 0
    retired: int = 0

    def get(self, agent_id: str, generation: int | None = None) -> Delegated | None:
        return self.by_key.get(
            self.newest.get(agent_id, "") if generation is None else key_of(agent_id, generation)
        )

    def unsettled(self) -> list[Delegated]:
        return [child for child in self.by_key.values() if not child.settled]

    def note_id(self, agent_id: str) -> None:
        if (number := agent_id.rpartition("-")[2]).isdecimal() and int(number) > self.last_number:
            self.last_number = int(number)

    def add(self, key: str, child: Delegated) -> Delegated:
        newest = self.by_key.get(self.newest.get(child.agent_id, ""))
        if newest:  # all generations share one transcript
            child.path, child.terms = newest.path, newest.terms
        if newest is None or newest.generation < child.generation:
            self.newest[child.agent_id] = key
        self.note_id(child.agent_id)
        self.by_key[key] = child
        return child

    def retire(self, child: Delegated) -> tuple[bool, str | None]:
        """Removes a child. Gives whether it was the agent's newest generation, and any name that it held."""
        key = key_of(child.agent_id, child.generation)
        del self.by_key[key]
        self.retired += 1
        if self.newest.get(child.agent_id) != key:
            return False, None
        del self.newest[child.agent_id]
        name = child.terms.name if child.terms else None
        if name is None or self.names.get(name) != child.agent_id:
            return True, None
        del self.names[name]
        return True, name


def key_of(agent_id: str, generation: int) -> str:
    return f"{agent_id}#{generation}"
