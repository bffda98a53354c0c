"""One run of a scenario, under the ordering that a seed chooses."""

import random
from typing import Generic, TypeVar

from retinue.protocol.messages import Address
from retinue.system.handle import core_of
from retinue.testing.simulator.host_side import HostSide, Scenario, leftovers, running
from retinue.testing.simulator.network import DEATH_NOTICE, Channel, Network, Post
from retinue.testing.simulator.sabotage import Sabotage, receive_and_raise
from retinue.testing.simulator.trace import Trace, Violation

T = TypeVar("T")
MAX_STEPS = 5_000_000
_ADDRESSES: tuple[Address, ...] = ("host", "composer", "supervisor", "broker", "bus")


def simulate(scenario: Scenario[T], *, seed: int = 0, latency: float = 0.0, trace: Trace | None = None) -> T:
    """Run `async def scenario(system)` on one thread in virtual time, and return its result.

    A broken rule raises `Violation`. A timer that is due within `latency` seconds may fire ahead of
    messages in flight. Every step is added to `trace`.
    """
    return Simulation(scenario, seed, latency, trace).run()


class Simulation(Generic[T]):
    def __init__(
        self,
        scenario: Scenario[T],
        seed: int,
        latency: float = 0.0,
        trace: Trace | None = None,
        sabotage: Sabotage | None = None,
        max_steps: int = MAX_STEPS,
    ) -> None:
        if not isinstance(seed, int):
            raise TypeError(f"seed must be a whole number, not {seed!r}")
        if not latency >= 0:
            raise ValueError(f"latency must not be negative, not {latency!r}")
        self.trace = Trace() if trace is None else trace
        self._steps = core_of(self.trace)
        self._seed, self._latency, self.sabotage, self._max_steps = seed, latency, sabotage, max_steps
        self._choose = random.Random(f"order {seed}")
        self.network = Network(singly=self._choose.random() < 0.5)
        self.host = HostSide(scenario, self.network, self.trace, seed)

    def run(self) -> T:
        host = self.host
        with running(host.loop):
            try:
                self._step_to_the_end()
                breach = host.watch.breach
                if breach is None and host.core.wound_down:
                    breach = leftovers(self.network.actors.values())
                if breach and not (host.task.done() and not host.task.cancelled() and host.task.exception()):
                    raise Violation(breach.rule, breach.detail, self._seed, self.trace, breach.scope)
                return host.task.result()
            except Violation:
                raise
            except BaseException as error:
                error.add_note(f"simulated with seed={self._seed}")
                if isinstance(error, AssertionError):
                    error.add_note(self._steps.shortened(0).story())
                raise
            finally:
                self._steps.closed = True
                host.close()

    def _step_to_the_end(self) -> None:
        host, loop, choose = self.host, self.host.loop, self._choose
        # Each seed has a temper: how eager the host is, and which channels lag far behind the others.
        eagerness = choose.choice((0.3, 0.6, 0.9, 0.97))
        lagging = choose.choice((0.0, 0.15, 0.4))
        speed = {(a, b): 0.02 if choose.random() < lagging else 1.0 for a in _ADDRESSES for b in _ADDRESSES}
        for step in range(self._max_steps):
            if host.watch.breach or host.task.done():
                return
            if loop.moments and self._moment_comes(step):
                continue
            if loop.ready and choose.random() < eagerness:
                loop.run_next()
            elif choose.random() < 0.2 and host.timer_within(self._latency):
                loop.fire_timer()
            elif waiting := self.network.open_channels():
                channel = waiting[int(choose.random() * len(waiting))]
                if choose.random() < speed[channel] or not (loop.ready or len(waiting) > 1):
                    self._deliver(channel)
            elif loop.ready:
                loop.run_next()
            elif moments := loop.open_moments():
                host.let_happen(choose.choice(moments))
            elif host.timer_within(0):
                loop.fire_timer()
            else:
                host.rest()
        host.watch.report("system.no-deadlock", f"the scenario did not end within {self._max_steps} steps")

    def _moment_comes(self, step: int) -> bool:
        for moment in self.host.loop.moments:
            if moment.due is None:
                moment.due = step + self._choose.randrange(self._choose.choice((8, 40, 200, 600)))
            if moment.due <= step and not moment.waiter.done():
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
