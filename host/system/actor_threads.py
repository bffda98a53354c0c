"""The transport of a real `System`: four pykka actors, each on a thread of its own."""

import contextlib
import threading
from collections.abc import Callable

import pykka

from retinue.actors import four_actors
from retinue.actors.shell import Mail, Seat, Shell
from retinue.protocol.messages import ActorMessage, Address


class ActorThreads:
    def __init__(
        self, to_host: Callable[[list[ActorMessage]], None], on_exit: Callable[[Address], None]
    ) -> None:
        self._to_host = to_host
        self.seats = {logic.address: Seat(logic, self.post, on_exit) for logic in four_actors()}
        self._stops: dict[Seat, pykka.Future[bool]] = {}

    def start(self, address: Address) -> None:
        seat = self.seats[address]
        # Pykka still lists an actor whose thread died outside a handler, or could not be started.
        if seat.ref and (dead := pykka.ActorRegistry.get_by_urn(seat.ref.actor_urn)):
            pykka.ActorRegistry.unregister(dead)
        Shell.start(seat)

    def post(self, receiver: Address, messages: list[ActorMessage]) -> None:
        if receiver == "host":
            self._to_host(messages)
        elif ref := self.seats[receiver].ref:
            ref.tell(Mail(tuple(messages)))

    def stop(self) -> None:
        for seat in self.seats.values():
            seat.closed = True
            if seat.ref:
                self._stops[seat] = seat.ref.stop(block=False)

    def join(self, timeout: float) -> None:
        for seat, stopped in self._stops.items():
            if seat.thread is None:  # it has yet to take its first step
                with contextlib.suppress(pykka.Timeout):
                    stopped.get(timeout=timeout)
            if seat.thread and seat.thread is not threading.current_thread():
                seat.thread.join(timeout)
