"""One run of a scenario, under the ordering that a seed chooses."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from retinue.protocol.messages import Address
from retinue.system.handle import core_of
from retinue.testing.simulator.host_side import HostSide, Scenario, leftovers, running
from retinue.testing.simulator.loop import VirtualLoop, VirtualWorld
from retinue.testing.simulator.network import DEATH_NOTICE, Channel, Network, Post
from retinue.testing.simulator.real_threads import NO_THREADS
from retinue.testing.simulator.sabotage import Sabotage, receive_and_raise
from retinue.testing.simulator.trace import Trace, Violation

T = TypeVar("T")
MAX_STEPS = 5_000_000
_ADDRESSES: tuple[Address, ...] = ("host", "composer", "supervisor", "broker", "bus")


class Simulation(Generic[T]):
    """One process. It may come `after` one that has crashed."""

    def __init__(
        self,
        scenario: Scenario[T],
        seed: int,
        latency: float = 0.0,
        trace: Trace | None = None,
        sabotage: Sabotage | None = None,
        max_steps: int = MAX_STEPS,
        after: "Simulation[Any] | None" = None,
    ) -> None:
        if not isinstance(seed, int):
            raise TypeError(f"seed must be a whole number, not {seed!r}")
        if not latency >= 0:
            raise ValueError(f"latency must not be negative, not {latency!r}")
        self.trace = Trace() if trace is None else trace
        self._steps = core_of(self.trace)
        self._seed, self._latency, self.sabotage, self._max_steps = seed, latency, sabotage, max_steps
        self._steps.closed, self.step = False, 0
        self.processes: int = after.processes + 1 if after else 1
        choose = self._choose = random.Random(f"order {seed}" + " again" * (self.processes - 1))
        self.network = Network(singly=choose.random() < 0.5)
        world = after.host.loop.world if after else VirtualWorld(seed)
        self.host: HostSide[T] = HostSide(scenario, self.network, self.trace, VirtualLoop(world))
        if after:  # so that a number means one thing in the whole story
            self.host.port.new_id = after.host.port.new_id
        # Each seed has a temper: how eager the host is, and which channels lag far behind the others.
        self._eagerness = choose.choice((0.3, 0.6, 0.9, 0.97))
        lagging = choose.choice((0.0, 0.15, 0.4))
        self._speed = {
            (a, b): 0.02 if choose.random() < lagging else 1.0 for a in _ADDRESSES for b in _ADDRESSES
        }

    def run(self) -> T:
        with self.alive():
            return self.finish()

    @contextlib.contextmanager
    def alive(self) -> Iterator[None]:
        with running(self.host.loop):
            try:
                yield
            except Violation:
                raise
            except BaseException as error:
                error.add_note(f"simulated with seed={self._seed}")
                if isinstance(error, AssertionError):
                    error.add_note(self._steps.shortened(0).story())
                raise
            finally:
                self._steps.closed = True
                self.host.close()

    def finish(self) -> T:
        host = self.host
        self.advance(self._max_steps)
        breach = host.breach
        if breach is None and host.core.wound_down:
            breach = leftovers(self.network.actors.values())
        has_raised = host.task.done() and not host.task.cancelled() and host.task.exception()
        if breach and (breach.rule == NO_THREADS or not has_raised):
            raise Violation(breach.rule, breach.detail, self._seed, self.trace, breach.scope)
        return host.task.result()

    def advance(self, steps: int) -> None:
        """Fewer, if the scenario ends or breaks a rule."""
        host, last = self.host, min(self.step + steps, self._max_steps)
        while not self.is_over:
            if self.step == self._max_steps:
                host.watch.report("system.no-deadlock", f"the scenario did not end within {self.step} steps")
            if self.step == last:
                return
            self.step += 1
            if not (host.loop.moments and self._moment_comes()):
                self._take_a_step()

    @property
    def is_over(self) -> bool:
        return bool(self.host.breach or self.host.task.done())

    @property
    def is_busy(self) -> bool:
        """Whether it has a step to take before the clock moves."""
        host, loop = self.host, self.host.loop
        return bool(loop.ready or self.network.open_channels() or loop.open_moments() or host.timer_within(0))

    def _take_a_step(self) -> None:
        host, loop, choose = self.host, self.host.loop, self._choose
        if loop.ready and choose.random() < self._eagerness:
            loop.run_next()
        elif choose.random() < 0.2 and host.timer_within(self._latency):
            loop.fire_timer(choose.choice(loop.next_timers()))
        elif waiting := self.network.open_channels():
            channel = waiting[int(choose.random() * len(waiting))]
            if choose.random() < self._speed[channel] or not (loop.ready or len(waiting) > 1):
                self._deliver(channel)
        elif loop.ready:
            loop.run_next()
        elif moments := loop.open_moments():
            host.let_happen(choose.choice(moments))
        elif host.timer_within(0):
            loop.fire_timer(choose.choice(loop.next_timers()))
        else:
            host.rest(choose.choice(timers) if (timers := loop.next_timers()) else None)

    def _moment_comes(self) -> bool:
        for moment in self.host.loop.open_moments():
            if moment.due is None:
                delays = (8, 40, 200, 600) if moment.waiter else (2, 2, 8, 40, 200)
                moment.due = self.step + self._choose.randrange(self._choose.choice(delays))
            if moment.due <= self.step:
                self.host.let_happen(moment)
                return True
        return False

    def _deliver(self, channel: Channel) -> None:
        (sender, receiver), network, loop = channel, self.network, self.host.loop
        post = network.take(channel)
        if receiver == "host":
            if post is DEATH_NOTICE:
                loop.call_soon(self.host.port.actor_died, sender)
            else:
                loop.call_soon(self._hand_to_host, sender, post)
            return
        logic = network.actors[receiver]
        for place, message in enumerate(post):
            self._steps.add(loop.time(), sender, receiver, message)
            harm = self.sabotage.harm_for(receiver, message) if self.sabotage else None
            if harm is None:
                logic.receive(message)
                continue
            self._steps.add(loop.time(), receiver, receiver, f"injected: it {harm}")
            if harm == "dies":
                network.kill(channel, post[place:])
                return
            receive_and_raise(logic, message, harm)
        network.send_outbox(logic)

    def _hand_to_host(self, sender: Address, post: Post) -> None:
        for message in post:
            self._steps.add(self.host.loop.time(), sender, "host", message)
        self.host.port.deliver(post)
