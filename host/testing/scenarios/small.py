"""Scenarios small enough to explore in full."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from retinue.delegation.subagents import Child, Spawn, SpawnSpec, Subagents
from retinue.protocol import Message, ToolCall
from retinue.runs.bus import CompletionBus
from retinue.runs.run import Run
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.testing.scenarios.stage import Script, Stage
from retinue.testing.simulator.loop import any_moment, report, settle

_NO_HOOKS: dict[str, Any] = {"on_child_park": None, "on_child_unpark": None}


class Small(NamedTuple):
    """One scenario. With `latency`, a timer that is due within so many seconds races the messages."""

    play: Callable[[Stage], Awaitable[None]]
    latency: float = 0.0

    async def scenario(self, system: System) -> None:
        await self.play(stage := Stage(system))
        await stage.finish()


async def last_slot(stage: Stage) -> None:
    """Three runs that share one `Subagents` each start a child, and there is room for one."""
    release = asyncio.Event()

    async def child() -> str:
        await release.wait()
        return "answer"

    subagents = stage.subagents(_spawning(stage, child), max_live=1, **_NO_HOOKS)

    async def parent(run: Run) -> str:
        await any_moment(f"{run.id} delegates")
        (result,) = await subagents.execute_tool_calls([stage.task("job")])
        await release.wait()
        return result.content

    for _ in range(3):
        Run.start(parent, system=stage.system)
    await settle()
    if (live := await subagents.live_count()) != 1:
        report("guard.atomic", f"three spawns contested one slot, and {live} got it")
    release.set()


async def cancel_against_a_life(stage: Stage, background: bool = False) -> None:
    """A cancel against admission, an async `spawn`, the run, its result and its draining."""

    async def child(run: Run) -> str:
        if not background:  # draining does not involve the bus, and would multiply the states
            core_of(run).hold_task(asyncio.create_task(any_moment("the child's last tool ends")))
        await any_moment("the child ends")
        stage.spend(run)
        return "answer"

    async def spawn(spec: SpawnSpec) -> Child:
        await any_moment("spawn returns")
        return Child(Run.start(child, system=stage.system))

    run, _ = _parent(stage, _turns([stage.task("job")]), spawn, background)
    await any_moment("the parent is cancelled")
    run.cancel()


async def end_against_grace(stage: Stage) -> None:
    """A stopped child ends, or does not, just as its grace runs out."""

    async def child() -> str:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.sleep(1)
        return "answer"

    script = _turns([stage.task("job")])
    _, subagents = _parent(
        stage, script, _spawning(stage, child), background=True, cancel_grace=1, drain_grace=1
    )
    await asyncio.sleep(10)
    subagents.cancel_children()


async def two_questions(stage: Stage) -> None:
    """Two children ask at any moment, against their parent's wait and a cancel."""
    started = asyncio.Event()

    async def child(run: Run) -> str:
        await started.wait()
        await any_moment(f"{run.agent_id} asks")
        await stage.ask(run)
        return "answer"

    script = _turns([stage.task("one"), stage.task("two")], [stage.wait("worker-2")])
    run, _ = _parent(stage, script, _spawning(stage, child), background=False, **_NO_HOOKS)
    await settle()
    started.set()
    await any_moment("the parent is cancelled")
    run.cancel()


async def answer_and_wait(stage: Stage, background: bool = False) -> None:
    """A question is answered in the batch that waits for its child."""

    async def child(run: Run) -> str:
        return await stage.ask(run)

    async def script(run: Run, messages: Sequence[Message]) -> str | list[ToolCall]:
        if len(messages) == 1:
            return [stage.task("job")]
        if "worker-1 asks" in messages[-1].content:
            return [stage.wait("worker-1"), stage.answer("worker-1")]
        return "done"

    _parent(stage, script, _spawning(stage, child), background)


async def settle_wait_drain(stage: Stage) -> None:
    """A background child ends at any moment, against its parent's `task_wait` and drains."""

    async def child() -> str:
        await any_moment("the child ends")
        return "answer"

    _parent(
        stage, _turns([stage.task("job")], [stage.wait("worker-1")]), _spawning(stage, child), background=True
    )


async def question_against_end(stage: Stage, background: bool = False) -> None:
    """A child asks, and ends at any moment without waiting for the answer."""

    async def child(run: Run) -> str:
        asking = asyncio.create_task(stage.ask(run))
        await any_moment("the child ends")
        asking.cancel()
        return "answer"

    _parent(stage, _turns([stage.task("job")]), _spawning(stage, child), background, **_NO_HOOKS)


def _parent(
    stage: Stage, script: Script, spawn: Spawn, background: bool, **options: Any
) -> tuple[Run, Subagents]:
    subagents = stage.subagents(spawn, background=background, **options)
    bus = CompletionBus(stage.system) if background else None
    return stage.loop(script, provider=subagents, bus=bus).run("go"), subagents


def _turns(*turns: list[ToolCall]) -> Script:
    """Makes a model that makes these calls, turn by turn, and then ends every turn."""
    left = list(turns)

    async def script(run: Run, messages: Sequence[Message]) -> str | list[ToolCall]:
        return left.pop(0) if left else "done"

    return script


def _spawning(stage: Stage, child: Callable[..., Awaitable[str]]) -> Spawn:
    return lambda spec: Child(Run.start(child, system=stage.system))


SMALL = {
    "last slot": Small(last_slot),
    "cancel, foreground": Small(cancel_against_a_life),
    "cancel, background": Small(functools.partial(cancel_against_a_life, background=True)),
    "end against grace": Small(end_against_grace, latency=1),
    "two questions": Small(two_questions),
    "answer and wait, foreground": Small(answer_and_wait),
    "answer and wait, background": Small(functools.partial(answer_and_wait, background=True)),
    "settle, wait, drain": Small(settle_wait_drain),
    "question against end, foreground": Small(question_against_end),
    "question against end, background": Small(functools.partial(question_against_end, background=True)),
}
