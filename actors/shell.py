"""The pykka actor that hosts one actor's logic on a thread.

The logic and the inbox outlive the thread. When pykka's `stop_all()` or an accident ends one, the next
takes both over, so no message is lost.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any

import pykka

from retinue.actors.logic import Logic
from retinue.protocol.messages import ActorMessage, Address
from retinue.protocol.value import Value

Post = Callable[[Address, list[ActorMessage]], None]

_OF_THREAD = threading.local()


class Mail(Value, frozen=True, gc=False):
    """This is all that one sender has for one receiver, as a single pykka message."""

    messages: tuple[ActorMessage, ...]


class LastingRef(pykka.ActorRef["Shell"]):
    """This reference also takes mail between the end of one thread and the start of the next."""

    def is_alive(self) -> bool:
        return True


class Seat:
    """This is one actor's place, which a new thread can take over. Once it is `closed`, none will."""

    def __init__(self, logic: Logic, post: Post, on_exit: Callable[[Address], None]) -> None:
        self.logic, self.post, self.on_exit = logic, post, on_exit
        self.inbox: Any = queue.SimpleQueue()
        self.ref: LastingRef | None = None
        self.thread: threading.Thread | None = None
        self.closed = False


class Shell(pykka.ThreadingActor):
    use_daemon_thread = True

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self._seat = seat
        self.actor_inbox = self.actor_ref.actor_inbox = seat.inbox
        seat.ref, seat.thread = LastingRef(self), None

    def on_start(self) -> None:
        seat = self._seat
        seat.thread = threading.current_thread()
        seat.thread.name = f"retinue-{seat.logic.address}"
        _OF_THREAD.farewell = _Farewell(seat)

    def on_receive(self, message: Any) -> None:
        if not isinstance(message, Mail):  # the application's broadcast
            return
        seat = self._seat
        for each in message.messages:
            seat.logic.receive(each)
        for receiver, messages in seat.logic.take_outbox().items():
            seat.post(receiver, messages)

    def on_stop(self) -> None:
        if not self._seat.closed:
            self.actor_inbox = queue.Queue()  # pykka now throws away what is in this one


class _Farewell:
    """Reports the end of the thread that holds it. Pykka's hooks miss one that dies outside a handler."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat

    def __del__(self) -> None:
        self._seat.on_exit(self._seat.logic.address)
