"""`Chat`: one conversation of a host."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

from retinue.hosting.dialects import AgentDialect
from retinue.hosting.member import Member
from retinue.protocol import Message, RunResult
from retinue.runs.gate import Gate
from retinue.runs.run import Run
from retinue.tools import Provider
from retinue.transcript.session import Session


class Chat:
    """Successive runs over one history. Leaving it stops what is still running, and closes its transcript.

    Made by `Host.conversation`.
    """

    def __init__(self, root: Member, gate: Gate | None, cleanup: contextlib.ExitStack) -> None:
        self._root, self._gate, self._cleanup = root, gate, cleanup
        self._system = root.tree.pool.system
        self._loop = root.new_loop()
        self._loop._gate = gate
        self._undrained: dict[Run, None] = {}
        self._closed = False

    @property
    def session(self) -> Session:
        return self._root.session

    @property
    def messages(self) -> tuple[Message, ...]:
        return self._loop.messages

    def run(self, prompt: str | Sequence[Message] | None = None) -> Run:
        """One at a time. With no prompt it goes on from where the conversation was."""
        self._require_open()
        return self._track(self._loop.run(prompt))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._system._grace):
                    for run in self._stop():
                        await run.drained
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                for run in self._stop():
                    run.drained.get(self._system._grace)
        finally:
            self._release()

    def _run_external(self, function: Callable[[Provider], Awaitable[str | RunResult | None]]) -> Run:
        """For a parent that is not our loop and has no bus, such as an MCP client."""
        self._require_open()
        tree = self._root.tree
        provider = tree.policy.over(AgentDialect(self._root).provider(has_bus=False))

        async def serve(run: Run) -> str | RunResult | None:
            run._gate = self._gate
            return await function(provider)

        return self._track(Run.start(serve, system=self._system, session=self.session, budget=tree.budget))

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("this conversation has been closed")

    def _track(self, run: Run) -> Run:
        self._undrained[run] = None
        run.drained.add_done_callback(lambda _: self._undrained.pop(run, None))
        return run

    def _stop(self) -> list[Run]:
        self._closed = True
        runs = list(self._undrained)
        for run in runs:
            run.cancel()
        return runs

    def _release(self) -> None:
        self._closed = True
        self._cleanup.close()
