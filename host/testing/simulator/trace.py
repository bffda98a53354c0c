"""What happened in a simulation, as a story or a diagram, and the error that carries it."""

import re
from collections.abc import Iterator

from retinue.protocol import messages as m
from retinue.protocol.text import one_line
from retinue.system.handle import Handle, core_of
from retinue.testing.simulator.wording import tell

Step = tuple[float, m.Address, m.Address, m.ActorMessage | str]  # text is a note

SHORT_STORY = 40
_LINE = 160
_PARTICIPANTS = ("host", "composer", "supervisor", "broker", "bus")


class Steps:
    """`shown` are the indexes of those that are told, if not all are."""

    def __init__(self, steps: list[Step] | None = None, shown: list[int] | None = None) -> None:
        self.all, self._shown = [] if steps is None else steps, shown
        self.closed = False

    def __len__(self) -> int:
        return len(self.all if self._shown is None else self._shown)

    def add(self, time: float, sender: m.Address, receiver: m.Address, what: m.ActorMessage | str) -> None:
        if not self.closed:
            self.all.append((time, sender, receiver, what))

    def story(self) -> str:
        lines = []
        if left_out := len(self.all) - len(self):
            lines.append(f"({left_out} of {len(self.all)} steps are left out)")
        for number, (time, sender, receiver, _), text in self.told():
            who = f"({sender})" if sender == receiver else f"{sender} > {receiver}"
            lines.append(f"{number:4} {time:6g}s  {who:22} {text}")
        return "\n".join(lines)

    def told(self) -> Iterator[tuple[int, Step, str]]:
        names = {what.child: what.agent_id for *_, what in self.all if isinstance(what, m.Admitted)}
        for index in range(len(self.all)) if self._shown is None else self._shown:
            step = self.all[index]
            text = one_line(step[3] if isinstance(step[3], str) else tell(step[3], names), _LINE)
            yield index + 1, step, "".join(c if c.isprintable() else "?" for c in text)

    def shortened(self, scope: int) -> "Steps":
        """The last steps that concern a scope, its bus or its pool. With 0, the last steps of all."""
        related = {scope}
        for *_, what in self.all:
            if isinstance(what, m.OpenScope) and scope in (what.scope, what.bus, what.pool.id):
                related |= {what.scope, what.bus, what.pool.id}
        shown = [
            index
            for index, (*_, what) in enumerate(self.all)
            if not scope or isinstance(what, str) or what.scope in related
        ]
        return Steps(self.all, shown[-SHORT_STORY:])


class Trace(Handle[Steps]):
    """The messages of a simulation in the order of their delivery, with notes of what else happened."""

    def __init__(self) -> None:
        self._core = Steps()

    def __len__(self) -> int:
        return len(self._core)

    def story(self) -> str:
        """One line for each step: its number, the virtual time, who told whom, and what."""
        return self._core.story()

    def mermaid(self) -> str:
        """The same steps as a Mermaid sequence diagram."""
        lines = ["sequenceDiagram", *(f"    participant {name}" for name in _PARTICIPANTS)]
        for _, (_, sender, receiver, _), text in self._core.told():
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
        story = core_of(self.trace).shortened(self._scope).story()
        return f"{self.rule} is broken {where}: {self.detail}\n{story}"
