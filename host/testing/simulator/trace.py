"""What happened in a simulation, as a story or a diagram, and the error that carries it."""

import re
from collections.abc import Iterable, Iterator
from typing import get_args

from retinue.protocol import messages as m
from retinue.protocol.text import one_line
from retinue.system.handle import Handle, core_of
from retinue.testing.simulator.wording import tell

Step = tuple[float, m.Address, m.Address, m.ActorMessage | str]  # text is a note

ADDRESSES: tuple[m.Address, ...] = get_args(m.Address)
SHORT_STORY = 40
_LINE = 160


class Trace(Handle[list[Step]]):
    """The messages of a simulation in the order of their delivery, with notes of what else happened."""

    def __init__(self) -> None:
        self._core = []

    def __len__(self) -> int:
        return len(self._core)

    def story(self) -> str:
        """Give one line for each step: its number, the virtual time, who told whom, and what."""
        return _story(self._core, range(len(self)))

    def mermaid(self) -> str:
        """Give the same steps as a Mermaid sequence diagram."""
        lines = ["sequenceDiagram", *(f"    participant {name}" for name in ADDRESSES)]
        for _, (_, sender, receiver, _), text in _told(self._core, range(len(self))):
            arrow = f"Note over {sender}" if sender == receiver else f"{sender}->>{receiver}"
            escaped = re.sub(r"[^\w ,.()'?-]", lambda match: f"#{ord(match[0])};", text)
            lines.append(f"    {arrow}: {escaped}")
        return "\n".join(lines) + "\n"


class Violation(AssertionError):
    """A simulation broke `rule`. `seed` repeats it, and is `None` if `explore` found it.

    Its message ends with the last steps that bear on it, and `trace` has them all.
    """

    def __init__(self, rule: str, detail: str, seed: int | None, trace: Trace, scope: int = 0) -> None:
        super().__init__(rule, detail, seed, trace, scope)
        self.rule, self.detail, self.seed, self.trace = rule, detail, seed, trace
        self._scope = scope

    def __str__(self) -> str:
        where = "in one ordering" if self.seed is None else f"with seed={self.seed}"
        return f"{self.rule} is broken {where}: {self.detail}\n{short_story(self.trace, self._scope)}"


def short_story(trace: Trace, scope: int = 0) -> str:
    """Tells the last steps that concern a scope, its bus or its pool. With 0, the last steps of all."""
    steps, related = core_of(trace), {scope}
    for *_, what in steps:
        if isinstance(what, m.OpenScope) and scope in (what.scope, what.bus, what.pool.id):
            related |= {what.scope, what.bus, what.pool.id}
    shown = [
        index
        for index, (*_, what) in enumerate(steps)
        if not scope or isinstance(what, str) or what.scope in related
    ]
    return _story(steps, shown[-SHORT_STORY:])


def _story(steps: list[Step], shown: Iterable[int]) -> str:
    lines = []
    for index, (time, sender, receiver, _), text in _told(steps, shown):
        who = f"({sender})" if sender == receiver else f"{sender} > {receiver}"
        lines.append(f"{index + 1:4} {time:6g}s  {who:22} {text}")
    if left_out := len(steps) - len(lines):
        lines.insert(0, f"({left_out} of {len(steps)} steps are left out)")
    return "\n".join(lines)


def _told(steps: list[Step], shown: Iterable[int]) -> Iterator[tuple[int, Step, str]]:
    names = {what.child: what.agent_id for *_, what in steps if isinstance(what, m.Admitted)}
    for index in shown:
        what = steps[index][3]
        text = one_line(what if isinstance(what, str) else tell(what, names), _LINE)
        yield index, steps[index], "".join(c if c.isprintable() else "?" for c in text)
