"""Scenarios small enough to explore in full."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from retinue.delegation.subagents import Child, Spawn, SpawnSpec
from retinue.protocol import Message, ToolCall
from retinue.runs.bus import CompletionBus
from retinue.runs.run import Run
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.testing.scenarios.stage import Script, Stage
from retinue.testing.simulator.loop import any_moment, settle

_NO_HOOKS: dict[str, Any] = {"on_child_park": None, "on_child_unpark": None}


@dataclass(frozen=True)
class Small:
    """With `latency`, a timer that is due within so many seconds races the messages."""

    scenario: Callable[[System], Awaitable[None]]
    latency: float = 0.0


async def last_slot(system: System) -> None:
    """Three runs that share one `Subagents` each start a child, and there is room for one."""
    stage = Stage(system)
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

    runs = [Run.start(parent, system=system) for _ in range(3)]
    await settle()
    if (live := await subagents.live_count()) != 1:
        stage.report("guard.atomic", f"three spawns contested one slot, and {live} got it")
    release.set()
    for run in runs:
        await run.result
    await stage.finish()


def _cancel_against_a_life(background: bool) -> Callable[[System], Awaitable[None]]:
    async def scenario(system: System) -> None:
        """A cancel against admission, an async `spawn`, the run, its result and its draining."""
        stage = Stage(system)

        async def child(run: Run) -> str:
            if not background:  # draining does not involve the bus, and would multiply the states
                core_of(run).hold_task(asyncio.create_task(any_moment("the child's last tool ends")))
            await any_moment("the child ends")
            stage.spend(run)
            return "answer"

        async def spawn(spec: SpawnSpec) -> Child:
            await any_moment("spawn returns")
            return Child(Run.start(child, system=system))

        subagents = stage.subagents(spawn, background=background)
        bus = CompletionBus(system) if background else None
        run = stage.loop(_turns([stage.task("job")]), provider=subagents, bus=bus).run("go")
        await any_moment("the parent is cancelled")
        run.cancel()
        await stage.finish()

    return scenario


async def end_against_grace(system: System) -> None:
    """A stopped child ends, or does not, just as its grace runs out."""
    stage = Stage(system)

    async def child() -> str:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.sleep(1)
        return "answer"

    subagents = stage.subagents(_spawning(stage, child), background=True, cancel_grace=1, drain_grace=1)
    stage.loop(_turns([stage.task("job")]), provider=subagents, bus=CompletionBus(system)).run("go")
    await asyncio.sleep(10)
    subagents.cancel_children()
    await stage.finish()


async def two_questions(system: System) -> None:
    """Two children ask at any moment, against their parent's wait and a cancel."""
    stage = Stage(system)
    started = asyncio.Event()

    async def child(run: Run) -> str:
        await started.wait()
        await any_moment(f"{run.agent_id} asks")
        await stage.ask(run)
        return "answer"

    subagents = stage.subagents(_spawning(stage, child), **_NO_HOOKS)
    script = _turns([stage.task("one"), stage.task("two")], [stage.wait("worker-2")])
    run = stage.loop(script, provider=subagents).run("go")
    await settle()
    started.set()
    await any_moment("the parent is cancelled")
    run.cancel()
    await stage.finish()


def _answer_and_wait(background: bool) -> Callable[[System], Awaitable[None]]:
    async def scenario(system: System) -> None:
        """A question is answered in the batch that waits for its child."""
        stage = Stage(system)

        async def child(run: Run) -> str:
            return await stage.ask(run)

        async def script(run: Run, messages: Sequence[Message]) -> str | list[ToolCall]:
            if len(messages) == 1:
                return [stage.task("job")]
            if "worker-1 asks" in messages[-1].content:
                return [stage.wait("worker-1"), stage.answer("worker-1")]
            return "done"

        subagents = stage.subagents(_spawning(stage, child), background=background)
        bus = CompletionBus(system) if background else None
        stage.loop(script, provider=subagents, bus=bus).run("go")
        await stage.finish()

    return scenario


async def settle_wait_drain(system: System) -> None:
    """A background child ends at any moment, against its parent's `task_wait` and drains."""
    stage = Stage(system)

    async def child() -> str:
        await any_moment("the child ends")
        return "answer"

    subagents = stage.subagents(_spawning(stage, child), background=True)
    script = _turns([stage.task("job")], [stage.wait("worker-1")])
    stage.loop(script, provider=subagents, bus=CompletionBus(system)).run("go")
    await stage.finish()


def _question_against_end(background: bool) -> Callable[[System], Awaitable[None]]:
    async def scenario(system: System) -> None:
        """A child asks, and ends at any moment without waiting for the answer."""
        stage = Stage(system)

        async def child(run: Run) -> str:
            asking = asyncio.create_task(stage.ask(run))
            await any_moment("the child ends")
            asking.cancel()
            return "answer"

        subagents = stage.subagents(_spawning(stage, child), background=background, **_NO_HOOKS)
        bus = CompletionBus(system) if background else None
        stage.loop(_turns([stage.task("job")]), provider=subagents, bus=bus).run("go")
        await stage.finish()

    return scenario


def _turns(*turns: list[ToolCall]) -> Script:
    """A model that makes these calls, turn by turn, and then ends every turn."""
    left = list(turns)

    async def script(run: Run, messages: Sequence[Message]) -> str | list[ToolCall]:
        return left.pop(0) if left else "done"

    return script


def _spawning(stage: Stage, child: Callable[..., Awaitable[str]]) -> Spawn:
    return lambda spec: Child(Run.start(child, system=stage.system))


SMALL = {
    "last slot": Small(last_slot),
    "cancel, foreground": Small(_cancel_against_a_life(background=False)),
    "cancel, background": Small(_cancel_against_a_life(background=True)),
    "end against grace": Small(end_against_grace, latency=1),
    "two questions": Small(two_questions),
    "answer and wait, foreground": Small(_answer_and_wait(background=False)),
    "answer and wait, background": Small(_answer_and_wait(background=True)),
    "settle, wait, drain": Small(settle_wait_drain),
    "question against end, foreground": Small(_question_against_end(background=False)),
    "question against end, background": Small(_question_against_end(background=True)),
}
