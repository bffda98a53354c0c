"""The four actor classes joined by channels that a test delivers by hand. The test plays the host."""

from collections import defaultdict, deque

from retinue.actors import four_actors
from retinue.protocol import Deliverable
from retinue.protocol import messages as m

POOL, SCOPE, BUS = 1, 2, 3
CHILD, SIBLING = 10, 11
RULES = m.PoolRules(4, park_hooks=True, id=POOL)


class Wires:
    """One open scope. Only the order within a channel, from one sender to one receiver, is kept."""

    def __init__(self, *, bus=False):
        self.actors = {actor.address: actor for actor in four_actors()}
        self.channels = defaultdict(deque)
        self.inbox = []
        self.background = bus
        self.send("composer", m.OpenScope(SCOPE, RULES, BUS if bus else 0))
        self.run()

    def send(self, receiver, message):
        self.channels["host", receiver].append(message)

    def run(self, *, holding=()):
        """Deliver all that can be delivered without the channels in `holding`, such as "broker>bus"."""
        while ready := [
            key for key, queue in self.channels.items() if queue and ">".join(key) not in holding
        ]:
            receiver, message = ready[0][1], self.channels[ready[0]].popleft()
            assert not isinstance(message, m.Fault), message.traceback
            if receiver == "host":
                self.inbox.append(message)
                continue
            self.actors[receiver].receive(message)
            for onward, messages in self.actors[receiver].take_outbox().items():
                self.channels[receiver, onward].extend(messages)

    def heard(self, *kinds):
        """Take the messages of these kinds from the host's inbox."""
        taken = [message for message in self.inbox if isinstance(message, kinds)]
        self.inbox = [message for message in self.inbox if not isinstance(message, kinds)]
        return taken

    def results(self, *, holding=()):
        """The texts of the one batch that has returned."""
        [done] = self.heard(m.BatchDone)
        self.send("composer", m.Taken(SCOPE, done.batch))
        self.run(holding=holding)
        return [verdict.text for verdict in done.verdicts]

    def drain(self, *, holding=()):
        self.send("bus", m.TakeTurns(BUS, ticket=99))
        self.run(holding=holding)
        [drained] = self.heard(m.Turns)
        return [turn.body for turn in drained.value]

    def delegation(self, child):
        return m.Delegate(SCOPE, f"start-{child}", child, "worker", f"job {child}", None, self.background)

    def start(self, *children):
        """They become worker-1, worker-2 and so on. In the foreground their calls stay parked."""
        self.send("composer", m.Batch(SCOPE, 20, tuple(map(self.delegation, children))))
        self.run()
        if self.background:
            for child in children:
                self.send("composer", m.Started(SCOPE, child))
            self.run()
            self.results()
        self.inbox.clear()

    def ask(self, child, agent_id, text, token=50):
        on_bus = (BUS, f"{agent_id}#{child}") if self.background else ()
        self.send("composer", m.Ask(SCOPE, m.Question(token, child, agent_id, text, None, 0.0), *on_bus))

    def end(self, child, text):
        turn = Deliverable("subagent", body=text) if self.background else None
        self.send("composer", m.Ended(SCOPE, child, m.Verdict(text), turn, drained=True))
