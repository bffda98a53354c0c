"""The pykka threads that host the four actors' logic."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any

import pykka

from retinue.actors.logic import Logic
from retinue.protocol.messages import ActorMessage, Address

Post = Callable[[Address, list[ActorMessage]], None]


class Shell(pykka.ThreadingActor):
    """A mailbox item is a list of messages, since waking a thread costs more than handling one."""

    def __init__(self, logic: Logic, post: Post, on_exit: Callable[[Address], None]) -> None:
        super().__init__()
        self._logic, self._post, self._on_exit = logic, post, on_exit
        self.thread = threading.Thread(target=self._live, name=f"retinue-{logic.address}", daemon=True)

    def on_receive(self, message: Any) -> None:
        for each in message:
            self._logic.receive(each)
        for receiver, messages in self._logic.take_outbox().items():
            self._post(receiver, messages)

    @staticmethod
    def _create_actor_inbox() -> Any:
        return queue.SimpleQueue()

    def _start_actor_loop(self) -> None:
        self.thread.start()

    def _live(self) -> None:
        # pykka's own hooks miss a thread that dies outside a handler.
        try:
            self._actor_loop()
        finally:
            self.actor_stopped.set()
            pykka.ActorRegistry.unregister(self.actor_ref)
            self._on_exit(self._logic.address)


class Threads:
    """One shell for each actor. The logic outlives its shell, so a dead thread takes no state with it."""

    def __init__(
        self,
        actors: Iterable[Logic],
        to_host: Callable[[list[ActorMessage]], None],
        on_exit: Callable[[Address], None],
    ) -> None:
        self._actors, self._to_host, self._on_exit = list(actors), to_host, on_exit
        self.shells: dict[Address, Shell] = {}

    def start(self, addresses: Iterable[Address]) -> None:
        for logic in self._actors:
            if logic.address in addresses:
                shell = self.shells[logic.address] = Shell(logic, self.post, self._on_exit)
                pykka.ActorRegistry.register(shell.actor_ref)
                shell._start_actor_loop()

    def post(self, receiver: Address, messages: list[ActorMessage]) -> None:
        if receiver == "host":
            self._to_host(messages)
            return
        # The host hears of the death, and fails whatever was under way.
        with contextlib.suppress(pykka.ActorDeadError):
            self.shells[receiver].actor_ref.tell(messages)

    def stop(self) -> None:
        for shell in self.shells.values():
            with contextlib.suppress(pykka.ActorDeadError):
                shell.stop()

    def join(self, timeout: float) -> None:
        for shell in self.shells.values():
            if shell.thread is not threading.current_thread():
                shell.thread.join(timeout)
