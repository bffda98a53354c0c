"""The transport of a real `System`: four pykka actors, each on a thread of its own."""

import asyncio
import contextlib
import os
import threading

import pykka

from retinue.actors import four_actors
from retinue.actors.shell import Mail, Seat, Shell
from retinue.protocol.messages import ActorMessage, Address
from retinue.system.future import call_on
from retinue.system.port import Port


class ActorThreads:
    def __init__(self, loop: asyncio.AbstractEventLoop, port: Port) -> None:
        self._loop, self._port, self._process = loop, port, os.getpid()
        self.seats = {logic.address: Seat(logic, self.post, self._exited) for logic in four_actors()}
        self._stops: dict[Seat, pykka.Future[bool]] = {}

    def _exited(self, address: Address) -> None:
        if os.getpid() == self._process:  # `fork()` frees the threads that it leaves behind
            self._port.defer(self._port.actor_died, address)

    def start(self, address: Address) -> None:
        _unlist(seat := self.seats[address])
        try:
            Shell.start(seat)
        except RuntimeError:
            _unlist(seat)
            raise

    def post(self, receiver: Address, messages: list[ActorMessage]) -> None:
        if receiver == "host":
            call_on(self._loop, self._port.deliver, messages)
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


def _unlist(seat: Seat) -> None:
    """Pykka still lists an actor whose thread died outside a handler, or could not be started."""
    if seat.ref and (dead := pykka.ActorRegistry.get_by_urn(seat.ref.actor_urn)):
        pykka.ActorRegistry.unregister(dead)
