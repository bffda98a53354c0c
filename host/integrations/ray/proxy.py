"""The run that stands for a remote child in its parent's process."""

import asyncio
import contextlib
from typing import Any

import msgspec

from retinue.integrations.ray import wire, wording
from retinue.integrations.ray.caps import CapWatch, capped_ancestors
from retinue.integrations.ray.channel import Channel
from retinue.integrations.ray.placement import Group, NoWorker
from retinue.protocol import AnyEvent, Log, RequestEnded, RequestStarted, RunResult, Token
from retinue.protocol.text import one_line
from retinue.runs.life import CANCELLED
from retinue.runs.run import Run
from retinue.system.future import Promise


class BuildFailed(Exception):
    pass


class Proxy(Run):
    """It ends when the remote run ends, and drains when that has drained. A stop only passes through.

    So a remote child that will not stop is unstoppable, and then wedged, by the parent's usual rules.
    """

    def __init__(self, key: int, order: bytes, group: Group) -> None:
        self._key = key
        self._channel: Channel | None = None  # from its placement until it has drained
        self._placed = False
        self._remote_result: Promise[RunResult] = Promise(None)
        self._turns: dict[int, asyncio.Task[None]] = {}  # requests at the tree's gate, or through it
        self._watches: list[CapWatch] = []
        self._steered: list[str] = []
        self._tokens: list[str] = []
        self._last_text = ""
        # The session's path, or why there is no child.
        self.built: Promise[str | BaseException] = Promise(None)
        super().__init__(lambda _: self._follow(order, group), None, None, None, None)
        self.result.add_done_callback(lambda _: self.built.resolve(asyncio.CancelledError()))

    async def _follow(self, order: bytes, group: Group) -> RunResult:
        try:
            channel = await group.place()
        except NoWorker as error:
            self.built.resolve(error)
            return RunResult("failed", reason="spawn-failed", detail=str(error))
        if self._is_stopped():
            return CANCELLED
        self._channel, self._placed = channel, True
        channel.children[self._key] = self
        self._hold()
        self._watches = [CapWatch.of(run) for run, _ in capped_ancestors(self)]
        for watch in self._watches:
            watch.listeners[self._cap_reached] = None
        self._send(wire.Start(self._key, order, self._caps()))
        return await self._remote_result

    # To the worker

    def _send(self, note: wire.Note) -> None:
        if self._channel:
            self._channel.send(note)

    def _stop(self, again: bool = False) -> None:
        if not self._placed:
            super()._stop(again)
        elif again or not self._signalled:
            self._stopping = self._signalled = True
            self._send(wire.Stop(self._key, again))

    def _rouse(self) -> None:
        while self._steering:
            with contextlib.suppress(IndexError):  # its sender took it back
                self._steered.append(self._steering.pop(0))
                self._send(wire.Steer(self._key, self._steered[-1]))

    def _caps(self) -> wire.Caps:
        return tuple((budget, run.spent) for run, budget in capped_ancestors(self))

    def _cap_reached(self) -> None:
        self._send(wire.CapReached(self._key, self._caps()))

    # From the worker

    def receive(self, note: wire.Note) -> None:
        match note:
            case wire.Emitted():
                self._note_text(note.event)
                self.emit(note.event)
            case wire.Charged():
                # Not `add_spend`: the usage event comes by itself, from whichever run spent it.
                self._ledger.charge(note.spent)
            case wire.Enter():
                self._enter(note.ticket)
            case wire.Leave():
                self._leave(note.ticket)
            case wire.Ask():
                self._ask(note)
            case wire.Built():
                self._steerable = note.steerable
                self.built.resolve(note.session_path)
            case wire.NotBuilt(fault=None):
                self._remote_result.resolve(CANCELLED)
            case wire.NotBuilt():
                self.built.resolve(BuildFailed(note.fault))
                self._remote_result.resolve(RunResult("failed", reason="spawn-failed", detail=note.fault))
            case wire.Ended():
                self._end(note)
            case wire.Drained():
                self._let_go()

    def lose(self, cause: str) -> None:
        self._steerable = False
        if not self._remote_result.done():
            self.built.resolve("")
            lost = RunResult("failed", self._last_text, "worker-lost", detail=wording.lost(cause))
            self._remote_result.resolve(lost)
        self._let_go()

    def _note_text(self, event: AnyEvent) -> None:
        """If the worker is lost, this is all that is left of what the child said."""
        if isinstance(event, Token):
            self._tokens.append(event.text)
        elif isinstance(event, RequestStarted | RequestEnded):
            text, self._tokens = "".join(self._tokens), []
            if text.strip() and isinstance(event, RequestEnded) and not event.error:
                self._last_text = text

    def _ask(self, ask: wire.Ask) -> None:
        schema: Any = None if ask.schema is None else msgspec.json.decode(ask.schema)
        self.ask_parent(ask.message, schema).add_done_callback(
            lambda outcome: self._send(wire.Answer(self._key, ask.ticket, outcome.get()))
        )

    def _enter(self, ticket: int) -> None:
        def entered() -> None:
            self._send(wire.Entered(self._key, ticket, self._is_stopped(), self._caps()))

        async def queue() -> None:
            assert self._gate is not None
            await self._gate.enter()
            entered()

        if self._gate:
            self._turns[ticket] = self._loop.create_task(queue())
        else:
            entered()

    def _leave(self, ticket: int) -> None:
        turn = self._turns.pop(ticket, None)
        if self._gate and turn and not turn.cancel() and not turn.cancelled():
            self._gate.leave()

    def _end(self, ended: wire.Ended) -> None:
        self._steerable = False
        self._rouse()
        for message in self._steered[ended.steered :]:
            self.emit(
                Log("warning", f"The run ended before this message reached it: {one_line(message, 200)}")
            )
        self._remote_result.resolve(ended.result)

    def _let_go(self) -> None:
        assert self._channel is not None
        del self._channel.children[self._key]
        self._channel = None
        for ticket in list(self._turns):
            self._leave(ticket)
        for watch in self._watches:
            del watch.listeners[self._cap_reached]
        self._release()
