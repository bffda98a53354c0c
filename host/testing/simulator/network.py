"""The simulator's transport: one first-in, first-out channel for each sender and receiver."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from retinue.actors import four_actors
from retinue.protocol.messages import ActorMessage, Address
from retinue.runtime.port import Port, Transport
from retinue.runtime.system import System

Channel = tuple[Address, Address]


class Network:
    def __init__(self, port: Port) -> None:
        self.port = port
        self.actors = {logic.address: logic for logic in four_actors()}
        self.channels: dict[Channel, deque[ActorMessage]] = {}
        self._alive: set[Address] = {"host"}

    def start(self, addresses: Iterable[Address]) -> None:
        self._alive.update(addresses)

    def post(self, receiver: Address, messages: list[ActorMessage]) -> None:
        self._send("host", receiver, messages)

    def stop(self) -> None:
        self._alive.clear()
        self.channels.clear()

    def join(self, timeout: float) -> None:
        pass

    def deliver(self, channel: Channel) -> None:
        queue = self.channels[channel]
        message = queue.popleft()
        if not queue:
            del self.channels[channel]
        receiver = channel[1]
        if receiver == "host":
            self.port.loop.call_soon(self.port.deliver, (message,))
            return
        logic = self.actors[receiver]
        logic.receive(message)
        for to, messages in logic.take_outbox().items():
            self._send(receiver, to, messages)

    def _send(self, sender: Address, receiver: Address, messages: list[ActorMessage]) -> None:
        if receiver in self._alive:
            self.channels.setdefault((sender, receiver), deque()).extend(messages)


class SimulatedSystem(System):
    def __init__(self, *, shutdown_grace: float = 10.0) -> None:
        super().__init__(shutdown_grace=shutdown_grace)
        self._network = Network(self._port)
        self._dropped: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def _connect(self, loop: asyncio.AbstractEventLoop) -> Transport:
        return self._network

    def _when_dropped(self, handle: object, function: Callable[..., object], *args: Any) -> None:
        """Kept for the end, so that the garbage collector has no say in a trace."""
        self._dropped.append((function, args))
