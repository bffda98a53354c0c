"""The Ray actor: one process that runs many children on its event loop."""

import pickle

from retinue.integrations.ray import sweeper, wire
from retinue.integrations.ray.guest import Guest
from retinue.system.system import System

_system: System | None = None


def worker_system() -> System:
    """The `System` of the worker that `build` is running on, for a child that delegates or has a bus."""
    if _system is None:
        raise RuntimeError("worker_system() is for a RayPool's build function, and this is not a worker")
    return _system


class Worker:
    async def open(self, charter: bytes) -> None:
        global _system
        self._charter = pickle.loads(charter)
        sweeper.watch_this_process()
        self._outbox = wire.Outbox()
        self._guests: dict[int, Guest] = {}
        _system = await System().__aenter__()  # it lasts as long as the process

    async def deliver(self, batch: list[bytes]) -> None:
        for note in map(pickle.loads, batch):
            if isinstance(note, wire.Start):
                self._guests[note.child] = Guest(note, self._charter, self._outbox, self._guests.pop)
            elif guest := self._guests.get(note.child):
                guest.receive(note)

    async def collect(self) -> list[bytes]:
        """Waits until there is something to say."""
        return await self._outbox.take()
