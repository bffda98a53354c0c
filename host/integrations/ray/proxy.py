"""The run that stands for a remote child in its parent's process."""

import asyncio
from typing import Any

import msgspec

from retinue.integrations.ray import wire, wording
from retinue.integrations.ray.channel import Channel
from retinue.integrations.ray.placement import Group, NoWorker
from retinue.protocol import AnyEvent, Log, RequestEnded, RequestStarted, RunResult, Token
from retinue.protocol.text import one_line
from retinue.runs.cancel_scope import CANCEL, Stop
from retinue.runs.core import CANCELLED, RunCore
from retinue.system.future import Promise


class BuildFailed(Exception):
    pass


class Proxy(RunCore):
    """It ends when the remote run ends, and drains when that has drained. A stop only passes through.

    So a remote child that will not stop is unstoppable, and then wedged, by the parent's usual rules.
    """

    def __init__(self, key: int, order: bytes, group: Group) -> None:
        super().__init__()
        self._key, self._order, self._group = key, order, group
        self._channel: Channel | None = None  # from its placement until it has drained
        self._placed = self._signalled = self._steerable = False
        self._remote_result: Promise[RunResult] = Promise(None)
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._caps = self.ledger.caps()
        self._steered: list[str] = []
        self._tokens: list[str] = []
        self._last_text = ""
        # The session's path, or why there is no child.
        self.built: Promise[str | BaseException] = Promise(None)
        self.result.add_done_callback(lambda _: self.built.resolve(asyncio.CancelledError()))
        self.start(self._follow)

    async def _follow(self, _: RunCore) -> RunResult:
        self.stream.begin()
        await self.save()  # the child may have effects, so its parent's record of it is stored first
        try:
            channel = await self._group.place()
        except NoWorker as error:
            self.built.resolve(error)
            return RunResult("failed", reason="spawn-failed", detail=str(error))
        if self.cancel_scope.stopped:
            return CANCELLED
        self._channel, self._placed = channel, True
        channel.children[self._key] = self
        self.hold()
        for cap in self._caps:
            cap.watchers[self._send_standing] = None
        budgets = tuple(cap.budget for cap in self._caps)
        self._send(wire.Start(self._key, self._order, budgets, self._counted()))
        return await self._remote_result

    # To the worker

    def _send(self, note: wire.Note) -> None:
        if self._channel:
            self._channel.send(note)

    def stop(self, cause: Stop = CANCEL, again: bool = False) -> None:
        if not self._placed:
            super().stop(cause, again)
        elif again or not self._signalled:
            self._signalled = True
            self.cancel_scope.stop(cause)
            self._send(wire.Stop(self._key, self.cancel_scope.suspension or CANCEL, again))

    def post(self, text: str, urgent: bool = False) -> bool:
        if not self._steerable or self.cancel_scope.stopped:
            return False
        self._steered.append(text)
        self._send(wire.Steer(self._key, text))
        return True

    def _counted(self) -> wire.Counted:
        return tuple(cap.counted for cap in self._caps)

    def _send_standing(self) -> None:
        self._send(wire.Standing(self._key, self._counted()))

    # From the worker

    def receive(self, note: wire.Note) -> None:
        match note:
            case wire.Emitted():
                self._note_text(note.event)
                self.publish(note.event)
            case wire.Charged():
                # Not `charge`: the usage event comes by itself, from whichever run spent it.
                self.ledger.charge(note.spent)
            case wire.Call():
                self._serve(note)
            case wire.Release():
                if task := self._calls.get(note.ticket):
                    task.cancel()
            case wire.Learned():
                self._caps[note.cap].learn(note.size, note.spent)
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

    def _serve(self, call: wire.Call) -> None:
        task = self._calls[call.ticket] = self.loop.create_task(self._grant(call.ticket, call.wish))
        task.add_done_callback(lambda _: self._calls.pop(call.ticket))

    async def _grant(self, ticket: int, wish: wire.Wish) -> None:
        match wish:
            case wire.Turn():
                if self.gate:
                    await self.gate.enter(self.shared)
                try:
                    await self._lend(ticket)
                finally:
                    if self.gate:
                        self.gate.leave()
            case wire.Reserve():
                reserved = await self._caps[wish.cap].reserve(wish.size)
                try:
                    await self._lend(ticket)
                finally:
                    self._caps[wish.cap].release(reserved)
            case wire.Question():
                assert self.link is not None
                schema: Any = None if wish.schema is None else msgspec.json.decode(wish.schema)
                self._send(wire.Return(self._key, ticket, await self.link.ask(wish.message, schema)))

    async def _lend(self, ticket: int) -> None:
        """Until the worker gives it back. It hears first of a stop or a cap that forbids the request."""
        if self.cancel_scope.stopped:
            self.stop()
        if self._caps:
            self._send_standing()
        self._send(wire.Return(self._key, ticket, None))
        await self.loop.create_future()

    def _end(self, ended: wire.Ended) -> None:
        self._steerable = False
        for message in self._steered[ended.steered :]:
            self.publish(
                Log("warning", f"The run ended before this message reached it: {one_line(message, 200)}")
            )
        self._remote_result.resolve(ended.result)

    def _let_go(self) -> None:
        assert self._channel is not None
        del self._channel.children[self._key]
        self._channel = None
        for task in self._calls.values():
            task.cancel()
        for cap in self._caps:
            del cap.watchers[self._send_standing]
        self.release()
