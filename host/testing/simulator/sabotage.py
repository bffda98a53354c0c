"""Faults in the actors themselves: a handler that raises, and a thread that dies."""

import random
from collections import Counter
from typing import Any, Literal

from retinue.actors.logic import Logic
from retinue.protocol.messages import ActorMessage, Address

Harm = Literal["raises at once", "raises as it sends", "raises at its end", "dies"]
HANDLER_FAULTS: tuple[Harm, ...] = ("raises at once", "raises as it sends", "raises at its end")


class InjectedFault(BaseException):
    """Not an `Exception`, since that is the harder case for an actor."""


class Sabotage:
    """Does each of `harms` once. A common kind of message is hardly likelier to be hit than a rare one."""

    def __init__(self, choose: random.Random, harms: list[Harm]) -> None:
        self._choose, self._harms = choose, harms
        self._seen: Counter[tuple[Address, type]] = Counter()
        self._chance = choose.choice((0.02, 0.05, 0.1))

    def harm_for(self, address: Address, message: ActorMessage) -> Harm | None:
        if not self._harms:
            return None
        self._seen[address, type(message)] += 1
        if self._choose.random() * self._seen[address, type(message)] >= self._chance:
            return None
        return self._harms.pop(0)


def receive_and_raise(logic: Logic, message: ActorMessage, harm: Harm) -> None:
    """Runs the real handler under the real `receive`, as far as `harm` lets it."""
    handler = logic.handlers[type(message)]
    shadows = vars(logic)

    def fail(*_: Any) -> None:
        raise InjectedFault(f"the handler {harm}")

    def faulty(_: Logic, message: ActorMessage) -> None:
        del shadows["handlers"]  # a second try is left alone
        if harm == "raises as it sends":
            shadows["tell"] = fail
        try:
            if harm != "raises at once":
                handler(logic, message)
        finally:
            shadows.pop("tell", None)
        fail()

    shadows["handlers"] = {type(message): faulty}
    logic.receive(message)
