"""The pykka threads that host the four actors' logic.

The logic and its mailbox outlive the thread, so a thread that dies takes nothing with it. Pykka's own
inbox carries only the ring that says that there is mail, and any other message is as harmless.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import pykka

from retinue.actors.logic import Logic
from retinue.protocol.messages import ActorMessage, Address

Post = Callable[[Address, list[ActorMessage]], None]


class Seat:
    """One actor's place, which a new thread can take over."""

    ref: pykka.ActorRef["Shell"]

    def __init__(self, logic: Logic, post: Post, on_exit: Callable[[Address], None]) -> None:
        self.logic, self.post, self.on_exit = logic, post, on_exit
        self.mailbox: deque[ActorMessage] = deque()
        self.thread: threading.Thread | None = None
        self.taken = threading.Event()

    def ring(self) -> None:
        with contextlib.suppress(pykka.ActorDeadError):  # the next thread begins with the mailbox
            self.ref.tell(None)


class Shell(pykka.ThreadingActor):
    use_daemon_thread = True

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self._seat = seat

    def on_start(self) -> None:
        seat = self._seat
        seat.thread = threading.current_thread()
        seat.thread.name = f"retinue-{seat.logic.address}"
        _OF_THREAD.farewell = _Farewell(seat)
        seat.taken.set()

    def on_receive(self, message: Any) -> None:
        seat = self._seat
        for _ in range(len(seat.mailbox)):
            seat.logic.receive(seat.mailbox.popleft())
        for receiver, messages in seat.logic.take_outbox().items():
            seat.post(receiver, messages)


class _Farewell:
    """It is freed with its thread. Pykka's own hooks miss a thread that dies outside a handler."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat

    def __del__(self) -> None:
        self._seat.on_exit(self._seat.logic.address)


_OF_THREAD = threading.local()


class Threads:
    """Carries messages between the four seats and the host."""

    def __init__(
        self,
        actors: Iterable[Logic],
        to_host: Callable[[list[ActorMessage]], None],
        on_exit: Callable[[Address], None],
    ) -> None:
        self._to_host = to_host
        self.seats = {logic.address: Seat(logic, self.post, on_exit) for logic in actors}

    def start(self, address: Address) -> None:
        seat = self.seats[address]
        if seat.taken.is_set():
            seat.ref.actor_stopped.set()
            pykka.ActorRegistry.unregister(seat.ref)
            seat.taken.clear()
        seat.ref = Shell.start(seat)
        seat.taken.wait()
        if seat.mailbox:
            seat.ring()

    def post(self, receiver: Address, messages: list[ActorMessage]) -> None:
        if receiver == "host":
            self._to_host(messages)
        else:
            self.seats[receiver].mailbox.extend(messages)
            self.seats[receiver].ring()

    def stop(self) -> None:
        for seat in self.seats.values():
            seat.ref.stop(block=False)

    def join(self, timeout: float) -> None:
        for seat in self.seats.values():
            if seat.thread and seat.thread is not threading.current_thread():
                seat.thread.join(timeout)
