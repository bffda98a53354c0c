"""One process of a scenario, under the ordering that a seed chooses."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

from retinue.actors import four_actors
from retinue.protocol.messages import ActorMessage, Address
from retinue.testing.simulator.network import Channel, Network
from retinue.testing.simulator.process import Process, Scenario, leftovers, simulating, switch_to
from retinue.testing.simulator.sabotage import Sabotage, receive_and_raise
from retinue.testing.simulator.trace import ADDRESSES, Violation, short_story
from retinue.testing.simulator.world import VirtualWorld

T = TypeVar("T")


class Simulation(Process[T]):
    def __init__(
        self,
        scenario: Scenario[T],
        world: VirtualWorld,
        latency: float = 0.0,
        sabotage: Sabotage | None = None,
    ) -> None:
        choose = self._choose = random.Random(world.random())
        super().__init__(scenario, world, Network(singly=choose.random() < 0.5), latency)
        self.world, self.trace, self.sabotage, self.step = world, world.trace, sabotage, 0
        self._actors = {logic.address: logic for logic in four_actors()}
        # Each process has a temper: how eager the host is, and which channels lag far behind the others.
        self._eagerness = choose.choice((0.3, 0.6, 0.9, 0.97))
        lagging = choose.choice((0.0, 0.15, 0.4))
        self._slow = {(a, b) for a in ADDRESSES for b in ADDRESSES if choose.random() < lagging}

    def run(self) -> T:
        with self.alive():
            return self.finish()

    @contextlib.contextmanager
    def alive(self) -> Iterator[None]:
        with simulating(), contextlib.closing(self):
            try:
                yield
            except Violation:
                raise
            except BaseException as error:
                error.add_note(f"simulated with seed={self.world.seed}")
                if isinstance(error, AssertionError):
                    error.add_note(short_story(self.trace))
                raise

    def finish(self) -> T:
        self.advance(self.world.max_steps)
        breach = self.loop.breach or (self.core.wound_down and leftovers(self._actors.values()))
        if breach and not self.error:
            raise Violation(breach.rule, breach.detail, self.world.seed, self.trace, breach.scope)
        return self.task.result()

    def advance(self, steps: int, *, may_rest: bool = True) -> None:
        """Takes steps, but fewer if the scenario ends or breaks a rule, or has to rest and may not."""
        switch_to(loop := self.loop)
        for _ in range(steps):
            if loop.breach or self.task.done():
                return
            if not ((loop.moments and self._moment_comes()) or self._take_a_step()):
                if not may_rest:
                    return
                self.rest(self._choose.choice(timers) if (timers := loop.next_timers()) else None)
            self.step += 1
            if self.step == self.world.max_steps:
                loop.report("system.no-deadlock", f"the scenario did not end within {self.step} steps")

    @property
    def is_over(self) -> bool:
        return bool(self.loop.breach or self.task.done())

    @property
    def is_busy(self) -> bool:
        """Whether it has a step to take before the clock moves."""
        loop = self.loop
        return bool(loop.ready or loop.moments or self.network.channels or loop.has_timer_within(0))

    def cut_short(self) -> None:
        """Kills the process. Each piece of work on its store threads is done whole, or not at all."""
        switch_to(self.loop)
        for moment in list(self.loop.moments):
            if moment.lane == "store" and self._choose.random() < 0.5:
                moment.happen()

    def _take_a_step(self) -> bool:
        """Takes one step, as the seed chooses. Gives False if there is none to take."""
        loop, choose = self.loop, self._choose
        if loop.ready and choose.random() < self._eagerness:
            loop.run_next()
        elif choose.random() < 0.2 and loop.has_timer_within(self.latency):
            loop.fire(choose.choice(loop.next_timers()))
        elif self.network.channels and (waiting := self.network.open_channels()):
            channel = choose.choice(waiting)
            if channel not in self._slow or choose.random() < 0.02 or not (loop.ready or len(waiting) > 1):
                self._deliver(channel)
        elif loop.ready:
            loop.run_next()
        elif loop.moments:
            loop.let_happen(choose.choice(loop.moments))
        elif loop.has_timer_within(0):
            loop.fire(choose.choice(loop.next_timers()))
        else:
            return False
        return True

    def _moment_comes(self) -> bool:
        for moment in self.loop.moments:
            if moment.due is None:
                delays = (8, 40, 200, 600) if moment.waiter else (2, 2, 8, 40, 200)
                moment.due = self.step + self._choose.randrange(self._choose.choice(delays))
            if moment.due <= self.step:
                self.loop.let_happen(moment)
                return True
        return False

    def _deliver(self, channel: Channel) -> None:
        (sender, receiver), loop, post = channel, self.loop, self.network.take(channel)
        if receiver == "host":
            loop.call_soon(self._hand_to_host, sender, post)
            return
        logic, unhandled = self._actors[receiver], None
        for place, message in enumerate(post):
            loop.steps.append((loop.time(), sender, receiver, message))
            if not (harm := self.sabotage and self.sabotage.harm_for(receiver, message)):
                logic.receive(message)
                continue
            loop.steps.append((loop.time(), receiver, receiver, f"injected: it {harm}"))
            if harm == "dies":
                unhandled = post[place:]
                break
            receive_and_raise(logic, message, harm)
        for address, messages in logic.take_outbox().items():
            self.network.post(address, messages, receiver)
        if unhandled:
            self.network.kill(channel, unhandled)

    def _hand_to_host(self, sender: Address, post: Sequence[ActorMessage]) -> None:
        self.loop.steps += [(self.loop.time(), sender, "host", message) for message in post]
        if post:
            self.port.deliver(post)
        else:
            self.port.actor_died(sender)


def check_count(name: str, count: int, least: int) -> None:
    if not (isinstance(count, int) and count >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")
